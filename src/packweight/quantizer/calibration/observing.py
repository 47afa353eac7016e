"""Shows each product of a model's linear layers and experts to a function, whatever the architecture."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from packweight.models.experts import observing_experts
from packweight.models.fused import fused_step
from packweight.models.grouped import GroupedLinear
from packweight.quantizer.inventory import Weight
from packweight.quantizer.layers import owner


class Product(NamedTuple):
    weight: Weight
    inputs: Tensor  # [..., in]; for experts, a row for each token and expert, sorted by expert
    outputs: Tensor
    counts: Tensor | None = None  # the rows of each expert
    tokens: Tensor | None = None  # the inputs without repeats, where all experts read the same kind


@contextmanager
def observing(model: nn.Module, weights: Mapping[str, Weight], observe: Callable[[Product], None]) -> Iterator[None]:
    def after_linear(weight: Weight, _: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], y: Tensor) -> None:
        observe(Product(weight, next(iter(arguments or keywords.values())), y))

    def after_grouped(weight: Weight, _: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], y: Tensor) -> None:
        given = dict(zip(("x", "m_sizes"), arguments, strict=False), **keywords)
        observe(Product(weight, given["x"], y, torch.as_tensor(given["m_sizes"])))

    def after_projection(stacks: dict[str, Weight], attribute: str, *tensors: Any) -> None:
        if attribute in stacks:
            observe(Product(stacks[attribute], *tensors))

    blocks: dict[Any, dict[str, Weight]] = {}
    with ExitStack() as stack:
        stack.enter_context(fused_step(False))
        for weight in weights.values():
            module, attribute = owner(model, weight.name)
            if (is_linear := weight.kind in ("linear", "head")) or isinstance(module, GroupedLinear):
                hook = functools.partial(after_linear if is_linear else after_grouped, weight)
                stack.enter_context(module.register_forward_hook(hook, with_kwargs=True))
            elif weight.kind == "experts":
                blocks.setdefault(module, {})[attribute] = weight
        for block, stacks in blocks.items():
            stack.enter_context(observing_experts(block, functools.partial(after_projection, stacks)))
        yield
