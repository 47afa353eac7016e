"""Stands in for a decoder's `forward` and a model's `generate`, and decides at each call which path serves it."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from packweight import upstream
from packweight.architectures.families import FAMILIES, LACKING, MULTIMODAL
from packweight.errors import PackweightError
from packweight.kernels.precision import is_exact
from packweight.models.fused.watch import Watch
from packweight.models.stand_ins import StandIn, install

if TYPE_CHECKING:
    from packweight.engine.executor import LanguageModel

_ATTENTIONS = ("sdpa", "eager", "flash_attention_2", "flash_attention_3")
_enabled = ContextVar("packweight_fused", default=True)


@contextmanager
def fused_step(enabled: bool) -> Iterator[None]:
    """Within the block, on this thread, False runs every model on its ordinary modules.

    Args:
        enabled: Whether models may use the engine.

    Example:
        >>> with pw.fused_step(False):
        ...     ids = model.generate(torch.tensor([[1]]), max_new_tokens=4)
    """
    if not isinstance(enabled, bool):
        raise PackweightError(f"fused_step takes True or False, not {enabled!r}")
    token = _enabled.set(enabled)
    try:
        yield
    finally:
        _enabled.reset(token)


def execution_path(model: nn.Module) -> str:
    """How the model would generate here and now: "fused step (...)", or "modules (...)" with the reason.

    Args:
        model: Any module.

    Example:
        >>> path = pw.execution_path(pw.from_pretrained("model.gguf"))
    """
    if not isinstance(model, nn.Module):
        raise PackweightError(f"execution_path takes a model, not a {type(model).__name__}")
    forward = _fused_forward(model)
    if forward is None:
        types = (getattr(getattr(module, "config", None), "model_type", "") for module in model.modules())
        lacking = next(filter(None, map(LACKING.get, types)), None)
        return f"modules (the engine has no {lacking})" if lacking else "modules (the model has no fused step)"
    obstacle, step = forward.prepare()
    return f"modules ({obstacle})" if obstacle else f"fused step ({step.executor.path()})"


def language_model(model: Any, last_position: int) -> "LanguageModel":
    """The engine from tokens to logits, for a caller with a loop of its own. It may raise UnsupportedError."""
    from packweight.engine.checks import require
    from packweight.engine.executor import LanguageModel
    from packweight.models.fused.describe import describe_ends
    from packweight.models.fused.generate import check_model

    forward: Any = _fused_forward(model)
    require(forward and isinstance(vars(model).get("generate"), FusedGenerate), "the model has no fused step")
    obstacle, step = forward.prepare()
    require(not obstacle, obstacle)
    check_model(model, forward.module)
    return LanguageModel(step.executor, describe_ends(model, forward.module, last_position))


def path_on_cpu(model: nn.Module) -> str:
    """What `execution_path` would say of a model on the meta device, were it on the CPU."""
    from packweight.engine.checks import UnsupportedError, check_decoder
    from packweight.engine.devices import device_obstacle
    from packweight.models.fused.describe import describe

    forward = _fused_forward(model)
    if forward is None or (obstacle := device_obstacle(torch.device("cpu"))):
        return f"modules ({obstacle})" if forward else execution_path(model)
    try:
        check_decoder(describe(forward.module))
    except UnsupportedError as error:
        return f"modules ({error})"
    return "fused step"


def use_fused_step(model: nn.Module) -> None:
    """Call this when a model has gained packed weights. Other architectures are left alone."""
    for module in model.modules():
        if not type(module).__module__.startswith("transformers.models."):
            continue
        model_type, name = getattr(getattr(module, "config", None), "model_type", None), type(module).__name__
        if model_type in FAMILIES and {"embed_tokens", "layers"} <= upstream.children_of(module).keys():
            install(module, FusedForward)
        elif name.endswith(("ForCausalLM", "ForConditionalGeneration")) and model_type in (*FAMILIES, *MULTIMODAL):
            install(module, FusedGenerate)


def _fused_forward(model: nn.Module) -> "FusedForward | None":
    forwards = (vars(module).get("forward") for module in model.modules())
    return next((each for each in forwards if isinstance(each, FusedForward)), None)


def _is_observed() -> bool:
    """Whether something needs to see each operation."""
    return (
        torch.is_grad_enabled()
        or upstream.is_any_autocast_enabled()
        or upstream.is_tracing()
        or upstream.dispatch_mode_count() > 0
        or upstream.are_transforms_active()
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )


class FusedForward(StandIn):
    name = "forward"
    # The watch over what was described, and the step or the reason why there is none.
    _described: tuple[Watch, Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        decoder = self.module
        if not torch.compiler.is_compiling() and not _is_observed():
            obstacle, step = self.prepare()
            if not obstacle and (result := step(decoder, args, kwargs)) is not None:
                return result
        return type(decoder).forward(decoder, *args, **kwargs)

    def prepare(self) -> tuple[str | None, Any]:
        """Why the model cannot be served, or else its step."""
        from packweight.engine.devices import device_obstacle

        decoder = self.module
        if not _enabled.get():
            return "the fused step is switched off", None
        if is_exact():
            return "the precision is exact", None
        if type(decoder) is not self._class:
            return "its class has been replaced", None
        if decoder.training:
            return "the model is in training mode", None
        device = getattr(next(decoder.layers.parameters(), None), "device", torch.device("cpu"))
        if obstacle := device_obstacle(device):
            return obstacle, None
        if upstream.attention_implementation(decoder.config) not in _ATTENTIONS:
            return f"its attention is {upstream.attention_implementation(decoder.config)}", None
        described = self._described
        if described is None or not described[0].unchanged():
            described = self._described = self._describe(decoder, device)
        watch, step = described
        return step if isinstance(step, str) else "a module has a hook" if watch.has_hooks else None, step

    def _describe(self, decoder: Any, device: torch.device) -> tuple[Watch, Any]:
        from packweight.engine.checks import UnsupportedError
        from packweight.engine.devices import is_native
        from packweight.models.fused.describe import ENDS
        from packweight.models.fused.step import Step  # it imports transformers

        this = weakref.ref(self)

        def forget(_: Any) -> None:
            if forward := this():
                forward._described = None

        children = [module for name, module in decoder.named_children() if name not in ENDS]
        watch = Watch(decoder, children, forget, is_native(device))
        try:
            return watch, Step(decoder)
        except UnsupportedError as error:
            return watch, str(error)
        except AttributeError as error:
            return watch, f"its modules are not as the engine knows them: {error}"


class FusedGenerate(StandIn):
    name = "generate"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from packweight.engine.checks import UnsupportedError
        from packweight.models.fused.generate import generate

        model = self.module
        with torch.no_grad():
            usable = not torch.compiler.is_compiling() and not _is_observed()
            forward = _fused_forward(model) if usable else None
            obstacle, step = forward.prepare() if forward else (True, None)
            if forward and step and not obstacle:
                with suppress(UnsupportedError):
                    return generate(model, forward.module, step.executor, args, kwargs)
        return type(model).generate(model, *args, **kwargs)
