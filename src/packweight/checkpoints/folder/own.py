"""packweight's own layout, for weights that no other program reads from a folder: GGUF's types, and any mix.

A weight W is a JSON record under its own name, and for each of its parts the untiled bytes `W.rows.N` and the tables
`W.shared.N`. The record has the `version`, the `shape`, the `dtype`, whether it is `transposed`, and the `layouts`.
"""

import json
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from packweight.checkpoints.folder.base import Scheme, StoredLayer
from packweight.checkpoints.folder.files import StoredTensor
from packweight.errors import PackweightError
from packweight.formats.layout import Layout, parse_layout

if TYPE_CHECKING:
    from torch import Tensor

    from packweight.tensor import PackedTensor

METHOD, VERSION = "packweight", 1
# As `transformers_weights`, this makes transformers stop and show it. It only warns of a method that it does not know,
# and then takes codes for floats, or makes up the weights that it misses.
NOTICE = "None of these files. Only packweight reads this folder: install it, and `import packweight` first."
_LONGEST_RECORD = 1 << 24


class _Record(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    transposed: bool
    layouts: list[Layout]


def check_version(version: Any) -> None:
    if type(version) is not int or version != VERSION:
        raise PackweightError(
            f"it has version {version!r:.20} of packweight's layout, not {VERSION}; upgrade packweight"
        )


class OwnScheme(Scheme):
    name, title = METHOD, METHOD
    methods, holds_any_tensor = (METHOD,), True

    def check_settings(self) -> None:
        check_version(self.settings.get("version", VERSION))

    def claim(self, key: str, stored: Mapping[str, StoredTensor]) -> StoredLayer | None:
        if stored[key].dtype != "u8" or not (f"{key}.rows.0" in stored or self._is_record(stored[key])):
            return None
        fields, part = {"record": stored[key]}, 0
        while f"{key}.rows.{part}" in stored:
            names = (f"rows.{part}", f"shared.{part}")
            fields |= {name: stored[f"{key}.{name}"] for name in names if f"{key}.{name}" in stored}
            part += 1
        return StoredLayer(key, fields)

    def _is_record(self, tensor: StoredTensor) -> bool:
        """So that a record whose rows are missing is reported."""
        is_ours = self.settings.get("quant_method") == METHOD and len(tensor.shape) == 1
        return is_ours and tensor.nbytes <= _LONGEST_RECORD and bytes(tensor.raw()[:11]) == b'{"version":'

    def describe(self, layer: StoredLayer) -> tuple[str, tuple[int, ...]]:
        record = _record(layer)
        stack, values = layer.field("rows.0").shape[:-2][:1], 0
        for part, layout in enumerate(record.layouts):
            rows = layer.field(f"rows.{part}", ["u8"], [*stack, None, layout.row_bytes])
            values += math.prod(rows.shape[:-1]) * layout.columns
            if layout.shared_words:
                layer.field(f"shared.{part}", ["i32"], [*stack, layout.shared_words])
        if values < math.prod(record.shape):
            raise PackweightError(f"its rows cannot fill the shape {list(record.shape)}; the checkpoint is damaged")
        return "+".join(dict.fromkeys(layout.format for layout in record.layouts)), record.shape

    def read(self, layer: StoredLayer) -> "PackedTensor":
        import torch

        from packweight.tensor.packed import rebuild

        record, data = _record(layer), []
        for part, layout in enumerate(record.layouts):
            names = [f"rows.{part}", *([f"shared.{part}"] if layout.shared_words else [])]
            data += [layer.field(name).read() for name in names]
        layouts = "\n".join(layout.text for layout in record.layouts)
        return rebuild(data, layouts, record.shape, getattr(torch, record.dtype), record.transposed, False)

    def write(self, name: str, weight: "PackedTensor") -> dict[str, "Tensor"]:
        import torch

        record = {
            "version": VERSION,
            "shape": list(weight.shape),
            "dtype": str(weight.dtype).removeprefix("torch."),
            "transposed": weight.transposed,
            "layouts": [json.loads(part.layout.text) for part in weight.parts],
        }
        tensors = {name: torch.frombuffer(bytearray(json.dumps(record).encode()), dtype=torch.uint8)}
        for index, part in enumerate(weight.parts):
            tensors[f"{name}.rows.{index}"] = part.rows
            tensors |= {} if part.shared is None else {f"{name}.shared.{index}": part.shared}
        return tensors


def _record(layer: StoredLayer) -> _Record:
    field = layer.field("record", ["u8"], [None])
    try:
        record = json.loads(field.raw()) if field.nbytes <= _LONGEST_RECORD else None
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise PackweightError("its record is not a JSON object; the checkpoint is damaged")
    check_version(record.get("version"))
    shape, layouts = record.get("shape"), record.get("layouts")
    rules = {
        "shape": isinstance(shape, list)
        and bool(record.get("transposed")) < len(shape) <= 8
        and all(type(size) is int and size > 0 for size in shape),
        "dtype": record.get("dtype") in ("float16", "bfloat16", "float32", "float64"),
        "transposed": type(record.get("transposed")) is bool,
        "layouts": isinstance(layouts, list) and layouts,
    }
    for key, holds in rules.items():
        if not holds:
            raise PackweightError(f"its record cannot have {key}={record.get(key)!r:.80}; the checkpoint is damaged")
    parsed = [parse_layout(json.dumps(layout)) for layout in record["layouts"]]
    if any(layout.tiled or layout.spare_columns for layout in parsed):
        raise PackweightError("its record describes rows that files never hold; the checkpoint is damaged")
    return _Record(tuple(record["shape"]), record["dtype"], record["transposed"], parsed)
