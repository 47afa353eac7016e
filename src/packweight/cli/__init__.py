"""The command line. Commands import torch and transformers when they run, so help is instant."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from packweight import PackweightError, __version__
from packweight.cli.bench import bench
from packweight.cli.chat import chat
from packweight.cli.evaluate import evaluate
from packweight.cli.generate import generate
from packweight.cli.inspect import inspect
from packweight.cli.options import ungrouped
from packweight.cli.output import note
from packweight.cli.quantize import quantize
from packweight.cli.serve import serve

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
app.command()(ungrouped(generate))
app.command()(ungrouped(chat))
app.command()(ungrouped(serve))
app.command()(inspect)
app.command()(quantize)
app.command("eval")(evaluate)
app.command()(ungrouped(bench))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"packweight {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Run, inspect, write and compare weight-quantized models."""


def _show_warning(message: Warning | str, *location: Any, **more: Any) -> None:
    note(f"warning: {message}")


def _is_out_of_memory(error: Exception) -> bool:
    # torch's CPU allocator raises a bare RuntimeError, and torch may not be imported.
    return type(error).__name__ in ("MemoryError", "OutOfMemoryError") or "DefaultCPUAllocator" in str(error)


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs one command and exits. Typer already exits quietly on Ctrl-C (130) and on a closed pipe (1)."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app(arguments, prog_name="packweight")
    except (PackweightError, OSError) as error:
        note(f"error: {error}")
        sys.exit(1)
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        note("error: out of memory; use a smaller model or format, a shorter context or a smaller batch")
        sys.exit(1)
