"""The projections that some models and files hold as one matrix, joined by rows, and others hold apart."""

# Any layer on the left is any list of siblings on the right. The first list is the usual one.
_FUSED = (
    (
        ("qkv", "qkv_proj", "to_qkv", "attn_qkv", "c_attn", "in_proj"),
        ("q_proj k_proj v_proj", "q k v", "to_q to_k to_v", "attn_q attn_k attn_v", "query key value", "wq wk wv"),
    ),
    (("kv", "kv_proj", "to_kv"), ("k_proj v_proj", "k v", "to_k to_v")),
    (("to_added_qkv",), ("add_q_proj add_k_proj add_v_proj",)),
    (("gate_up", "gate_up_proj", "ffn_gate_up"), ("gate_proj up_proj", "gate up", "ffn_gate ffn_up")),
)


def projections_of(layer: str) -> list[list[str]]:
    """Each list of sibling layers that a layer of this name may be made of."""
    return next(([names.split() for names in apart] for fused, apart in _FUSED if layer in fused), [])


def pieces_of(name: str) -> list[list[str]]:
    """Each list of tensors that the weight or bias `name` may be made of, by their whole names."""
    # nn.MultiheadAttention has no layer for its `in_proj_weight`.
    path, _, field = name.replace("in_proj_", "in_proj.").rpartition(".")
    parent, dot, layer = path.rpartition(".")
    lists = projections_of(layer) if field in ("weight", "bias") else []
    return [[f"{parent}{dot}{projection}.{field}" for projection in projections] for projections in lists]
