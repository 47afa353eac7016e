"""A tower in a file, checked against the language model that it is to serve."""

import copy
import json
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from packweight.architectures.record import Architecture, Values
from packweight.architectures.vision.headers import tower_header
from packweight.architectures.vision.record import Tower
from packweight.architectures.vision.table import TOWERS
from packweight.checkpoints.base import Checkpoint
from packweight.errors import PackweightError
from packweight.models.assemble import build_skeleton
from packweight.models.gguf.tokenizer import has_tokenizer, read_tokenizer
from packweight.models.vision.config import OWN_KEY, derive_config, token_ids
from packweight.models.vision.preprocessing import processor_files
from packweight.models.vision.tensors import check_shapes, read_tensors


class StoredTower:
    """`config` is the whole model's, and `files` are those in which a folder would describe its processor."""

    def __init__(self, checkpoint: Checkpoint, text: Checkpoint, entry: Architecture, text_config: Any) -> None:
        self.checkpoint, self.text_config = checkpoint, text_config
        shapes = {name: info.shape for name, info in checkpoint.tensors.items()}
        try:
            self._header = header = tower_header(checkpoint.metadata, shapes, checkpoint.read)
            self._tower = tower = _tower_for(header.get("projector_type"), entry.name)
            own = json.loads(checkpoint.metadata.get(OWN_KEY, "{}"))
            self.config = derive_config(header, tower, text_config, _ids(text, tower, own), own)
            state = build_skeleton(copy.deepcopy(self.config)).state_dict()
            check_shapes(header, tower, self.config, state)
            self.files = processor_files(header, tower, self.config, own)
        except Exception as error:  # a key may hold anything, and configs reject values with errors of many kinds
            served = "its own language model" if checkpoint.path == text.path else text.path
            raise PackweightError(
                f"{checkpoint.path} cannot be the vision tower of {served}: {error!s:.600}. "
                "Use the mmproj file that was made from the same model"
            ) from error
        self._names = list(state)

    def with_text(self, text: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """The whole model's tensors, from those of the language model alone."""
        for name, tensor in text:
            is_inner = name.startswith("model.")
            yield self._tower.text_prefix + name.removeprefix("model.") if is_inner else name, tensor
            del tensor
        yield from read_tensors(self._header, self._tower, self.config, self._names)
        for name in self.checkpoint.tensors:
            self.checkpoint.release(name)


def _tower_for(projector: Any, architecture: str) -> Tower:
    towers = [tower for tower in TOWERS if tower.projector == projector]
    if not towers:
        known = ", ".join(dict.fromkeys(tower.projector for tower in TOWERS))
        raise PackweightError(f"its projector is {projector!r:.80}, and the known ones are {known}")
    if tower := next((tower for tower in towers if tower.text == architecture), None):
        return tower
    raise PackweightError(f"it is for a {' or '.join(each.text for each in towers)} model, not a {architecture} one")


def _ids(text: Checkpoint, tower: Tower, own: Values) -> dict[str, int]:
    tokens = text.metadata.get("tokenizer.ggml.tokens", ())
    if next(iter(tower.token_ids.values())) in tokens:  # which spares building the tokenizer
        return token_ids(tower, {token: index for index, token in enumerate(tokens)}, len(tokens))
    if has_tokenizer(text.metadata):
        tokenizer = read_tokenizer(text)
        return token_ids(tower, tokenizer.get_vocab(), len(tokenizer))
    if "token_ids" not in own:
        raise PackweightError("the language model's file has no vocabulary that would say which token is an image")
    return {name: own["token_ids"][name] for name in tower.token_ids}
