"""Encoding new values with the format and the options of an existing matrix."""

import itertools
import json
from dataclasses import replace

import torch
from torch import Tensor

from packweight.formats.encode import encode
from packweight.formats.exl2.groups import recover_groups, unify
from packweight.formats.higgs.encode import encode as encode_higgs
from packweight.formats.higgs.settings import Settings
from packweight.formats.matrix import PackedMatrix, stack_experts
from packweight.formats.planar import FLOAT_TYPES, join_rows


def encode_like(weight: Tensor, old: PackedMatrix) -> PackedMatrix:
    """An untiled matrix with the values of `weight`, which is finite and has the shape of `old`."""
    layout = old.layout
    if layout.codes == "mixed":
        return _encode_exl2(weight, old)
    if layout.format in ("nf4", "fp4"):
        facts = layout.origin_facts()
        options = {"blocksize": facts.get("blocksize", layout.scale_step), "nested": layout.scales == "nested"}
        new = encode(_in_scale_type(weight, layout.rounding), layout.format, **options)
        storage = {"storage": facts["storage"]} if "storage" in facts else {}
        return replace(new, layout=replace(new.layout, origin=json.dumps(new.layout.origin_facts() | storage)))
    if layout.codes == "f8_e4m3" and layout.scales != "none":
        return _encode_scaled_float8(weight)
    weight = _in_scale_type(weight, layout.scales)
    if layout.rotation:  # directly, since the 8-bit kind that mixes use has no public name
        return encode_higgs(
            weight, layout.format, p=Settings.of(layout).p, group_size=layout.scale_step, hadamard_size=layout.rotation
        )
    return encode(weight, layout.format)


def _in_scale_type(weight: Tensor, name: str) -> Tensor:
    """Encoders take the type of their scales, and of their rounding, from the weight."""
    dtype = FLOAT_TYPES.get(name, weight.dtype)
    limit = torch.finfo(dtype).max
    return weight if dtype == weight.dtype else weight.to(dtype).clamp_(-limit, limit)


def _encode_scaled_float8(weight: Tensor) -> PackedMatrix:
    """Each matrix fills the type's range again. Without its scale, most weights would be subnormal or zero."""
    limit = torch.finfo(torch.float8_e4m3fn).max
    scales = (weight.abs().amax((-2, -1), keepdim=True) / limit).clamp_(min=torch.finfo(torch.float32).tiny)
    plain = encode((weight / scales).clamp_(-limit, limit), "f8_e4m3")
    layout = replace(plain.layout, scales="f32")
    return PackedMatrix(layout, join_rows(layout, [scales.repeat_interleave(weight.shape[-2], dim=-2)], plain.rows))


def _encode_exl2(weight: Tensor, old: PackedMatrix) -> PackedMatrix:
    if weight.dim() == 2:
        return encode(weight, "exl2", recipe=_exl2_recipe(old))
    return stack_experts(unify([_encode_exl2(expert, old.expert(index)) for index, expert in enumerate(weight)]))


def _exl2_recipe(old: PackedMatrix) -> list[tuple[int, float, int]]:
    recipe = []
    for bits, run in itertools.groupby(recover_groups(old)[0], key=lambda group: group.bits):
        sizes = [group.size for group in run]
        # A recipe's shares are rounded up to whole groups, so each errs a little on the low side.
        recipe.append((bits, sum(sizes) / old.layout.columns * (1 - 1e-9), sizes[0]))
    return recipe
