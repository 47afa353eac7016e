"""Stands in for a decoder's forward method, and decides at each call which path serves it."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from packweight.errors import PackweightError
from packweight.kernels.backends import backend_for
from packweight.kernels.precision import is_exact
from packweight.models.fused.families import FAMILIES
from packweight.models.fused.watch import Watch

_enabled = ContextVar("packweight_fused", default=True)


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
    if not isinstance(model, nn.Module):
        raise PackweightError(f"execution_path takes a model, not a {type(model).__name__}")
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
            forward = FusedForward(module)
            vars(module).update(forward=forward, _replicate_for_data_parallel=forward.replicate)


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


class FusedForward:
    def __init__(self, decoder: nn.Module) -> None:
        self._decoder = weakref.ref(decoder)  # no cycle, so that dropping the model frees it at once
        self._class: Any = type(decoder)
        # The watch over what was described, and the step or the reason why there is none.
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
            obstacle, step, _weights_in_use = self.prepare()
            if not obstacle and (result := step(decoder, args, kwargs)) is not None:
                return result
        return self._class.forward(decoder, *args, **kwargs)

    def replicate(self) -> nn.Module:
        """nn.DataParallel copies a module's attributes, and this one would run the original in the replica's place."""
        replica = self._class._replicate_for_data_parallel(self._decoder())
        del replica._replicate_for_data_parallel
        if vars(replica).get("forward") is self:
            del replica.forward
        return replica

    def prepare(self) -> tuple[str | None, Any, Any]:
        """Why the model cannot be served, or else its step and the weights that it reads."""
        decoder: Any = self._decoder()
        if decoder.training:
            return "the model is in training mode", None, None
        if not getattr(getattr(decoder.norm, "weight", None), "is_cpu", True):
            return "the weights are not on the CPU", None, None
        if decoder.config._attn_implementation not in ("sdpa", "eager"):
            return f"its attention is {decoder.config._attn_implementation}", None, None
        watch, step = self._described or (None, None)
        weights = watch.unchanged((decoder.layers, decoder.norm), decoder.config) if watch else None
        if watch is None or weights is None:
            watch, step = self._described = self._describe(decoder)
            weights = watch.unchanged((decoder.layers, decoder.norm), decoder.config)
        obstacle = step if isinstance(step, str) else "a module has a hook" if watch.has_hooks else None
        return obstacle, step, weights

    def _describe(self, decoder: Any) -> tuple[Watch, Any]:
        from packweight.kernels.decoder_stack import UnsupportedError
        from packweight.models.fused.step import Step  # it imports transformers

        this = weakref.ref(self)

        def forget(_: Any) -> None:
            if forward := this():
                forward._described = None

        watch = Watch((decoder.layers, decoder.norm), decoder.config, forget)
        try:
            return watch, Step(decoder)
        except UnsupportedError as error:
            return watch, str(error)
