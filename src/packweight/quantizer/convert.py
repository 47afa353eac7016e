"""From one checkpoint to another in a new format, or to a model in memory, one tensor at a time."""

import functools
import math
import os
import tempfile
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from packweight.checkpoints.adapter import LORA_TYPES, adapter_files, is_adapter, locate_adapter
from packweight.checkpoints.base import Checkpoint
from packweight.checkpoints.folder.output import FolderOutput
from packweight.checkpoints.gguf.file_types import file_type_keys
from packweight.checkpoints.gguf.writing import GGUFWriter
from packweight.checkpoints.paths import user_path
from packweight.checkpoints.publishing import Output
from packweight.checkpoints.source import Source as SourceName
from packweight.checkpoints.source import open_checkpoint
from packweight.errors import PackweightError
from packweight.formats.planar import FLOAT_TYPES
from packweight.formats.registry import FORMATS
from packweight.quantizer import ranks
from packweight.quantizer.budget import fit_budget
from packweight.quantizer.calibration.request import choose_request, wants_text
from packweight.quantizer.claims import Claims
from packweight.quantizer.encoding import Tensors, dense, encoded, naming
from packweight.quantizer.imatrix import read_imatrix
from packweight.quantizer.inventory import Inventory
from packweight.quantizer.plan import Plan, make_plan, warn_of_misfits
from packweight.quantizer.progress import Report, silent
from packweight.quantizer.recipes import Recipe, parse_recipe
from packweight.quantizer.sinks import open_sink, prepared
from packweight.quantizer.sources import ModelSource, Source, open_source, source_files
from packweight.tensor import PackedTensor

# Without an importance matrix, these lose most of a model's quality.
_NEED_IMPORTANCE = ("iq2_xxs", "iq2_xs", "iq2_s", "iq2_m", "iq3_xxs", "q2_k_s")
PathName = str | os.PathLike[str]


@torch.no_grad()
def quantize_checkpoint(
    name: SourceName,
    path: PathName,
    format: str,
    *,
    adapter: SourceName | None = None,
    bits: float | None = None,
    size: int | None = None,
    imatrix: PathName | None = None,
    calibration: Any = None,
    calibration_tokens: int | None = None,
    effort: str | None = None,
    seed: int = 0,
    statistics: PathName | None = None,
    save_imatrix: PathName | None = None,
    force: bool = False,
    dry_run: bool = False,
    report: Report = silent,
    planned: Callable[[Plan, Callable[[], int]], None] = lambda plan, size: None,
    **hub: Any,
) -> Path:
    """Writes a GGUF file or a folder, as the format asks. Plain floats go to a file if its name ends in .gguf.

    `adapter` is merged in first. `revision` and `subfolder` are those of the model alone. `planned` is shown the
    final plan, and may ask for the output's size. A `dry_run` ends there, and uses only a temporary folder.
    """
    recipe, path = parse_recipe(format, bits, size), user_path(path)
    to_gguf = _goes_to_gguf(recipe, path)
    if imatrix and not (to_gguf and recipe.format.takes_calibration):
        raise PackweightError(f"{recipe.name} takes no --imatrix; GGUF's block types do, such as q4_k_m")
    given = [user_path(each) for each in (imatrix, calibration) if isinstance(each, os.PathLike)]

    # The calibration's files outlast publishing, so that a run that fails even there can be taken up.
    with ExitStack() as kept_last, ExitStack() as stack:
        if dry_run:
            path = Path(kept_last.enter_context(tempfile.TemporaryDirectory()), path.resolve().name)
        output = Output(path, wait=False) if to_gguf else FolderOutput(path, overwrite=force, wait=False)
        outputs = [output, *([Output(save_imatrix, wait=False)] if save_imatrix and not dry_run else [])]
        work = user_path(statistics or path.absolute().with_name(f"{path.absolute().name}.calibration.partial"))
        claims = Claims(stack, outputs, work, force)
        if ranks.is_first():
            claims.take()
        checkpoint = open_checkpoint(name, **hub)
        if is_adapter(checkpoint.path):
            raise _no_model(name)
        adapter_file = None if adapter is None else locate_adapter(adapter, **_access(hub))
        given += adapter_files(adapter_file) if adapter_file else []
        claims.spare([*given, checkpoint.path, *source_files(checkpoint)])
        source = open_source(checkpoint, to_gguf, wants_text(recipe, bool(imatrix), calibration, effort), adapter_file)
        request = choose_request(
            getattr(source, "model", None), recipe, bool(imatrix), calibration, calibration_tokens, seed, effort
        )
        if (statistics or save_imatrix) and not request:
            raise PackweightError("--statistics and --save-imatrix need a --calibration: a text file, or self")

        inventory = _stored_part(source, recipe, to_gguf)
        recipe = recipe.for_values(sum(map(math.prod, source.shapes.values())))
        importance, keys = read_imatrix(user_path(imatrix), inventory) if imatrix else (None, {})
        plan = make_plan(inventory, recipe, {"importance": importance})
        _check_plan(source, plan)
        _warn_of_losses(checkpoint, recipe, bool(imatrix or request))

        ranks.refuse_sharing(calibrated=request is not None, sized=dry_run or size is not None)
        if ranks.is_first() and not dry_run:
            output.check_room(0 if recipe.has_limit else plan.nbytes)
        sink = open_sink(output, source, plan, keys, claims.take_further) if ranks.is_first() else None

        @functools.cache
        def others() -> int:
            assert sink
            tensors = ((name, tensor) for name, tensor in source.tensors() if not plan.weight(name))
            return sink.size_beside(prepared(source, tensors, plan, to_gguf))

        calibrator = None
        if request and isinstance(source, ModelSource):
            from packweight.quantizer.calibration.calibrator import calibrating_checkpoint

            calibrator = kept_last.enter_context(
                calibrating_checkpoint(source, request, work, bool(statistics), report)
            )
        plan = fit_budget(plan, source.tensors, calibrator, report, 0 if size is None else others())
        planned(plan, lambda: plan.nbytes + others())
        if dry_run:
            return path

        def packed(report: Report) -> Tensors:
            return encoded(prepared(source, source.tensors(report), plan, to_gguf), plan, calibrator)

        if calibrator:
            calibrator.measure()
            if save_imatrix:
                calibrator.save_importance(outputs[1])
        distils = calibrator and calibrator.distils(plan)
        tensors = _distilled(packed, source, plan, calibrator, report) if distils else packed(report)
        (sink.write if sink else ranks.help_first)(tensors)
        if size is not None and (written := sum(file.draft_size() for file in (output, *claims.further))) > size:
            raise PackweightError(
                f"{path} would take {written:,} bytes, since its layout cannot hold all layers packed; use gguf"
            )
    return path


