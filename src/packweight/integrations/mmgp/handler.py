"""What mmgp calls while it loads a file, in that order. It passes more options than these functions need.

Layers stay the stock ones, and hold PackedTensors. mmgp builds quanto's layers for the modules that its quantization
map names, so our entries name parameters. A map that is not empty also keeps it from quantizing the model again.
"""

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from packweight.checkpoints.gguf.tensors import PLAIN_DTYPES
from packweight.checkpoints.reading import load, read_metadata
from packweight.errors import PackweightError
from packweight.integrations.adoption import adopt
from packweight.integrations.mmgp.adapters import refuse_writes
from packweight.models import placer
from packweight.tensor import PackedTensor

HANDLER_NAME = "packweight"

State = dict[str, Tensor]
QuantizationMap = dict[str, dict[str, str | None]]

# With no type named, mmgp cuts a fused weight with torch.split, which keeps it packed.
_UNPLACED = {"weights": None, "activations": "none"}


def normalize(path: str) -> str:
    return path


def get_file_metadata(path: str) -> tuple[State, dict[str, Any]]:
    """The tensors on the meta device, and the file's keys."""
    found = read_metadata(path)
    return {
        name: torch.empty(info["shape"], dtype=PLAIN_DTYPES.get(info["format"], torch.float32), device="meta")
        for name, info in found["tensors"].items()
    }, found["metadata"]


def load_state_dict(path: str, **options: Any) -> State:
    """The bytes stay in the mapped file, as those of mmgp's own files do, until it pins or moves them."""
    return load(path)


def detect(state_dict: State, **options: Any) -> dict[str, bool]:
    return {"matched": bool(_packed(state_dict))}


def convert_to_quanto(state_dict: State, **options: Any) -> dict[str, Any]:
    return {"state_dict": state_dict, "quant_map": {name: dict(_UNPLACED) for name in _packed(state_dict)}}


def apply_pre_quantization(
    model: nn.Module,
    state_dict: State,
    quantization_map: QuantizationMap,
    default_dtype: torch.dtype | None = None,
    **options: Any,
) -> tuple[QuantizationMap, list[Callable[[nn.Module], Any]]]:
    """Fits `state_dict` to the model, in place. Returns the new map, and what to call once the model is loaded."""
    if not _packed(state_dict):
        return quantization_map, []
    places = placer.find_places(model)
    _strip_prefix(state_dict, places)
    for name in places.keys() & state_dict.keys():
        place = places[name]
        tensor = placer.reshaped(state_dict[name], place)
        if problem := placer.misfit(name, tensor, place):
            raise PackweightError(f"this file is not for this {type(model).__name__}: {problem}")
        if isinstance(tensor, PackedTensor):
            # mmgp casts parameters afterwards, and lets a module keep more precision than `default_dtype`.
            is_cast_later = default_dtype is not None and isinstance(place.tensor, nn.Parameter)
            dtype = torch.float32 if is_cast_later else place.tensor.dtype
            tensor = tensor.to(dtype) if placer.is_multiplied(place) else tensor.dequantize(dtype)
        state_dict[name] = tensor
    others = {name: entry for name, entry in quantization_map.items() if entry != _UNPLACED}
    ours: QuantizationMap = {
        name: {"weights": weight.format, "activations": "none"} for name, weight in _packed(state_dict).items()
    }
    return others | ours, [refuse_writes, adopt]


def _packed(state_dict: State) -> dict[str, PackedTensor]:
    return {name: tensor for name, tensor in state_dict.items() if isinstance(tensor, PackedTensor)}


def _strip_prefix(state_dict: State, names: Collection[str]) -> None:
    """mmgp finds a prefix such as "model.diffusion_model." by itself, but too late to fit or cast the tensors.

    The one with most of the model's names wins, even if it is none, so that another model's tensor fills no gap.
    """
    starts = ((key, at) for key in state_dict for at in range(len(key)) if at == 0 or key[at - 1] == ".")
    prefixes = Counter(key[:at] for key, at in starts if key[at:] in names)
    most = max(prefixes.values(), default=0)
    if prefixes[""] == most:
        return
    best = sorted(prefix for prefix, count in prefixes.items() if count == most)
    if len(best) > 1:
        raise PackweightError(f"the model's tensors are under each of {best} in this file; choose with `modelPrefix`")
    state_dict.update({name: state_dict.pop(best[0] + name) for name in names if best[0] + name in state_dict})
