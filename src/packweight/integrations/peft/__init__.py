"""peft: a wrapper around a packed weight becomes an instance of a subclass of ours. Its classes stay as they are.

peft takes custom layers only from the user's config, and stock `get_peft_model` has to work. So torch's hook for new
submodules tells us of each wrapper, from when the first model is packed. peft is never imported in vain.
"""

import functools
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from packweight.errors import PackweightError
from packweight.models.parameters import is_packed_share


def support_adapters(model: nn.Module) -> None:
    if _holds_packed_weights(model):
        _watch_for_wrappers()
    for module in model.modules():
        _extend_if_peft(module, "", module)


def _holds_packed_weights(module: nn.Module) -> bool:
    return any(map(is_packed_share, module.parameters()))


@functools.cache
def _watch_for_wrappers() -> None:
    register_module_module_registration_hook(_extend_if_peft)


def _extend_if_peft(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    # A resized head is dense, in a model that is packed.
    if type(child).__name__ == "TrainableTokensWrapper" and _holds_packed_weights(parent):
        _extend(child)
    if not type(parent).__module__.startswith("peft.") or child is None:
        return
    if hasattr(child, "split_style"):
        raise PackweightError(
            "a layer that tp_plan has split takes no adapter; train with FSDP2 or DDP, or merge the adapter and save "
            "the model first"
        )
    if _holds_packed_weights(child):
        _extend(parent)


def _extend(wrapper: Any) -> None:
    from packweight.integrations.peft.layers import packed_class

    wrapper.__class__ = packed_class(wrapper.__class__)
