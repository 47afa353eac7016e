"""A folder as an output: which of its files a new model replaces, and when that is refused."""

import filecmp
import os
from collections.abc import Iterable
from pathlib import Path

from packweight.checkpoints.folder.companions import CONFIGS, companions_in
from packweight.checkpoints.folder.settings import SIDE_FILES
from packweight.checkpoints.folder.shards import INDEX_SUFFIX, STANDARD_NAMES, unsharded_name
from packweight.checkpoints.folder.swap import files_under, settle, swap
from packweight.checkpoints.publishing import Identity, Output, finish_file, identity_of
from packweight.errors import PackweightError


class FolderOutput(Output):
    """The draft is a folder. Its files replace all those of the model that was there, and other files stay.

    Files of a folder that holds no model are replaced only if `overwrite`. `kept` names old files that the new model
    takes over, and `edited` those of which the draft has an edited copy.
    """

    def __init__(self, path: str | os.PathLike[str], *, overwrite: bool = False, wait: bool = True) -> None:
        super().__init__(path, wait=wait)
        self.overwrite = overwrite
        self.kept: set[str] = set()
        self.edited: set[str] = set()

    def weights(self) -> list[str]:
        return _weights_in(self.target)

    def model_files(self) -> list[str]:
        weights = self.weights()
        names = (*CONFIGS, *SIDE_FILES) if weights else CONFIGS  # weights under other names stay, and need theirs
        configs = [name for name in names if (self.target / name).is_file()]
        return [*weights, *configs, *companions_in(self.target)]

    def replaced_inputs(self, inputs: Iterable[Path]) -> list[Path]:
        files = {self.target, *(self.target / name for name in self.model_files())}
        return [file for file in inputs if files & {Path(os.path.realpath(file)), file.parent.resolve() / file.name}]

    def identity(self) -> Identity:
        return folder_identity(self.target)

    def _start(self) -> None:
        is_folder = self.target.is_dir()
        if not is_folder and (self.target.exists() or self.path.suffix in (".safetensors", ".bin")):
            raise PackweightError(f"{self.path} names a file; give a folder, or a file name that ends in .gguf")
        # An existing folder may be a mount point, or the only place that can be written to.
        self._claim(self.target if is_folder else self.target.parent)
        if self.target.is_dir() != is_folder:  # the run that this one waited for has made it
            self._undo.close()
            self._start()
            return
        settle(self.target)
        if (self.target / "adapter_config.json").exists():
            raise PackweightError(
                f"{self.path} holds an adapter, which transformers would apply to a model saved beside it; "
                "give another folder"
            )
        self.draft.mkdir()

    def _publish(self) -> None:
        new = files_under(self.draft)
        taken = [name for name in new if os.path.lexists(self.target / name)]
        old = [name for name in dict.fromkeys(self.model_files() + taken) if name in new or name not in self.kept]
        if not (self.overwrite or self.weights()) and (lost := [name for name in old if self._is_lost(name)]):
            raise PackweightError(
                f"{self.path} holds no checkpoint, and saving would replace its {', '.join(lost[:3])}; "
                "give another folder, or overwrite=True"
            )
        # A file of a new name is as private as the weights before it.
        usual = next((self.target / name for name in self.weights()), None)
        for name in new:
            finish_file(self.draft / name, like=self.target / name if name in old else usual)
        if self.target.exists():
            swap(self.target, self.draft, old, last=_weight_names([*old, *new]))
        else:
            self.draft.rename(self.target)

    def _is_lost(self, name: str) -> bool:
        old, new = self.target / name, self.draft / name
        return name not in self.edited and not (old.is_file() and new.exists() and filecmp.cmp(old, new, shallow=False))


def folder_identity(folder: Path) -> Identity:
    return identity_of(folder / name for name in _weights_in(folder))


def _weights_in(folder: Path) -> list[str]:
    return _weight_names(path.name for path in folder.glob("*") if not path.is_dir())


def _weight_names(names: Iterable[str]) -> list[str]:
    found = (name for name in names if unsharded_name(name) in STANDARD_NAMES)
    return sorted(found, key=lambda name: (name.endswith(INDEX_SUFFIX), name))
