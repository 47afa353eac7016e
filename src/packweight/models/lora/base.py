"""The base model of an adapter that is converted. Its config is enough for nearly all."""

import copy
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from packweight.checkpoints.base import Checkpoint
from packweight.checkpoints.folder.files import read_json
from packweight.checkpoints.selection import ADAPTER_CONFIG, weight_names
from packweight.checkpoints.source import Source, is_gguf, locate, open_checkpoint
from packweight.errors import PackweightError
from packweight.models.assemble import build_skeleton
from packweight.models.configs import safe_settings
from packweight.models.pretrained import open_model


class Base:
    """`name` is a source, or None for the one that the adapter in `file` names."""

    def __init__(self, file: Path, name: Source | None, **hub: Any) -> None:
        settings = {} if name or is_gguf(file) else read_json(file.with_name(ADAPTER_CONFIG))
        self.name = name or settings.get("base_model_name_or_path") or ""
        self._hub: dict[str, Any] = hub | {"revision": settings.get("revision")}
        if not self.name:
            raise PackweightError(f"the adapter {file} does not name its base model; give that as --base")
        try:
            self.path = locate(self.name, weights=False, **self._hub)
            self.checkpoint = self._weights_at_hand()
            self.config = open_model(self.checkpoint).config if self.checkpoint else _config_alone(self.path)
        except PackweightError as error:
            way_out = "" if name else ". If it is elsewhere, give it as --base"
            raise PackweightError(f"cannot read the base model of {file}: {error}{way_out}") from error
        self.model = build_skeleton(copy.deepcopy(self.config))

    def _weights_at_hand(self) -> Checkpoint | None:
        has_none = self.path.is_dir() and not weight_names([each.name for each in self.path.iterdir()])
        return None if has_none else open_checkpoint(self.path)

    def tensor(self, name: str) -> Tensor:
        """One parameter, perhaps packed. This is what fetches the weights."""
        try:
            checkpoint = self.checkpoint or open_checkpoint(self.name, **self._hub)
        except PackweightError as error:
            raise PackweightError(f"converting this adapter needs the base model's {name}: {error}") from error
        names = (name, self.model.all_tied_weights_keys.get(name))
        for stored, tensor in open_model(checkpoint).tensors():
            if stored in names:
                return tensor
        raise PackweightError(f"{checkpoint.path} lacks {name}; fetch it again")


def _config_alone(folder: Path) -> Any:
    try:
        return transformers.AutoConfig.for_model(**safe_settings(read_json(folder / "config.json"), 0))
    except Exception as error:  # configs reject values with errors of many kinds
        raise PackweightError(f"{folder} has no config.json that describes a model ({error!s:.200})") from error
