"""`packweight quantize`."""

from pathlib import Path
from typing import Annotated

import typer

from packweight.cli import options
from packweight.cli.output import note, progress

_FORMAT_HELP = "A GGUF mix or type (q4_k_m, q8_0, iq4_xs, ...), nf4, fp4, int8, int4, higgs2/3/4, exl2, or bf16."


def quantize(
    source: options.Source,
    output: Annotated[Path, typer.Argument(metavar="OUTPUT", help="A .gguf file for GGUF types, otherwise a folder.")],
    format: Annotated[str, typer.Option("--format", help=_FORMAT_HELP, show_default=False)],
    bits: options.Bits = None,
    imatrix: Annotated[Path | None, typer.Option(help="An importance matrix from llama-imatrix.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace OUTPUT if it exists.")] = False,
    threads: options.Threads = None,
    revision: options.Revision = None,
) -> None:
    """Write a model in another format, a tensor at a time. The format bf16 dequantizes."""
    from packweight.checkpoints.source import open_checkpoint
    from packweight.cli.inspect import print_formats
    from packweight.quantizer.convert import quantize_checkpoint

    options.use_threads(threads)
    with progress() as report:
        written = quantize_checkpoint(
            source,
            output,
            format,
            bits=bits,
            imatrix=imatrix,
            force=force,
            report=lambda done, total: report("quantizing (%)", 100 * done // max(total, 1), 100),
            **options.hub_options(revision),
        )
    note(f"wrote {written}")
    print_formats(open_checkpoint(written).tensors)
