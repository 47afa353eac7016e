"""Notices when peft wraps a packed layer, so that stock `get_peft_model` works and peft is never imported in vain."""

import functools

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from packweight.errors import PackweightError
from packweight.tensor import PackedTensor


def support_adapters(model: nn.Module) -> None:
    """Call this whenever a model has gained or lost packed weights."""
    packed = _holds_packed_weights(model)
    if packed:
        _watch_for_wrappers()
    for module in model.modules():
        _extend_if_peft(module, "", module)
        # prepare_model_for_kbit_training turns on checkpointing only for models that carry one of a few flags.
        # Of those, this is the one that nothing else in peft, transformers or accelerate acts on.
        if getattr(type(module), "supports_gradient_checkpointing", False):
            vars(module)["hqq_quantized"] = packed


def _holds_packed_weights(module: nn.Module) -> bool:
    return any(isinstance(weight, PackedTensor) for weight in module.parameters())


@functools.cache
def _watch_for_wrappers() -> None:
    register_module_module_registration_hook(_extend_if_peft)


def _extend_if_peft(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if not type(parent).__module__.startswith("peft.") or child is None:
        return
    if hasattr(child, "split_style"):
        raise PackweightError(
            "a layer that tp_plan has split takes no adapter; train with FSDP2 or DDP, or merge the adapter and save "
            "the model first"
        )
    if _holds_packed_weights(child):
        from packweight.models.peft_layers import extend

        extend(type(parent))  # type: ignore[arg-type]
