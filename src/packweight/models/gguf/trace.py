"""What a config makes transformers compute, as a list of operations that can be compared with another config's.

The stock model runs on a few tokens with weights that take no memory, and its products are noted but not computed.
So a difference is found whether or not these tokens would show it, at any model size.
"""

import copy
import inspect
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode, wrap_torch_function
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.activations import ACT2CLS

from packweight.models.assemble import build_skeleton, unstored_buffers
from packweight.models.placer import assign

_IMPLEMENTATION = "packweight_trace"
_LONGEST_CONTEXT = 1 << 21
_TOKENS = 4
# A model that takes no positions needs real distances: T5's last bucket begins at 128.
_TOKENS_WITHOUT_POSITIONS = 160
# The chunks in which Mamba's scan is computed change nothing in it, and long ones take much memory.
_CHUNK_SIZES = ("chunk_size", "mamba_chunk_size")
_ROUNDING = 2e-5  # of constants that a file holds as float32, and of what is computed from them
_ACTIVATIONS = tuple({kind[0] if isinstance(kind, tuple) else kind for kind in dict.values(ACT2CLS)})
_context: ContextVar[int] = ContextVar("context")


@dataclass(frozen=True, eq=False)
class Trace:
    # For each operation its name, then its arguments: constants, and the names of weights and of earlier results.
    operations: list[list[Any]]

    def matches(self, other: "Trace") -> bool:
        return len(self.operations) == len(other.operations) and all(
            len(ours) == len(theirs) and all(map(_same, ours, theirs))
            for ours, theirs in zip(self.operations, other.operations, strict=True)
        )


def trace(config: Any, context: int) -> Trace:
    """The computation for inputs of up to `context` tokens. Raises whatever the model does."""
    context = min(context, _LONGEST_CONTEXT)
    _context.set(context)
    with torch.no_grad(), torch.device("cpu"):
        model = _weightless_model(copy.deepcopy(config))
        if "position_ids" not in inspect.signature(model.forward).parameters:
            return Trace(_record(model, _TOKENS_WITHOUT_POSITIONS, _Recorder()))
        # RoPE's frequencies may depend on the input's length. They are known by the first attention.
        short, long = (torch.linspace(0, end - 1, _TOKENS).long()[None] for end in (min(_TOKENS, context), context))
        start = _record(model, _TOKENS, _Recorder(until=_attend), position_ids=short)
        return Trace(start + _record(model, _TOKENS, _Recorder(), position_ids=long))


def _record(model: Any, tokens: int, recorder: "_Recorder", **inputs: Tensor) -> list[list[Any]]:
    ones = torch.ones(1, tokens, dtype=torch.long)
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        inputs["decoder_input_ids"] = ones
    try:
        with recorder:
            output = model(input_ids=ones, attention_mask=ones, use_cache=False, **inputs)
    except _Stop:
        return recorder.operations
    result = output.logits if "logits" in output else output.last_hidden_state
    return recorder.operations[: result.origin + 1]  # auxiliary losses come later


def _weightless_model(config: Any) -> Any:
    AttentionInterface.register(_IMPLEMENTATION, _attention)
    AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
    config.return_dict, config.output_attentions, config.output_hidden_states = True, False, False
    config.chunk_size_feed_forward = 0  # it changes only how much is computed at once
    config.update({name: _TOKENS for name in _CHUNK_SIZES if hasattr(config, name)})
    model = build_skeleton(config, attn_implementation=_IMPLEMENTATION, experts_implementation="eager").eval()
    stored = model.state_dict()
    assign(model, unstored_buffers(model, stored))
    for name, place in stored.items():
        weight: Any = nn.Parameter(torch.zeros((), dtype=place.dtype).expand(place.shape), requires_grad=False)
        weight.origin = name
        assign(model, {name: weight})
    for module in model.modules():
        if isinstance(module, _ACTIVATIONS) and not module.state_dict():
            _compare_by_value(module)
    return model


