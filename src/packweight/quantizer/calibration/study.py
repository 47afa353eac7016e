"""The steps of a calibration, each done when it is first needed and unless an earlier run has done it."""

import functools
import hashlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from packweight import __version__
from packweight.checkpoints.base import Checkpoint
from packweight.checkpoints.gguf.importance import write_importance
from packweight.errors import PackweightError
from packweight.formats.feedback import Calibration, Moments
from packweight.models.gguf.config import entry_for
from packweight.models.gguf.weights import column_order
from packweight.models.tokenizer import load_tokenizer
from packweight.quantizer.calibration.draft import load_draft
from packweight.quantizer.calibration.gradients import Probe, gather_probes
from packweight.quantizer.calibration.moments import as_calibration, gather_moments
from packweight.quantizer.calibration.request import Request
from packweight.quantizer.calibration.samples import given_windows, sampled_windows, split_windows
from packweight.quantizer.calibration.store import Store
from packweight.quantizer.planning import Choice, pack
from packweight.quantizer.streaming import Report, silent
from packweight.quantizer.weights import find_weights
from packweight.tensor import PackedTensor


class Study:
    """Measures the model that `load` gives. `skeleton` need only have its config."""

    def __init__(
        self,
        request: Request,
        skeleton: Any,
        load: Callable[[], Any],
        tokenizer: Callable[[], Any],
        store: Store,
        report: Report,
    ) -> None:
        self.request, self.store = request, store
        self._skeleton, self._report = skeleton, report
        self._model, self._tokenizer = functools.cache(load), functools.cache(tokenizer)
        self._moments: dict[str, str] = {}
        self._probes: dict[str, list[str]] = {}
        # Weights that share an input follow each other, and the moments hold their factorisation.
        self._last_moments = functools.lru_cache(1)(lambda key: as_calibration(store[key]))

    def measure(self, sensitivities: bool) -> None:
        store = self.store
        with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():  # on every device
            fitted, held_out = split_windows(store.remember("windows", self._windows))
            if "moments" not in store:
                gather_moments(self._model(), find_weights(self._model()), fitted, store, self._report)
            if sensitivities and "probes" not in store:
                gather_probes(self._model(), find_weights(self._model()), held_out, store, self._report)
        self._model.cache_clear()
        self._moments, self._probes = store["moments"], store["probes"] if sensitivities else self._probes

    def calibration(self, name: str) -> Calibration:
        """None for a layer that the text does not reach."""
        return self._last_moments(self._moments[name]) if name in self._moments else None

    def pack(
        self, name: str, matrix: Tensor, choice: Choice, piece: str = "", order: Tensor | None = None
    ) -> PackedTensor:
        """Packs a weight or a `piece` of its rows, unless an interrupted run has. `order` names each column's input."""

        def compute() -> PackedTensor:
            calibration = self.calibration(name)
            if order is not None and isinstance(calibration, Moments):
                calibration = Moments(torch.block_diag(*calibration.spans)[order][:, order], calibration.shrinkage)
            return pack(matrix, choice, calibration)

        digest = hashlib.sha256(ascii((choice, piece)).encode()).hexdigest()[:8]
        return self.store.remember(f"packed.{digest}.{name}", compute)

    def probe(self, name: str) -> Probe | None:
        pieces = [self.store[key] for key in self._probes.get(name, ())]
        return Probe(*map(torch.cat, zip(*pieces, strict=True))) if pieces else None

    def save_importance(self, path: Path) -> None:
        """Writes the importance matrix as llama.cpp does."""
        config = self._skeleton.config
        statistics: dict[str, tuple[Tensor, Tensor]] = {}
        file_names = entry_for(config).file_names
        self.measure(sensitivities=False)
        for name, key in self._moments.items():
            squares, counts = (self.store[key][field].clone() for field in ("squares", "counts"))
            order = column_order(config, name, squares.shape[1])
            statistics |= dict.fromkeys(
                file_names(name) or (), (squares if order is None else squares[:, order], counts)
            )
        write_importance(path, statistics, [self.request.title], *split_windows(self.store["windows"])[0].shape)

    def _windows(self) -> Tensor:
        if self.request.text is None and self.request.ids is None:
            return sampled_windows(self.request, self._model(), self._tokenizer, self.store, self._report)
        return given_windows(self.request, self._skeleton, self._tokenizer)


@contextmanager
def studying_model(model: Any, request: Request, tokenizer: Any) -> Iterator[Study]:
    """The model itself is measured, where it is, before any of its weights change."""

    def find_tokenizer() -> Any:
        if tokenizer is not None:
            return tokenizer
        try:
            if not model.name_or_path:
                raise PackweightError("the model was not loaded from any files")
            return load_tokenizer(model.name_or_path, local_files_only=True)
        except PackweightError as error:
            raise PackweightError(f"calibrating on text needs tokenizer=, or token ids instead: {error}") from error

    modes = {module: module.training for module in model.modules()}
    with tempfile.TemporaryDirectory(prefix="packweight-", ignore_cleanup_errors=True) as folder:
        try:
            yield Study(request, model.eval(), lambda: model, find_tokenizer, Store(Path(folder)), silent)
        finally:
            for module, training in modes.items():
                module.training = training


@contextmanager
def studying_checkpoint(
    checkpoint: Checkpoint, skeleton: Any, request: Request, folder: Path, keep: bool, report: Report
) -> Iterator[Study]:
    """A quickly packed copy in `folder` is measured. The folder stays after an interruption, or if `keep`."""
    store = Store(folder / _fingerprint(checkpoint, request))
    load = functools.partial(load_draft, checkpoint, store, report)
    try:
        yield Study(request, skeleton, load, lambda: load_tokenizer(checkpoint.path), store, report)
    except PackweightError:
        if "moments" not in store and "progress" not in store:
            _remove(store)
        raise
    if keep:
        store.discard("draft.")
        store.discard("packed.")
    else:
        _remove(store)


def _remove(store: Store) -> None:
    shutil.rmtree(store.folder, ignore_errors=True)
    with suppress(OSError):  # it also holds the work of another request
        store.folder.parent.rmdir()


def _fingerprint(checkpoint: Checkpoint, request: Request) -> str:
    """Work is taken up again only for the same files, text and settings."""
    path = checkpoint.path.resolve()
    files = (
        [file for file in path.iterdir() if file.suffix in (".safetensors", ".bin", ".json", ".model")]
        if path.is_dir()
        else [path]
    )
    stamps = sorted((str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.is_file())
    ids = None if request.ids is None else request.ids.tolist()
    facts = __version__, stamps, request.text or ids, request.tokens, request.seed
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]
