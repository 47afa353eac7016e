"""Stands in for a decoder's forward method, and decides at each call which path serves it."""

import functools
import inspect
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from packweight.errors import PackweightError
from packweight.kernels.backends import backend_for
from packweight.kernels.precision import is_exact
from packweight.models.fused.families import FAMILIES
from packweight.models.fused.watch import Watch

_enabled = ContextVar("packweight_fused", default=True)
_OUTPUT_FLAGS = ("output_attentions", "output_hidden_states", "output_router_logits")


@contextmanager
def fused_step(enabled: bool) -> Iterator[None]:
    """Within the block, on this thread, False runs every model on its ordinary modules."""
    if not isinstance(enabled, bool):
        raise PackweightError(f"fused_step takes True or False, not {enabled!r}")
    token = _enabled.set(enabled)
    try:
        yield
    finally:
        _enabled.reset(token)


def execution_path(model: nn.Module) -> str:
    """How the model would generate here and now: "fused step (...)", or "modules (...)" with the reason."""
    forwards = (vars(module).get("forward") for module in model.modules())
    forward = next((each for each in forwards if isinstance(each, FusedForward)), None)
    obstacle = (_setting_obstacle() or forward.prepare()[0]) if forward else "the model has no fused step"
    return f"modules ({obstacle})" if obstacle else f"fused step ({backend_for('cpu').path()})"


def use_fused_step(model: nn.Module) -> None:
    """Call this when a model has gained packed weights. Other architectures are left alone."""
    for module in model.modules():
        family = getattr(getattr(module, "config", None), "model_type", None)
        stock = type(module).__module__.startswith("transformers.models.") and "forward" not in vars(module)
        if stock and family in FAMILIES and {"embed_tokens", "layers", "norm", "rotary_emb"} == module._modules.keys():
            vars(module)["forward"] = FusedForward(module)


def _setting_obstacle() -> str | None:
    if not _enabled.get():
        return "the fused step is switched off"
    if is_exact():
        return "the precision is exact"
    return None if backend_for("cpu").__name__.endswith(".cpu") else "the C++ kernels are not in use"


def _is_observed() -> bool:
    """Whether something needs to see each operation."""
    return (
        torch.is_grad_enabled()
        or torch._C._is_any_autocast_enabled()
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
    )


@functools.cache
def _parameters(decoder_class: type[nn.Module]) -> tuple[str, ...]:
    return tuple(inspect.signature(decoder_class.forward).parameters)[1:-1]


class FusedForward:
    def __init__(self, decoder: nn.Module) -> None:
        self._decoder = weakref.ref(decoder)  # no cycle, so that dropping the model frees it at once
        self._class: Any = type(decoder)
        # The watch over what was described, and the stack or the reason why there is none.
        self._described: tuple[Watch, Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedForward, (self._decoder(),)

    @property
    def __wrapped__(self) -> Any:
        """The stock method, for whoever inspects the signature."""
        return self._class.forward.__get__(self._decoder())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        decoder: Any = self._decoder()
        if not torch.compiler.is_compiling() and not _is_observed() and not _setting_obstacle():
            obstacle, stack, _weights_in_use = self.prepare()
            arguments = dict(zip(_parameters(self._class), args, strict=False), **kwargs)
            if not obstacle and (result := _run(decoder, stack, arguments)) is not None:
                return result
        return self._class.forward(decoder, *args, **kwargs)

    def prepare(self) -> tuple[str | None, Any, Any]:
        """Why the model cannot be served, or else its stack and the weights that it reads."""
        decoder: Any = self._decoder()
        if decoder.training:
            return "the model is in training mode", None, None
        if not getattr(getattr(decoder.norm, "weight", None), "is_cpu", True):
            return "the weights are not on the CPU", None, None
        if decoder.config._attn_implementation not in ("sdpa", "eager"):
            return f"its attention is {decoder.config._attn_implementation}", None, None
        watch, stack = self._described or (None, None)
        weights = watch.unchanged((decoder.layers, decoder.norm), decoder.config) if watch else None
        if watch is None or weights is None:
            watch, stack = self._described = self._describe(decoder)
            weights = watch.unchanged((decoder.layers, decoder.norm), decoder.config)
        obstacle = stack if isinstance(stack, str) else "a module has a hook" if watch.has_hooks else None
        return obstacle, stack, weights

    def _describe(self, decoder: Any) -> tuple[Watch, Any]:
        from packweight.kernels.decoder_stack import UnsupportedError
        from packweight.models.fused.describe import describe

        this = weakref.ref(self)

        def forget(_: Any) -> None:
            if forward := this():
                forward._described = None

        watch = Watch((decoder.layers, decoder.norm), decoder.config, forget)
        try:
            return watch, describe(decoder)
        except UnsupportedError as error:
            return watch, str(error)


def _run(decoder: Any, stack: Any, arguments: dict[str, Any]) -> Any:
    """What the stock method would return, or None, with nothing changed, if the call is one for it to serve."""
    from packweight.models.fused.step import run

    cache_name = "cache" if "cache" in _parameters(decoder.__class__) else "past_key_values"
    caches = [cache for name in ("cache", "past_key_values") if (cache := arguments.pop(name, None)) is not None]
    given = {name: value for name, value in arguments.items() if value is not None}
    wants_more = any(given.pop(flag, getattr(decoder.config, flag, False)) for flag in _OUTPUT_FLAGS)
    ids, embeddings, mask, positions = (
        given.pop(name, None) for name in ("input_ids", "inputs_embeds", "attention_mask", "position_ids")
    )
    use_cache = given.pop("use_cache", decoder.config.use_cache)
    plain = all(type(each) is Tensor and each.is_cpu for each in (ids, embeddings, mask, positions) if each is not None)
    if wants_more or not given.pop("return_dict", decoder.config.return_dict) or given or not plain or len(caches) > 1:
        return None
    return run(decoder, stack, ids, embeddings, mask, positions, caches[0] if caches else None, use_cache, cache_name)
