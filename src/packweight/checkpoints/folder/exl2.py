"""ExLlamaV2's folders. A layer is five tensors, transposed, with its outputs padded to a multiple of 32."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from packweight.checkpoints.folder.base import Scheme, StoredLayer
from packweight.checkpoints.folder.linear import linear_matrix
from packweight.checkpoints.folder.padding import true_shape
from packweight.errors import PackweightError

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from packweight.tensor import PackedTensor

# The release of ExLlamaV2 whose layout is written.
_VERSION = "0.3.2"
_OUTPUT_MULTIPLE = 32
_HEAD = "lm_head"


class Exl2Scheme(Scheme):
    name, title, formats = "exl2", "EXL2", ("exl2",)
    methods, is_out_by_in = ("exl2",), True
    marker = "q_weight"
    fields = ("q_weight", "q_scale", "q_scale_max", "q_groups", "q_invperm", "q_perm")
    file_stem = "output"
    packed_layers = ("Linear", "Conv1D")
    split_layers = ("qkv_proj", "c_attn", "gate_up_proj")
    llama_names = True

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self._bits = self._weights = 0
        self._head_bits = 16

    def describe(self, layer: StoredLayer) -> tuple[str, tuple[int, ...]]:
        words, outputs = layer.field("q_weight", ["i32"], [None, None]).shape
        (groups,) = layer.field("q_scale_max", ["f16"], [None]).shape
        (columns,) = layer.field("q_invperm", ["i32", "i64"], [None]).shape
        if not (words and outputs and groups and columns) or outputs % _OUTPUT_MULTIPLE:
            raise PackweightError(
                f"EXL2 cannot have {words} words in {groups} groups for {columns} inputs and {outputs} outputs; "
                "the layer is damaged, so fetch the checkpoint again"
            )
        layer.field("q_scale", ["i32"], [groups, outputs // 8])
        layer.field("q_groups", ["i16"], [2 * groups])
        return "exl2", (outputs, columns)

    def padding(self, layer: StoredLayer) -> tuple[int, int]:
        return _OUTPUT_MULTIPLE, 1

    def read(self, layer: StoredLayer) -> "PackedTensor":
        import torch

        from packweight.formats.exl2.stored import Stored, from_stored
        from packweight.tensor import PackedTensor

        outputs, _ = true_shape(layer.prefix, self.describe(layer)[1], self.padding(layer), self.config)
        stored = Stored(*(layer.fields[field].read() for field in Stored._fields))
        return PackedTensor([from_stored(stored, outputs)], dtype=torch.float16)

    def write(self, name: str, weight: "PackedTensor") -> dict[str, "Tensor"]:
        from packweight.formats.exl2.stored import to_stored

        matrix, prefix = linear_matrix(weight), name.removesuffix(".weight")
        if matrix is None or prefix == name:
            raise PackweightError(
                "EXL2 stores one matrix for each linear layer, named `<layer>.weight`; "
                "save the model rather than its state, or add each expert or projection under its own name"
            )
        stored = to_stored(matrix)
        if prefix.rpartition(".")[2] == _HEAD:
            self._head_bits = int(stored.q_groups[::2].min())
        else:
            self._bits += 8 * sum(tensor.nbytes for tensor in stored)
            self._weights += weight.numel()
        return {f"{prefix}.{field}": tensor for field, tensor in stored._asdict().items()}

    def write_bias(self, bias: "Tensor") -> "Tensor":
        import torch.nn.functional as F

        return F.pad(bias.half(), (0, -len(bias) % _OUTPUT_MULTIPLE))

    @staticmethod
    def write_dense(tensor: "Tensor", dtype: "torch.dtype") -> "Tensor":
        """ExLlamaV2 computes in float16. A tensor that would overflow it is left as it is."""
        if not tensor.is_floating_point() or tensor.is_meta:
            return tensor
        half = tensor.half()
        return half if half.isfinite().all() else tensor

    def config_entries(self, dense_layers: list[str]) -> dict[str, Any]:
        bits = round(self._bits / max(self._weights, 1), 2)
        settings = {"quant_method": "exl2", "version": _VERSION, "bits": bits, "head_bits": self._head_bits}
        entries = {"quantization_config": settings} | _rope_keys(self.config)
        if isinstance(text := self.config.get("text_config"), Mapping):
            entries["text_config"] = {**text, **_rope_keys(text)}
        return entries


def _rope_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """ExLlamaV2 reads only the keys that preceded `rope_parameters`. transformers reads them too, and prefers them."""
    rope = config.get("rope_parameters")
    if isinstance(rope, Mapping) and config.get("model_type") == "gemma3_text":  # its sliding layers' base is built in
        rope = rope.get("full_attention")
    if not isinstance(rope, Mapping) or "rope_theta" not in rope:
        return {}
    keys = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    # It refuses `type` beside `rope_type`.
    scaling = {key: value for key, value in rope.items() if key not in (*keys, "type", "rope_type")}
    kind = rope.get("rope_type", "default")
    if kind == "longrope":
        keys["original_max_position_embeddings"] = rope["original_max_position_embeddings"]
    if kind != "default":
        keys["rope_scaling"] = scaling | {"rope_type": kind}
    elif "mrope_section" in rope and config.get("model_type") in ("qwen2_vl_text", "qwen2_5_vl_text"):
        keys["rope_scaling"] = scaling | {"type": "mrope"}
    return keys
