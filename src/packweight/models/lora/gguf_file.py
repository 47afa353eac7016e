"""A LoRA in llama.cpp's form: NAME.lora_a and NAME.lora_b for each tensor of the base file, and one alpha for all."""

import copy
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from packweight.architectures.llama_cpp import loader_of
from packweight.architectures.matrices import EMBEDDING
from packweight.architectures.table import ARCHITECTURES
from packweight.architectures.transforms import Transform
from packweight.checkpoints.gguf import GGUFCheckpoint
from packweight.errors import PackweightError
from packweight.models.assemble import build_skeleton
from packweight.models.gguf.form import LlamaForm, llama_form
from packweight.models.gguf.weights import export_tensors, fused_names
from packweight.models.lora.changes import Adapter, Change, LowRankUpdate, as_float32

Shapes = Mapping[str, tuple[int, ...]]

ALPHA = "adapter.lora.alpha"
_A, _B = ".lora_a", ".lora_b"


def read_gguf_lora(file: Path, config: Any) -> Adapter:
    """For the base model that has this config."""
    checkpoint, model = GGUFCheckpoint(file), build_skeleton(copy.deepcopy(config))
    form, alpha = form_of(model), checkpoint.metadata.get(ALPHA, 0.0)
    _check_keys(checkpoint, form, alpha)
    shapes = file_shapes(model, form)
    stored, changes = _read_pairs(checkpoint, alpha), {}
    for name in stored.keys() - shapes.keys():
        stored |= _unfused(stored.pop(name), name, shapes)
    for name, update in stored.items():
        if update.shape != shapes.get(name):
            found = f"which is {list(shapes[name])} in this one" if name in shapes else "which this one lacks"
            raise PackweightError(
                f"the adapter {file} is for another model: it adapts {name} of shape {list(update.shape)}, {found}"
            )
        if not loader_of(form.architecture.name).applies_lora(name):
            raise PackweightError(f"{file} adapts {name}, to which llama.cpp applies no LoRA; use the peft adapter")
    for name in model.state_dict():
        if stored.keys() & (parts := form.file_names(name)):
            update = _joined(parts, stored, shapes)
            changes[name] = Change(low_rank=_moved(update, _transforms(form, name), lambda each: each.read, form))
    return Adapter(file, model, changes, alpha)


def lora_tensors(
    updates: Mapping[str, LowRankUpdate], form: LlamaForm, own: Shapes, base: Shapes, alpha: float
) -> dict[str, Tensor]:
    """The file's tensors. `own` has the shapes under the table's names, and `base` those of the base file."""
    pieces: dict[str, LowRankUpdate] = {}
    for name, update in updates.items():
        update = _moved(update, reversed(_transforms(form, name)), lambda each: each.write, form)
        names = form.file_names(name)
        factors = update.b.split([own[part][-2] for part in names], -2) if len(names) > 1 else (update.b,)
        pieces |= {part: replace(update, b=b) for part, b in zip(names, factors, strict=True)}
    for name in base.keys() - own.keys():
        if pieces.keys() & (parts := fused_names(name)):
            joined = _joined(parts, pieces, own)
            pieces = {part: update for part, update in pieces.items() if part not in parts} | {name: joined}
    tensors: dict[str, Tensor] = {}
    for name, update in sorted(pieces.items()):
        if update.shape != base.get(name):
            raise PackweightError(f"the base file has no tensor {name} of shape {list(update.shape)}")
        # llama.cpp scales by alpha / rank. What else the adapter asks for goes into one of the factors.
        rest = update.scale * update.rank / alpha
        a, b = (update.b, update.a.T) if name == EMBEDDING else (update.a, update.b)
        tensors |= {name + _A: a.contiguous(), name + _B: (b * rest).contiguous()}
    return tensors


def form_of(model: Any) -> LlamaForm:
    if (form := llama_form(model)) is None:
        raise PackweightError(f"llama.cpp's names for a {type(model).__name__} are not known, so it has no GGUF LoRA")
    return form


