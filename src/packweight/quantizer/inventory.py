"""A model's weights that can be packed, each with what a plan asks about it. It holds no values."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from packweight.architectures import comfy
from packweight.architectures.matrices import EMBEDDING, HEAD, LATENT_KEYS, LAYER_EMBEDDING, is_matrix
from packweight.formats.format import Format
from packweight.models.experts import takes_every_token
from packweight.models.folder.limits import kept_dense
from packweight.quantizer.layers import inner_model, is_transposed, matrix_kinds, owner
from packweight.tensor import PackedTensor

Shapes = Mapping[str, tuple[int, ...]]

# Matched against GGUF, transformers and diffusers names alike. The first match decides.
_ROLES = {
    "lookup": r"(^|\.)(wpe|position_embd|token_types|embed_positions|(position|token_type)_embeddings?"
    r"|relative_attention_bias|attn_rel_b)\.weight$",
    "router": r"(ffn_gate_inp(_shexp)?|router(\.layer)?|(mlp|moe)\.gate|shared_expert_gate)\.weight$",
    "value": r"(attn_v|attn_qkv|attn_kv_b|v_proj|qkv_proj|kv_b_proj|c_attn|query_key_value|to_v|qkv|attn\.v)\.weight$",
    "key": r"(attn_k|k_proj)\.weight$",
    "query": r"(attn_q|q_proj)\.weight$",
    "attention_output": r"(attn_output|o_proj|attn\.c_proj|attn\.out_proj|attention\.dense)\.weight$",
    "down": r"ffn_down|down_proj|(mlp\.c_proj|dense_4h_to_h|output_linear|\.w2|net\.2|ffn\.2|mlp\.2)\.weight$",
    "gate_up": r"ffn_gate|ffn_up|gate_proj|up_proj|(c_fc|dense_h_to_4h|input_linear|\.w1|\.w3)\.weight$",
}
_END_ROLES = {"embedding": "embedding", "head": "head", "classifier": "head"}
# Without a model, only its name says that a matrix is a table or a router and not a linear layer.
_NOT_LINEAR = re.compile(r"(embed(ding)?s?|embed_\w+|embd|embedding_table|wte|wpe|shared|bias|norm|\.gate)\.weight$")


@dataclass(frozen=True, eq=False)
class Weight:
    """A tensor seen as a matrix [out, in], or as a stack of them."""

    names: tuple[str, ...]  # several if it is tied
    kind: str  # linear, experts, convolution, embedding, table (any other lookup), head or classifier
    tensor_shape: tuple[int, ...]
    shape: tuple[int, ...]
    role: str  # what the mixes know it as
    file_names: tuple[str, ...] = ()  # llama.cpp's, if it has a name for the weight
    transposed: bool = False
    # Where a GGUF file moves the columns, blocks must follow it: the input of each column, and the way back.
    order: Tensor | None = None
    restore_order: Callable[[Tensor], Tensor] | None = None

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def layer(self) -> int:
        return _layer(self.file_names[0] if self.file_names else self.name)

    @property
    def is_end(self) -> bool:
        return self.role in ("embedding", "head")

    def as_matrix(self, tensor: Tensor) -> Tensor:
        return tensor.mT if self.transposed else tensor if tensor.shape == self.shape else tensor.reshape(self.shape)

    def as_tensor(self, matrix: PackedTensor) -> PackedTensor:
        return PackedTensor(matrix.parts, self.tensor_shape, matrix.dtype, transposed=self.transposed)


@dataclass(frozen=True)
class Inventory:
    weights: dict[str, Weight]
    layers: int = 1
    heads_per_kv: int = 1
    experts: int = 0
    in_llama_form: bool = False
    # Each weight under all its names, as a checkpoint may hold a tied one under any.
    by_name: dict[str, Weight] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "by_name", {name: each for each in self.weights.values() for name in each.names})

    def without(self, names: Collection[str]) -> "Inventory":
        return replace(self, weights={k: w for k, w in self.weights.items() if not any(n in names for n in w.names)})


def of_model(model: nn.Module, format: Format) -> Inventory:
    """Of a live module, or of one on the meta device. For GGUF, a listed architecture goes by llama.cpp's rules."""
    prefix, inner = inner_model(model)
    form = None
    if inner is not None and format.in_gguf:
        from packweight.models.gguf.form import llama_form  # plain modules need no transformers

        form = llama_form(inner)
    weights = []
    for names, kind in matrix_kinds(model):
        shape, transposed = tuple(model.get_parameter(names[0]).shape), is_transposed(owner(model, names[0])[0])
        matrix = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
        matrix = (shape[0], math.prod(shape[1:])) if kind == "convolution" else matrix
        weight = Weight(tuple(names), kind, shape, matrix, _END_ROLES.get(kind) or _role(names[0]), (), transposed)
        unwrapped = [
            name.removeprefix(prefix).replace(".base_layer.", ".") for name in names if name.startswith(prefix)
        ]
        if form and (known := next(filter(form.file_names, unwrapped), None)):
            weight = _in_llama_form(weight, form, known)
            # The file holds latent attention's keys transposed, which blocks along the model's rows cannot follow.
            is_packable = is_matrix(weight.file_names[0], matrix) and not weight.file_names[0].endswith(LATENT_KEYS)
        else:
            only_in_gguf = kind == "convolution" or takes_every_token(owner(model, names[0])[0])
            is_packable = kind != "table" and (format.in_gguf or not only_in_gguf)
        if is_packable and 0 not in shape:
            weights.append(weight)
    config: Any = getattr(model, "config", None)
    settings = config.get_text_config().to_dict() if hasattr(config, "get_text_config") else {}
    settings.setdefault("num_experts", settings.get("num_local_experts") or settings.get("n_routed_experts"))
    if form:  # as the file will state them
        settings["num_hidden_layers"] = form.config.num_hidden_layers
        settings["num_attention_heads"] = form.config.num_attention_heads
    counts = map(settings.get, ("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "num_experts"))
    return _inventory(weights, *counts, in_llama_form=form is not None).without(kept_dense(model, format.name))


def _in_llama_form(weight: Weight, form: Any, name: str) -> Weight:
    from packweight.architectures.transforms import VALUE_HEAD_COLUMNS
    from packweight.models.gguf.weights import column_order

    file_names, order = form.file_names(name), column_order(form.config, form.text_name(name), weight.shape[-1])
    role = "head" if weight.kind == "head" else _llama_role(file_names[0], form.config.tie_word_embeddings)
    restore = None if order is None else lambda packed: VALUE_HEAD_COLUMNS.read(packed, form.config)
    return replace(weight, role=role, file_names=file_names, order=order, restore_order=restore)


def of_llama_file(shapes: Shapes, keys: Mapping[str, Any]) -> Inventory:
    """Of a GGUF file of any of llama.cpp's architectures."""
    weights = [
        Weight((name,), "linear", shape, shape, _llama_role(name, HEAD not in shapes), (name,))
        for name, shape in shapes.items()
        if is_matrix(name, shape)
    ]
    names = ("block_count", "attention.head_count", "attention.head_count_kv", "expert_count")
    counts = (keys.get(f"{keys.get('general.architecture')}.{name}") for name in names)
    return _inventory(weights, *counts, in_llama_form=True)


def of_tensors(shapes: Shapes, format: Format) -> Inventory:
    """Of a diffusion model or of bare tensors, by ComfyUI's conventions in a GGUF file and by their names elsewhere."""
    family, weights = comfy.family(shapes), []
    for name, shape in shapes.items():
        if format.in_gguf:
            matrix = comfy.matrix_shape(family, name, shape)
        else:
            is_linear = len(shape) == 2 and name.endswith(".weight") and not _NOT_LINEAR.search(name)
            matrix = shape if is_linear and not comfy.needs_float32(name, shape) else None
        if matrix and not format.lossless:
            weights.append(Weight((name,), "linear", shape, matrix, _role(name), (name,)))
    return _inventory(weights, 1 + max(map(_layer, shapes), default=0))


def _inventory(weights: Iterable[Weight], *counts: Any, in_llama_form: bool = False) -> Inventory:
    """`counts` are those of the layers, the heads, the key-value heads and the experts, as far as they are known."""
    packable = {weight.name: weight for weight in weights if weight.role not in ("lookup", "router")}
    firsts = (count[0] if isinstance(count, list) and count else count for count in (*counts, 0, 0, 0))
    layers, heads, key_heads, experts, *_ = (count if isinstance(count, int) else 0 for count in firsts)
    layers = layers or 1 + max((weight.layer for weight in packable.values()), default=0)
    return Inventory(packable, layers, (heads or 1) // (key_heads or heads or 1), experts, in_llama_form)


def _llama_role(name: str, tied: bool) -> str:
    if name in (EMBEDDING, LAYER_EMBEDDING):
        return "head" if tied else "embedding"
    return "head" if name == HEAD else _role(name)


def _role(name: str) -> str:
    return next((role for role, pattern in _ROLES.items() if re.search(pattern, name)), "other")


def _layer(name: str) -> int:
    return next((int(part) for part in name.split(".") if part.isdecimal()), 0)
