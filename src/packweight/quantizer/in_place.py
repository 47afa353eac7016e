"""Packing and unpacking the weights of a live model, one at a time."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import nn

from packweight.errors import PackweightError
from packweight.formats.planar import FLOAT_TYPES
from packweight.kernels import COMPUTE_DTYPES
from packweight.models.equip import equip
from packweight.quantizer.budget import plan_within_budget
from packweight.quantizer.calibration.request import Request, choose_request
from packweight.quantizer.planning import pack, plan_model
from packweight.quantizer.recipes import BUDGETED, nearest_recipe, recipe_name
from packweight.quantizer.streaming import silent
from packweight.quantizer.weights import Patterns, Weight, assign, find_weights, parameter_slots, unknown_stacks
from packweight.tensor import PackedTensor

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(
    model: Model,
    format: str,
    *,
    skip: Patterns = None,
    calibration: Any = None,
    calibration_tokens: int | None = None,
    tokenizer: Any = None,
    seed: int = 0,
    **options: Any,
) -> Model:
    """Pack a model's matrices in place, and return the model.

    Routers and norms stay dense, and so do the embedding and the head where the format's ecosystem leaves them.
    `skip` adds to these: a pattern is whole parts of a parameter's name, with wildcards (`"lm_head"`, `"layers.0"`,
    `"*_proj"`), or a compiled regular expression. `options` go to the format's encoder.

    With `bits`, the formats "gguf", "higgs" and "exl2" choose each layer's size to fit that average.
    `calibration` is text, a text file's path, token ids, "self" for text that the model samples from `seed`, "none", or
    a dict of each layer's inputs. With `bits` it is "self" by default, and otherwise "none".
    """
    format = recipe_name(format)
    weights = find_weights(model, skip)
    if isinstance(calibration, Mapping):
        options["calibration"], request = calibration, None
    else:
        has_importance = options.get("importance") is not None
        request = choose_request(
            model, format, options.get("bits"), has_importance, calibration, calibration_tokens, seed
        )
    # A weight that cannot be packed should stop the work before the calibration, and not after it.
    plan = plan_model(model, weights, nearest_recipe(format, options.get("bits")), options)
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
        [
            f"{name} {list(weights[name].shape)} as {plan.choices[name].format}"
            for name in plan.fallbacks
            if format not in BUDGETED
        ],
    )
    _warn(
        "these experts stay dense, since transformers' ExpertsInterface does not run them: {}. "
        "Pack them with pw.quantize, and multiply with pw.grouped_linear",
        unknown_stacks(model, skip),
    )

    with _changing(model), _studying(model, request, tokenizer) as study:
        matrices = ((name, weight.matrix()) for name, weight in weights.items())
        plan = plan_within_budget(model, weights, format, options, matrices, study, silent)
        for name, choice in plan.choices.items():
            try:
                weights[name].assign(pack(weights[name].matrix(), choice, study.calibration(name) if study else None))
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


def _studying(model: nn.Module, request: Request | None, tokenizer: Any) -> AbstractContextManager[Any]:
    if request is None:
        return nullcontext()
    from packweight.quantizer.calibration.study import studying_model  # it imports transformers

    return studying_model(model, request, tokenizer)


@contextmanager
def _changing(model: nn.Module) -> Iterator[None]:
    """However the work ends, the model runs with the weights that it then has."""
    try:
        with torch.no_grad():
            yield
    finally:
        equip(model)


def _is_quantized(value: torch.Tensor) -> bool:
    """Float matrices are held packed too, at no loss."""
    return isinstance(value, PackedTensor) and not set(value.format.split("+")) <= FLOAT_TYPES.keys()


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
