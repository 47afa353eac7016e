"""bitsandbytes' 4-bit layers: a weight `W`, its scales and tables under `W.*`, and a JSON record of its shape."""

import json
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from packweight.checkpoints.folder.base import Scheme, StoredLayer
from packweight.checkpoints.folder.files import StoredTensor, torch_name
from packweight.errors import PackweightError
from packweight.formats.layout import NESTED_MAP_SIZE, ceil_div

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from packweight.tensor import PackedTensor

_STATE_KEY = ".quant_state.bitsandbytes__"
_FORMATS = ("nf4", "fp4")
_LONGEST_STATE = 1 << 12
_STORAGE_TYPES = ("u8", "i8", "f16", "bf16", "f32")
_FLOAT32_MAX = 3.4028234663852886e38


class Bitsandbytes(Scheme):
    name, title, formats = "bnb", "bitsandbytes", _FORMATS
    methods = ("bitsandbytes", "bitsandbytes_4bit")
    is_out_by_in = runs_in_transformers = runs_in_diffusers = True
    fields = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self._written: dict[str, Any] = {}

    def claim(self, key: str, stored: Mapping[str, StoredTensor]) -> StoredLayer | None:
        # The weight's own name is the stem, as a stack of experts has no ".weight".
        name, marked, _ = key.rpartition(_STATE_KEY)
        keys = {"quant_state": key}
        if not marked:
            name, _, field = key.rpartition(".")
            if field != "quant_map" or any(name + _STATE_KEY + format in stored for format in _FORMATS):
                return None
            keys = {}  # `describe` reports what is missing
        keys |= {"weight": name} | {field: f"{name}.{field}" for field in self.fields}
        return StoredLayer(name, {field: stored[key] for field, key in keys.items() if key in stored})

    def describe(self, layer: StoredLayer) -> tuple[str, tuple[int, ...]]:
        state = _quant_state(layer)
        count = math.prod(state["shape"])
        blocks, nested = ceil_div(count, state["blocksize"]), "nested_blocksize" in state
        found = layer.field("weight", _STORAGE_TYPES).nbytes
        if found != ceil_div(count, 2):
            raise PackweightError(
                f"shape {state['shape']} takes {ceil_div(count, 2)} bytes, not {found}; "
                "the checkpoint is damaged, or its packed bytes were cast to another dtype"
            )
        layer.field("absmax", ["u8" if nested else "f32"], [blocks])
        layer.field("quant_map", ["f32", "f16", "bf16"], [16])
        if nested:
            layer.field("nested_absmax", ["f32"], [ceil_div(blocks, state["nested_blocksize"])])
            layer.field("nested_quant_map", ["f32"], [NESTED_MAP_SIZE])
        return state["quant_type"], tuple(state["shape"])

    def read(self, layer: StoredLayer) -> "PackedTensor":
        import torch

        from packweight.formats import bnb
        from packweight.tensor import PackedTensor

        state, fields = _quant_state(layer), {name: field.read() for name, field in layer.fields.items()}
        name, shape, dtype = state["quant_type"], tuple(state["shape"]), getattr(torch, state["dtype"])
        if not torch.allclose(fields["quant_map"].float(), bnb.code_table(name), atol=1e-2):
            raise PackweightError(f"its quant_map is not the table of {name}; the checkpoint is damaged")
        nesting = None
        if "nested_blocksize" in state:
            offset = torch.tensor(float(state["nested_offset"]), dtype=torch.float32, device="cpu")
            table, factors = fields["nested_quant_map"], fields["nested_absmax"]
            nesting = bnb.Nesting(table, factors, offset, state["nested_blocksize"])
        data, storage = fields["weight"].flatten().view(torch.uint8), torch_name(fields["weight"].dtype)
        stored = bnb.Stored(name, shape, dtype, state["blocksize"], data, fields["absmax"], nesting, storage)
        return PackedTensor([bnb.from_stored(stored)], shape, dtype)

    def write(self, name: str, weight: "PackedTensor") -> dict[str, "Tensor"]:
        import torch

        from packweight.formats import bnb

        stored = bnb.to_stored(weight.parts, weight.shape)
        state = {
            "quant_type": stored.format,
            "blocksize": stored.blocksize,
            "dtype": torch_name(stored.dtype),
            "shape": stored.shape,
        }
        tensors = {
            name: stored.data.view(getattr(torch, stored.storage))[:, None],
            f"{name}.absmax": stored.absmax,
            f"{name}.quant_map": bnb.code_table(stored.format),
        }
        if nesting := stored.nesting:
            offset = nesting.offset.item()
            state |= {"nested_blocksize": nesting.blocksize, "nested_dtype": "float32", "nested_offset": offset}
            tensors |= {f"{name}.nested_absmax": nesting.factors, f"{name}.nested_quant_map": nesting.table}
        text = bytearray(json.dumps(state).encode())
        tensors[name + _STATE_KEY + stored.format] = torch.frombuffer(text, dtype=torch.uint8)
        self._written = self._written or {
            "bnb_4bit_quant_type": stored.format,
            "bnb_4bit_use_double_quant": nesting is not None,
            "bnb_4bit_compute_dtype": torch_name(weight.dtype),
            "bnb_4bit_quant_storage": stored.storage,
        }
        return tensors

    def write_extended(self, name: str, weight: "PackedTensor") -> dict[str, "Tensor"]:
        return self.write(name, weight)

    @staticmethod
    def write_dense(tensor: "Tensor", dtype: "torch.dtype") -> "Tensor":
        """transformers computes in the stored dtypes, whatever the config says."""
        return tensor.to(dtype)

    def config_entries(self, dense_layers: list[str]) -> dict[str, Any]:
        settings = {"quant_method": "bitsandbytes", "load_in_4bit": True, "load_in_8bit": False, **self._written}
        return {"quantization_config": settings | {"llm_int8_skip_modules": dense_layers}}


def _quant_state(layer: StoredLayer) -> dict[str, Any]:
    field = layer.field("quant_state", ["u8"])
    try:
        state = json.loads(field.raw()) if field.nbytes <= _LONGEST_STATE else None
    except (ValueError, RecursionError):
        state = None
    if not isinstance(state, dict):
        raise PackweightError("its quant_state is not a short JSON object; the checkpoint is damaged")
    shape, offset = state.get("shape"), state.get("nested_offset")
    rules = {
        "quant_type": state.get("quant_type") in _FORMATS and field.key.endswith(state["quant_type"]),
        "blocksize": _is_power_of_two(state.get("blocksize"), 32),
        "dtype": state.get("dtype") in ("float16", "bfloat16", "float32"),
        "shape": isinstance(shape, list) and shape and all(type(size) is int and size > 0 for size in shape),
    }
    if "nested_blocksize" in state or "nested_absmax" in layer.fields:
        rules["nested_blocksize"] = _is_power_of_two(state.get("nested_blocksize"), 1)
        rules["nested_offset"] = isinstance(offset, int | float) and abs(offset) <= _FLOAT32_MAX
    for key, holds in rules.items():
        if not holds:
            raise PackweightError(f"its quant_state cannot have {key}={state.get(key)!r}; the checkpoint is damaged")
    return state


def _is_power_of_two(value: object, smallest: int) -> bool:
    return type(value) is int and smallest <= value <= 4096 and value.bit_count() == 1
