"""Packing and unpacking the weights of a live model, one at a time."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from packweight.errors import PackweightError
from packweight.formats.registry import FORMATS
from packweight.kernels import COMPUTE_DTYPES
from packweight.models.equip import equip
from packweight.models.origin import origin_of
from packweight.models.placer import assign
from packweight.models.training import dense_weights_train, thaw
from packweight.quantizer import inventory
from packweight.quantizer.budget import fit_budget
from packweight.quantizer.calibration.request import Request, choose_request
from packweight.quantizer.encoding import encoded
from packweight.quantizer.layers import Patterns, matching_names, tied_groups, unknown_stacks
from packweight.quantizer.plan import Plan, make_plan, warn_of, warn_of_misfits
from packweight.quantizer.progress import silent
from packweight.quantizer.recipes import parse_recipe
from packweight.tensor import PackedTensor

Model = TypeVar("Model", bound=nn.Module)


def quantize_model(
    model: Model,
    format: str,
    *,
    skip: Patterns = None,
    calibration: Any = None,
    calibration_tokens: int | None = None,
    effort: str | None = None,
    tokenizer: Any = None,
    seed: int = 0,
    **options: Any,
) -> Model:
    recipe, skipped = parse_recipe(format, options.pop("bits", None)), matching_names(model, skip)
    if isinstance(calibration, Mapping) and effort is None:
        options["calibration"], request = calibration, None
    else:
        has_importance = options.get("importance") is not None
        request = choose_request(model, recipe, has_importance, calibration, calibration_tokens, seed, effort)
    # A weight that cannot be packed should stop the work before the calibration, and not after it.
    plan = make_plan(inventory.of_model(model, recipe.format).without(skipped), recipe, options, in_memory=True)
    if not plan.choices and not plan.misfits:
        kind = type(model).__name__
        raise PackweightError(f"this {kind} has no weight that {recipe.name} packs, or skip names them all")
    for name in plan.choices:
        _check(name, model.get_parameter(name))
    _warn(model, plan, skipped)

    def tensors(names: Mapping[str, Any] = plan.inventory.weights) -> Iterator[tuple[str, Tensor]]:
        return ((name, model.get_parameter(name).detach()) for name in names)

    origin = origin_of(model)
    with _changing(model), _calibrating(model, request, tokenizer) as calibrator:
        plan = fit_budget(plan, tensors, calibrator, silent)
        if calibrator:  # before any weight changes
            calibrator.measure()
        for name, packed in encoded(tensors(plan.choices), plan, calibrator):
            origin.quantized |= _is_quantized(packed)
            parameter = nn.Parameter(cast(PackedTensor, packed).tiled(), requires_grad=False)
            assign(model, dict.fromkeys(plan.inventory.weights[name].names, parameter))
        if calibrator and calibrator.distils(plan):
            _distil(model, plan, skipped, calibrator)
    return model


def _distil(model: nn.Module, plan: Plan, skipped: set[str], calibrator: Any) -> None:
    from packweight.quantizer.calibration.distillation import with_gains

    equip(model)
    gains = calibrator.distil(plan, lambda: model, skipped)
    for names in tied_groups(model):
        if name := next(filter(gains.__contains__, names), None):
            old = model.get_parameter(name)
            assign(
                model,
                dict.fromkeys(names, nn.Parameter(with_gains(name, old.detach(), plan, gains), old.requires_grad)),
            )


def dequantize_model(model: Model) -> Model:
    groups, trains = tied_groups(model), dense_weights_train(model)
    with _changing(model):
        for names in groups:
            weight = model.get_parameter(names[0])
            if isinstance(weight, PackedTensor):
                origin_of(model).quantized |= _is_quantized(weight)
                assign(model, dict.fromkeys(names, nn.Parameter(weight.dequantize().contiguous(), trains)))
    return model


def _calibrating(model: nn.Module, request: Request | None, tokenizer: Any) -> AbstractContextManager[Any]:
    if request is None:
        return nullcontext()
    from packweight.quantizer.calibration.calibrator import calibrating_model  # it imports transformers

    return calibrating_model(model, request, tokenizer)


@contextmanager
def _changing(model: nn.Module) -> Iterator[None]:
    """However the work ends, the model runs with the weights that it then has."""
    try:
        with torch.inference_mode(False), torch.no_grad():  # distilling goes back through the new weights
            yield
    finally:
        thaw(model)
        equip(model)


def _is_quantized(value: Tensor) -> bool:
    """Float matrices are held packed too, at no loss."""
    return isinstance(value, PackedTensor) and not all(FORMATS[name].lossless for name in value.format.split("+"))


def _check(name: str, value: Tensor) -> None:
    if value.is_meta:
        raise PackweightError(f"cannot quantize {name}: it has no values. Load the model without offloading")
    if value.dtype not in COMPUTE_DTYPES:
        raise PackweightError(
            f"cannot quantize {name}: it is {value.dtype}. Load the model in float32, float16 or bfloat16"
        )
    # The extremes show any NaN or infinity, with no mask of the weight's size.
    if not isinstance(value, PackedTensor) and not torch.stack(value.detach().aminmax()).isfinite().all():
        raise PackweightError(f"cannot quantize {name}: it holds NaN or infinity. Repair it, or name it in skip")


def _warn(model: nn.Module, plan: Plan, skipped: set[str]) -> None:
    recipe, weights = plan.recipe, plan.inventory.weights
    warn_of(
        "these weights are already packed, and quantizing them again adds a second loss: {}. "
        "Start from the unquantized model if you have it",
        [name for name in plan.choices if _is_quantized(model.get_parameter(name))],
    )
    warn_of_misfits(plan)
    warn_of(
        f"these weights get another type, since their rows do not fit the blocks of {recipe.name}: {{}}",
        [f"{name} {list(weights[name].shape)} as {plan.choices[name].format}" for name in plan.fallbacks]
        if not recipe.is_budget
        else [],
    )
    warn_of(
        "these experts stay dense, since transformers' ExpertsInterface does not run them: {}. "
        "Pack them with pw.quantize, and multiply with pw.grouped_linear",
        unknown_stacks(model, skipped),
    )
