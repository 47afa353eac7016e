"""The HIGGS folders that transformers writes with FLUTE, and our extension for the layers that FLUTE cannot hold.

The extension is `quantization_config.packweight = {"version": 1, "layers": {name: settings}}`. Such a layer P has
`P.weight` (uint8 codes in bit planes, see formats/planar.py), `P.scales` and `P.grid` (float32, empty at 8 bits).
"""

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import TYPE_CHECKING, Any

from packweight.checkpoints.folder import own
from packweight.checkpoints.folder.base import Scheme, StoredLayer
from packweight.checkpoints.folder.files import StoredTensor
from packweight.checkpoints.folder.linear import linear_matrix
from packweight.errors import PackweightError
from packweight.formats.higgs import flute
from packweight.formats.higgs.settings import Settings
from packweight.formats.layout import Layout

if TYPE_CHECKING:
    from torch import Tensor

    from packweight.tensor import PackedTensor

EXTENSION_VERSION = 1
_DEFAULT_TUNING = {"M": 1, "num_sms": 108, "device": "cuda:0"}
_REPAIR = "restore the checkpoint's config.json"


class HiggsScheme(Scheme):
    name, title, formats = "higgs", "HIGGS", ("higgs2", "higgs3", "higgs4", "higgs8")
    methods, is_out_by_in = ("higgs",), True
    packed_layers = ("Linear",)
    marker = "tables2"
    fields = ("weight", "scales", "tables", "tables2", "num_sms_packed")

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self._written: Settings | None = None  # a file has one set, which its first FLUTE layer fixes
        self._tunings: dict[str, Any] = {}
        self._extended: dict[str, Any] = {}

    def claim(self, key: str, stored: Mapping[str, StoredTensor]) -> StoredLayer | None:
        if not key.endswith(".grid") or "packweight" not in self.settings:
            return super().claim(key, stored)
        stem = key.removesuffix("grid")
        if stem + "scales" not in stored:
            return None
        fields = {field: stored[stem + field] for field in ("weight", "scales", "grid") if stem + field in stored}
        return StoredLayer(stem[:-1] if stem[:-1] in self._extension_layers() else stem + "weight", fields)

    def describe(self, layer: StoredLayer) -> tuple[str, tuple[int, ...]]:
        if "grid" in layer.fields:
            layout, shape = self._describe_extended(layer)
            return layout.format, shape
        settings = self._stored_settings()
        bits = settings.bits
        words, columns = layer.field("weight", ["i16"], [None, None]).shape
        outputs, multiple = 16 * words // bits, flute.output_multiple(bits, self._tile_height(layer))
        if not (words and columns) or 16 * words % (bits * multiple) or columns % settings.hadamard_size:
            raise PackweightError(
                f"its weight of shape {[words, columns]} is not whole tiles of {multiple} outputs at {bits} bits and "
                f"whole rotations of {settings.hadamard_size} inputs; {_REPAIR}"
            )
        scales = layer.field("scales", ["f16", "bf16"], [outputs, columns // settings.group_size])
        layer.field("tables2", ["f16", scales.dtype], [2**bits, 2**bits, 2])
        return f"higgs{bits}", (outputs, columns)

    def padding(self, layer: StoredLayer) -> tuple[int, int]:
        return 1, 1 if "grid" in layer.fields else self._stored_settings().hadamard_size

    def read(self, layer: StoredLayer) -> "PackedTensor":
        from packweight.formats.higgs.matrix import assemble
        from packweight.formats.higgs.stored import from_stored
        from packweight.tensor import PackedTensor

        fields = {name: field.read() for name, field in layer.fields.items()}
        dtype = fields["scales"].dtype
        if "grid" in fields:
            layout, shape = self._describe_extended(layer)
            matrix = assemble(layout, fields["weight"], fields["scales"], fields["grid"])
            return PackedTensor([matrix], shape, dtype)
        tuning = self._tuning(layer)
        origin: dict[str, Any] = {
            "tuning": {key: tuning[key] for key in (*_DEFAULT_TUNING, "template_id") if key in tuning}
        }
        if "num_sms_packed" in fields:
            sms = int(layer.field("num_sms_packed", ["i32"], []).read())
            origin = {"tuning": {"num_sms": sms, **origin["tuning"]}, "num_sms_packed": sms}
        return PackedTensor(
            [from_stored(fields, self._stored_settings(), self._tile_height(layer), origin)], dtype=dtype
        )

    def obstacle(self, name: str, weight: "PackedTensor", biased: bool) -> str | None:
        matrix = linear_matrix(weight)
        if matrix is None or not name.endswith(".weight"):
            return "FLUTE holds only the matrices of linear layers"
        layout, settings = matrix.layout, Settings.of(matrix.layout)
        if settings.bits == 8:
            return "FLUTE has no 8-bit kernel"
        multiple = flute.output_multiple(
            settings.bits, flute.tile_height(settings.bits, _tuning_of(layout)["template_id"])
        )
        if len(matrix.rows) % multiple:
            return f"FLUTE needs a multiple of {multiple} outputs"
        if "tuning" not in layout.origin_fields():  # a layer that was loaded is saved as it came
            if biased:
                return "transformers ignores the bias of a HIGGS layer"
            if layout.columns != layout.stored_columns:
                return "transformers cannot load padded inputs"
            if ".experts." in name:
                return "transformers keeps experts out of HIGGS"
        file = self._written or _flute_settings(layout)
        if settings[:3] != file[:3] or layout.scale_step % file.group_size:
            return f"a FLUTE checkpoint has one setting for all layers, here {file}"
        return None

    def write(self, name: str, weight: "PackedTensor") -> dict[str, "Tensor"]:
        import torch

        from packweight.formats.higgs.stored import to_stored

        if reason := self.obstacle(name, weight, biased=False):
            raise PackweightError(f"{reason}; save it dense, or with extended=True")
        matrix, prefix = linear_matrix(weight), name.removesuffix(".weight")
        assert matrix is not None
        self._written = settings = self._written or _flute_settings(matrix.layout)
        tuning, origin = _tuning_of(matrix.layout), matrix.layout.origin_fields()
        fields = to_stored(matrix, settings, flute.tile_height(settings.bits, tuning["template_id"]))
        if "num_sms_packed" in origin:
            fields["num_sms_packed"] = torch.tensor(origin["num_sms_packed"], dtype=torch.int32, device="cpu")
        self._tunings[prefix] = tuning | {
            "N": len(matrix.rows),
            "K": matrix.layout.stored_columns,
            "num_bits": settings.bits,
            "group_size": settings.group_size,
            "dtype": str(fields["scales"].dtype),
        }
        return {f"{prefix}.{field}": tensor for field, tensor in fields.items()}

    def write_extended(self, name: str, weight: "PackedTensor") -> dict[str, "Tensor"]:
        from packweight.formats.higgs.matrix import scales_of, table_of
        from packweight.tensor.parts import join_rows

        matrix, *others = join_rows([replace(part, layout=replace(part.layout, origin="{}")) for part in weight.parts])
        if others:
            raise PackweightError("its rows differ in bits, grid or sizes; quantize it as a whole, or save each part")
        layout, prefix = matrix.layout, name.removesuffix(".weight")
        self._extended[name] = Settings.of(layout)._asdict() | {"columns": layout.columns, "shape": list(weight.shape)}
        fields = {
            "weight": matrix.rows[..., layout.header_bytes :],
            "scales": scales_of(matrix),
            "grid": table_of(matrix),
        }
        return {f"{prefix}.{field}": tensor for field, tensor in fields.items()}

    def config_entries(self, dense_layers: list[str]) -> dict[str, Any]:
        # A list replaces transformers' default, so it must name the head even where that is tied and not stored.
        head = [] if "lm_head" in self._tunings or "lm_head.weight" in self._extended else ["lm_head"]
        settings: dict[str, Any] = {
            "quant_method": "higgs",
            **(self._written or Settings())._asdict(),
            "modules_to_not_convert": list(dict.fromkeys([*dense_layers, *head])),
            "tune_metadata": self._tunings,
        }
        if self._extended:
            settings["packweight"] = {"version": EXTENSION_VERSION, "layers": self._extended}
        elif self._tunings and self.config.get("dtype") in ("float32", "float64"):  # FLUTE runs only 16-bit models
            dtype = next(iter(self._tunings.values()))["dtype"]
            return {"quantization_config": settings, "dtype": dtype.removeprefix("torch.")}
        return {"quantization_config": settings}

    def _stored_settings(self) -> Settings:
        if self.settings.get("quant_method") not in ("higgs", own.METHOD):
            raise PackweightError(f"a HIGGS layer needs the quantization_config that it was saved with; {_REPAIR}")
        return Settings.parse(self.settings, flute.BITS)

    def _tuning(self, layer: StoredLayer) -> Mapping[str, Any]:
        """Empty for transformers 4.48, which recorded none."""
        tunings = self.settings.get("tune_metadata")
        if tunings is None or (not tunings and "num_sms_packed" in layer.fields):
            return {}
        tuning = tunings.get(layer.prefix) if isinstance(tunings, Mapping) else None
        if not isinstance(tuning, Mapping) or "template_id" not in tuning:
            raise PackweightError(f"tune_metadata gives no template_id for it, which fixes its layout; {_REPAIR}")
        return tuning

    def _tile_height(self, layer: StoredLayer) -> int:
        bits = self._stored_settings().bits
        return flute.tile_height(bits, self._tuning(layer).get("template_id", flute.DEFAULT_TEMPLATES[bits]))

    def _extension_layers(self) -> Mapping[str, Any]:
        extension = self.settings.get("packweight")
        layers = extension.get("layers") if isinstance(extension, Mapping) else None
        return layers if isinstance(layers, Mapping) else {}

    def _describe_extended(self, layer: StoredLayer) -> tuple[Layout, tuple[int, ...]]:
        extension = self.settings["packweight"]
        version = extension.get("version") if isinstance(extension, Mapping) else None
        if version != EXTENSION_VERSION:
            raise PackweightError(f"it is in version {version!r} of packweight's HIGGS extension; upgrade packweight")
        entry = self._extension_layers().get(layer.name)
        entry = entry if isinstance(entry, Mapping) else {}
        shape = entry.get("shape")
        if not isinstance(shape, list) or not all(type(n) is int and n > 0 for n in (*shape, entry.get("columns"))):
            raise PackweightError(f"the HIGGS extension does not give its sizes; {_REPAIR}")
        scales, settings = layer.field("scales", ["f16", "bf16"]), Settings.parse(entry, (*flute.BITS, 8))
        layout, rows = settings.layout(entry["columns"], scales.dtype), scales.shape[:-1]
        if len(rows) not in (1, 2) or prod(shape) != prod(rows) * layout.columns:
            raise PackweightError(f"its scales of shape {list(scales.shape)} do not fit the shape {shape}; {_REPAIR}")
        layer.field("scales", shape=[*rows, layout.scale_count])
        layer.field("weight", ["u8"], [*rows, layout.row_bytes - layout.header_bytes])
        layer.field("grid", ["f32"], [*rows[:-1], layout.shared_words])
        return layout, tuple(shape)


def _flute_settings(layout: Layout) -> Settings:
    settings = Settings.of(layout)
    return settings._replace(
        group_size=layout.origin_fields().get("group_size", min(layout.scale_step, flute.MAX_GROUP))
    )


def _tuning_of(layout: Layout) -> dict[str, Any]:
    default = {**_DEFAULT_TUNING, "template_id": flute.DEFAULT_TEMPLATES[Settings.of(layout).bits]}
    return default | layout.origin_fields().get("tuning", {})
