"""Plans and packs the parameters of a stored transformers model as they stream by."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from packweight.errors import PackweightError
from packweight.models.assemble import build_skeleton
from packweight.quantizer import ranks
from packweight.quantizer.budget import plan_within_budget
from packweight.quantizer.planning import Plan, pack
from packweight.quantizer.sources import checked_model
from packweight.quantizer.streaming import Job, Tensors, blaming, dense
from packweight.quantizer.weights import Weight, by_slot, find_weights


def plan_checkpoint(job: Job, config: Any) -> tuple[Plan, dict[str, Weight]]:
    skeleton = build_skeleton(config)
    weights = find_weights(skeleton)
    slots = by_slot(weights)

    def matrices() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in checked_model(job.checkpoint).tensors:
            if name in slots:
                yield slots[name].name, slots[name].as_matrix(tensor)

    options = {} if job.bits is None else {"bits": job.bits}
    return plan_within_budget(skeleton, weights, job.format, options, matrices(), job.study, job.report), weights


def quantized_tensors(
    job: Job, tensors: Tensors, plan: Plan, weights: Mapping[str, Weight]
) -> Iterator[tuple[str, Tensor]]:
    """The planned weights are packed, and the other tensors pass as they are."""
    if not plan.choices:
        raise PackweightError(f"{job.checkpoint.path} has no weight that {job.format} can hold; nf4 takes any shape")
    if plan.misfits:
        warnings.warn(
            f"{len(plan.misfits)} weights, such as {plan.misfits[0]}, stay dense: their rows do not fit {job.format}",
            stacklevel=2,
        )
    slots = by_slot(weights)

    def encoded(tensor: Tensor, weight: Weight) -> Tensor:
        matrix, choice = weight.as_matrix(dense(tensor)), plan.choices[weight.name]
        return weight.as_parameter(job.study.pack(weight.name, matrix, choice) if job.study else pack(matrix, choice))

    def packed(name: str, tensor: Tensor) -> Tensor:
        weight = slots.get(name)
        if weight is None or weight.name not in plan.choices:
            return tensor
        with blaming(job.checkpoint, name):
            return ranks.share(tensor, encoded, weight)

    return ((name, packed(name, tensor)) for name, tensor in tensors)
