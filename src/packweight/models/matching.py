"""Pairs stored tensors with a module's parameters and buffers: ties, fused projections and orientation."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from packweight import upstream
from packweight.architectures.projections import pieces_of
from packweight.formats.registry import FORMATS
from packweight.models.parameters import same_values
from packweight.models.placer import Place, misfit, reshaped, tied_names
from packweight.tensor import PackedTensor, quantize

_LISTED = 40


@dataclass
class Match:
    tensors: dict[str, Tensor]  # by the module's names; tied names share one object
    missing: list[str]
    unexpected: list[str]
    unfit: list[str]

    def problem_count(self) -> int:
        return len(self.missing) + len(self.unexpected) + len(self.unfit)

    def report(self) -> list[str]:
        lists = {"Missing": self.missing, "Unexpected": self.unexpected, "Mis-shaped": self.unfit}
        return [
            f"{title} ({len(names)}): {', '.join(names[:_LISTED]) or 'none'}{', ...' * (len(names) > _LISTED)}"
            for title, names in lists.items()
        ]


def match(module: nn.Module, places: dict[str, Place], stored: dict[str, Tensor], is_folder: bool) -> Match:
    state = dict(stored)
    _split_fused(state, places)
    _fuse_pieces(state, places)
    _orient(state, places, is_folder)
    tensors = {name: reshaped(state[name].detach(), place) for name, place in places.items() if name in state}
    unfit = [problem for name, tensor in tensors.items() if (problem := misfit(name, tensor, places[name]))]
    unfit += [f"{name} is on the meta device" for name, tensor in tensors.items() if tensor.is_meta]
    for group in tied_names(module, places):
        first = next((tensors[name] for name in group if name in tensors), None)
        for name in group:
            if first is not None and (name not in tensors or same_values(tensors[name], first)):
                tensors[name] = first
    ignored = upstream.ignored_if_unexpected(module)
    unexpected = [name for name in state if name not in places and not any(re.search(each, name) for each in ignored)]
    return Match(tensors, [name for name in places if name not in tensors], unexpected, unfit)


def _split_fused(state: dict[str, Tensor], places: dict[str, Place]) -> None:
    for name in [name for name in state if name not in places]:
        for pieces in pieces_of(name):
            if all(piece in places and piece not in state for piece in pieces):
                sizes = [len(places[piece].tensor) for piece in pieces]
                if state[name].shape[:1] == (sum(sizes),):
                    state.update(zip(pieces, state.pop(name).split(sizes), strict=True))
                    break


def _fuse_pieces(state: dict[str, Tensor], places: dict[str, Place]) -> None:
    for name in [name for name in places if name not in state]:
        for pieces in pieces_of(name):
            if all(piece in state and state[piece].shape[1:] == places[name].tensor.shape[1:] for piece in pieces):
                state[name] = _join([state[piece] for piece in pieces])
                for piece in set(pieces) - places.keys():
                    del state[piece]
                break


def _join(pieces: list[Tensor]) -> Tensor:
    """Dense pieces beside packed ones are held as they are, in a float format, so that the others stay packed."""
    if not any(isinstance(piece, PackedTensor) for piece in pieces):
        return torch.cat(pieces)
    formats = {torch.float16: "f16", torch.bfloat16: "bf16"}
    return torch.cat(
        [each if isinstance(each, PackedTensor) else quantize(each, formats.get(each.dtype, "f32")) for each in pieces]
    )


def _orient(state: dict[str, Tensor], places: dict[str, Place], is_folder: bool) -> None:
    """transformers' Conv1D holds [in, out], and some writers store [out, in]. Square weights go with their like.

    A folder stores its packed weights as [out, in], and its dense ones as the module holds them.
    """
    names = [
        name
        for name, place in places.items()
        if type(place.owner).__name__ == "Conv1D" and name in state and state[name].dim() == place.tensor.dim() == 2
    ]
    names = [name for name in names if not getattr(state[name], "transposed", False)]  # stored as it was held
    formats = {name: FORMATS.get(getattr(state[name], "format", "")) for name in names}
    packed = [name for name, format in formats.items() if format and not format.in_gguf]
    for group, is_usual in ((packed, is_folder), ([name for name in names if name not in packed], False)):
        fit_turned = [name for name in group if state[name].shape[::-1] == places[name].tensor.shape]
        oblong = any(state[name].shape != places[name].tensor.shape for name in fit_turned)
        if oblong or (is_usual and fit_turned == group):
            state.update({name: state[name].t() for name in fit_turned})
