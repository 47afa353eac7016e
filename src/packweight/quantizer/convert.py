"""From one checkpoint to another in a new format: the work of `packweight quantize`."""

import os
import warnings
from pathlib import Path
from typing import Any

import torch

from packweight.checkpoints.base import Checkpoint
from packweight.checkpoints.source import Source, open_checkpoint
from packweight.errors import PackweightError
from packweight.formats.blocks import FLOAT_BLOCKS
from packweight.quantizer.recipes import is_gguf, recipe_name
from packweight.quantizer.streaming import FLOAT_DTYPES, Report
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
    force: bool = False,
    report: Report = lambda done, total: None,
    **hub: Any,
) -> Path:
    """Writes a GGUF file or a folder, as the format asks. Plain floats go to a file if its name ends in .gguf."""
    format, output = recipe_name(format), Path(os.path.expanduser(output))  # noqa: PTH111
    named_gguf = output.suffix.lower() == ".gguf"
    to_gguf = named_gguf if format in FLOAT_DTYPES else is_gguf(format)
    if named_gguf and not to_gguf:
        raise PackweightError(f"{format} is not a GGUF type, so {output} cannot hold it; give a folder as the output")
    if bits is not None and format != "exl2":
        raise PackweightError(f"{format} has a fixed size and takes no --bits; exl2 does")
    if imatrix and (not to_gguf or format in FLOAT_BLOCKS):
        raise PackweightError(f"{format} takes no --imatrix; GGUF's block types do, such as q4_k_m")
    is_empty_folder = not to_gguf and output.is_dir() and not any(output.iterdir())
    if os.path.lexists(output) and not is_empty_folder and not force:
        raise PackweightError(f"{output} already exists; give another name, or --force to replace it")

    checkpoint = open_checkpoint(source, **hub)
    _warn_of_losses(checkpoint, format, bool(imatrix))
    with torch.no_grad():
        if to_gguf:
            write_gguf(checkpoint, output, format, imatrix, report)
        else:
            write_folder(checkpoint, output, format, {} if bits is None else {"bits": bits}, report)
    return output


def _warn_of_losses(checkpoint: Checkpoint, format: str, has_importance: bool) -> None:
    found = {info.format for info in checkpoint.tensors.values() if len(info.shape) > 1}
    quantized = sorted(found - {*FLOAT_DTYPES, "f64", "bool", "u8", "i8", "i16", "i32", "i64"})
    if quantized and format not in FLOAT_DTYPES:
        warnings.warn(
            f"{checkpoint.path} is already quantized ({', '.join(quantized)}), and quantizing it again adds a second "
            "loss; start from the original model if you have it",
            stacklevel=3,
        )
    if format in _NEED_IMPORTANCE and not has_importance:
        warnings.warn(f"{format} loses much of a model's quality without --imatrix", stacklevel=3)