def _distilled(
    packed: Callable[[Report], Tensors], source: Any, plan: Plan, calibrator: Any, report: Report
) -> Tensors:
    """The second pass over the tensors finds them packed already."""
    from packweight.quantizer.calibration.distillation import with_gains
    from packweight.quantizer.calibration.draft import build

    gains = calibrator.distil(plan, lambda: build(source, packed(report), calibrator.request.effort.prefers_gpu))
    widen = plan.inventory.in_llama_form  # there, norms are float32
    return ((name, with_gains(name, tensor, plan, gains, widen)) for name, tensor in packed(silent))


@torch.no_grad()
def convert_adapter(
    name: SourceName,
    path: PathName,
    format: str = "f16",
    *,
    base: SourceName | None = None,
    force: bool = False,
    **hub: Any,
) -> Path:
    """Writes an adapter as a LoRA for llama.cpp. `base` takes the place of the base model that the adapter names."""
    from packweight.models.lora.base import Base
    from packweight.models.lora.export import export_lora

    path, format = user_path(path), format.lower()
    if format not in LORA_TYPES or path.suffix.lower() != ".gguf":
        raise _no_model(name)
    output = Output(path, wait=False)
    with ExitStack() as stack:
        claims = Claims(stack, [output], path, force)
        claims.take()
        file = locate_adapter(name, **hub)
        model = Base(file, base, **_access(hub))
        claims.spare([*adapter_files(file), *(source_files(model.checkpoint) if model.checkpoint else ())])
        keys, factors = export_lora(file, model)
        tensors = [(key, _as_lora_type(key, factor, format)) for key, factor in factors.items()]
        GGUFWriter(output, keys | file_type_keys(format), tensors).write(tensors)
    return path


def _no_model(adapter: SourceName) -> PackweightError:
    return PackweightError(
        f"{adapter} is an adapter, which becomes a .gguf file of {', '.join(LORA_TYPES)}. For a whole model, give "
        "its base as the source and this as --adapter"
    )


def _access(hub: dict[str, Any]) -> dict[str, Any]:
    """The Hub options that hold for a second repository too."""
    return {name: value for name, value in hub.items() if name not in ("revision", "subfolder")}


def _as_lora_type(name: str, factor: Tensor, format: str) -> Tensor:
    """Rows as short as a rank often fill no block."""
    with naming(name):
        if format in FLOAT_TYPES or not FORMATS[format].fits(factor.shape[-1]):
            return dense(factor, FLOAT_TYPES.get(format, torch.float16))
        return PackedTensor([FORMATS[format].encode(dense(factor))])


def _goes_to_gguf(recipe: Recipe, path: Path) -> bool:
    is_named = path.suffix.lower() == ".gguf"
    if is_named and not recipe.format.in_gguf:
        raise PackweightError(
            f"{recipe.name} is not a GGUF type, so {path} cannot hold it; give a folder as the output"
        )
    return is_named if recipe.format.lossless else recipe.format.in_gguf


def _stored_part(source: Source, recipe: Recipe, to_gguf: bool) -> Inventory:
    """A folder of floats packs nothing, and the vision tower of a listed family is no part of its GGUF file."""
    inventory = source.inventory(recipe.format)
    if recipe.format.lossless and not to_gguf:
        return Inventory({})
    towers = [name for name, weight in inventory.weights.items() if not weight.file_names]
    return inventory.without(towers) if inventory.in_llama_form else inventory


def _check_plan(source: Source, plan: Plan) -> None:
    path, recipe = source.checkpoint.path, plan.recipe
    if not plan.choices and not recipe.format.lossless:
        if plan.misfits or isinstance(source, ModelSource):
            raise PackweightError(f"{path} has no weight that {recipe.name} can hold; nf4 takes any shape")
        warnings.warn(
            f"nothing in {path} was quantized: that takes a matrix of more than 1024 values whose name ends in "
            ".weight and, in a diffusion model, that lies in a block",
            stacklevel=2,
        )
    warn_of_misfits(plan)


def _warn_of_losses(checkpoint: Checkpoint, recipe: Recipe, has_importance: bool) -> None:
    found = {info.format for info in checkpoint.tensors.values() if len(info.shape) > 1}
    quantized = sorted(name for name in found if name in FORMATS and not FORMATS[name].lossless)
    if quantized and not recipe.format.lossless:
        warnings.warn(
            f"{checkpoint.path} is already quantized ({', '.join(quantized)}), and quantizing it again adds a second "
            "loss; start from the original model if you have it",
            stacklevel=3,
        )
    if recipe.name in _NEED_IMPORTANCE and not has_importance:
        warnings.warn(f"{recipe.name} loses much of a model's quality without --calibration or --imatrix", stacklevel=3)