def _compare_by_value(activation: Any) -> None:
    """Several names and formulas stand for one function."""
    curve = activation(torch.linspace(-16, 16, 65, dtype=torch.float64)).float() + 1  # rounding is large beside 0
    activation.forward = lambda x: _activate(x, curve)


@wrap_torch_function(lambda x, curve: (x,))  # makes it one operation of the trace
def _activate(x: Tensor, curve: Tensor) -> Tensor:
    return torch.zeros_like(x)


@wrap_torch_function(lambda query, *others: (query,))
def _attend(query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> Tensor:
    return torch.zeros(query.shape[0], query.shape[2], query.shape[1], value.shape[3])


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    causal = options.get("is_causal", getattr(module, "is_causal", True))
    # The mask has the window, flags select outputs, and dropout is off.
    settings = [
        (name, option)
        for name, option in sorted(options.items())
        if not isinstance(option, bool | None) and name not in ("sliding_window", "dropout")
    ]
    # Llama 4 scales queries by their place in the input, which so few tokens would not show.
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        settings += [("floor_scale", module.floor_scale), ("attn_scale", module.attn_scale)]
    return _attend(query, key, value, attention_mask, causal, settings), None


def _mask(*, mask_function: Callable[..., Tensor], **options: Any) -> Tensor:
    """In place of a mask: how many keys of a full context are seen by queries from its start to its end."""
    length, first = _context.get(), torch.zeros((), dtype=torch.long)
    queries = torch.linspace(0, length - 1, options["kv_length"]).int()[:, None]
    seen = mask_function(first, first, queries, torch.arange(length, dtype=torch.int32))
    return seen.expand(len(queries), length).count_nonzero(-1).view(1, 1, 1, -1)


class _Stop(Exception):
    """The recorder has all that it was asked for."""


class _Recorder(TorchFunctionMode):
    """Notes each operation on what comes from a weight. Such a tensor has an `origin`: a name, or its operation."""

    def __init__(self, until: Callable[..., Tensor] | None = None) -> None:
        super().__init__()
        self._until = until
        self.operations: list[list[Any]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if func is self._until:
            raise _Stop
        if func is functional.dropout:
            return args[0]
        inputs = list(_leaves([args, list(kwargs.items())]))
        # RoPE is compared by its angles, since their sines magnify rounding.
        if name not in ("sin", "cos", "polar") and not any(hasattr(item, "origin") for item in inputs):
            return func(*args, **kwargs)
        shape = _product_shape(name, args)
        result = func(*args, **kwargs) if shape is None else torch.zeros(shape)
        outputs = [item for item in _leaves(args[0] if name == "__setitem__" else result) if isinstance(item, Tensor)]
        if outputs:
            # An embedding's padding row and unused rows change nothing.
            arguments = [_noted(args[0]), args[1].origin, shape] if name == "embedding" else map(_noted, inputs)
            self.operations.append([name, *arguments])
            for output in outputs:
                output.origin = len(self.operations) - 1  # type: ignore[attr-defined]
        return result


def _product_shape(name: str, args: Any) -> tuple[int, ...] | None:
    if name == "embedding":
        return (*args[0].shape, args[1].shape[1])
    if name == "linear":
        return (*args[0].shape[:-1], args[1].shape[0])
    if name in ("matmul", "__matmul__", "addmm") and args[-1].dim() == 2:
        return (*args[-2].shape[:-1], args[-1].shape[1])
    if name == "bmm":
        return (*args[0].shape[:-1], args[1].shape[-1])
    return None


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _noted(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if hasattr(value, "origin"):
        return value.origin, value.shape
    flat = value.flatten()
    return (flat[:1] if bool((flat == flat[:1]).all()) else value).clone()


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        tolerance = _ROUNDING if one.is_floating_point() else 0
        return one.shape == other.shape and torch.allclose(one.double(), other.double(), tolerance, 0, equal_nan=True)
    if isinstance(one, float | int) and isinstance(other, float | int):
        return math.isclose(one, other, rel_tol=_ROUNDING if float in (type(one), type(other)) else 0)
    return type(one) is type(other) and one == other
