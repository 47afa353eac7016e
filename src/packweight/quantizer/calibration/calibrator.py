"""The steps of a calibration, each done when it is first needed and unless an earlier run has done it."""

import functools
import hashlib
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from packweight import upstream
from packweight.chat.prompts import InProcessPrompter, Prompter
from packweight.checkpoints.gguf.importance import write_importance
from packweight.checkpoints.publishing import Output, exclusively
from packweight.errors import PackweightError
from packweight.formats.feedback import Calibration
from packweight.formats.format import Choice
from packweight.formats.registry import FORMATS
from packweight.models.origin import origin_of
from packweight.models.placer import assign
from packweight.quantizer import inventory
from packweight.quantizer.calibration.distillation import Example, Gains, distil, is_worth_distilling
from packweight.quantizer.calibration.draft import load_draft
from packweight.quantizer.calibration.moments import gather_moments, input_moments, output_moments
from packweight.quantizer.calibration.request import Request
from packweight.quantizer.calibration.samples import TextMaker
from packweight.quantizer.calibration.store import Store
from packweight.quantizer.layers import inner_model, owner, tied_groups
from packweight.quantizer.plan import Plan
from packweight.quantizer.progress import Report, silent
from packweight.quantizer.sources import ModelSource
from packweight.tensor import PackedTensor
from packweight.version import __version__

_LAYOUT = 3  # of what the store holds


class Calibrator:
    """Measures the model that `load` gives. `skeleton` is that model, and needs no values."""

    def __init__(
        self,
        request: Request,
        skeleton: Any,
        load: Callable[[], Any],
        tokenizer: Any,
        prompter: type[Prompter],
        store: Store,
        report: Report,
    ) -> None:
        self.request, self.store = request, store
        self._skeleton, self._report = skeleton, report
        self._model, found = functools.cache(load), functools.cache(lambda: _tokenizer(skeleton, tokenizer))
        self._text = TextMaker(request, skeleton, self._model, found, prompter, store, report)
        # Every linear layer is measured, so that the results serve any format.
        # Only GGUF's types take Llama 4's experts.
        in_gguf = inventory.of_model(skeleton, FORMATS["q8_0"]).weights
        stacks = {name: weight for name, weight in in_gguf.items() if weight.kind == "experts"}
        self._weights = inventory.of_model(skeleton, FORMATS["int8"]).weights
        self._weights |= {name: weight for name, weight in stacks.items() if name not in self._weights}
        embedding = skeleton.get_input_embeddings().weight
        self._embedding = next((name for name in self._weights if skeleton.get_parameter(name) is embedding), None)
        self._keys: dict[str, str] | None = None
        self.has_encoded = False
        # Weights that share an input follow each other, and the moments hold their factorisation.
        self._last_moments = functools.lru_cache(1)(lambda key, isotropic: input_moments(store[key], isotropic))

    def measure(self) -> dict[str, str]:
        """Gives the key of each measured weight's entry in the store."""
        if self._keys is None:
            with _outside_callers_modes():
                text = self.store.remember("text", self._text.make)
                if "moments" not in self.store:
                    gather_moments(self._model(), self._weights, text, self.store, self._report)
            self._model.cache_clear()
            self._keys = self.store["moments"]
        return self._keys

    def moments(self, name: str) -> Calibration:
        if (key := self.measure().get(name)) is None:
            return None
        isotropic = 0.0
        if name == self._embedding:  # a tied head's rows are looked up too, where errors in all columns count alike
            isotropic = float(
                (self.store["lookups"].sum() / output_moments(self.store[key], name).sum()).nan_to_num(0, 0)
            )
        return self._last_moments(key, isotropic)

    def outputs(self, name: str) -> Tensor | None:
        if key := self.measure().get(name):
            return output_moments(self.store[key], name)
        return self.store["lookups"][None, :, None, None] if name == self._embedding else None

    def remember(self, name: str, choice: Choice, encode: Callable[[], PackedTensor]) -> PackedTensor:
        self.has_encoded = True
        return self.store.remember(f"packed.{_digest(choice)}.{name}", encode)

    def distils(self, plan: Plan) -> bool:
        return self.request.effort.distils and is_worth_distilling(plan)

    def distil(self, plan: Plan, quantized: Callable[[], Any], skipped: Collection[str] = ()) -> Gains:
        """`quantized` gives the model as `plan` packs it. The parameters in `skipped` get no gains."""
        store, key = self.store, f"packed.{_digest(plan.choices)}.gains"
        with _outside_callers_modes():
            windows = store["text"]["windows"]
            examples = [Example(ids, store[f"predictions.{index}"]) for index, ids in enumerate(windows)]
            return distil(quantized(), plan, skipped, examples, store, key, self._report)

    def save_importance(self, output: Output) -> None:
        """Writes the importance matrix as llama.cpp does."""
        listed = inventory.of_model(self._skeleton, FORMATS["q8_0"])
        if not listed.in_llama_form:
            kind = type(self._skeleton).__name__
            raise PackweightError(f"llama.cpp's names for a {kind} are not known, so --save-imatrix cannot be used")
        statistics: dict[str, tuple[Tensor, Tensor]] = {}
        keys = self.measure()
        for name, weight in listed.weights.items():
            if name in keys and not weight.is_end:
                importance = self.store[keys[name]]["importance"]
                squares, counts = importance["squares"].clone(), importance["counts"].clone()
                squares = squares if weight.order is None else squares[:, weight.order]
                statistics |= dict.fromkeys(weight.file_names, (squares, counts))
        text = self.store["text"]
        write_importance(output, statistics, [self.request.title], text["asked_for"], text["windows"].shape[1])


