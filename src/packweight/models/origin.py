"""Where a model came from, and the files that lay with it. They are read at once, as the source may move or change."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from packweight.checkpoints.folder.companions import TOKENIZER, companions_in
from packweight.checkpoints.folder.output import folder_identity
from packweight.checkpoints.gguf.writing import GGUFWriter
from packweight.checkpoints.publishing import Identity, Output, identity_of
from packweight.checkpoints.source import locate
from packweight.errors import PackweightError

_ATTRIBUTE = "_packweight_origin"
_LARGEST_FILE = 1 << 30


@dataclass
class Origin:
    path: Path | None = None
    files: dict[str, bytes] = field(default_factory=dict, repr=False)  # config.json and the companion files
    gguf_keys: dict[str, Any] = field(default_factory=dict, repr=False)
    mmproj: Path | None = None  # the file that gave a GGUF model its vision tower
    # The model's settings when it was loaded, by which saving tells what has changed.
    vocabulary_size: int | None = None
    generation: dict[str, Any] | None = field(default=None, repr=False)
    quantized: bool = False  # since loading, so the source has what the model has lost
    # The folders that the model was loaded from and the places that it was saved to, with their weights' identity then.
    sources: dict[str, Identity] = field(default_factory=dict)
    outputs: dict[str, Identity] = field(default_factory=dict)

    @property
    def has_tokenizer(self) -> bool:
        in_gguf = self.gguf_keys.keys() & {"tokenizer.ggml.tokens", "packweight.tokenizer"}
        return bool(in_gguf) or any(map(TOKENIZER.fullmatch, self.files))

    def tokenizer(self) -> Any:
        """None if the source has none."""
        if not self.has_tokenizer:
            return None
        from packweight.models.tokenizer import find_tokenizer

        with self._restored() as source:
            try:
                return find_tokenizer(source)
            except PackweightError as error:
                raise PackweightError(str(error).replace(str(source), str(self.path))) from error

    def note_source(self, path: Path) -> "Origin":
        """`path` is a folder, or one file of weights in it."""
        folder = (path if path.is_dir() else path.parent).resolve()
        if path.is_dir() or identity_of([path]) == folder_identity(folder):
            self.sources[str(folder)] = folder_identity(folder)
        return self

    def attach(self, model: nn.Module) -> None:
        vars(model)[_ATTRIBUTE] = self

    @contextlib.contextmanager
    def _restored(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="packweight-", ignore_cleanup_errors=True) as folder:
            if self.gguf_keys:
                with Output(Path(folder, "keys.gguf")) as output:
                    GGUFWriter(output, self.gguf_keys, ()).write(())
            write_files(Path(folder), self.files)
            yield output.path if self.gguf_keys else Path(folder)


def read_origin(path: Path) -> Origin:
    """Of a folder, or of one file of weights in it."""
    folder = path if path.is_dir() else path.parent
    files = {}
    for name in ["config.json", *companions_in(folder)]:
        try:
            if (folder / name).is_file():
                if (folder / name).stat().st_size > _LARGEST_FILE:
                    raise PackweightError(f"{folder / name} is larger than {_LARGEST_FILE:,} bytes; move it away")
                files[name] = (folder / name).read_bytes()
        except OSError as error:
            raise PackweightError(f"cannot read {folder / name}: {error.strerror}") from error
    return Origin(path.absolute(), files).note_source(path)


def origin_of(model: nn.Module) -> Origin:
    """A model that another library has loaded is traced by the name in its config, when this is first asked."""
    if _ATTRIBUTE not in vars(model):
        _traced(getattr(getattr(model, "config", None), "name_or_path", None)).attach(model)
    return vars(model)[_ATTRIBUTE]


def was_quantized(model: nn.Module) -> bool:
    """Whether it, or a part of it, has been since loading."""
    return any(vars(module)[_ATTRIBUTE].quantized for module in model.modules() if _ATTRIBUTE in vars(module))


def _traced(name: Any) -> Origin:
    try:
        path = locate(name, weights=False, local_files_only=True)
    except PackweightError:  # it was built in memory, or its source is gone
        return Origin()
    origin = read_origin(path)
    with contextlib.suppress(KeyError, ValueError, AttributeError):
        settings = json.loads(origin.files["config.json"])
        origin.vocabulary_size = (settings.get("text_config") or settings).get("vocab_size")
    return origin


def write_files(folder: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def vocabulary_size(config: Any) -> int | None:
    return getattr(config.get_text_config(), "vocab_size", None)


def check_vocabulary(model: Any) -> None:
    """Before the source's tokenizer is saved along."""
    origin, size = origin_of(model), vocabulary_size(model.config)
    if origin.has_tokenizer and origin.vocabulary_size not in (None, size):
        raise PackweightError(
            f"the model was loaded with {origin.vocabulary_size} tokens and now has {size}, so the tokenizer of its "
            "source may lack some; pass the one that belongs to it as tokenizer="
        )
