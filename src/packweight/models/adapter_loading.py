"""Puts a saved LoRA on a model, which stays the stock class."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from packweight.checkpoints.adapter import locate_adapter
from packweight.checkpoints.source import Source, is_gguf
from packweight.errors import PackweightError
from packweight.models.lora.gguf_file import read_gguf_lora
from packweight.models.lora.layers import add_layers, import_peft, lora_layers
from packweight.models.lora.peft_folder import FittedFolder, fit_folder
from packweight.models.origin import vocabulary_size
from packweight.models.placer import assign, find_places
from packweight.models.training import thaw
from packweight.tensor import PackedTensor


def load_adapter(model: Any, source: Source, **hub: Any) -> None:
    """Adds a LoRA to a transformers model, frozen and in eval mode. One that does not fit changes nothing.

    Args:
        model: The base model. It is resized if the adapter has another vocabulary.
        source: A folder that peft saved or its adapter_model.safetensors, a GGUF LoRA, or a Hub id of either.
        hub: The Hub's options, such as `revision` and `token`.
    """
    file = locate_adapter(source, **hub)
    if lora_layers(model):
        raise PackweightError(f"the model has an adapter already; load it afresh to put {source} on it")
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="peft")  # they are about training and merging
        if is_gguf(file):
            changes = read_gguf_lora(file, config).changes
            add_layers(model, {name: change.low_rank for name, change in changes.items() if change.low_rank})
        else:
            _add_folder(model, fit_folder(file, config))
    model.eval()


def _add_folder(model: Any, fitted: FittedFolder) -> None:
    peft, size = import_peft(), vocabulary_size(fitted.resized.config)
    if size != vocabulary_size(model.config):
        thaw(model)
        nn.Module.requires_grad_(model, False)  # so that resizing unpacks only the tables
        model.resize_token_embeddings(size, mean_resizing=False)  # the adapter has each new row
    _replace_values(model, fitted.base_values)
    peft.set_peft_model_state_dict(peft.PeftModel(model, fitted.config), fitted.state)
    for layer in model.modules():  # or peft would copy a dense table for each token
        trains_rows = isinstance(layer, peft.tuners.trainable_tokens.TrainableTokensLayer)
        if trains_rows and not isinstance(layer.base_layer.weight, PackedTensor):
            layer.merge()


def _replace_values(model: nn.Module, values: Mapping[str, Tensor]) -> None:
    """Writing into a packed weight would round the values, so it gives way to a dense one unless it has them."""
    places = find_places(model)
    for name, value in values.items():
        old = places[name].tensor
        new = value.to(old.device, old.dtype, copy=True)
        if not isinstance(old, PackedTensor):
            old.data.copy_(new)
        elif model.get_parameter(name) is old and not torch.equal(old.dequantize(), new):
            tied = [other for other, place in places.items() if place.tensor is old]
            assign(model, dict.fromkeys(tied, nn.Parameter(new, requires_grad=False)))