def file_shapes(model: Any, form: LlamaForm) -> dict[str, tuple[int, ...]]:
    """Of the model's tensors under llama.cpp's names, with a head even if it is tied."""
    config = copy.deepcopy(form.config)
    config.tie_word_embeddings = False
    state = ((form.text_name(name), tensor) for name, tensor in model.state_dict().items() if form.file_names(name))
    tensors = export_tensors(config, ((str(name), tensor) for name, tensor in state))
    return {name: tuple(tensor.shape) for name, tensor in tensors}


def _check_keys(checkpoint: GGUFCheckpoint, form: LlamaForm, alpha: Any) -> None:
    keys, path = checkpoint.metadata, checkpoint.path
    if keys.get("adapter.type") != "lora" or keys.get("adapter.alora.invocation_tokens"):
        raise PackweightError(f"the adapter {path} is not a LoRA that applies to every token")
    if not isinstance(alpha, int | float) or not math.isfinite(alpha):
        raise PackweightError(f"{path} is damaged: {ALPHA} is {alpha!r:.80}. Convert it again")
    # Several of llama.cpp's architectures are read as one model type.
    names = [entry.name for entry in ARCHITECTURES if entry.model_type == form.config.model_type]
    if (name := keys.get("general.architecture")) not in names:
        ours = form.architecture.name
        raise PackweightError(f"the adapter {path} is for another model: a {name!r:.80} one, not {ours!r}")


def _read_pairs(checkpoint: GGUFCheckpoint, alpha: float) -> dict[str, LowRankUpdate]:
    path, updates = checkpoint.path, {}
    for stored in checkpoint.tensors:
        name = stored.removesuffix(_A).removesuffix(_B)
        if name == stored or not {name + _A, name + _B} <= checkpoint.tensors.keys():
            raise PackweightError(f"{path} holds {stored}, which is not one of a LoRA's two factors")
        if stored.endswith(_A):
            a, b = as_float32(checkpoint.read(stored)), as_float32(checkpoint.read(name + _B))
            b, a = (a, b.T) if name == EMBEDDING and b.dim() == 2 else (b, a)
            if min(a.dim(), b.dim()) < 2 or a.shape[:-1] != (*b.shape[:-2], b.shape[-1]) or not a.numel():
                raise PackweightError(f"{path} is damaged: the factors of {name} do not match. Convert it again")
            updates[name] = LowRankUpdate(b, a, alpha / a.shape[-2] if alpha else 1.0)
    if not updates:
        raise PackweightError(f"the adapter {path} holds no tensors")
    return updates


def _unfused(update: LowRankUpdate, name: str, shapes: Shapes) -> dict[str, LowRankUpdate]:
    parts = fused_names(name)
    rows = [shapes[part][-2] for part in parts if part in shapes]
    if len(rows) < len(parts) or sum(rows) != update.shape[-2]:
        return {name: update}
    return {part: replace(update, b=b) for part, b in zip(parts, update.b.split(rows, -2), strict=True)}


def _joined(parts: Iterable[str], updates: Mapping[str, LowRankUpdate], shapes: Shapes) -> LowRankUpdate:
    return functools.reduce(
        LowRankUpdate.above, (updates.get(part) or LowRankUpdate.zero(shapes[part]) for part in parts)
    )


def _transforms(form: LlamaForm, name: str) -> list[Transform]:
    return form.architecture.transforms_of(str(form.text_name(name)))


def _moved(
    update: LowRankUpdate, transforms: Iterable[Transform], way: Callable[..., Any], form: LlamaForm
) -> LowRankUpdate:
    """An order or a scale of a weight's rows is that of b's rows, and an order of its columns that of a's."""
    for transform in transforms:
        if transform.moves == "rows":
            update = replace(update, b=way(transform)(update.b, form.config))
        elif transform.moves == "columns":
            update = replace(update, a=way(transform)(update.a, form.config))
        elif transform.moves == "axes":
            update = replace(update, b=update.a.mT, a=update.b.mT)
    return update
