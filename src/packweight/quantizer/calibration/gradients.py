"""One window's pass through the model and back: what each layer reads, and what an error in its output costs.

With labels that the model draws itself, the square of the loss's gradient g is the Fisher information, so a small error
e in a layer's output adds (g . e)^2 / 2 to the KL divergence.
"""

import functools
from collections.abc import Mapping
from typing import Any, TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor

from packweight import upstream
from packweight.errors import PackweightError
from packweight.quantizer.calibration.observing import Product, observing
from packweight.quantizer.calibration.samples import draw
from packweight.quantizer.inventory import Weight

# Within an attention head, a few outputs matter far more than the rest, which can make up for their errors. Other
# layers' outputs are nearly independent.
_HEAD_ROLES, _HEAD_SPAN = ("query", "key", "value"), 128
_LARGEST_NORM = 4  # times the median, so that a few tokens do not hide how the others' outputs are related
_KEPT_PREDICTIONS = 512


class Gradient(TypedDict):
    name: str  # of the weight
    squares: Tensor  # [rows]: the squared norm of the gradient of each row's output
    outputs: Tensor  # [experts or 1, spans, n, n]: the squares along the diagonal of the outputs' second moments


class Importance(TypedDict):
    """As in llama.cpp's importance matrices."""

    squares: Tensor  # [experts or 1, in]
    counts: Tensor  # [experts or 1]


class Input(TypedDict):
    """What one or more weights read. The rows of experts are sorted by expert."""

    values: Tensor  # [rows, in], or each token once if `is_common`
    is_common: bool  # to all experts
    counts: Tensor  # [experts or 1]: their rows
    importance: Importance
    gradients: list[Gradient]


class Predictions(TypedDict):
    ids: Tensor  # [tokens, n]: the likeliest next tokens
    logs: Tensor  # their log-probabilities


class Window(TypedDict):
    predictions: Predictions
    inputs: list[Input]
    ids: Tensor
    lookups: Tensor  # for each token, what a unit of squared error in its row of the embedding costs


def observe_window(model: Any, weights: Mapping[str, Weight], ids: Tensor, seed: int, is_asked_for: bool) -> Window:
    """Only a window that the user asked for counts for the importance. No parameter's `grad` is touched."""
    inputs: list[Input] = []
    last: tuple[Tensor, int] | None = None
    looked_up: list[Tensor] = []

    def observe(product: Product) -> None:
        nonlocal last
        if not (product.outputs.requires_grad and product.inputs.numel()):
            return
        if not (last and last[0] is product.inputs and last[1] == upstream.write_count(product.inputs)):
            inputs.append(_input(product, is_asked_for))
        last = product.inputs, upstream.write_count(product.inputs)
        norms = torch.linalg.vector_norm(product.inputs.detach().flatten(0, -2), dim=1, dtype=torch.float32)
        product.outputs.register_hook(functools.partial(_record, inputs[-1], product.weight, norms))

    def make_leaf(_: Any, __: Any, embeddings: Tensor) -> Tensor:
        looked_up.append(embeddings.detach().requires_grad_())
        return looked_up[-1].clone()

    embedding, ids = model.get_input_embeddings(), ids.to(model.device)
    with torch.enable_grad(), observing(model, weights, observe), embedding.register_forward_hook(make_leaf):
        logits = model(ids[None], use_cache=False).logits[0].float()
        labels = draw(logits, torch.Generator().manual_seed(seed))[:, 0].to(logits.device)
        loss = F.cross_entropy(logits, labels, reduction="sum")
        gradients = torch.autograd.grad(loss, looked_up, materialize_grads=True)
    # Some models scale the rows within the module.
    rows = F.embedding(ids.to(embedding.weight.device), embedding.weight).float().norm(dim=1).cpu()
    gains = (looked_up[0].detach().float().norm(dim=-1).flatten().cpu() / rows).nan_to_num(1, 1)
    lookups = gradients[0].float().square().mean(dim=-1).flatten().cpu() * gains.square()
    logs, likeliest = logits.detach().log_softmax(dim=-1).topk(min(_KEPT_PREDICTIONS, logits.shape[1]))
    predictions = Predictions(ids=likeliest.int().cpu(), logs=logs.cpu())
    reached = [each for each in inputs if each["gradients"]]
    return Window(predictions=predictions, inputs=reached, ids=ids.cpu(), lookups=lookups)


def _input(product: Product, is_asked_for: bool) -> Input:
    rows = product.inputs.detach().flatten(0, -2)
    counts = torch.tensor([len(rows)], device="cpu") if product.counts is None else product.counts.cpu()
    squares = torch.stack([own.float().square().sum(dim=0) for own in rows.split(counts.tolist())]).cpu()
    if not squares.isfinite().all():
        raise PackweightError(f"the inputs of {product.weight.name} are not finite; calibrate in float32 or bfloat16")
    values = (rows if product.tokens is None else product.tokens.detach()).to("cpu", torch.bfloat16, copy=True)
    importance = Importance(squares=squares * is_asked_for, counts=counts * is_asked_for)
    is_common = product.tokens is not None
    return Input(values=values, is_common=is_common, counts=counts, importance=importance, gradients=[])


def _record(input: Input, weight: Weight, input_norms: Tensor, gradient: Tensor) -> None:
    gradient = gradient.flatten(0, -2).float()
    norms = gradient.norm(dim=1)
    if not norms.isfinite().all():
        raise PackweightError(f"the gradients of {weight.name} are not finite; calibrate in float32 or bfloat16")
    gradient = gradient * (input_norms * clipping(norms * input_norms, _LARGEST_NORM))[:, None]
    if weight.role in _HEAD_ROLES and weight.kind == "linear":
        spans = F.pad(gradient, (0, -gradient.shape[1] % _HEAD_SPAN)).unflatten(1, (-1, _HEAD_SPAN)).transpose(0, 1)
        outputs = (spans.mT @ spans)[None]
    else:
        by_expert = gradient.square_().split(input["counts"].tolist())
        outputs = torch.stack([own.sum(dim=0) for own in by_expert])[..., None, None]
    input["gradients"].append(Gradient(name=weight.name, squares=norms.square().cpu(), outputs=outputs.cpu()))


def clipping(sizes: Tensor, largest: float) -> Tensor:
    """The factors that bring sizes down to `largest` times the median of those that are not zero."""
    return (largest * sizes[sizes > 0].nanmedian() / sizes).nan_to_num(1).clamp(max=1)
