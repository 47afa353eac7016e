"""The `quantization_config`: which kinds of weights a folder has. Their tensors tell which layer is of which kind."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from packweight.checkpoints.folder.scales import ROW, WHOLE, Block
from packweight.checkpoints.folder.settings import block_setting, choice, size_setting, unsupported
from packweight.errors import PackweightError

METHOD = "compressed-tensors"
_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")


class Kind(NamedTuple):
    type: str  # "int" or "float"
    bits: int
    block: Block
    symmetric: bool = True
    is_ordered: bool = False  # its groups are not runs of neighbouring inputs


def read_kinds(settings: Mapping[str, Any]) -> set[Kind]:
    if settings.get("transform_config"):
        raise unsupported("a rotation (transform_config)")
    sparsity = settings.get("sparsity_config")
    if sparsity and (form := _object(sparsity, "sparsity_config").get("format", "dense")) != "dense":
        raise unsupported(f"sparsity ({form!r:.80})")
    kinds = set()
    for group in _object(settings.get("config_groups") or {}, "config_groups").values():
        if (weights := _object(group, "config_groups").get("weights")) is not None:
            choice(group if group.get("format") else settings, "format", _FORMATS)
            kinds.add(_kind(_object(weights, "weights")))
    return kinds


def _object(value: Any, key: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise PackweightError(f"its config cannot have {value!r:.80} in {key}; repair it")
    return value


def _kind(weights: Mapping[str, Any]) -> Kind:
    type = choice(weights, "type", ("int", "float"), "int")
    bits = choice(weights, "num_bits", (2, 3, 4, 5, 6, 8) if type == "int" else (4, 8), 8)
    size = weights.get("group_size")
    strategy = choice(weights, "strategy", _STRATEGIES, "tensor" if size is None else "group")
    if strategy == "block":
        block = block_setting("block_structure", weights.get("block_structure"))
    else:
        block = (
            WHOLE if strategy == "tensor" else ROW if strategy == "channel" else (1, size_setting("group_size", size))
        )
    symmetric = choice(weights, "symmetric", (True, False) if type == "int" else (True,), True)
    return Kind(type, bits, block, symmetric, weights.get("actorder") in ("group", "dynamic", True))


def settings_of(kind: Kind, ignored: list[str]) -> dict[str, Any]:
    """For a folder whose linear layers are all of this kind, but for those `ignored`. Activations stay as they are."""
    format = "pack-quantized" if kind.type == "int" else "float-quantized"
    weights = {
        "type": kind.type,
        "num_bits": kind.bits,
        "symmetric": kind.symmetric,
        "strategy": "channel" if kind.block == ROW else "group",
        "group_size": kind.block[1] or None,
        "dynamic": False,
    }
    group = {"targets": ["Linear"], "format": format, "weights": weights, "input_activations": None}
    return {
        "quant_method": METHOD,
        "format": format,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ignored,
    }
