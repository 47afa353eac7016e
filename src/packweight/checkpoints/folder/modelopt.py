"""NVIDIA ModelOpt's FP8 and NVFP4. NVFP4's second scale multiplies, where that of compressed-tensors divides."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from packweight.checkpoints.folder.base import Scheme, StoredLayer
from packweight.checkpoints.folder.files import StoredTensor
from packweight.checkpoints.folder.scales import OF_ACTIVATIONS, ROW, WHOLE
from packweight.checkpoints.folder.settings import choice
from packweight.checkpoints.folder.small_floats import float4_shape, float8_block, layer_of, read_float4, read_float8
from packweight.errors import PackweightError

if TYPE_CHECKING:
    from packweight.tensor import PackedTensor

_ALGORITHMS = ("fp8", "fp8_per_channel_per_token", "nvfp4", "w4a16_nvfp4", "w4a8_nvfp4_fp8")
_SUFFIXES = {
    "weight": ("",),
    "weight_scale": ("_scale", "_weight_scale"),
    "weight_scale_2": ("_scale_2", "_weight_scale_2"),
}


class ModelOpt(Scheme):
    name, title, methods, needs_config = "modelopt", "ModelOpt", ("modelopt", "modelopt_fp4", "modelopt_mixed"), True
    flags, strays = OF_ACTIVATIONS, re.compile(r".*((weight|_proj)_scale(_2)?|pre_quant_scale)")

    def check_settings(self) -> None:
        inner: Any = self.settings.get("quantization")
        settings = {**(inner if isinstance(inner, Mapping) else {}), **self.settings}
        if settings.get("quant_algo") is None:  # only the KV cache is quantized
            return
        if choice(settings, "quant_algo", (*_ALGORITHMS, "mixed_precision")) == "mixed_precision":
            layers = settings.get("quantized_layers")
            if not isinstance(layers, Mapping) or not all(isinstance(each, Mapping) for each in layers.values()):
                raise PackweightError("its config is for mixed precision, but lists no quantized_layers; repair it")
            for each in layers.values():
                choice(each, "quant_algo", _ALGORITHMS)

    def claim(self, key: str, stored: Mapping[str, StoredTensor]) -> StoredLayer | None:
        dtype = stored[key].dtype
        if dtype not in ("f8_e4m3", "u8") or key.endswith("_scale"):
            return None
        layer = layer_of(key, _SUFFIXES, stored)
        return layer if dtype == "f8_e4m3" or key.endswith("weight") or len(layer.fields) > 1 else None

    def describe(self, layer: StoredLayer) -> tuple[str, tuple[int, ...]]:
        if layer.fields["weight"].dtype == "u8" or "weight_scale_2" in layer.fields:
            return "nvfp4", float4_shape(layer, "weight", "weight_scale_2")
        float8_block(layer, (WHOLE, ROW))
        return "fp8", layer.fields["weight"].shape

    def read(self, layer: StoredLayer) -> "PackedTensor":
        if layer.fields["weight"].dtype == "u8":
            return read_float4(layer, "weight", "weight_scale_2")
        return read_float8(layer, float8_block(layer, (WHOLE, ROW)))
