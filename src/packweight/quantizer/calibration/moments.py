"""Sums the windows into second moments of each layer's inputs and outputs. Only one layer's are in memory at a time.

Together they price any error E in a weight: the loss is tr(outputs @ E @ inputs @ E.T), as in K-FAC and YAQA (arXiv
2505.22988). A token's input counts by its gradient. That matters for the first tokens of a text, which attention uses
as sinks: their inputs can be hundreds of times the usual size, and all later tokens depend on them.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from packweight.formats.feedback import Moments
from packweight.quantizer.calibration.gradients import Input, Window, clipping, observe_window
from packweight.quantizer.calibration.samples import Text
from packweight.quantizer.calibration.shrinkage import shrunk
from packweight.quantizer.calibration.store import Store
from packweight.quantizer.inventory import Weight
from packweight.quantizer.progress import Report

_BATCH_TOKENS = 2560
# Inputs are correlated within spans, each of which needs this many samples. More is noise, and costs time and disk.
_SPANS = {4096: 16384, 2048: 2048, 1024: 1024, 512: 0}
_STRIPE = 256
# Outliers count for the usual sizes only up to this many times the median norm.
_LARGEST_NORM = 4
_LEAST_SHRINKAGE = 0.01  # of the whole diagonal, outliers included

# For each input: `spans`, a list of [groups, n, n], where a group is one expert or everything; the `clipped` diagonal
# [groups, in]; `samples` [groups]; its `importance`; and under `readers`, the `outputs` of each weight and the sum of
# its rows' `typical` squared gradients.
Entry = dict[str, Any]


def gather_moments(model: Any, weights: Mapping[str, Weight], text: Text, store: Store, report: Report) -> None:
    """Leaves the store's "moments", the key of each weight's entry. Weights that share an input share an entry.

    It also leaves "lookups", what an error in each row of the embedding costs, and each window's "predictions".
    """
    windows = text["windows"]
    batches = torch.arange(len(windows), device="cpu").split(max(1, _BATCH_TOKENS // windows.shape[1]))
    owners: dict[str, str] = {}  # the first weight that read the same input
    keys: dict[str, str] = {}
    done, lookups = 0, torch.zeros(model.get_input_embeddings().weight.shape[0], dtype=torch.float32, device="cpu")
    if "progress" in store:
        done, owners, keys, lookups = store["progress"]
    for number, batch in list(enumerate(batches))[done:]:
        by_owner: dict[str, list[Input]] = {}
        for index in batch.tolist():
            report("calibrating", index, len(windows))
            observe = functools.partial(
                observe_window, model, weights, windows[index], index, index < text["asked_for"]
            )
            window: Window = store.remember(f"window.{index}", observe)
            store[f"predictions.{index}"] = window["predictions"]
            lookups = lookups.index_add(0, window["ids"], window["lookups"])
            for input in window["inputs"]:
                names = sorted(gradient["name"] for gradient in input["gradients"])
                owner = next((owners[name] for name in names if name in owners), names[0])
                owners = dict.fromkeys(names, owner) | owners
                by_owner.setdefault(owner, []).append(input)
        for owner, inputs in by_owner.items():
            # Each batch writes a new entry, so that one which is interrupted can be taken up.
            earlier, keys[owner] = keys.get(owner), f"moments.{number}.{owner}"
            if keys[owner] not in store:
                entry = _entry(inputs, store[earlier] if earlier else None, len(windows) / len(batch), model.device)
                store[keys[owner]] = entry
            if earlier:
                store.discard(f"{earlier}.pt")
        store["progress"] = number + 1, owners, keys, lookups
        del by_owner, window
        store.discard("window.")
    store["lookups"] = lookups
    store["moments"] = {name: keys[owner] for name, owner in owners.items()}


def _entry(inputs: list[Input], earlier: Entry | None, batches: float, device: torch.device) -> Entry:
    readers = _readers(inputs)
    values = torch.cat([input["values"] for input in inputs]).to(device, torch.float32)
    if inputs[0]["is_common"]:
        groups, counts = [values], [len(values)]
    else:
        values *= torch.cat([_token_weights(input, readers) for input in inputs]).sqrt().to(device)[:, None]
        experts = torch.cat([torch.repeat_interleave(input["counts"]) for input in inputs])
        counts = torch.stack([input["counts"] for input in inputs]).sum(dim=0).tolist()
        values = values if len(counts) == 1 else values[experts.argsort(stable=True).to(device)]
        groups = list(values.split(counts))
    expected = batches * len(values) / len(groups)
    width = earlier["spans"][0].shape[-1] if earlier else max(n for n, least in _SPANS.items() if expected >= least)
    factors = clipping(values.norm(dim=1), _LARGEST_NORM).square().split(counts)
    entry = {
        "spans": [torch.stack([_gram(rows).cpu() for rows in piece.split(counts)]) for piece in values.split(width, 1)],
        "clipped": torch.stack([own @ rows.square() for own, rows in zip(factors, groups, strict=True)]).cpu(),
        "samples": torch.tensor(counts, device="cpu"),
        "importance": {
            "squares": sum(input["importance"]["squares"] for input in inputs),
            "counts": sum(input["importance"]["counts"] for input in inputs),
        },
        "readers": readers,
    }
    return _added(entry, earlier) if earlier else entry


def _readers(inputs: list[Input]) -> dict[str, dict[str, Tensor]]:
    readers, gradients = {}, [gradient for input in inputs for gradient in input["gradients"]]
    for name in dict.fromkeys(gradient["name"] for gradient in gradients):
        own = [gradient for gradient in gradients if gradient["name"] == name]
        squares = torch.cat([gradient["squares"] for gradient in own])
        readers[name] = {
            "typical": squares @ clipping(squares, _LARGEST_NORM**2),
            "rows": torch.tensor(len(squares), device="cpu"),
            "outputs": torch.stack([gradient["outputs"] for gradient in own]).sum(dim=0),
        }
    return readers


def _token_weights(input: Input, readers: dict[str, dict[str, Tensor]]) -> Tensor:
    """About 1 for a usual token. Half of it is fixed, since one draw of labels gives noisy gradients."""
    relative = [
        (gradient["squares"] * readers[gradient["name"]]["rows"] / readers[gradient["name"]]["typical"]).nan_to_num(1)
        for gradient in input["gradients"]
    ]
    return (torch.stack(relative).mean(dim=0) + 1) / 2


def _added(new: Any, earlier: Any) -> Any:
    if isinstance(new, dict):
        return earlier | {key: _added(value, earlier[key]) if key in earlier else value for key, value in new.items()}
    return list(map(_added, new, earlier)) if isinstance(new, list) else new.add_(earlier)


def _gram(x: Tensor) -> Tensor:
    """x^T x, of which only one triangle is computed."""
    result = x.new_empty(x.shape[1], x.shape[1])
    for start in range(0, x.shape[1], _STRIPE):
        stop = start + _STRIPE
        stripe = x[:, start:stop].T @ x[:, :stop]
        result[start:stop, :stop] = stripe
        result[:start, start:stop] = stripe[:, :start].T
    return result


def input_moments(entry: Entry, isotropic: float = 0.0) -> Moments | list[Moments | None]:
    """What an encoder takes, with `isotropic` added to the diagonal. An expert that no token chose gets none."""
    width = entry["spans"][0].shape[-1]

    def of(group: int, samples: int) -> Moments:
        pairs = zip(entry["spans"], entry["clipped"][group].split(width), strict=True)
        spans = [shrunk(span[group], clipped, samples, width) for span, clipped in pairs]
        for span in spans:
            span.diagonal().add_(isotropic)
        return Moments(spans, _LEAST_SHRINKAGE)

    groups = [of(group, samples) if samples else None for group, samples in enumerate(entry["samples"].tolist())]
    return groups[0] if len(groups) == 1 and groups[0] else groups


def output_moments(entry: Entry, name: str) -> Tensor:
    """[experts or 1, spans, n, n], scaled so that with `input_moments` they give twice the KL over all tokens."""
    reader = entry["readers"][name]
    traces = reader["outputs"].diagonal(dim1=-2, dim2=-1).sum(dim=(1, 2))
    traces = traces if len(entry["samples"]) > 1 else traces.sum(dim=0, keepdim=True)
    # Where experts have their inputs in common, each token has several rows.
    samples = reader["rows"].clamp(max=entry["samples"].sum())
    return reader["outputs"] * (reader["typical"] / samples / traces).nan_to_num(0, 0)[:, None, None, None]
