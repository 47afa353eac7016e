"""A base model with an adapter merged in, in float32 and a tensor at a time."""

import copy
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from packweight.checkpoints.source import is_gguf
from packweight.errors import PackweightError
from packweight.models.assemble import build_skeleton
from packweight.models.lora.changes import Change, owner_of, same_change
from packweight.models.lora.gguf_file import read_gguf_lora
from packweight.models.lora.peft_folder import fit_folder
from packweight.models.origin import vocabulary_size
from packweight.models.parameters import state_without_copies


class Merge:
    """`file` holds the adapter's tensors. `base` is the model of `config` on the meta device."""

    def __init__(self, file: Path, base: Any, config: Any) -> None:
        adapter = read_gguf_lora(file, config) if is_gguf(file) else fit_folder(file, config).adapter()
        self.changes = adapter.changes
        self.config = copy.deepcopy(config)  # of the merged model
        if (size := vocabulary_size(adapter.model.config)) != vocabulary_size(config):
            self.config = copy.deepcopy(adapter.model.config)
            self.config.dtype, self.config.get_text_config().dtype = config.dtype, config.get_text_config().dtype
            self.config.get_text_config().vocab_size = size
        if self._parted_by_changes(base):
            self.config.tie_word_embeddings = self.config.get_text_config().tie_word_embeddings = False
        self._model = build_skeleton(copy.deepcopy(self.config))
        if names := self._parted_by_changes(self._model):
            raise PackweightError(
                f"the adapter {file} changes {names[0]} and not {names[1]} alike, and a {type(base).__name__} always "
                "ties the two, so it cannot be merged"
            )
        # The merged model's parameters that come from each of the base's: several, if they have been untied.
        self._state, kept = state_without_copies(self._model), state_without_copies(base)
        self._copies = {name: base.all_tied_weights_keys[name] for name in self._state if name not in kept}

    def _parted_by_changes(self, model: Any) -> tuple[str, str] | None:
        """Two tied parameters that no longer have the same values."""
        for copy_name, source in model.all_tied_weights_keys.items():
            if not same_change(self.changes.get(copy_name), self.changes.get(source)):
                return copy_name, source
        return None

    def applied(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """The merged model's tensors from the base's, both without tied copies."""
        for stored, tensor in tensors:
            for name in (stored, *(name for name, source in self._copies.items() if source == stored)):
                change, shape = self.changes.get(name), self._state.get(name, tensor).shape
                if change or shape != tensor.shape:
                    yield name, (change or Change()).applied(tensor, owner_of(self._model, name), shape)
                else:
                    yield name, tensor
