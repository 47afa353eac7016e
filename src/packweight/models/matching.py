"""Pairs stored tensors with a module's parameters and buffers: ties, fused projections and orientation."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from packweight.models.parameters import same_values
from packweight.tensor import PackedTensor, quantize

# Any name on the left is any list of siblings on the right, joined by rows. `{}` is "weight" or "bias".
_FUSIONS = [
    (
        ["qkv.{}", "qkv_proj.{}", "to_qkv.{}", "attn_qkv.{}", "in_proj_{}"],
        ["q k v", "q_proj k_proj v_proj", "to_q to_k to_v", "attn_q attn_k attn_v", "query key value", "wq wk wv"],
    ),
    (["kv.{}", "kv_proj.{}", "to_kv.{}"], ["k v", "k_proj v_proj", "to_k to_v"]),
    (["to_added_qkv.{}"], ["add_q_proj add_k_proj add_v_proj"]),
    (["gate_up.{}", "gate_up_proj.{}", "ffn_gate_up.{}"], ["gate up", "gate_proj up_proj", "ffn_gate ffn_up"]),
]
_LISTED = 40


class Slot(NamedTuple):
    owner: nn.Module
    attribute: str
    tensor: Tensor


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


def find_slots(module: nn.Module) -> dict[str, Slot]:
    slots = {}
    for path, owner in module.named_modules(remove_duplicate=False):
        for attribute, tensor in (owner._parameters | owner._buffers).items():
            if tensor is not None and attribute not in owner._non_persistent_buffers_set:
                slots[f"{path}.{attribute}".removeprefix(".")] = Slot(owner, attribute, tensor)
    return slots


def match(module: nn.Module, slots: dict[str, Slot], stored: dict[str, Tensor]) -> Match:
    state = dict(stored)
    _split_fused(state, slots)
    _fuse_pieces(state, slots)
    _orient(state, slots)
    tensors = {name: _reshaped(state[name].detach(), slot) for name, slot in slots.items() if name in state}
    unfit = [problem for name, tensor in tensors.items() if (problem := _misfit(name, tensor, slots[name].tensor))]
    for group in _tied_names(module, slots):
        first = next((tensors[name] for name in group if name in tensors), None)
        for name in group:
            if first is not None and (name not in tensors or same_values(tensors[name], first)):
                tensors[name] = first
    ignored = getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
    unexpected = [name for name in state if name not in slots and not any(re.search(each, name) for each in ignored)]
    return Match(tensors, [name for name in slots if name not in tensors], unexpected, unfit)


def _pieces_of(name: str) -> Iterator[list[str]]:
    for (fused_names, piece_lists), kind in itertools.product(_FUSIONS, ("weight", "bias")):
        for ending in (fused.format(kind) for fused in fused_names):
            if f".{name}".endswith(f".{ending}"):
                parent = name.removesuffix(ending)
                yield from ([f"{parent}{piece}.{kind}" for piece in pieces.split()] for pieces in piece_lists)


def _split_fused(state: dict[str, Tensor], slots: dict[str, Slot]) -> None:
    for name in [name for name in state if name not in slots]:
        for pieces in _pieces_of(name):
            if all(piece in slots and piece not in state for piece in pieces):
                sizes = [len(slots[piece].tensor) for piece in pieces]
                if state[name].shape[:1] == (sum(sizes),):
                    state.update(zip(pieces, state.pop(name).split(sizes), strict=True))
                    break


def _fuse_pieces(state: dict[str, Tensor], slots: dict[str, Slot]) -> None:
    for name in [name for name in slots if name not in state]:
        for pieces in _pieces_of(name):
            if all(piece in state and state[piece].shape[1:] == slots[name].tensor.shape[1:] for piece in pieces):
                state[name] = _join([state[piece] for piece in pieces])
                for piece in set(pieces) - slots.keys():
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


def _orient(state: dict[str, Tensor], slots: dict[str, Slot]) -> None:
    """transformers' Conv1D holds [in, out], and some writers store [out, in]. Square weights go with the others."""
    names = [
        name
        for name, slot in slots.items()
        if type(slot.owner).__name__ == "Conv1D" and name in state and state[name].dim() == slot.tensor.dim() == 2
    ]
    fit_turned = [name for name in names if state[name].shape[::-1] == slots[name].tensor.shape]
    if any(state[name].shape != slots[name].tensor.shape for name in fit_turned):
        state.update({name: state[name].t() for name in fit_turned})


def _reshaped(tensor: Tensor, slot: Slot) -> Tensor:
    """Writers drop or add dimensions of size 1, and flatten the kernels of convolutions."""
    shape = slot.tensor.shape
    same_sizes = [size for size in tensor.shape if size != 1] == [size for size in shape if size != 1]
    flattened = isinstance(slot.owner, nn.modules.conv._ConvNd) and tensor.shape == (*shape[:1], shape[1:].numel())
    return tensor.reshape(shape) if tensor.shape != shape and (same_sizes or flattened) else tensor


def _misfit(name: str, tensor: Tensor, wanted: Tensor) -> str | None:
    if tensor.shape != wanted.shape:
        return f"{name} is {list(tensor.shape)} but should be {list(wanted.shape)}"
    if tensor.is_meta:
        return f"{name} is on the meta device"
    if isinstance(wanted, nn.Parameter) and tensor.is_floating_point() != wanted.is_floating_point():
        return f"{name} is {tensor.dtype} but should be {wanted.dtype}"
    return None


def _tied_names(module: nn.Module, slots: dict[str, Slot]) -> list[list[str]]:
    # accelerate's init_empty_weights unties parameters, so transformers' own record of them counts too.
    recorded = getattr(module, "all_tied_weights_keys", None) or {}
    groups = defaultdict(list)
    for name, slot in slots.items():
        groups[id(slots.get(recorded.get(name, name), slot).tensor)].append(name)
    return [group for group in groups.values() if len(group) > 1]
