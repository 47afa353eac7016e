"""The format and the options for each weight of a live model, and what to tell about the weights that differ."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from packweight.errors import PackweightError
from packweight.formats.blocks import FLOAT_BLOCKS
from packweight.formats.exl2.encode import MAX_INPUTS
from packweight.formats.feedback import Calibration
from packweight.formats.higgs import encode as higgs
from packweight.models.folder.limits import kept_dense
from packweight.quantizer.recipes import is_gguf, plan_formats
from packweight.quantizer.weights import Weight
from packweight.tensor import PackedTensor, quantize

EXL2_HEAD_BITS = 6.0
# Statistics belong to one weight, so for a model they are given by parameter name.
_PER_WEIGHT_OPTIONS = ("importance", "calibration")
_LARGEST_BLOCK = 256


class Choice(NamedTuple):
    format: str
    options: dict[str, Any]


def pack(matrix: Tensor, choice: Choice, calibration: Calibration = None) -> PackedTensor:
    options = choice.options if calibration is None else choice.options | {"calibration": calibration}
    if choice.format != "higgs8":
        return quantize(matrix, choice.format, **options)
    # It exists only inside mixes, so `quantize` does not offer it.
    return PackedTensor([higgs.encode(matrix, choice.format, **options)], dtype=matrix.dtype).tiled()


class Plan(NamedTuple):
    choices: dict[str, Choice]
    misfits: list[str]  # they stay dense, since the format cannot have rows of their length
    fallbacks: list[str]  # for the same reason, they get a larger type than the mix would choose


def plan_model(model: nn.Module, weights: Mapping[str, Weight], format: str, options: Mapping[str, Any]) -> Plan:
    dense = kept_dense(model, format)
    weights = {name: weight for name, weight in weights.items() if name not in dense}
    shapes = {name: w.shape for name, w in weights.items() if w.kind != "convolution" or is_gguf(format)}
    ends = {weight.kind: name for name, weight in weights.items() if weight.kind in ("embedding", "head")}
    config: Any = getattr(model, "config", None)
    facts = config.get_text_config().to_dict() if hasattr(config, "get_text_config") else {}
    roles: dict[str, Any] = {**ends, "has_importance": any(options.get(key) for key in _per_weight(options, weights))}
    formats = plan_formats(format, shapes, facts, **roles)
    ideal = plan_formats(
        format, {name: (*shape[:-1], _LARGEST_BLOCK) for name, shape in shapes.items()}, facts, **roles
    )

    choices = {name: Choice(target, options_for(name, options)) for name, target in formats.items()}
    head = ends.get("head")
    if format == "exl2" and head and len(weights[head].slots) == 1:
        choices[head] = Choice(format, options_for(head, options) | {"bits": EXL2_HEAD_BITS, "recipe": None})
    if format.startswith("higgs"):
        for name, size in higgs.common_rotation(format, {name: shapes[name] for name in choices}).items():
            choices[name].options.setdefault("hadamard_size", size)

    misfits = [name for name, choice in choices.items() if not _fits(format, choice.format, shapes[name][-1])]
    choices = {name: choice for name, choice in choices.items() if name not in misfits}
    return Plan(choices, misfits, [name for name in choices if name != head and formats[name] != ideal[name]])


def _fits(format: str, target: str, columns: int) -> bool:
    if target in FLOAT_BLOCKS:  # a mix's last resort, which saves nothing
        return target == format
    if target == "exl2":
        return columns % 16 == 0 and columns <= MAX_INPUTS
    return target != "int4" or columns % 2 == 0


def _per_weight(options: Mapping[str, Any], weights: Mapping[str, Weight]) -> list[str]:
    keys = [key for key in _PER_WEIGHT_OPTIONS if options.get(key) is not None]
    for key in keys:
        if not isinstance(options[key], Mapping) or not options[key].keys() & weights.keys():
            raise PackweightError(
                f"for a model, {key}= is a dict with parameter names as keys, like {list(weights)[:2]}"
            )
    return keys


def options_for(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    chosen = {key: value.get(name) if key in _PER_WEIGHT_OPTIONS and value else value for key, value in options.items()}
    return {key: value for key, value in chosen.items() if value is not None}
