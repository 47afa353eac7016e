"""Reads a checkpoint as it is stored, without building a model."""

import copy
from collections import OrderedDict
from typing import TYPE_CHECKING, Any, Unpack

from packweight.checkpoints.folder import FolderCheckpoint
from packweight.checkpoints.gguf import GGUFCheckpoint
from packweight.checkpoints.source import HubOptions, Source, open_checkpoint

if TYPE_CHECKING:
    from torch import Tensor


def load(source: Source, **hub: Unpack[HubOptions]) -> dict[str, "Tensor"]:
    """Every tensor under its stored name. Quantized ones are PackedTensors; writing to any never changes the file.

    Args:
        source: A GGUF file, a folder, a Hub id, or one with a tag, such as "owner/repo:Q4_K_M".
        hub: The Hub's options.

    Example:
        >>> weight = pw.load("model.gguf")["blk.0.ffn_up.weight"]
    """
    from packweight.formats.host import on_cpu  # read_metadata needs no torch

    checkpoint = open_checkpoint(source, **hub)
    with on_cpu():
        # Like a module's state_dict, it can carry an attribute and still pass through a weights_only load.
        state: Any = OrderedDict((name, checkpoint.read(name)) for name in checkpoint.tensors)
    if isinstance(checkpoint, GGUFCheckpoint):
        state.gguf_keys = checkpoint.keys_to_save()
    # torch.save empties its file before it reads the tensors. Unlike cloning each, this keeps tied ones tied.
    return copy.deepcopy(state) if isinstance(checkpoint, FolderCheckpoint) and checkpoint.is_pickled else state


def read_metadata(source: Source, **hub: Unpack[HubOptions]) -> dict[str, Any]:
    """What the headers say, as plain Python values:

    - `"metadata"`: the keys of a GGUF file, or a folder's config.json with its quantization config
    - `"tensors"`: for each name that `load` would give, `{"format": "q4_k", "shape": (out, in), "nbytes": ...}`

    Args:
        source: A checkpoint, as for `load`.
        hub: The Hub's options.

    Example:
        >>> architecture = pw.read_metadata("model.gguf")["metadata"]["general.architecture"]
    """
    checkpoint = open_checkpoint(source, **hub)
    tensors = {name: dict(vars(info)) for name, info in checkpoint.tensors.items()}
    return {"metadata": checkpoint.metadata, "tensors": tensors}
