"""Which of a model's weights train.

A 16-bit source that computes in another dtype has its matrices packed, to spare memory and time. To its user it is no
quantized model, so a training loop would run, and change nothing but the norms. They are frozen too, so that it fails.
"""

from torch import nn

from packweight.formats.planar import FLOAT_TYPES
from packweight.tensor import PackedTensor

_MARK = "_frozen_with_packed_floats"


def freeze_if_unquantized(model: nn.Module) -> None:
    formats = {weight.format for weight in model.parameters() if isinstance(weight, PackedTensor)}
    if formats and formats <= FLOAT_TYPES.keys():
        for weight in model.parameters():
            if weight.requires_grad:
                vars(weight.requires_grad_(False))[_MARK] = True


def is_frozen_for_floats(model: nn.Module) -> bool:
    return any(_MARK in vars(weight) for weight in model.parameters())


def thaw(model: nn.Module) -> None:
    """Undoes that, unless peft has since chosen what trains."""
    has_adapters = _has_adapters(model)
    for weight in model.parameters():
        if vars(weight).pop(_MARK, False) and not has_adapters:
            weight.requires_grad_(True)


def dense_weights_train(model: nn.Module) -> bool:
    """Whether the user has frozen none of them, and so a weight that is decoded should train too."""
    dense = (each for each in model.parameters() if each.is_floating_point() and not isinstance(each, PackedTensor))
    has_adapters = _has_adapters(model)
    return all(weight.requires_grad or (_MARK in vars(weight) and not has_adapters) for weight in dense)


def _has_adapters(model: nn.Module) -> bool:
    return any(hasattr(type(module), "adapter_layer_names") for module in model.modules())
