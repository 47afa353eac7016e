"""transformers' FP8, as DeepSeek and Qwen publish it: E4M3 with a scale for each block, row or matrix."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from packweight.checkpoints.folder.base import Scheme, StoredLayer
from packweight.checkpoints.folder.files import StoredTensor
from packweight.checkpoints.folder.scales import OF_ACTIVATIONS, ROW, WHOLE
from packweight.checkpoints.folder.settings import block_setting, choice
from packweight.checkpoints.folder.small_floats import float8_block, layer_of, read_float8

if TYPE_CHECKING:
    from packweight.tensor import PackedTensor

# Each is a factor, even `_scale_inv`.
_SUFFIXES = {"weight": ("",), "weight_scale": ("_scale_inv", "_scale")}


class Fp8(Scheme):
    name, title, methods, needs_config = "fp8", "FP8", ("fp8", "fbgemm_fp8"), True
    flags, strays = OF_ACTIVATIONS, re.compile(r".*(_scale_inv|(weight|_proj)_scale)")

    def check_settings(self) -> None:
        choice(self.settings, "fmt", ("e4m3",), "e4m3")
        size = self.settings.get("weight_block_size")
        self._blocks = [WHOLE, ROW] if size is None else [block_setting("weight_block_size", size)]

    def claim(self, key: str, stored: Mapping[str, StoredTensor]) -> StoredLayer | None:
        if stored[key].dtype not in ("f8_e4m3", "f8_e5m2"):
            return None
        layer, beside = layer_of(key, _SUFFIXES, stored), key.removesuffix("weight") + "scale"
        if "weight_scale" not in layer.fields and beside in stored:  # DeepSeek's own name
            layer.fields["weight_scale"] = stored[beside]
        return layer

    def describe(self, layer: StoredLayer) -> tuple[str, tuple[int, ...]]:
        float8_block(layer, self._blocks)
        return "fp8", layer.fields["weight"].shape

    def read(self, layer: StoredLayer) -> "PackedTensor":
        return read_float8(layer, float8_block(layer, self._blocks))
