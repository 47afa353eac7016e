"""`packweight inspect`."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Annotated, Any

import typer

from packweight.checkpoints.base import Checkpoint, TensorInfo
from packweight.checkpoints.source import open_checkpoint
from packweight.cli import options
from packweight.cli.output import number, plain, print_json, print_table, size
from packweight.quantizer.size import bits_per_weight, block_bits_per_weight

_SHOWN_ITEMS = 6
_SHOWN_CHARACTERS = 100


def inspect(
    source: options.Source,
    full: Annotated[bool, typer.Option("--full", help="Do not abridge long arrays and strings.")] = False,
    headers_only: Annotated[bool, typer.Option("--headers-only", help="Do not check whether it loads.")] = False,
    json: options.Json = False,
    revision: options.Revision = None,
) -> None:
    """Show a checkpoint's metadata, tensors and true bits per weight, and whether it will load."""
    checkpoint = open_checkpoint(source, **options.hub_options(revision))
    tensors = checkpoint.tensors
    if json:
        total = _totals(list(tensors.values()))
        print_json(
            {
                "path": str(checkpoint.path),
                "weights": total["weights"],
                "bytes": total["bytes"],
                "bits_per_weight": block_bits_per_weight(tensors),
                "formats": _totals_by_format(tensors),
                "metadata": checkpoint.metadata if full else _abridged(checkpoint.metadata),
                "tensors": {name: _tensor_entry(tensor) for name, tensor in tensors.items()},
            }
            | ({} if headers_only else _verdict(checkpoint))
        )
        return
    if checkpoint.metadata:
        metadata = ((key, _as_text(value, full)) for key, value in _flattened(checkpoint.metadata))
        print_table(("key", "value"), metadata, text_columns=2)
        print()
    print_table(("tensor", "format", "shape", "size", "bits"), itertools.starmap(_tensor_row, tensors.items()), 3)
    print()
    print_formats(tensors)
    if not headers_only:
        print(flush=True)  # the check takes a while
        _print_verdict(**_verdict(checkpoint))


def _verdict(checkpoint: Checkpoint) -> dict[str, Any]:
    from packweight.models.dry_run import dry_run  # it imports transformers

    verdict = dry_run(checkpoint)
    return {"loads": verdict.model is not None, **verdict._asdict()}


def _print_verdict(loads: bool, model: str, execution_path: str, model_problem: str, tokenizer_problem: str) -> None:
    if loads:
        print(plain(f"It loads as {model}. Path on the CPU: {execution_path}."))
    else:
        print(plain(f"It does not load as a transformers model: {model_problem}"))
    if tokenizer_problem:
        print(plain(f"Its tokenizer does not load: {tokenizer_problem}"))


def print_formats(tensors: Mapping[str, TensorInfo]) -> None:
    """The table of formats, sizes and true bits per weight."""
    rows = [*_totals_by_format(tensors).items(), ("all", _totals(list(tensors.values())))]
    print_table(("format", "tensors", "weights", "size", "bits"), itertools.starmap(_format_row, rows))
    if (bits := block_bits_per_weight(tensors)) is not None:
        print(f"\n{bits:.2f} bits per weight in the blocks' linear layers", flush=True)


def _totals_by_format(tensors: Mapping[str, TensorInfo]) -> dict[str, dict[str, Any]]:
    """The format with the most bytes comes first."""
    groups: dict[str, list[TensorInfo]] = {}
    for tensor in tensors.values():
        groups.setdefault(tensor.format, []).append(tensor)
    return dict(sorted(((name, _totals(group)) for name, group in groups.items()), key=lambda item: -item[1]["bytes"]))


def _totals(tensors: list[TensorInfo]) -> dict[str, Any]:
    return {
        "tensors": len(tensors),
        "weights": sum(math.prod(tensor.shape) for tensor in tensors),
        "bytes": sum(tensor.nbytes for tensor in tensors),
        "bits_per_weight": bits_per_weight(tensors),
    }


def _tensor_entry(tensor: TensorInfo) -> dict[str, Any]:
    bits = bits_per_weight([tensor])
    return {"format": tensor.format, "shape": tensor.shape, "bytes": tensor.nbytes, "bits_per_weight": bits}


def _tensor_row(name: str, tensor: TensorInfo) -> tuple[str, ...]:
    return name, tensor.format, str(list(tensor.shape)), size(tensor.nbytes), number(bits_per_weight([tensor]), ".2f")


def _format_row(name: str, totals: dict[str, Any]) -> tuple[str, ...]:
    bits = number(totals["bits_per_weight"], ".2f")
    return name, str(totals["tensors"]), f"{totals['weights']:,}", size(totals["bytes"]), bits


def _flattened(metadata: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in metadata.items():
        if isinstance(value, Mapping) and value:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _is_array(value: Any) -> bool:
    return isinstance(value, Sized) and isinstance(value, Iterable) and not isinstance(value, str | Mapping)


def _abridged(value: Any) -> Any:
    """For JSON: a long array becomes its length and its first items."""
    if isinstance(value, Mapping):
        return {key: _abridged(item) for key, item in value.items()}
    if not _is_array(value):
        return value
    first = [_abridged(item) for item in itertools.islice(value, _SHOWN_ITEMS)]
    return first if len(value) <= _SHOWN_ITEMS else {"length": len(value), "first": first}


def _as_text(value: Any, full: bool) -> str:
    if _is_array(value):
        shown = list(itertools.islice(value, None if full else _SHOWN_ITEMS))
        items = [f'"{_as_text(item, full)}"' if isinstance(item, str) else _as_text(item, full) for item in shown]
        return (
            f"[{', '.join(items)}]" if len(shown) == len(value) else f"[{', '.join(items)}, ...] ({len(value):,} items)"
        )
    text = f"{value:.7g}" if isinstance(value, float) and not full else str(value)
    if full or len(text) <= _SHOWN_CHARACTERS:
        return plain(text)
    return f"{plain(text[:_SHOWN_CHARACTERS])}... ({len(text):,} characters)"
