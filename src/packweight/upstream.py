"""The private names of torch, transformers, diffusers and peft that packweight relies on.

No other file uses one, and tests/test_upstream.py checks that and each name. Where a library has a public way, use it.
"""

from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils import _pytree

# Members that our subclasses define, since the library looks for them. So they are spelled out there too.
OVERRIDDEN = (
    *("_process_model_before_weight_loading", "_process_model_after_weight_loading", "_dequantize"),
    *("_activate_lora", "_experts_implementation", "_is_param"),
)

_C: Any = torch._C
_aten = torch.ops.aten

# torch: tensor subclasses and the dispatcher.
EXTENSION_FILE = _C.__file__
TO_COPY, PIN_MEMORY, UNSAFE_VIEW = _aten._to_copy.default, _aten._pin_memory.default, _aten._unsafe_view.default
COPYING_OPERATORS = ("clone", "_to_copy", "_pin_memory", "empty_like")
ALIASING_OPERATORS = ("detach", "alias", "wait_tensor", "_wrap_tensor_autograd")
make_subclass: Callable[..., Any] = Tensor._make_subclass
make_wrapper_subclass: Callable[..., Any] = Tensor._make_wrapper_subclass
no_torch_function = _C._disabled_torch_function_impl
without_subclass_functions = _C.DisableTorchFunctionSubclass
without_autocast = _C._DisableAutocast
is_alias_of = _C._is_alias_of
is_view = Tensor._is_view
view_base: Callable[[Tensor], Tensor | None] = attrgetter("_base")
write_count: Callable[[Tensor], int] = attrgetter("_version")
schema: Callable[[Any], Any] = attrgetter("_schema")
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
dispatch_key, dispatch_key_set = _C._dispatch_key_parse, _C.DispatchKeySet
exclude_dispatch_key = _C._dispatch_tls_set_dispatch_key_excluded
is_dispatch_key_excluded = _C._dispatch_tls_is_dispatch_key_excluded

# torch: who else is looking at an operation.
is_any_autocast_enabled = _C._is_any_autocast_enabled
is_tracing = _C._is_tracing
dispatch_mode_count = _C._len_torch_dispatch_stack
are_transforms_active = _C._are_functorch_transforms_active


def is_in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def is_in_backward() -> bool:
    return _C._current_graph_task_id() >= 0


# torch: a module's own tables, which also hold the names that are set to None.
Convolution = nn.modules.conv._ConvNd
REPLICATE = "_replicate_for_data_parallel"
children_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
parameters_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
buffers_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
unsaved_buffers: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")


def forward_hook_tables(modules: Iterable[nn.Module]) -> list[dict[int, Any]]:
    tables: list[Any] = [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
    return tables + [each for module in modules for each in (module._forward_hooks, module._forward_pre_hooks)]


def is_compiled(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def uncompiled(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)


# torch.distributed
def local_tensor(tensor: Any) -> Any:
    """This rank's part of a DTensor, without the new view that `to_local` makes. Any other tensor is itself."""
    return getattr(tensor, "_local_tensor", tensor)


def set_local_tensor(tensor: Any, local: Tensor) -> None:
    tensor._local_tensor = local


def process_group(name: Any) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def wait_tensor(tensor: Tensor) -> Tensor:
    return torch.ops._c10d_functional.wait_tensor(tensor)


def fsdp_param_class() -> Any:
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

    return FSDPParam


# transformers and diffusers: what a model's class declares. Any other module declares nothing.
def _declared(name: str) -> Callable[[Any], Any]:
    return lambda model: getattr(model, name, None) or ()


ignored_if_unexpected = _declared("_keys_to_ignore_on_load_unexpected")
ignored_if_missing = _declared("_keys_to_ignore_on_load_missing")
never_saved = _declared("_keys_to_ignore_on_save")
tied_weights = _declared("_tied_weights_keys")
kept_in_float32 = _declared("_keep_in_fp32_modules")
strictly_kept_in_float32 = _declared("_keep_in_fp32_modules_strict")
unsplit_modules = _declared("_no_split_modules")
unplaced_inputs = _declared("_skip_keys_device_placement")
tensor_parallel_plan = _declared("_tp_plan")
auto_class = _declared("_auto_class")
has_own_adapters = _declared("_hf_peft_config_loaded")

# transformers: building a model, and generating.
LOOP_METHODS = ("_prefill", "_update_model_kwargs_for_generation", "_has_unfinished_sequences")
attention_implementation: Callable[[Any], str] = attrgetter("_attn_implementation")
pad_token_tensor: Callable[[Any], Tensor | None] = attrgetter("_pad_token_tensor")
is_callers_cache = _declared("_is_user_defined")


def from_config(model_class: Any, config: Any, **options: Any) -> Any:
    return model_class._from_config(config, **options)


def init_weights(model: Any, module: nn.Module) -> None:
    model._init_weights(module)


def apply_gate(experts: Any, x: Tensor) -> Tensor:
    return experts._apply_gate(x)


def apply_post_expert_norm(experts: Any, x: Tensor, ids: Tensor) -> Tensor:
    return experts._apply_post_expert_norm(x, ids)


# peft
has_swapped_features = _declared("_did_swap_in_out_features")


def embedding_scale(layer: Any) -> Any:
    """What the embedding under an adapter layer multiplies its rows with, or None."""
    return layer._get_embed_scale()


# mmgp, which is optional, so tests/hosts/test_mmgp.py checks these.
def active_mmgp_adapters(layer: Any) -> list[Any]:
    """Each is [down, up, bias, DoRA's scale, ...], with None for what it lacks."""
    adapters = getattr(layer, "_mm_lora_data", None)
    active = getattr(layer._mm_lora_model, "_loras_active_adapters", None) if adapters else None
    return [adapters[name] for name in active if name in adapters] if adapters and active else []
