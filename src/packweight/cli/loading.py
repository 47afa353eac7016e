"""From a command's arguments to a model that is ready to run."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import packweight as pw
from packweight.checkpoints.adapter import locate_adapter
from packweight.checkpoints.base import Checkpoint
from packweight.checkpoints.mmproj import locate_mmproj
from packweight.checkpoints.source import locate, open_checkpoint
from packweight.cli import options
from packweight.cli.output import note
from packweight.errors import PackweightError

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel

_Format = Annotated[str | None, typer.Option("--format", help="Quantize while loading: q4_k_m, q8_0, nf4, higgs4, ...")]
_Fused = Annotated[bool, typer.Option("--fused/--no-fused", help="Use the fused decoder step where it applies.")]


@contextmanager
def _without_collections() -> Iterator[None]:
    """torch and transformers make a million objects as they are imported, which the collector would scan many times."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # together, these move them to the oldest generation unscanned
        gc.unfreeze()
        gc.enable()


@dataclass
class Loader:
    """The options that say how language models are loaded and run."""

    format: _Format = None
    bits: options.Bits = None
    adapter: options.Adapter = None
    mmproj: options.Mmproj = None
    device: options.Device = "cpu"
    dtype: options.Dtype = None
    threads: options.Threads = None
    exact: options.Exact = False
    fused: _Fused = True
    revision: options.Revision = None
    seconds: float = field(default=0.0, init=False)  # that the last model took to load, imports and download aside
    _paths: dict[str, Path] = field(default_factory=dict, init=False)
    _towers: dict[str, Path | None] = field(default_factory=dict, init=False)
    _adapter_tokenizer: Any = field(default=None, init=False)

    def __post_init__(self) -> None:
        if self.bits is not None and self.format is None:
            raise PackweightError("--bits needs a format to spend them on, such as --format exl2")

    def _locate(self, source: str) -> Path:
        """Asks the Hub once for each source."""
        if source not in self._paths:
            self._paths[source] = locate(source, **options.hub_options(self.revision))
        return self._paths[source]

    @cached_property
    def _adapter_file(self) -> Path | None:
        return None if self.adapter is None else locate_adapter(self.adapter)

    @_without_collections()
    def tokenizer(self, source: str) -> Any:
        """The adapter's, if it has one."""
        path = self.checkpoint(source).path  # a wrong file fails before the slow imports
        if self._adapter_file:
            from packweight.models.lora.tokenizer import adapter_tokenizer

            self._adapter_tokenizer = adapter_tokenizer(self._adapter_file, lambda: pw.load_tokenizer(path))
        return pw.load_tokenizer(path) if self._adapter_tokenizer is None else self._adapter_tokenizer

    @_without_collections()
    def processor(self, source: str, tokenizer: Any) -> Any:
        """From here on the source's model is loaded with its vision tower."""
        tower = self._tower(source, self.mmproj or True)
        from packweight.models.vision.processor import read_processor

        return read_processor(self._locate(source), tower, tokenizer)

    def takes_images(self, source: str) -> bool:
        """Without looking for a tower that was not asked for."""
        return bool(self.mmproj) or "vision_config" in self.checkpoint(source).metadata

    def _tower(self, source: str, mmproj: str | bool | None) -> Path | None:
        if mmproj and source not in self._towers:
            path = self._locate(source)
            self._towers[source] = found = locate_mmproj(source, path, mmproj, **options.hub_options(self.revision))
            if mmproj is True and found not in (None, path):
                note(f"using the vision tower in {found}")
        return self._towers.get(source)

    def checkpoint(self, source: str) -> Checkpoint:
        return open_checkpoint(self._locate(source))

    def model(self, source: str, may_embed: bool = False) -> "PreTrainedModel":
        path, adapter, tower = self._locate(source), self._adapter_file, self._tower(source, self.mmproj)
        with _without_collections():
            import transformers.modeling_utils

            from packweight.models.lora.tokenizer import stop_at_its_end_token
            from packweight.models.placement import resolve_dtype

        transformers.logging.disable_progress_bar()
        device = find_device(self.device)
        dtype = resolve_dtype(self.dtype, device)
        start = time.perf_counter()
        model = pw.from_pretrained(
            path, dtype, device, format=self.format, bits=self.bits, adapter=adapter, mmproj=tower
        )
        is_causal = model.can_generate() and not model.config.is_encoder_decoder
        if not is_causal and not (may_embed and hasattr(model, "embed")):
            raise PackweightError(f"{source} is a {type(model).__name__}; this command needs a causal language model")
        if self._adapter_tokenizer is not None:
            stop_at_its_end_token(model, self._adapter_tokenizer)
        self.seconds = time.perf_counter() - start
        return model

    @contextmanager
    def running(self) -> Iterator[None]:
        use_threads(self.threads)
        with pw.precision("exact" if self.exact else "fast"), pw.fused_step(self.fused):
            yield


def use_threads(threads: int | None) -> None:
    import torch

    if threads is not None:
        torch.set_num_threads(threads)


def find_device(name: str) -> "torch.device":
    import torch

    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise PackweightError(f"unknown device {name!r}; use cpu, cuda, cuda:1 or mps") from error
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    if device.type != "cpu" and (device.index or 0) >= count:
        raise PackweightError(f"torch {torch.__version__} finds no device {name} here; use --device cpu")
    return device


def describe_path(model: "PreTrainedModel") -> str:
    """The decoder step, kernels and threads that the model runs on."""
    import torch

    from packweight.benchmarks.machine import kernel_name

    threads = f", threads: {torch.get_num_threads()}" if model.device.type == "cpu" else ""
    dtype = str(model.dtype).removeprefix("torch.")
    return f"{pw.execution_path(model)}; {kernel_name(model.device.type)} kernels, {dtype}{threads}"
