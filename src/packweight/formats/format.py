"""What the rest of the code may ask about a format. Each family has a subclass, and registry.py lists the instances."""

import functools
import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from packweight.errors import PackweightError
from packweight.formats.layout import Layout
from packweight.formats.matrix import PackedMatrix
from packweight.formats.planar import FLOAT_NAMES, FLOAT_TYPES

Shape = Sequence[int]  # [out, in] or [experts, out, in]
Options = Mapping[str, Any]


class Choice(NamedTuple):
    """How one weight is to be encoded."""

    format: "Format"
    options: Options

    def bits(self, shape: Shape) -> float:
        return 8 * self.format.nbytes(shape, self.options) / math.prod(shape)


class Format(ABC):
    # `encoder(weight, name, *, options...)` for a finite weight. Its keywords are the format's options.
    encoder: ClassVar[Callable[..., PackedMatrix]]
    in_gguf: ClassVar[bool] = False  # stored in GGUF files, and not in folders
    # The name that fits a model to a budget of bits with this family, if there is one.
    budget: ClassVar[str | None] = None
    mixes_are_ours: ClassVar[bool] = False  # no other runtime reads a model that has several of the family
    public = True  # False: only a budget chooses it
    writable = True
    alternatives = "w4a16, w8a16 and fp8 run in the same servers"  # to a format that is only read
    lossless = False
    is_slow = False  # decoding bounds its one-row product, where memory bounds that of its rivals in a budget
    scales_rows = False  # `with_gains` works

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name

    @functools.cached_property
    def options(self) -> list[str]:
        parameters = inspect.signature(type(self).encoder).parameters.values()
        return [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]

    @property
    def takes_calibration(self) -> bool:
        return "calibration" in self.options

    def check_writable(self) -> None:
        if not self.writable:
            raise PackweightError(f"packweight only reads {self.name} and cannot write it; {self.alternatives}")

    def check_options(self, options: Options) -> None:
        for option in options:
            if option not in self.options:
                known = ", ".join(self.options) or "none"
                raise PackweightError(f"{self.name} has no option {option!r}; its options are: {known}")

    def encode(self, weight: Tensor, **options: Any) -> PackedMatrix:
        """An untiled matrix."""
        self.check_writable()
        self.check_options(options)
        return type(self).encoder(weight, self.name, **options)

    def encode_like(self, weight: Tensor, old: PackedMatrix) -> PackedMatrix:
        """`weight`, which has the shape of `old`, with the options that `old` was encoded with."""
        return self.encode(in_scale_type(weight, old.layout.scales))

    def row_encoder(self, weight: Tensor, options: Options) -> Callable[[Tensor], PackedMatrix]:
        """Encodes float32 rows near some of a matrix's, all with one layout and tables, so that they can be joined."""
        scales = "none" if self.in_gguf or weight.dtype == torch.float32 else FLOAT_NAMES[weight.dtype]

        def encode(rows: Tensor) -> PackedMatrix:
            nonlocal scales
            matrix = self.encode(in_scale_type(rows, scales), **options)
            scales = matrix.layout.scales
            return matrix

        return encode

    def unify(self, experts: Sequence[PackedMatrix]) -> list[PackedMatrix] | None:
        """Untiled matrices of different layouts in a common one, so that they stack. None if there is none."""
        return None

    def with_gains(self, matrix: PackedMatrix, gains: Tensor) -> PackedMatrix:
        """An untiled matrix with each row multiplied by its gain [..., out], as nearly as its scales can hold that."""
        layout, rows = matrix.layout, matrix.rows.clone()
        dtype = FLOAT_TYPES[layout.scales]
        multiply_fields(rows[..., : layout.scale_count * dtype.itemsize], dtype, gains[..., None])
        return PackedMatrix(layout, rows, matrix.shared)

    def fits(self, columns: int) -> bool:
        return True

    @abstractmethod
    def nbytes(self, shape: Shape, options: Options) -> int:
        """The size of a weight, scales and tables included. Where it depends on the values, about that."""

    def head_options(self, options: Options) -> Options | None:
        """Those for a language model's untied head, outside GGUF. None if the format's runtime wants it dense."""
        return None

    def model_options(self, shapes: Mapping[str, Shape]) -> dict[str, Options]:
        """Defaults for those of a model's weights that the format's runtime wants alike."""
        return {}

    def candidates(self, shape: Shape, options: Options) -> list[Choice]:
        """What a budget may choose from for one weight."""
        return [Choice(self, options)]

    def extrapolated_losses(
        self, choices: Sequence[Choice], bits: float, rows: int, sampled_rows: int, measure: Callable[[Choice], float]
    ) -> list[float] | None:
        """The loss of each choice from one measurement, for a format whose error is a known function of its size."""
        return None


def multiply_fields(data: Tensor, dtype: torch.dtype, factors: Tensor) -> None:
    """Multiplies the floats that these bytes hold, in place."""
    values = data.flatten().clone().view(dtype).view(*data.shape[:-1], -1).float() * factors.to(data.device)
    limit = torch.finfo(dtype).max
    data.copy_(values.clamp_(-limit, limit).to(dtype).view(torch.uint8))


def layout_bytes(layout: Layout, shape: Shape) -> int:
    return math.prod(shape[:-2]) * (shape[-2] * layout.row_bytes + 4 * layout.shared_words)


def in_scale_type(weight: Tensor, name: str) -> Tensor:
    """Encoders take the type of their scales, and of their rounding, from the weight."""
    dtype = FLOAT_TYPES.get(name, weight.dtype)
    limit = torch.finfo(dtype).max
    return weight if dtype == weight.dtype else weight.to(dtype).clamp_(-limit, limit)
