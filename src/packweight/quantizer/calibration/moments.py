"""The second moments of every layer's inputs. Only one layer's are in memory at a time."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from packweight import upstream
from packweight.errors import PackweightError
from packweight.formats.feedback import Moments
from packweight.quantizer.calibration.observing import Product, observing
from packweight.quantizer.calibration.store import Store
from packweight.quantizer.inventory import Weight
from packweight.quantizer.progress import Report

_BATCH_TOKENS = 4096
# Inputs are correlated within spans no wider than half the number of samples: more is noise, and costs time and disk.
_SPANS = (4096, 2048, 1024, 512)
_STRIPE = 256
# A few tokens have inputs a thousand times the usual size. At full weight, they would hide all the others.
_LARGEST_NORM = 16
# The diagonal grows by this many times the span over the samples. Held-out text prefers that to a quarter of it.
_SHRINKAGE = 1.0

# For each input: `spans`, a list of [groups, n, n], where a group is one expert or everything; `samples` [groups];
# and for importance matrices, unclipped `squares` [experts or 1, in] and their `counts`.
Entry = dict[str, Any]


def gather_moments(model: Any, weights: Mapping[str, Weight], windows: Tensor, store: Store, report: Report) -> None:
    """Leaves the store's "moments": the key of each weight's entry. Weights that share an input share an entry."""
    batches = windows.split(max(1, _BATCH_TOKENS // windows.shape[1]))
    layers = sum(weight.kind in ("linear", "experts") for weight in weights.values())
    owners: dict[str, str] = {}  # the first weight that read the same input
    keys: dict[str, str] = {}
    done = 0
    if "progress" in store:
        done, owners, keys = store["progress"]
    last: tuple[Tensor, int, str] | None = None

    def observe(product: Product) -> None:
        nonlocal last
        name, inputs = product.weight.name, product.inputs
        visited.add(name)
        report("measuring inputs", number * layers + len(visited), len(batches) * layers)
        shared = last[2] if last and last[0] is inputs and last[1] == upstream.write_count(inputs) else name
        owner = owners.setdefault(name, shared)
        last = inputs, upstream.write_count(inputs), owner
        if owner == name and inputs.numel():
            # Each batch writes a new entry, so that one which is interrupted can be done again.
            entry = _updated(store[keys[name]] if name in keys else None, product, len(windows) / len(batch))
            keys[name] = f"moments.{number}.{name}"
            store[keys[name]] = entry

    for number, batch in list(enumerate(batches))[done:]:
        visited: set[str] = set()
        before = set(keys.values())
        with observing(model, weights, observe):
            model(batch.to(model.device), use_cache=False, **_last_logits_only(model))
        store["progress"] = number + 1, owners, keys
        for key in before - set(keys.values()):
            store.discard(key + ".pt")
    store["moments"] = {name: keys[owner] for name, owner in owners.items() if owner in keys}


def _last_logits_only(model: Any) -> dict[str, int]:
    return {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}


def _updated(entry: Entry | None, product: Product, batches: float) -> Entry:
    inputs = product.inputs.flatten(0, -2).float()
    by_expert = [inputs] if product.counts is None else inputs.split(product.counts.tolist())
    groups = by_expert if product.tokens is None else [product.tokens.float()]
    squares = torch.stack([rows.square().sum(dim=0) for rows in by_expert]).cpu()
    if not squares.isfinite().all():
        raise PackweightError(f"the inputs of {product.weight.name} are not finite; calibrate in float32 or bfloat16")
    expected = batches * sum(map(len, groups)) / len(groups)
    width = entry["spans"][0].shape[-1] if entry else next((n for n in _SPANS if n <= expected / 2), _SPANS[-1])
    ceiling = _LARGEST_NORM * inputs.norm(dim=1).median()
    clipped = [rows * (ceiling / rows.norm(dim=1, keepdim=True)).nan_to_num_(1).clamp_(max=1) for rows in groups]
    pieces = zip(*(rows.split(width, dim=1) for rows in clipped), strict=True)
    spans = [torch.stack([_gram(rows).cpu() for rows in piece]) for piece in pieces]
    sums = {
        "samples": torch.tensor(list(map(len, groups)), device="cpu"),
        "squares": squares,
        "counts": torch.tensor(list(map(len, by_expert)), device="cpu"),
    }
    if entry:
        spans = [span.add_(earlier) for span, earlier in zip(spans, entry["spans"], strict=True)]
        sums = {key: value + entry[key] for key, value in sums.items()}
    return {"spans": spans, **sums}


def _gram(x: Tensor) -> Tensor:
    """x^T x, of which only one triangle is computed."""
    result = x.new_empty(x.shape[1], x.shape[1])
    for start in range(0, x.shape[1], _STRIPE):
        stop = start + _STRIPE
        stripe = x[:, start:stop].T @ x[:, :stop]
        result[start:stop, :stop] = stripe
        result[:start, start:stop] = stripe[:, :start].T
    return result


def as_calibration(entry: Entry) -> Moments | list[Moments | None]:
    """What an encoder takes. An expert that no token chose gets none."""
    width = entry["spans"][0].shape[-1]
    groups = [
        Moments([span[group] for span in entry["spans"]], _SHRINKAGE * width / samples) if samples else None
        for group, samples in enumerate(entry["samples"].tolist())
    ]
    return groups[0] if len(groups) == 1 and groups[0] else groups
