"""`packweight eval`."""

import dataclasses
import functools
import gc
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import packweight as pw
from packweight.checkpoints.base import Checkpoint
from packweight.checkpoints.paths import user_path
from packweight.cli import options
from packweight.cli.loading import Loader
from packweight.cli.output import number, print_json, print_table, progress, size
from packweight.cli.plot import check_plot, plot_divergence
from packweight.errors import PackweightError
from packweight.quantizer.size import block_bits_per_weight
from packweight.quantizer.text import read_text

if TYPE_CHECKING:
    from torch import Tensor

    from packweight.quantizer.evaluation import Scores

_DEFAULT_CONTEXT = 512
_PERCENTILES = {"kl_p99": 99, "kl_p999": 99.9}  # they show whether a few tokens go badly wrong


def evaluate(
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE", help=options.SOURCE_HELP, show_default=False)],
    text: Annotated[Path, typer.Option(help="The text file to predict.")],
    reference: Annotated[str | None, typer.Option(help="The original model, for KL and top-1 agreement.")] = None,
    context: Annotated[
        int | None, typer.Option(min=1, help="Tokens in a window. By default 512, or the model's context if shorter.")
    ] = None,
    tokens: Annotated[int, typer.Option(min=0, help="Score at most this many tokens (0: the whole text).")] = 4096,
    plot: Annotated[Path | None, typer.Option(help="Draw KL against size in this .svg, .png or .pdf file.")] = None,
    json: options.Json = False,
    mmproj: options.Mmproj = None,
    device: options.Device = "cpu",
    dtype: options.Dtype = None,
    threads: options.Threads = None,
    exact: options.Exact = True,
    revision: options.Revision = None,
) -> None:
    """Measure perplexity, and the distance from a reference model."""
    if plot is not None:
        if not reference:
            raise PackweightError("--plot draws KL, which needs --reference")
        plot = user_path(plot)
        check_plot(plot, text)
    content = read_text(text)
    loader = Loader(mmproj=mmproj, device=device, dtype=dtype, threads=threads, exact=exact, revision=revision)
    # Every name is checked before the first model spends minutes.
    sizes = {name: _sizes(loader.checkpoint(name)) for name in [*sources, *filter(None, [reference])]}
    rows: list[dict[str, Any]] = []
    try:
        for name, scores in _measure(loader, sources, reference, content, context, tokens or None):
            rows.append({"source": name, **sizes[name], **_figures(scores)})
    finally:  # a later model's failure, or Ctrl-C, does not lose the earlier models' minutes
        if len(rows) > bool(reference):
            _print_rows(rows, bool(reference), json)
    if plot is not None:
        plot_divergence(rows[1:], plot)


def _print_rows(rows: list[dict[str, Any]], first_is_reference: bool, json: bool) -> None:
    if json:
        for row in rows[first_is_reference:]:
            print_json(row | {"reference_perplexity": rows[0]["perplexity"] if first_is_reference else None})
    else:
        tails = (f"KL {percent}%" for percent in _PERCENTILES.values())
        header = ("model", "size", "bits", "tokens", "perplexity", "KL", "top-1", *tails)
        columns = header.index("KL") if not first_is_reference else None
        print_table(header[:columns], [_cells(row)[:columns] for row in rows])


def _measure(
    loader: Loader, sources: list[str], reference: str | None, text: str, context: int | None, tokens: int | None
) -> Iterator[tuple[str, "Scores"]]:
    """The reference's scores, if there is one, then each source's. One model is in memory at a time."""
    from packweight.models.continuation import context_limit
    from packweight.quantizer.evaluation import Reference, cut_windows, score

    def windows_for(model: Any, tokenizer: Any) -> list["Tensor"]:
        length = context or min(_DEFAULT_CONTEXT, context_limit(model) or _DEFAULT_CONTEXT)
        return cut_windows(tokenizer, text, length, tokens)

    recorded = None
    with loader.running(), progress() as report, tempfile.TemporaryFile() as file:
        if reference:
            tokenizer = loader.tokenizer(reference)
            for source in sources:
                _check_same_tokens(loader.tokenizer(source), tokenizer, source, reference)
            model = dataclasses.replace(loader, mmproj=None).model(reference)
            with _naming(reference), pw.precision("exact"):
                windows = windows_for(model, tokenizer)
                recorded = Reference.record(model, windows, file, functools.partial(report, f"scoring {reference}"))
            yield reference, recorded.scores
        for source in sources:
            model = None
            gc.collect()  # models hold reference cycles
            model = loader.model(source)
            tokenizer = None if recorded else loader.tokenizer(source)
            with _naming(source):
                windows = windows if recorded else windows_for(model, tokenizer)
                scores = score(model, windows, recorded, functools.partial(report, f"scoring {source}"))
            yield source, scores


@contextmanager
def _naming(source: str) -> Iterator[None]:
    try:
        yield
    except PackweightError as error:
        raise PackweightError(f"cannot score {source}: {error}") from error


def _check_same_tokens(tokenizer: Any, expected: Any, source: str, reference: str) -> None:
    ours, theirs = tokenizer.get_vocab(), expected.get_vocab()
    same = sum(ours.get(token) == index for token, index in theirs.items())
    # Converters add padding tokens and respell a few special ones.
    if same < 0.95 * min(len(ours), len(theirs)):
        raise PackweightError(
            f"{source} and {reference} have different vocabularies, so their predictions cannot be compared; "
            "give the model that it was made from as --reference"
        )


def _sizes(checkpoint: Checkpoint) -> dict[str, Any]:
    return {
        "bytes": sum(tensor.nbytes for tensor in checkpoint.tensors.values()),
        "bits_per_weight": block_bits_per_weight(checkpoint.tensors),
    }


def _figures(scores: "Scores") -> dict[str, Any]:
    figures: dict[str, Any] = {"tokens": scores.tokens}
    for name, estimate in (("perplexity", scores.perplexity), ("kl", scores.kl), ("top1", scores.top1)):
        figures |= {name: estimate and estimate.mean, f"{name}_stderr": estimate and estimate.error}
    return figures | {name: scores.kl_percentile(percent) for name, percent in _PERCENTILES.items()}


def _cells(row: dict[str, Any]) -> list[str]:
    estimates = [
        "-" if row[name] is None else f"{row[name]:{spec}} ± {row[f'{name}_stderr']:{spec}}"
        for name, spec in (("perplexity", ".3f"), ("kl", ".5f"), ("top1", ".1%"))
    ]
    estimates += [number(row[name], ".3f") for name in _PERCENTILES]
    return [row["source"], size(row["bytes"]), number(row["bits_per_weight"], ".2f"), str(row["tokens"]), *estimates]
