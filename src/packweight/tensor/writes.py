"""Making a packed weight from a dense one, and writing to it. Every write that is not here raises."""

import math
import warnings
from typing import Any, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor

from packweight import upstream
from packweight.errors import PackweightError
from packweight.formats.format import Format
from packweight.formats.options import TensorOptions
from packweight.formats.registry import FORMATS, format_name
from packweight.tensor.copies import clone, to
from packweight.tensor.packed import DTYPES, PackedTensor, decode
from packweight.tensor.parts import arrange, joined_shape, spans
from packweight.tensor.table import function, operator

aten = torch.ops.aten

# Requantizing warns when its error is more than this share of the update.
_LOST_SHARE = 0.5
# Rows are padded to whole words, and experts to the largest of them.
_BUDGET_SLACK = 1.01


def quantize(tensor: Tensor, format: str, **options: Unpack[TensorOptions]) -> PackedTensor:
    """Packs one weight. The result has its shape, dtype and device.

    Args:
        tensor: A matrix [out, in], a stack of experts [experts, out, in], or a 4-D or 5-D convolution weight.
        format: Such as "q4_k" or "nf4". A mix such as "q4_k_m" is for whole models.
        options: The format's own, such as `blocksize`.

    Example:
        >>> weight = pw.quantize(torch.randn(512, 256), "nf4", blocksize=128)
    """
    return quantize_as(tensor, FORMATS[format_name(format)], **options)


def quantize_as(tensor: Tensor, format: Format, **options: Any) -> PackedTensor:
    name = format.name
    if not isinstance(tensor, Tensor) or tensor.dtype not in DTYPES:
        found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise PackweightError(f"only a float16, bfloat16, float32 or float64 tensor can be quantized, not {found}")
    if not 2 <= tensor.dim() <= 5 or not tensor.numel():
        raise PackweightError(f"a weight has 2 to 5 dimensions, none of them empty, not the shape {list(tensor.shape)}")
    if tensor.is_meta:
        raise PackweightError("a tensor on the meta device has no values to quantize; load it first")
    dense = tensor.dequantize(torch.float32) if isinstance(tensor, PackedTensor) else tensor.detach()
    matrix = format.encode(_encodable(dense.flatten(1) if dense.dim() > 3 else dense, name), **options)
    if (budget := options.get("bits")) and (spent := 8 * matrix.nbytes / tensor.numel()) > _BUDGET_SLACK * budget:
        warnings.warn(
            f"{name} takes at least {spent:.2f} bits a weight for the shape {list(tensor.shape)}, so bits={budget} "
            "is exceeded",
            stacklevel=2,
        )
    return to(PackedTensor([matrix], tensor.shape, tensor.dtype), device=tensor.device).tiled()


def _encodable(dense: Tensor, name: str) -> Tensor:
    dense = dense.float() if dense.dtype == torch.float64 else dense
    if not all(map(math.isfinite, dense.aminmax())):
        raise PackweightError(f"a weight with NaN or infinite values cannot be quantized to {name}; repair it first")
    return dense.contiguous()


def requantized(weight: PackedTensor, dense: Tensor) -> PackedTensor:
    """A new tensor with the values of `dense`, each part in the format that it has in `weight`."""
    dense = _encodable(dense.detach().to(weight.device, torch.float32), weight.format).expand(weight.shape)
    values, shape = (dense.mT if weight.transposed else dense).flatten(), joined_shape(weight.parts)
    rows = F.pad(values, (0, math.prod(shape) - len(values))).view(shape)
    parts = [
        arrange(FORMATS[part.layout.format].encode_like(rows[..., start:stop, :].contiguous(), part), part.layout.tiled)
        for part, start, stop in spans(weight.parts)
    ]
    return to(weight.with_parts(parts), device=weight.device)


def _check_writable(weight: PackedTensor) -> None:
    if weight._is_cut and not weight._is_param:
        raise PackweightError(
            "a write to a slice, reshape or transpose of a packed weight would not reach that weight; "
            "write to the whole of it, or to a `clone()` of the piece"
        )


def _adopt(weight: PackedTensor, source: PackedTensor) -> PackedTensor:
    weight._contents.hold(source.parts, source._contents.shape, source.transposed)
    return weight


@operator(aten.copy_.default)
def copy_(weight: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    """A packed source is copied as it is, format included. A dense one is quantized to the weight's format."""
    if not isinstance(weight, PackedTensor):
        return NotImplemented
    _check_writable(weight)
    if weight.is_meta:
        return weight
    if not isinstance(source, PackedTensor):
        return _adopt(weight, requantized(weight, source))
    if source.shape != weight.shape:
        raise PackweightError(f"cannot copy a packed weight of shape {list(source.shape)} to {list(weight.shape)}")
    if source.device != weight.device:
        return _adopt(weight, to(source, device=weight.device, non_blocking=non_blocking))
    needs_tiling = weight.parts[0].layout.tiled and not any(part.layout.tiled for part in source.parts)
    return _adopt(weight, source.tiled() if needs_tiling else clone(source))


def update(weight: PackedTensor, target: Tensor) -> PackedTensor:
    """Requantizes `weight` in place to hold `target`, and warns if rounding swallows much of the change."""
    _check_writable(weight)
    change = torch.dist(target.float(), decode(weight, torch.float32))
    if change == 0:
        return weight
    result = requantized(weight, target)
    if torch.dist(target.float(), decode(result, torch.float32)) > _LOST_SHARE * change:
        warnings.warn(
            f"much of an update to a {weight.format} weight was lost in requantizing it; keep the adapter unmerged, "
            "or call packweight.dequantize_model first",
            stacklevel=2,
        )
    return _adopt(weight, result)


def _arithmetic(in_place: Any) -> None:
    @operator(in_place)
    def requantize_result(weight: Tensor, *args: Any, **options: Any) -> Any:
        if not isinstance(weight, PackedTensor):
            return NotImplemented
        return weight if weight.is_meta else update(weight, in_place(decode(weight, torch.float32), *args, **options))


for _packet in (aten.add_, aten.sub_, aten.mul_, aten.div_):
    _arithmetic(_packet.Tensor)
    _arithmetic(_packet.Scalar)


@function(Tensor.data.__set__)  # type: ignore[attr-defined]
def set_data(weight: PackedTensor, source: Tensor) -> None:
    """torch's setter alone would move the shape, dtype and device, and leave the packed bytes behind."""
    if not isinstance(source, PackedTensor):
        if source.shape != weight.shape or not source.is_floating_point():
            raise PackweightError(
                f"a packed weight of shape {list(weight.shape)} cannot become a {source.dtype} tensor of shape "
                f"{list(source.shape)}; replace the parameter instead, or call packweight.dequantize_model first"
            )
        source = update(to(weight, source.dtype, source.device), source.detach())
    with upstream.without_subclass_functions():
        weight.data = source
    weight._contents, weight._is_cut = source._contents, False


@function(Tensor.__setitem__)
def refuse_item_assignment(weight: Tensor, index: Any, value: Any) -> Any:
    if not isinstance(weight, PackedTensor):
        return NotImplemented
    raise PackweightError(
        "part of a packed weight cannot be assigned to; change `weight.dequantize()` and `weight.copy_()` the result"
    )
