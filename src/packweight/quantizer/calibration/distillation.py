"""Tunes what the formats leave continuous, so that the quantized model predicts as the original did.

That is a gain for each row, which goes into its scales, and the norms' weights. A gain for each block, as in MLX's DWQ,
needs the weights' own gradients and does hardly better on a few thousand tokens.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from packweight.quantizer.calibration.gradients import Predictions
from packweight.quantizer.calibration.observing import Product, observing
from packweight.quantizer.calibration.store import Store
from packweight.quantizer.layers import owner
from packweight.quantizer.plan import Plan
from packweight.quantizer.progress import Report
from packweight.tensor import PackedTensor
from packweight.tensor.parts import arrange

# What can be made up for goes with the squared error, so the learning rate is this times 4^-bits. From four bits on,
# nothing is gained.
_RATE, _MOST_BITS = 0.22, 4
_BETAS, _EPSILON = (0.8, 0.95), 1e-12
_HELD_OUT = 2  # windows. Unless their loss falls, nothing is changed.

# By parameter name: how much each row of a packed weight, or each value of a norm's, is to grow.
Gains = dict[str, Tensor]


class Example(NamedTuple):
    ids: Tensor
    expected: Predictions


def is_worth_distilling(plan: Plan) -> bool:
    return 0 < plan.block_bits < _MOST_BITS


def distil(
    model: Any, plan: Plan, skipped: Collection[str], examples: list[Example], store: Store, key: str, report: Report
) -> Gains:
    """One pass over the examples. Each step is kept in the store under `key`. The model is left as it was."""
    weights = {name: weight for name, weight in plan.inventory.weights.items() if name in plan.choices}
    bits = {name: plan.choices[name].bits(weight.shape) for name, weight in weights.items() if not weight.is_end}
    weights = {name: weights[name] for name in bits if plan.choices[name].format.scales_rows}
    norms = {name: value for name, value in _norm_weights(model).items() if name not in skipped}
    shapes = {name: weight.shape[:-1] for name, weight in weights.items()} | {k: v.shape for k, v in norms.items()}
    if not shapes or len(examples) <= 2 * _HELD_OUT:
        return {}
    gains = {
        name: torch.zeros(shape, dtype=torch.float32, device=model.get_parameter(name).device, requires_grad=True)
        for name, shape in shapes.items()
    }
    rates = [_RATE * 4 ** -bits.get(name, plan.block_bits) for name in gains]
    optimizer = torch.optim.Adam([{"params": gain} for gain in gains.values()], betas=_BETAS, eps=_EPSILON)

    def scale_rows(product: Product) -> None:
        gain, y = gains[product.weight.name], product.outputs
        bias = getattr(owner(model, product.weight.name)[0], "bias", None) if product.counts is None else None
        gain = gain if product.counts is None else gain.repeat_interleave(product.counts.to(gain.device), dim=0)
        y.add_((y.clone() if bias is None else y - bias) * gain.to(y.dtype))

    @contextmanager
    def tuned() -> Iterator[dict[str, Tensor]]:
        with observing(model, weights, scale_rows), _replaced(model, norms, gains) as parameters:
            yield parameters

    def held_out_loss() -> float:
        with tuned():
            return sum(float(_loss(model, example)) for example in held_out)

    order = torch.randperm(len(examples), generator=torch.Generator().manual_seed(0), device="cpu").tolist()
    held_out, fitted = [examples[i] for i in order[:_HELD_OUT]], [examples[i] for i in order[_HELD_OUT:]]
    state: dict[str, Any] = store.remember(key, lambda: {"step": 0, "before": held_out_loss()})
    if state["step"]:
        optimizer.load_state_dict(state["optimizer"])
        for name, gain in gains.items():
            gain.copy_(state["gains"][name])
    for step, example in list(enumerate(fitted))[state["step"] :]:
        report("distilling", step, len(fitted))
        with tuned() as parameters, torch.enable_grad():
            leaves = [parameters.get(name, gain) for name, gain in gains.items()]
            found = torch.autograd.grad(_loss(model, example), leaves, materialize_grads=True)
        for (name, gain), gradient, group, rate in zip(
            gains.items(), found, optimizer.param_groups, rates, strict=True
        ):
            gain.grad = gradient.float() * norms[name].float() if name in norms else gradient
            group["lr"] = rate * min((step + 1) / 2, 1) * (1 - step / len(fitted))
        optimizer.step()
        values = {name: gain.detach().cpu() for name, gain in gains.items()}
        store[key] = state = state | {"step": step + 1, "gains": values, "optimizer": optimizer.state_dict()}
    return {name: 1 + gain for name, gain in state["gains"].items()} if held_out_loss() < state["before"] else {}


def with_gains(name: str, tensor: Tensor, plan: Plan, gains: Gains, widen: bool = False) -> Tensor:
    """A norm's weight keeps its dtype unless `widen`."""
    if weight := plan.weight(name):
        if weight.name not in gains:
            return tensor
        assert isinstance(tensor, PackedTensor)
        (part,) = tensor.parts
        scaled = plan.choices[weight.name].format.with_gains(arrange(part, tiled=False), gains[weight.name])
        return tensor.with_parts([arrange(scaled, part.layout.tiled)])
    if name not in gains:
        return tensor
    return (tensor.float() * gains[name].to(tensor.device)).to(torch.float32 if widen else tensor.dtype)


def _loss(model: Any, example: Example) -> Tensor:
    """The KL over the original's likeliest tokens, with all the others as one."""
    predicted = model(example.ids[None].to(model.device), use_cache=False).logits[0].float().log_softmax(dim=-1)
    ids, expected = (each.to(predicted.device) for each in (example.expected["ids"], example.expected["logs"]))
    expected, predicted = _with_rest(expected), _with_rest(predicted.gather(1, ids.long()))
    return (expected.exp() * (expected - predicted).nan_to_num(0, 0, 0)).sum(dim=1).mean()


def _with_rest(logs: Tensor) -> Tensor:
    return torch.cat([logs, (1 - logs.exp().sum(dim=1, keepdim=True)).clamp(min=1e-6).log()], dim=1)


def _norm_weights(model: nn.Module) -> dict[str, Tensor]:
    return {
        name: value
        for name, value in model.named_parameters()
        if name.endswith(".weight") and value.dim() == 1 and "Norm" in type(owner(model, name)[0]).__name__
    }


@contextmanager
def _replaced(model: nn.Module, norms: Mapping[str, Tensor], gains: Gains) -> Iterator[dict[str, Tensor]]:
    def assign(value_of: Callable[[str], Tensor]) -> dict[str, Tensor]:
        values = {name: value_of(name) for name in norms}
        for name, value in values.items():
            setattr(*owner(model, name), value)
        return values

    try:
        yield assign(lambda name: nn.Parameter((norms[name] * (1 + gains[name])).to(norms[name].dtype).detach()))
    finally:
        assign(norms.__getitem__)
