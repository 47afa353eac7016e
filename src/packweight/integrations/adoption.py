"""Tells the libraries around a model what it has become."""

from collections import Counter
from typing import TypeVar

from torch import nn

from packweight import upstream
from packweight.integrations import distributed
from packweight.integrations.methods import PackedFootprint, SavePretrained
from packweight.integrations.peft import support_adapters
from packweight.models.stand_ins import install
from packweight.tensor import PackedTensor

Model = TypeVar("Model", bound=nn.Module)


def adopt(model: Model) -> Model:
    """Call this whenever a model has gained or lost packed weights."""
    support_adapters(model)
    distributed.install()
    inner: set[nn.Module] = set()
    for module in model.modules():
        # A peft model's own method saves the adapters alone.
        if hasattr(type(module), "save_pretrained") and hasattr(type(module), "get_memory_footprint"):
            install(module, PackedFootprint, SavePretrained)
        if hasattr(module, "save_config") and hasattr(module, "hf_quantizer") and not _sizes(module):
            from packweight.integrations.diffusers import forget_quantizer

            forget_quantizer(module)
        if hasattr(type(module), "base_model_prefix"):
            from packweight.integrations.transformers.models import adopt_model  # plain modules need no transformers

            adopt_model(module, None if module in inner else _sizes(module))
            inner.update(module.modules())
    return model


def _sizes(model: nn.Module) -> Counter[tuple[str, int]]:
    """How many values there are of each format and rounded number of bits."""
    sizes: Counter[tuple[str, int]] = Counter()
    for parameter in model.parameters():
        weight = upstream.local_tensor(parameter)
        if isinstance(weight, PackedTensor) and weight.numel():
            sizes[weight.parts[0].layout.format, round(8 * weight.nbytes / weight.numel())] += weight.numel()
    return sizes
