"""ChatGLM's layers: an int8 weight `W` and its `W_scale`. Only config.json tells 4 bits from 8."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from packweight.checkpoints.folder.base import Scheme, StoredLayer
from packweight.checkpoints.folder.files import StoredTensor
from packweight.errors import PackweightError

if TYPE_CHECKING:
    from torch import Tensor

    from packweight.tensor import PackedTensor

_SCALE_SUFFIX = "_scale"


class ChatGlm(Scheme):
    name, title, formats = "chatglm", "ChatGLM", ("int8", "int4")
    methods = ("chatglm",)
    is_out_by_in = has_one_format = True

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self._written: set[str] = set()
        self._embedding_written = False

    def claim(self, key: str, stored: Mapping[str, StoredTensor]) -> StoredLayer | None:
        weight, scale = stored[key], stored.get(key + _SCALE_SUFFIX)
        if weight.dtype != "i8":
            return None
        if scale:
            return StoredLayer(key, {"weight": weight, "weight_scale": scale})
        if self.config.get("quantization_bit") and key.endswith(".weight"):
            return StoredLayer(key, {"weight": weight})  # `describe` reports the missing scales
        return None

    def describe(self, layer: StoredLayer) -> tuple[str, tuple[int, ...]]:
        bits, shape = self.config.get("quantization_bit"), layer.field("weight").shape
        if type(bits) is not int or bits not in (4, 8):
            raise PackweightError(
                f"it looks like ChatGLM's int4 or int8, but quantization_bit is {bits!r}; "
                'put a config.json with "quantization_bit": 4 or 8 beside the file'
            )
        if len(shape) not in (2, 3) or 0 in shape:
            raise PackweightError(f"its shape {list(shape)} is not that of a matrix; the checkpoint is damaged")
        layer.field("weight_scale", ["f16", "bf16", "f32"], shape[:-1])
        return f"int{bits}", (*shape[:-1], shape[-1] * 8 // bits)

    def read(self, layer: StoredLayer) -> "PackedTensor":
        from packweight.formats import chatglm
        from packweight.tensor import PackedTensor

        (name, shape), scales = self.describe(layer), layer.field("weight_scale").read()
        return PackedTensor([chatglm.from_stored(name, layer.field("weight").read(), scales)], shape, scales.dtype)

    def write(self, name: str, weight: "PackedTensor") -> dict[str, "Tensor"]:
        from packweight.formats import chatglm

        self._written |= {part.layout.format for part in weight.parts}
        self._embedding_written |= name == "transformer.word_embeddings.weight"
        if len(self._written) > 1:
            raise PackweightError("a ChatGLM folder has one quantization_bit; quantize every layer to int4 or to int8")
        codes, scales = chatglm.to_stored(weight.parts)
        if weight.shape != (*scales.shape, weight.parts[0].layout.columns):
            raise PackweightError(f"ChatGLM stores matrices, not shape {list(weight.shape)}; use nf4, or skip it")
        return {name: codes, name + _SCALE_SUFFIX: scales}

    def config_entries(self, dense_layers: list[str]) -> dict[str, Any]:
        (format,) = self._written
        model_type = self.config.get("model_type", "chatglm")
        entries = {"model_type": model_type, "quantization_bit": int(format.removeprefix("int"))}
        if self._embedding_written:
            entries["quantization_embeddings"] = True
        if model_type != "chatglm":  # ChatGLM's own code reads no other model
            entries["quantization_config"] = {"quant_method": "chatglm"}
        return entries
