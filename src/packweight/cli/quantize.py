"""`packweight quantize`."""

from pathlib import Path
from typing import Annotated

import typer

from packweight.checkpoints.adapter import LORA_TYPES, is_adapter
from packweight.checkpoints.mmproj import mmproj_beside
from packweight.checkpoints.paths import user_path
from packweight.checkpoints.publishing import identity_of
from packweight.checkpoints.source import locate, open_checkpoint
from packweight.cli import options
from packweight.cli.inspect import print_formats
from packweight.cli.loading import use_threads
from packweight.cli.output import note, progress
from packweight.cli.plan import print_fallbacks, print_plan
from packweight.errors import PackweightError
from packweight.quantizer.size import byte_count

_FORMAT_HELP = (
    "A GGUF mix or type (q4_k_m, q8_0, iq4_xs, ...), w4a16, w8a16, fp8, nf4, fp4, int8, int4, higgs2/3/4 or bf16. "
    "With --bits or --size: gguf, higgs or exl2. For an adapter: f16 (the default), bf16, f32 or q8_0."
)
_BASE_HELP = "Where SOURCE is an adapter: its base model, in place of the one that it names."
_CALIBRATION_HELP = (
    "A text file, or JSON Lines of texts or chats, to which the model adds a little of its own; "
    "or self, for text that the model samples; or none. "
    "With --bits, --size or --effort, self is the default."
)
_EFFORT_HELP = "How much work a calibration gets: quick, normal (the default) or best."
_SIZE_HELP = "The most that the whole output may take, such as 900MB or 4GiB."
_STATISTICS_HELP = "Keep the calibration's measurements in this folder, and use those that it has."


def quantize(
    source: options.Source,
    output: Annotated[Path, typer.Argument(metavar="OUTPUT", help="A .gguf file for GGUF types, otherwise a folder.")],
    format: Annotated[str | None, typer.Option("--format", help=_FORMAT_HELP)] = None,
    bits: options.Bits = None,
    size: Annotated[str | None, typer.Option(help=_SIZE_HELP)] = None,
    effort: Annotated[str | None, typer.Option(help=_EFFORT_HELP)] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan and the size, and write nothing.")] = False,
    adapter: options.Adapter = None,
    base: Annotated[str | None, typer.Option(help=_BASE_HELP)] = None,
    calibration: Annotated[str | None, typer.Option(metavar="TEXTFILE", help=_CALIBRATION_HELP)] = None,
    calibration_tokens: Annotated[
        int | None, typer.Option(help="How many tokens to use. By default, as --effort says.")
    ] = None,
    seed: Annotated[int, typer.Option(help="For the text that the model samples.")] = 0,
    statistics: Annotated[Path | None, typer.Option(help=_STATISTICS_HELP)] = None,
    save_imatrix: Annotated[Path | None, typer.Option(help="Also write the calibration's importance matrix.")] = None,
    imatrix: Annotated[Path | None, typer.Option(help="An importance matrix from llama-imatrix.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace OUTPUT and its mmproj file.")] = False,
    threads: options.Threads = None,
    revision: options.Revision = None,
) -> None:
    """Write a model in another format, a tensor at a time. The format bf16 dequantizes.

    --adapter is merged in first. If SOURCE itself is an adapter, OUTPUT is a LoRA for llama.cpp.
    """
    hub = options.hub_options(revision)
    limit = None if size is None else byte_count(size, "--size")
    if format is None and (bits or size) and output.suffix.lower() == ".gguf":
        format = "gguf"
    may_be_adapter = base or (format or LORA_TYPES[0]).lower() in LORA_TYPES
    converts_adapter = may_be_adapter and is_adapter(locate(source, weights=False, **hub))
    if converts_adapter:
        if size or effort or dry_run:
            raise PackweightError(f"{source} is an adapter, which takes no --size, --effort or --dry-run")
        if bits or adapter or calibration or calibration_tokens or statistics or save_imatrix or imatrix:
            raise PackweightError(f"{source} is an adapter, which takes no --bits, --adapter, --imatrix or calibration")
    elif base:
        raise PackweightError(f"--base is for converting an adapter, and {source} is none; --adapter merges one")
    elif format is None:
        raise typer.BadParameter("a model needs one, such as q4_k_m", param_hint="--format")
    from packweight.quantizer import ranks
    from packweight.quantizer.convert import convert_adapter, quantize_checkpoint
    from packweight.quantizer.progress import silent

    use_threads(threads)
    if converts_adapter:
        _describe(convert_adapter(source, output, format or LORA_TYPES[0], base=base, force=force, **hub))
        return
    tower = mmproj_beside(user_path(output).absolute())
    before, plans = identity_of([tower]), []
    with ranks.together():
        with progress() as report:
            written = quantize_checkpoint(
                source,
                output,
                str(format),
                adapter=adapter,
                bits=bits,
                size=limit,
                effort=effort and effort.lower(),
                dry_run=dry_run,
                planned=lambda plan, size: plans.append((plan, size() if dry_run else 0)),
                imatrix=imatrix,
                calibration=calibration if calibration in (None, "self", "none") else Path(str(calibration)),
                calibration_tokens=calibration_tokens,
                seed=seed,
                statistics=statistics,
                save_imatrix=save_imatrix,
                force=force,
                report=report if ranks.is_first() else silent,
                **hub,
            )
        ((plan, nbytes),) = plans
        if dry_run:
            print_plan(plan, nbytes)
        else:
            _describe(written)
        print_fallbacks(plan)
        if identity_of([tower]) != before:
            note(f"wrote {mmproj_beside(written)}, with the vision tower")


def _describe(written: Path) -> None:
    note(f"wrote {written}")
    print_formats(open_checkpoint(written).tensors)
