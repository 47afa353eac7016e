"""From a peft adapter to the keys and tensors of a LoRA that llama.cpp applies in full, or a refusal."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from packweight.architectures.llama_cpp import loader_of
from packweight.architectures.matrices import EMBEDDING, HEAD
from packweight.architectures.record import Values
from packweight.checkpoints.gguf import GGUFCheckpoint
from packweight.checkpoints.source import is_gguf
from packweight.errors import PackweightError
from packweight.models.gguf.form import LlamaForm
from packweight.models.lora.base import Base
from packweight.models.lora.changes import Adapter, Change, LowRankUpdate, as_float32, owner_of
from packweight.models.lora.gguf_file import ALPHA, Shapes, file_shapes, form_of, lora_tensors, read_gguf_lora
from packweight.models.lora.peft_folder import fit_folder

# A row further than this from the base's, relative to its length, is another row and not another quantization of it.
_ANOTHER_ROW = 0.5


class _Inexpressible(PackweightError):
    pass


def export_lora(file: Path, base: Base) -> tuple[Values, dict[str, Tensor]]:
    """`file` holds the adapter's tensors. The result's are float32."""
    adapter = read_gguf_lora(file, base.config) if is_gguf(file) else fit_folder(file, base.config).adapter()
    form = form_of(base.model)
    own = file_shapes(base.model, form)
    if isinstance(base.checkpoint, GGUFCheckpoint):
        architecture = base.checkpoint.metadata["general.architecture"]
        stored = {name: info.shape for name, info in base.checkpoint.tensors.items()}
    else:
        architecture = form.architecture.name
        shares_head = form.config.tie_word_embeddings and not loader_of(architecture).needs_head
        stored = {name: shape for name, shape in own.items() if name != HEAD or not shares_head}
    try:
        _check_vocabulary(adapter, base)
        updates = {}
        for name, change in adapter.changes.items():
            if update := _update(name, change, base, _obstacle(name, form, stored)):
                updates[name] = update
        if not updates:
            raise _Inexpressible("it changes no matrix of the language model")
        alpha = float(adapter.alpha) or 1.0
        tensors = lora_tensors(updates, form, own, stored, alpha)
    except _Inexpressible as error:
        raise PackweightError(
            f"llama.cpp cannot apply the adapter {file}: {error}. Merge it instead: "
            f"packweight quantize {base.name} OUTPUT --format FORMAT --adapter {file if is_gguf(file) else file.parent}"
        ) from None
    keys = {"general.architecture": architecture, "general.type": "adapter", "adapter.type": "lora", ALPHA: alpha}
    return keys, tensors


def _check_vocabulary(adapter: Adapter, base: Base) -> None:
    """A smaller one leaves out rows that were only padding, which do no harm in the base file."""
    old, new = (len(model.get_input_embeddings().weight) for model in (base.model, adapter.model))
    if new > old:
        raise _Inexpressible(f"it has {new} tokens and the base model {old}, and a LoRA cannot grow the vocabulary")


def _update(name: str, change: Change, base: Base, obstacle: str | None) -> LowRankUpdate | None:
    if change.magnitude is not None:
        raise _Inexpressible("it is a DoRA, whose magnitudes llama.cpp has no place for")
    if change.trained is not None:
        raise _Inexpressible(f"it replaces {name} whole (modules_to_save)")
    if change.offset is not None or (change.base is not None and change.base.dim() != 2):
        raise _Inexpressible(f"it changes {name}, which is no matrix (bias or lora_bias)")
    if change.base is not None:
        _check_unchanged(name, change.base, base)
    if obstacle:
        # An update that is still zero, as a vision tower's is after training on text, can be left out.
        if change.tokens is not None or (change.low_rank and change.low_rank.a.any() and change.low_rank.b.any()):
            raise _Inexpressible(obstacle)
        return None
    rows, updates = len(base.model.get_parameter(name)), [change.low_rank] if change.low_rank else []
    if change.tokens is not None and change.token_rows is not None:
        # peft saves the new rows, and not their distance from the old ones.
        picks = torch.nn.functional.one_hot(change.tokens, rows).T.float()
        updates.append(LowRankUpdate(picks, change.token_rows - as_float32(base.tensor(name)[change.tokens])))
    if _is_token_table(name, base.model):
        updates = [update.padded(0, rows - len(update.b)) for update in updates]
    return functools.reduce(LowRankUpdate.__add__, updates) if updates else None


def _is_token_table(name: str, model: Any) -> bool:
    return owner_of(model, name) in (model.get_input_embeddings(), model.get_output_embeddings())


def _check_unchanged(name: str, saved: Tensor, base: Base) -> None:
    """peft saves the embedding and the head along with a LoRA on either. They are frozen, but a user may set rows."""
    if base.checkpoint is not None:
        tokens = torch.arange(len(saved))
        for some, stored in zip(tokens.split(4096), base.tensor(name)[: len(saved)].split(4096), strict=True):
            old, new = as_float32(stored), saved[some].float()
            differs = (new - old).norm(dim=1) > _ANOTHER_ROW * torch.maximum(old.norm(dim=1), new.norm(dim=1))
            if differs.any():
                raise _Inexpressible(f"it holds a whole {name}, whose row {int(some[differs][0])} is not the base's")


def _obstacle(name: str, form: LlamaForm, stored: Shapes) -> str | None:
    """Why llama.cpp would not apply a LoRA to this parameter."""
    names = form.file_names(name)
    if {EMBEDDING, HEAD} & {*names} and HEAD not in stored and not form.architecture.model_class:
        # The head then goes by the embedding's name, and llama.cpp aborts on the embedding's factors.
        return f"it changes {name}, and llama.cpp takes no LoRA on an embedding or a head that are tied"
    if not names or not all(map(loader_of(form.architecture.name).applies_lora, names)):
        return f"it changes {name}, to which llama.cpp applies no LoRA"
    return None
