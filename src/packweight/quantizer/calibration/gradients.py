"""What an error in each layer's output costs, for all layers at once.

With labels that the model draws itself, the square of the loss's gradient g is the Fisher information, so a small error
e in a layer's output adds (g . e)^2 / 2 to the KL divergence.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from packweight.errors import PackweightError
from packweight.quantizer.calibration.observing import Product, observing
from packweight.quantizer.calibration.samples import draw
from packweight.quantizer.calibration.store import Store
from packweight.quantizer.encoding import dense
from packweight.quantizer.inventory import Weight
from packweight.quantizer.progress import Report


class Probe(NamedTuple):
    """If the rows of a weight, scaled to unit length, have errors E, then KL = sum(costs * mean((inputs @ E.T)^2))."""

    inputs: Tensor  # [n, in]
    costs: Tensor  # [n]
    experts: Tensor  # [n]


def gather_probes(model: Any, weights: Mapping[str, Weight], windows: Tensor, store: Store, report: Report) -> None:
    """Leaves the store's "probes": for each weight, the keys of the pieces of its probe."""
    keys: dict[str, list[str]] = {}

    @functools.cache
    def squared_norms(name: str) -> Tensor:
        matrix = weights[name].as_matrix(dense(model.get_parameter(name).detach()))
        return torch.linalg.vector_norm(matrix, dim=-1, dtype=torch.float32).square().view(-1, matrix.shape[-2])

    def record(product: Product, key: str, gradient: Tensor) -> None:
        name, squares = product.weight.name, gradient.flatten(0, -2).float().square()
        counts = squares.new_tensor([len(squares)], dtype=torch.long) if product.counts is None else product.counts
        experts = torch.repeat_interleave(counts)
        costs = squares.mul_(squared_norms(name)[experts]).sum(dim=1) / (2 * windows.numel())
        if not costs.isfinite().all():
            raise PackweightError(f"the gradients of {name} are not finite; calibrate in float32 or bfloat16")
        store[key] = product.inputs.flatten(0, -2).to("cpu", torch.bfloat16), costs.cpu(), experts.cpu()

    def observe(product: Product) -> None:
        if product.outputs.requires_grad and product.inputs.numel():
            name = product.weight.name
            found.setdefault(name, []).append(key := f"probe.{number}.{len(found[name])}.{name}")
            # Holding the outputs in their own hook would keep the whole graph alive.
            inputs = product.inputs.detach()
            product.outputs.register_hook(
                functools.partial(record, Product(product.weight, inputs, inputs, product.counts), key)
            )

    for number, window in enumerate(windows):
        report("measuring sensitivities", number, len(windows))
        if (index := f"probes.{number}") not in store:
            found: dict[str, list[str]] = {}
            with observing(model, weights, observe):
                _backward(model, window, torch.Generator().manual_seed(number))
            store[index] = {name: [key for key in pieces if key in store] for name, pieces in found.items()}
        for name, pieces in store[index].items():
            keys.setdefault(name, []).extend(pieces)
    store["probes"] = {name: pieces for name, pieces in keys.items() if pieces}


def _backward(model: Any, window: Tensor, generator: torch.Generator) -> None:
    """Gradients flow to the embeddings, and no parameter's `grad` is touched."""
    leaves: list[Tensor] = []

    def make_leaf(_: Any, __: Any, embeddings: Tensor) -> Tensor:
        leaves.append(embeddings.detach().requires_grad_())
        return leaves[-1].clone()

    with torch.enable_grad(), model.get_input_embeddings().register_forward_hook(make_leaf):
        logits = model(window[None].to(model.device), use_cache=False).logits[0].float()
        labels = draw(logits, generator)[:, 0].to(logits.device)
        torch.autograd.grad(F.cross_entropy(logits, labels, reduction="sum"), leaves, allow_unused=True)
