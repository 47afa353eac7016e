"""From one checkpoint to another in a new format: the work of `packweight quantize`."""

import os
import warnings
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from packweight.checkpoints.base import Checkpoint
from packweight.checkpoints.source import Source, open_checkpoint
from packweight.errors import PackweightError
from packweight.formats.blocks import FLOAT_BLOCKS
from packweight.formats.planar import FLOAT_TYPES
from packweight.quantizer import ranks
from packweight.quantizer.recipes import is_gguf, nearest_recipe, recipe_name
from packweight.quantizer.streaming import Job, Report, is_transformers, silent
from packweight.quantizer.to_folder import write_folder
from packweight.quantizer.to_gguf import write_gguf

# Without an importance matrix, these lose most of a model's quality.
_NEED_IMPORTANCE = ("iq2_xxs", "iq2_xs", "iq2_s", "iq2_m", "iq3_xxs", "q2_k_s")


def quantize_checkpoint(
    source: Source,
    output: str | os.PathLike[str],
    format: str,
    *,
    bits: float | None = None,
    imatrix: Path | None = None,
    calibration: Any = None,
    calibration_tokens: int | None = None,
    seed: int = 0,
    statistics: Path | None = None,
    save_imatrix: Path | None = None,
    force: bool = False,
    report: Report = silent,
    **hub: Any,
) -> Path:
    """Writes a GGUF file or a folder, as the format asks. Plain floats go to a file if its name ends in .gguf."""
    format, output = recipe_name(format), Path(os.path.expanduser(output))  # noqa: PTH111
    named_gguf = output.suffix.lower() == ".gguf"
    to_gguf = named_gguf if format in FLOAT_TYPES else is_gguf(format)
    if named_gguf and not to_gguf:
        raise PackweightError(f"{format} is not a GGUF type, so {output} cannot hold it; give a folder as the output")
    nearest_recipe(format, bits)
    if imatrix and (not to_gguf or format in FLOAT_BLOCKS):
        raise PackweightError(f"{format} takes no --imatrix; GGUF's block types do, such as q4_k_m")
    is_empty_folder = not to_gguf and output.is_dir() and not any(output.iterdir())
    for path in (None if is_empty_folder else output, save_imatrix):
        if path and os.path.lexists(path) and not force:
            raise PackweightError(f"{path} already exists; give another name, or --force to replace it")
    if save_imatrix and save_imatrix.resolve() == output.resolve():
        raise PackweightError(f"the model and its importance matrix cannot both be {output}; give two names")

    checkpoint = open_checkpoint(source, **hub)
    job = Job(checkpoint, format, bits, None, report)
    with torch.no_grad(), ExitStack() as stack:
        if any(option is not None for option in (calibration, calibration_tokens, bits)):
            from packweight.quantizer.calibration.request import choose_request
            from packweight.quantizer.calibration.study import studying_checkpoint

            skeleton = _skeleton(checkpoint)
            if request := choose_request(skeleton, format, bits, bool(imatrix), calibration, calibration_tokens, seed):
                ranks.refuse_calibration()
                folder = statistics or output.absolute().with_name(f"{output.absolute().name}.calibration.partial")
                studying = studying_checkpoint(checkpoint, skeleton, request, folder, bool(statistics), report)
                job = replace(job, study=stack.enter_context(studying))
        if (statistics or save_imatrix) and not job.study:
            raise PackweightError("--statistics and --save-imatrix need a --calibration: a text file, or self")
        _warn_of_losses(checkpoint, format, bool(imatrix or job.study))
        if save_imatrix and job.study:
            job.study.save_importance(save_imatrix)
        if to_gguf:
            write_gguf(job, output, imatrix)
        else:
            write_folder(job, output)
    return output


def _skeleton(checkpoint: Checkpoint) -> Any:
    if not is_transformers(checkpoint):
        return None
    from packweight.models.assemble import build_skeleton
    from packweight.models.pretrained import open_model

    return build_skeleton(open_model(checkpoint.path).config)


def _warn_of_losses(checkpoint: Checkpoint, format: str, has_importance: bool) -> None:
    found = {info.format for info in checkpoint.tensors.values() if len(info.shape) > 1}
    quantized = sorted(found - {*FLOAT_TYPES, "f64", "bool", "u8", "i8", "i16", "i32", "i64"})
    if quantized and format not in FLOAT_TYPES:
        warnings.warn(
            f"{checkpoint.path} is already quantized ({', '.join(quantized)}), and quantizing it again adds a second "
            "loss; start from the original model if you have it",
            stacklevel=3,
        )
    if format in _NEED_IMPORTANCE and not has_importance:
        warnings.warn(f"{format} loses much of a model's quality without --calibration or --imatrix", stacklevel=3)