@contextmanager
def _outside_callers_modes() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad(), upstream.without_autocast():  # on every device
        yield


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _tokenizer(model: Any, given: Any) -> Any:
    tokenizer = origin_of(inner_model(model)[1] or model).tokenizer() if given is None else given
    if tokenizer is None:
        raise PackweightError("calibrating on text needs tokenizer=, or token ids instead: the model's source has none")
    return tokenizer


def _leave_inference_mode(model: nn.Module) -> None:
    """No gradient goes back through tensors that were made in inference mode, so copies take their places."""
    with _outside_callers_modes():
        for names in tied_groups(model):
            if (old := model.get_parameter(names[0])).is_inference():
                assign(model, dict.fromkeys(names, nn.Parameter(old.clone(), old.requires_grad)))
        for name, buffer in model.named_buffers(remove_duplicate=False):
            if buffer.is_inference():
                setattr(*owner(model, name), buffer.clone())


@contextmanager
def calibrating_model(model: Any, request: Request, tokenizer: Any) -> Iterator[Calibrator]:
    """The model itself is measured, where it is, before any of its weights change."""
    _leave_inference_mode(model)
    modes = {module: module.training for module in model.modules()}
    with tempfile.TemporaryDirectory(prefix="packweight-", ignore_cleanup_errors=True) as folder:
        try:
            yield Calibrator(
                request, model.eval(), lambda: model, tokenizer, InProcessPrompter, Store(Path(folder)), silent
            )
        finally:
            for module, training in modes.items():
                module.training = training


@contextmanager
def calibrating_checkpoint(
    source: ModelSource, request: Request, folder: Path, keep: bool, report: Report
) -> Iterator[Calibrator]:
    """An 8-bit copy in `folder` is measured. The folder stays after an interruption, or if `keep`."""
    store = Store(folder / _fingerprint(source, request))
    try:
        with exclusively(store.folder.with_suffix(".lock"), f"calibrating this model in {folder}", wait=False):
            try:
                load = functools.partial(load_draft, source, store, request.effort.prefers_gpu, report)
                yield (calibrator := Calibrator(request, source.model, load, source.tokenizer, Prompter, store, report))
            except PackweightError:
                if not any(key in store for key in ("moments", "progress", "window.0")):
                    shutil.rmtree(store.folder, ignore_errors=True)
                raise
            if keep:
                store.discard("draft.")
                if calibrator.has_encoded:  # a dry run leaves the work of an interrupted one
                    store.discard("packed.")
            else:
                shutil.rmtree(store.folder, ignore_errors=True)
    finally:
        with suppress(OSError):  # it holds work that is kept, or that of another request
            folder.rmdir()


def _fingerprint(source: ModelSource, request: Request) -> str:
    """Work is taken up again only for the same files, text and settings."""
    files = (file.resolve() for file in source.files)
    stamps = sorted((str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files)
    ids = None if request.ids is None else request.ids.tolist()
    settings = request.documents or ids, request.tokens, request.seed
    return _digest((__version__, _LAYOUT, stamps, *settings)) + "-folded" * source.is_folded
