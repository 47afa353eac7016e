"""Float8 weights with a scale beside each, as ComfyUI and others store them without a config. They are only read."""

import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from packweight.checkpoints.folder.base import Scheme, StoredLayer
from packweight.checkpoints.folder.files import StoredTensor
from packweight.errors import PackweightError

if TYPE_CHECKING:
    from torch import Tensor

# What follows a layer's name. Each is a factor, even `weight_scale_inv`.
_SCALES = ("scale_weight", "weight_scale", "weight_scale_inv", "scale", "weight.scale")
# These are for runtimes that round activations to float8 too.
_UNUSED = ("scale_input", "input_scale", "input_scale_ub", "activation_scale", "output_scale", "comfy_quant")
_UNKNOWN = ("weight_scale_2", "weight_global_scale", "pre_quant_scale", "weight_zero_point")
_FLOAT8 = ("f8_e4m3", "f8_e5m2")
_FLOATS = ("f32", "f16", "bf16")
_WAY_OUT = "use the unquantized checkpoint"


class ScaledFloat8(Scheme):
    name = title = "float8"
    flags = re.compile(r"(.*\.)?scaled_fp8")

    def claim(self, key: str, stored: Mapping[str, StoredTensor]) -> StoredLayer | None:
        weight = stored[key]
        if key.rpartition(".")[2] == "weight":
            keys = {field: key.removesuffix("weight") + field for field in (*_SCALES, *_UNUSED, *_UNKNOWN)}
        else:  # a stack of experts, or `in_proj_weight`
            keys = {f"weight{suffix}": key + suffix for suffix in ("_scale", "_scale_inv", "_scale_2")}
        fields = {field: stored[name] for field, name in keys.items() if name in stored}
        # Beside other types most of these names may be a model's own, and int8 with a scale is ChatGLM's.
        quantized = weight.dtype in _FLOAT8 or (weight.dtype == "u8" and "weight_scale" in fields)
        if fields and (quantized or "scale_weight" in fields):
            return StoredLayer(key, {"weight": weight} | fields)
        return None

    def describe(self, layer: StoredLayer) -> tuple[str, tuple[int, ...]]:
        weight, scales = layer.fields["weight"], [field for field in _SCALES if field in layer.fields]
        unknown = [field for field in _UNKNOWN if field in layer.fields] or scales[1:]
        if unknown or weight.dtype not in _FLOAT8 + _FLOATS:
            fields = ", ".join(list(layer.fields)[1:])
            raise PackweightError(f"it is {weight.dtype} with {fields}, which is not supported; {_WAY_OUT}")
        if not scales:
            return weight.dtype, weight.shape
        _scale_shape(weight.shape, layer.field(scales[0], _FLOATS).shape)
        packs = weight.dtype == "f8_e4m3" and len(weight.shape) in (2, 3) and weight.nbytes
        return "f8_e4m3" if packs else "f32", weight.shape

    def read(self, layer: StoredLayer) -> "Tensor":
        from packweight.formats.float8 import from_stored
        from packweight.tensor import PackedTensor

        weight = layer.fields["weight"].read()
        scale = next((layer.fields[field].read().float() for field in _SCALES if field in layer.fields), None)
        if scale is None:
            return weight
        scale = scale.reshape(_scale_shape(weight.shape, scale.shape))
        if self.describe(layer)[0] == "f32":  # no kernel reads it
            return weight.float() * scale
        return PackedTensor(
            [from_stored("f8_e4m3", weight, scale.expand(*weight.shape[:-1], 1), (1, weight.shape[-1]))]
        )


def _scale_shape(weight: tuple[int, ...], scale: tuple[int, ...]) -> tuple[int, ...]:
    """The shape in which one scale for the whole weight, for each expert or for each row multiplies it."""
    if math.prod(scale) == 1:
        return (1,) * len(weight)
    shape = (*scale, *(1,) * (len(weight) - len(scale)))
    if len(shape) != len(weight) or shape[-1] != 1 or any(n not in (1, m) for n, m in zip(shape, weight, strict=True)):
        raise PackweightError(
            f"its scales of shape {list(scale)} are for blocks of its shape {list(weight)}, and no config gives their "
            "size; put the checkpoint's config.json beside the file"
        )
    return shape
