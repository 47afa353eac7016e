"""An importance matrix of llama.cpp's, as the `importance` of an inventory's weights."""

import math
import warnings
from pathlib import Path

from torch import Tensor

from packweight.checkpoints.gguf.importance import read_importance
from packweight.errors import PackweightError
from packweight.quantizer.inventory import Inventory


def read_imatrix(path: Path, inventory: Inventory) -> tuple[dict[str, Tensor], dict[str, str | int]]:
    """Each weight's importance, and the keys by which a GGUF file says that it had them."""
    entries, importance = read_importance(path), {}
    for name, weight in inventory.weights.items():
        # Gate and up read the same inputs, so either entry serves a weight that joins them.
        values = next((entries[each] for each in weight.file_names or weight.names if each in entries), None)
        if values is None:
            continue
        columns = weight.shape[-1]
        if values.numel() not in (columns, math.prod(weight.shape[:-2]) * columns):
            raise PackweightError(
                f"{name!r} has shape {list(weight.shape)}, but {path} has {values.numel()} values for it, "
                "and so belongs to another model"
            )
        values = values.reshape(-1, columns)
        importance[name] = values if weight.order is None else values[:, weight.order.argsort()]
    wanted = [name for name, weight in inventory.weights.items() if not weight.is_end]
    missing = [name for name in wanted if name not in importance]
    if len(missing) == len(wanted):
        raise PackweightError(f"{path} names no weight of this model; give an importance matrix that was made for it")
    if missing:
        warnings.warn(
            f"{path} lacks {len(missing)} of {len(wanted)} weights, such as {missing[0]}; they get no importance",
            stacklevel=2,
        )
    return importance, {"quantize.imatrix.file": path.name, "quantize.imatrix.entries_count": len(entries)}
