"""What a rank keeps of a packed weight under FSDP2: an equal piece of its bytes.

Pieces of rows would not do. Their sizes vary where formats are joined, and some weights cannot be cut by rows at all.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from packweight import upstream
from packweight.errors import PackweightError
from packweight.formats.layout import ceil_div, parse_layout
from packweight.tensor.packed import DTYPES, PackedTensor
from packweight.tensor.parts import flatten, unflatten

_ALIGNMENT = 64
_NO_VALUES = (
    "this is one rank's share of the bytes of a packed weight under FSDP2, and it cannot be used or written alone; "
    "call `full_tensor()` on the parameter, and load weights before `fully_shard`"
)


def _aligned(size: int) -> int:
    return ceil_div(size, _ALIGNMENT) * _ALIGNMENT


class Whole(NamedTuple):
    """All that makes a packed weight but its bytes, which lie one tensor after the other."""

    layouts: str
    tensors: tuple[tuple[tuple[int, ...], torch.dtype], ...]
    shape: tuple[int, ...]
    transposed: bool

    @staticmethod
    def of(weight: PackedTensor) -> "Whole":
        data, layouts = flatten(weight.parts)
        tensors = tuple((tuple(tensor.shape), tensor.dtype) for tensor in data)
        return Whole(layouts, tensors, tuple(weight.shape), weight.transposed)

    def offsets(self) -> list[int]:
        return [0, *itertools.accumulate(_aligned(math.prod(shape) * dtype.itemsize) for shape, dtype in self.tensors)]

    def piece_size(self, rows_each: int) -> int:
        return _aligned(ceil_div(self.offsets()[-1], ceil_div(self.shape[0], rows_each)))

    def around(self, memory: Tensor, dtype: torch.dtype) -> PackedTensor:
        """The weight as a view of all its pieces."""
        data = [
            memory[offset : offset + math.prod(shape) * kind.itemsize].view(kind).view(shape)
            for offset, (shape, kind) in zip(self.offsets(), self.tensors, strict=False)
        ]
        return PackedTensor(unflatten(data, self.layouts), self.shape, dtype, transposed=self.transposed)


class ByteShare(PackedTensor):
    """It has the shape that DTensor expects of a shard, but only as a label: alone, it has no values."""

    piece: Tensor
    whole: Whole
    gathered = False  # it has every piece, and waits for DTensor to trim its shape

    __torch_function__ = upstream.no_torch_function

    def __new__(cls, piece: Tensor, whole: Whole, shape: Sequence[int], dtype: torch.dtype) -> "ByteShare":
        share = upstream.make_wrapper_subclass(cls, shape, dtype=dtype, device=piece.device)
        share.piece, share.whole = piece, whole
        return share

    @property
    def _contents(self) -> Any:  # type: ignore[override]
        raise PackweightError(_NO_VALUES)

    @property
    def format(self) -> str:
        return "+".join(dict.fromkeys(parse_layout(text).format for text in self.whole.layouts.split("\n")))

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.piece.nbytes

    def data_ptr(self) -> int:
        return self.piece.data_ptr()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ByteShare({self.nbytes} bytes of {self.format}, shape={list(self.whole.shape)}, dtype={self.dtype})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return ByteShare, (self.piece, self.whole, tuple(self.shape), self.dtype)

    def __tensor_flatten__(self) -> Any:
        return ["piece"], (self.whole, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, shape: Any, strides: Any) -> "ByteShare":
        return ByteShare(inner["piece"], context[0], shape, context[1])

    # With more parameters than `mesh`, FSDP2 would demand that the bytes of a short shard have the weight's shape.
    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[tuple[Tensor], None]:
        return (self.piece,), None

    def fsdp_post_all_gather(
        self, outputs: Sequence[Tensor], metadata: None, dtype: torch.dtype, *, out: PackedTensor | None = None
    ) -> tuple[PackedTensor, tuple[()]] | None:
        """FSDP2 frees and refills the same storage each time, so the views that autograd has saved stay good."""
        weight = self.whole.around(outputs[0], dtype)
        if out is None:
            return weight, ()
        # New parts tell the fused step that the addresses which it holds are stale.
        out._contents.hold(weight.parts, weight._contents.shape, weight.transposed)
        return None

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        result = _operate(func, args, kwargs or {}) if type(args[0]) is cls else NotImplemented
        if result is NotImplemented:
            result = func.decompose(*args, **(kwargs or {}))
        if result is NotImplemented:
            raise PackweightError(_NO_VALUES)
        return result


def _operate(func: Any, args: Any, options: dict[str, Any]) -> Any:
    share, *others = args
    piece, name, gathered = share.piece, upstream.schema(func).name.partition("::")[2], share.gathered
    shape, dtype = share.shape, options.pop("dtype", None) or share.dtype
    if name == "is_pinned":
        return piece.is_pinned()
    if name == "copy_" and type(others[0]) is ByteShare and others[0].whole == share.whole:
        piece.copy_(others[0].piece)
        return share
    if name in ("slice", "view", "constant_pad_nd"):
        shape = func(torch.empty(shape, device="meta"), *others).shape
    elif name in ("new_zeros", "new_empty"):
        piece, shape = torch.zeros_like(piece), others[0]
    elif name in upstream.COPYING_OPERATORS and dtype in DTYPES:
        piece = func(piece, *others, **options)
    elif name == "all_gather_into_tensor":
        piece = upstream.wait_tensor(func(piece, *others))
        shape, gathered = (shape[0] * others[0], *shape[1:]), True
    elif name not in upstream.ALIASING_OPERATORS:
        return NotImplemented
    if gathered and tuple(shape) == share.whole.shape:
        return share.whole.around(piece, dtype)
    result = ByteShare(piece, share.whole, shape, dtype)
    result.gathered = gathered
    return result


def split_bytes(weight: PackedTensor, rows_each: int) -> list[ByteShare]:
    """A share for each `rows_each` of the first dimension."""
    whole, starts = Whole.of(weight), range(0, len(weight), rows_each)
    size = whole.piece_size(rows_each)
    data = [tensor.flatten().view(torch.uint8) for tensor in flatten(weight.parts)[0]]
    padded = [F.pad(tensor, (0, -len(tensor) % _ALIGNMENT)) for tensor in data]
    memory = torch.cat([*padded, data[0].new_zeros(size * len(starts) - whole.offsets()[-1])])
    return [
        ByteShare(piece, whole, (min(rows_each, len(weight) - start), *weight.shape[1:]), weight.dtype)
        for start, piece in zip(starts, memory.split(size), strict=True)
    ]


def blank_share(weight: PackedTensor, rows_each: int) -> ByteShare:
    whole = Whole.of(weight)
    piece = torch.zeros(whole.piece_size(rows_each), dtype=torch.uint8, device=weight.device)
    return ByteShare(piece, whole, (rows_each, *weight.shape[1:]), weight.dtype)
