"""The one loop that packs the planned weights of a stream of tensors, wherever they come from and go to."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from packweight.errors import PackweightError
from packweight.formats.feedback import Calibration, Moments
from packweight.formats.format import Choice
from packweight.formats.matrix import PackedMatrix
from packweight.formats.planar import FLOAT_TYPES
from packweight.quantizer import ranks
from packweight.quantizer.inventory import Weight
from packweight.quantizer.output_feedback import OutputFeedback
from packweight.quantizer.plan import Plan
from packweight.tensor import PackedTensor
from packweight.tensor.writes import quantize_as

Tensors = Iterable[tuple[str, Tensor]]

_SLAB_VALUES = 1 << 23


class Statistics(Protocol):
    def moments(self, name: str) -> Calibration:
        """None for a layer that the text does not reach."""

    def outputs(self, name: str) -> Tensor | None:
        """[experts or 1, spans, n, n]: the squares along the diagonal of the second moments of its gradients."""

    def remember(self, name: str, choice: Choice, encode: Callable[[], PackedTensor]) -> PackedTensor:
        """`encode()`, or what it gave in an interrupted run."""


def encoded(tensors: Tensors, plan: Plan, statistics: Statistics | None = None) -> Iterator[tuple[str, Tensor]]:
    """The other tensors pass as they are."""
    for name, tensor in tensors:
        if weight := plan.weight(name):
            with naming(name):
                tensor = ranks.share(tensor, _encode, weight, plan.choices[weight.name], statistics)
        yield name, tensor


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    try:
        yield
    except PackweightError as error:
        raise PackweightError(f"cannot quantize {name!r}: {error}") from error


def dense(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The finite values of a tensor. Without `dtype`, a packed or 8-bit one gives float32."""
    if isinstance(tensor, PackedTensor):
        tensor = tensor.dequantize(torch.float32)
    if not tensor.is_floating_point() or not tensor.numel():
        return tensor
    tensor = tensor if tensor.dtype in FLOAT_TYPES.values() else tensor.float()
    if not tensor.is_meta:
        extremes = torch.stack(tensor.aminmax())  # they show any NaN or infinity, with no mask of the tensor's size
        if not extremes.isfinite().all():
            raise PackweightError("it holds NaN or infinity; repair the source, or fetch it again")
        if not extremes.to(dtype or tensor.dtype).isfinite().all():
            raise PackweightError(f"its values overflow {dtype}; use bf16")
    return tensor.to(dtype or tensor.dtype)


def is_kept(tensor: Tensor, weight: Weight, choice: Choice) -> bool:
    """Whether a tensor already is what encoding it without calibration should give."""
    has_format = isinstance(tensor, PackedTensor) and tensor.format == choice.format.name and choice.format.in_gguf
    return has_format and _is_packed_as(tensor, weight) and "calibration" not in choice.options


def _is_packed_as(tensor: Any, weight: Weight) -> bool:
    return tensor.transposed == weight.transposed and tensor.parts[0].layout.columns == weight.shape[-1]


def _encode(tensor: Tensor, weight: Weight, choice: Choice, statistics: Statistics | None) -> Tensor:
    moments = statistics.moments(weight.name) if statistics and choice.format.takes_calibration else None
    if statistics and moments is not None:
        calibrated = Choice(choice.format, {**choice.options, "calibration": moments})
        outputs = statistics.outputs(weight.name)
        return statistics.remember(weight.name, choice, lambda: _pack(tensor, weight, calibrated, outputs))
    return tensor if is_kept(tensor, weight, choice) else _pack(tensor, weight, choice)


def output_feedback(matrix: Tensor, outputs: Tensor | None) -> OutputFeedback | None:
    """None unless calibration has related the rows."""
    return None if outputs is None or outputs.shape[-1] == 1 else OutputFeedback(outputs[0], matrix)


def _pack(tensor: Tensor, weight: Weight, choice: Choice, outputs: Tensor | None = None) -> PackedTensor:
    format, options = choice
    dtype = tensor.dtype if tensor.dtype in FLOAT_TYPES.values() else torch.float32
    by_slabs = format.in_gguf and "calibration" not in options
    if not (by_slabs and isinstance(tensor, PackedTensor) and _is_packed_as(tensor, weight) and weight.order is None):
        tensor = tensor if type(tensor) is Tensor and tensor.dtype == dtype else dense(tensor, dtype)
    matrix = weight.as_matrix(tensor)
    if weight.order is not None:
        matrix = matrix[:, weight.order.to(matrix.device)]
        options = {key: _reordered(value, weight.order) for key, value in options.items()}
    if by_slabs:
        packed = PackedTensor([_encode_slabs(matrix, Choice(format, options))], dtype=dtype)
    elif feedback := output_feedback(matrix, outputs):
        rounded = feedback.round(format.row_encoder(dense(matrix), options))
        packed = cast(PackedTensor, PackedTensor([rounded], dtype=dtype).to(matrix.device)).tiled()
    else:
        packed = quantize_as(matrix, format, **options)
    restored: Any = weight.restore_order(packed) if weight.restore_order else packed
    return weight.as_tensor(restored)


def _encode_slabs(matrix: Tensor, choice: Choice) -> PackedMatrix:
    """GGUF's rows depend on no others, so only a slab of them is ever dense, however large the weight."""
    columns, importance = matrix.shape[-1], choice.options.get("importance")
    experts = [matrix[expert] for expert in range(len(matrix))] if matrix.dim() == 3 else [matrix]
    is_by_expert = importance is not None and torch.as_tensor(importance).shape == (len(experts), columns)
    pieces = [
        choice.format.encode(dense(slab), importance=importance[expert] if is_by_expert else importance)  # type: ignore[index]
        for expert, rows in enumerate(experts)
        for slab in rows.split(max(1, _SLAB_VALUES // columns))
    ]
    return PackedMatrix(pieces[0].layout, torch.cat([piece.rows for piece in pieces]).view(*matrix.shape[:-1], -1))


def _reordered(statistic: Any, order: Tensor) -> Any:
    """An importance, inputs or their moments, for the columns in `order`."""
    if isinstance(statistic, Moments):
        return Moments(torch.block_diag(*statistic.spans)[order][:, order], statistic.shrinkage)
    return statistic[..., order] if isinstance(statistic, Tensor) and statistic.shape[-1:] == order.shape else statistic
