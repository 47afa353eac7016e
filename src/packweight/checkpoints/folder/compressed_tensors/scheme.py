"""A weight `W` is `W` or `W_packed`, with `W_scale` and what else its kind needs."""

import re
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from packweight.checkpoints.folder import own
from packweight.checkpoints.folder.base import Scheme, StoredLayer
from packweight.checkpoints.folder.compressed_tensors import integers
from packweight.checkpoints.folder.compressed_tensors.config import METHOD, Kind, read_kinds, settings_of
from packweight.checkpoints.folder.files import StoredTensor
from packweight.checkpoints.folder.scales import OF_ACTIVATIONS, ROW, Block
from packweight.checkpoints.folder.small_floats import float4_shape, float8_block, layer_of, read_float4, read_float8
from packweight.errors import PackweightError
from packweight.formats.layout import Layout

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from packweight.tensor import PackedTensor

_SIDES = ("_scale", "_zero_point", "_g_idx", "_global_scale", "_shape")
_SUFFIXES = {f"weight{suffix}": (suffix,) for suffix in ("", "_packed", *_SIDES)}


class CompressedTensors(Scheme):
    name = title = METHOD
    formats, methods, needs_config = ("w4a16", "w8a16", "fp8"), (METHOD, "compressed_tensors", "sparseml"), True
    flags, strays = OF_ACTIVATIONS, re.compile(rf".*(weight|_proj)({'|'.join(_SIDES)})")
    is_out_by_in = has_one_format = runs_in_transformers = packs_experts = True
    packed_layers, weightless = ("Linear",), ("w4a16", "w8a16")

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self._written: set[Kind] = set()  # each describes all that has been written

    @classmethod
    def is_declared(cls, settings: Mapping[str, Any]) -> bool:
        is_extended = settings.get("quant_method") == own.METHOD and "config_groups" in settings
        return is_extended or super().is_declared(settings)

    def check_settings(self) -> None:
        self._kinds = read_kinds(self.settings)

    def claim(self, key: str, stored: Mapping[str, StoredTensor]) -> StoredLayer | None:
        is_codes = stored[key].dtype in ("i8", "f8_e4m3", "f8_e5m2") and not key.endswith(_SIDES)
        if not is_codes and not key.endswith("_packed"):
            return None
        layer = layer_of(key.removesuffix("_packed"), _SUFFIXES, stored)
        if not is_codes:  # a dense copy beside it is then reported as stored twice
            layer.fields.pop("weight", None)
        return layer

    def _of_type(self, type: str, bits: int | None = None) -> list[Kind]:
        if kinds := [kind for kind in self._kinds if kind.type == type and bits in (None, kind.bits)]:
            return kinds
        raise PackweightError(f"it is stored as {type}{bits or ''}, which the config does not list; repair the config")

    def _float8_block(self, layer: StoredLayer) -> Block:
        return float8_block(layer, [kind.block for kind in self._of_type("float", 8)])

    def describe(self, layer: StoredLayer) -> tuple[str, tuple[int, ...]]:
        codes = layer.fields.get("weight_packed") or layer.fields["weight"]
        is_integer, overall = codes.dtype in ("i32", "i8"), _global_scale(layer)
        if unread := layer.fields.keys() & {"weight_global_scale" if codes.dtype != "u8" else "weight_g_idx"}:
            raise PackweightError(f"it is {codes.dtype} with a {unread.pop()}, which is not supported")
        if is_integer:
            form = integers.find_form(layer, self._of_type("int"))
            return form.format, form.shape
        if "weight_packed" in layer.fields:
            self._of_type("float", 4)
            return "nvfp4" if overall else "mxfp4", float4_shape(layer, "weight_packed", overall)
        if "weight_g_idx" in layer.fields:
            raise PackweightError(f"it is {codes.dtype} with a weight_g_idx, which is not supported")
        self._float8_block(layer)
        return "fp8", codes.shape

    def read(self, layer: StoredLayer) -> "PackedTensor":
        from packweight.formats.planar import FLOAT_TYPES
        from packweight.tensor import PackedTensor

        format, _ = self.describe(layer)
        if format not in ("fp8", "nvfp4", "mxfp4"):
            matrix = integers.read_matrix(layer, integers.find_form(layer, self._of_type("int")))
            return PackedTensor([matrix], dtype=FLOAT_TYPES[matrix.layout.scales])
        if "weight_zero_point" in layer.fields and layer.fields["weight_zero_point"].read().float().any():
            raise PackweightError(f"it is {format} with zero points, which is not supported")
        if format == "fp8":
            return read_float8(layer, self._float8_block(layer))
        return read_float4(layer, "weight_packed", _global_scale(layer), divides=True)

    @classmethod
    def holds(cls, layouts: Collection[Layout]) -> bool:
        return bool(set.intersection(*map(_kinds_of, layouts)))

    def obstacle(self, name: str, weight: "PackedTensor", biased: bool) -> str | None:
        return None if weight.dim() == 2 else "it is not one matrix"

    def write(self, name: str, weight: "PackedTensor") -> dict[str, "Tensor"]:
        from packweight.formats import float8
        from packweight.tensor.parts import join_rows

        matrix, *others = join_rows(weight.parts)
        if others or matrix.shape != weight.shape:
            raise PackweightError(f"{self.title} stores matrices of one layout, and this is none; use nf4, or skip it")
        kinds = _kinds_of(matrix.layout)
        self._written = kinds & (self._written or kinds)
        if not self._written:
            raise PackweightError(f"a {self.title} folder is written with one format and group size; give them alike")
        if matrix.layout.format != "fp8":
            return {name + suffix: tensor for suffix, tensor in integers.stored_fields(matrix).items()}
        return dict(zip((name, f"{name}_scale"), float8.to_stored(matrix), strict=True))

    def write_extended(self, name: str, weight: "PackedTensor") -> dict[str, "Tensor"]:
        return self.write(name, weight)

    @staticmethod
    def write_dense(tensor: "Tensor", dtype: "torch.dtype") -> "Tensor":
        """transformers computes in the stored dtypes, whatever the config says."""
        return tensor.to(dtype)

    def config_entries(self, dense_layers: list[str]) -> dict[str, Any]:
        ignored = [f"re:{layer}" if layer.startswith("^") else layer for layer in dense_layers]
        return {"quantization_config": settings_of(min(self._written), ignored)}


def _global_scale(layer: StoredLayer) -> str | None:
    is_nvfp4 = "weight_global_scale" in layer.fields or layer.field("weight_scale").dtype == "f8_e4m3"
    return "weight_global_scale" if is_nvfp4 else None


def _kinds_of(layout: Layout) -> set[Kind]:
    """The ways to declare it. Runtimes load no order of inputs and no partial groups, and FP8's blocks are lost."""
    step = layout.scale_step
    if layout.format not in CompressedTensors.formats or layout.ordered or layout.columns % (step or 1):
        return set()
    if layout.format == "fp8":
        return set() if step else {Kind("float", 8, ROW)}
    return {
        Kind("int", int(layout.codes[-1]), (1, size), not layout.zero_points) for size in (step, step or layout.columns)
    }
