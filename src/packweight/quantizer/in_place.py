"""Packing and unpacking the weights of a live model, one at a time."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from packweight.errors import PackweightError
from packweight.kernels import COMPUTE_DTYPES
from packweight.models.adapters import support_adapters
from packweight.models.experts import use_packed_experts
from packweight.models.fused import use_fused_step
from packweight.quantizer.planning import plan_model
from packweight.quantizer.recipes import recipe_name
from packweight.quantizer.weights import Patterns, Weight, assign, find_weights, parameter_slots, unknown_stacks
from packweight.tensor import PackedTensor, quantize

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(model: Model, format: str, *, skip: Patterns = None, **options: Any) -> Model:
    """Pack a model's matrices in place, and return the model.

    Routers and norms stay dense, and so do the embedding and the head where the format's ecosystem leaves them.
    `skip` adds to these: a pattern is whole parts of a parameter's name, with wildcards (`"lm_head"`, `"layers.0"`,
    `"*_proj"`), or a compiled regular expression. `options` go to the format's encoder.
    """
    format = recipe_name(format)
    weights = find_weights(model, skip)
    plan = plan_model(model, weights, format, options)
    if not plan.choices and not plan.misfits:
        raise PackweightError(f"this {type(model).__name__} has no weight that {format} packs, or skip names them all")
    for name in plan.choices:
        _check(weights[name])

    _warn(
        "these weights are already packed, and quantizing them again adds a second loss: {}. "
        "Start from the unquantized model if you have it",
        [name for name in plan.choices if _is_quantized(weights[name].parameter)],
    )
    _warn(
        f"these weights are left as they are, since their rows do not fit {format}: {{}}. nf4 takes any shape",
        [f"{name} {list(weights[name].shape)}" for name in plan.misfits],
    )
    _warn(
        f"these weights get another type, since their rows do not fit the blocks of {format}: {{}}",
        [f"{name} {list(weights[name].shape)} as {plan.choices[name].format}" for name in plan.fallbacks],
    )
    _warn(
        "these experts stay dense, since transformers' ExpertsInterface does not run them: {}. "
        "Pack them with pw.quantize, and multiply with pw.grouped_linear",
        unknown_stacks(model, skip),
    )

    with _changing(model):
        for name, choice in plan.choices.items():
            try:
                weights[name].assign(quantize(weights[name].matrix(), choice.format, **choice.options))
            except PackweightError as error:
                raise PackweightError(f"cannot quantize {name}: {error}") from error
    return model


def dequantize_model(model: Model) -> Model:
    """Decode every packed weight in place, and return the model. The weights train unless others in it are frozen."""
    groups = parameter_slots(model)
    dense = [w.requires_grad for w in model.parameters() if w.is_floating_point() and not isinstance(w, PackedTensor)]
    with _changing(model):
        for slots in groups:
            weight = getattr(slots[0].module, slots[0].attribute)
            if isinstance(weight, PackedTensor):
                assign(slots, weight.dequantize().contiguous(), requires_grad=all(dense))
    return model


@contextmanager
def _changing(model: nn.Module) -> Iterator[None]:
    """However the work ends, the model runs with the weights that it then has."""
    try:
        with torch.no_grad():
            yield
    finally:
        use_packed_experts(model)
        use_fused_step(model)
        support_adapters(model)


def _is_quantized(value: torch.Tensor) -> bool:
    """Float matrices are held packed too, at no loss."""
    return isinstance(value, PackedTensor) and not set(value.format.split("+")) <= {"f16", "bf16", "f32"}


def _check(weight: Weight) -> None:
    value = weight.parameter
    if value.is_meta:
        raise PackweightError(f"cannot quantize {weight.name}: it has no values. Load the model without offloading")
    if value.dtype not in COMPUTE_DTYPES:
        raise PackweightError(
            f"cannot quantize {weight.name}: it is {value.dtype}. Load the model in float32, float16 or bfloat16"
        )
    # The extremes show any NaN or infinity, with no mask of the weight's size.
    if not isinstance(value, PackedTensor) and not torch.stack(value.detach().aminmax()).isfinite().all():
        raise PackweightError(f"cannot quantize {weight.name}: it holds NaN or infinity. Repair it, or name it in skip")


def _warn(message: str, names: list[str], shown: int = 3) -> None:
    if names:
        more = f" and {len(names) - shown} more" if len(names) > shown else ""
        warnings.warn(message.format(", ".join(names[:shown]) + more), stacklevel=3)
