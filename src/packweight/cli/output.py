"""What commands print: results on stdout, progress on stderr, and nothing that a terminal would obey."""

import json
import math
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.cells import cell_len

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# One long name should not push every other row of a table across the screen.
_WIDEST_PADDING = 72
_SECONDS_BETWEEN_LINES = 10


def _escape(text: str) -> str:
    return text.encode("unicode_escape").decode()


def plain(text: str) -> str:
    """The text on one line, with everything unprintable spelled out."""
    return text if text.isprintable() else "".join(char if char.isprintable() else _escape(char) for char in text)


def prose(text: str) -> str:
    """The text with its lines and tabs, but with terminal controls spelled out."""
    return _CONTROL.sub(lambda match: _escape(match[0]), text)


def note(message: str) -> None:
    print(prose(message), file=sys.stderr, flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> None:
    """Aligned columns, one line a row however narrow the terminal, so that grep works. Numbers go to the right."""
    lines = [[plain(cell) for cell in row] for row in (header, *rows)]
    widths = [min(max(map(cell_len, column)), _WIDEST_PADDING) for column in zip(*lines, strict=True)]
    for line in lines:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        cells = [cell + gaps[i] if i < text_columns else gaps[i] + cell for i, cell in enumerate(line)]
        print("  ".join(cells).rstrip())
    sys.stdout.flush()


def print_json(value: Any) -> None:
    print(json.dumps(_jsonable(value)), flush=True)


def _jsonable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _jsonable(item) for key, item in value.items()}
    if isinstance(value, str | int | None):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)  # JSON has no NaN or infinity
    if hasattr(value, "tolist"):
        return _jsonable(value.tolist())
    return [_jsonable(item) for item in value] if isinstance(value, Iterable) else str(value)


def number(value: float | None, spec: str, unit: str = "") -> str:
    return "-" if value is None else f"{value:{spec}}{unit}"


def size(nbytes: float | None) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes is not None and nbytes >= scale:
            return f"{nbytes / scale:.2f} {unit}"
    return number(nbytes, ".0f", " B")


def rate_cells(rates: dict[str, float | None], unit: float = 1) -> list[str]:
    """Our rate, the peer's and their ratio."""
    ours, theirs = (rate and rate / unit for rate in (rates["packweight"], rates["peer"]))
    return [number(ours, ".1f"), number(theirs, ".1f"), number(rates["ratio"], ".2f", "x")]


@contextmanager
def progress() -> Iterator[Callable[[str, int, int], None]]:
    """Yields `report(stage, done, total)`: a bar with the time left on a terminal, otherwise a line now and then."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    # Without a thread that redraws it, the bar takes nothing from what is being timed.
    bar = Progress(*columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False)
    task = bar.add_task("", total=None)

    last_line = 0.0

    def report(stage: str, done: int, total: int) -> None:
        nonlocal last_line
        stage, starts = plain(stage), plain(stage) != bar.tasks[0].description
        if starts:
            bar.reset(task, description=stage, total=total)
        bar.update(task, completed=done, total=total, refresh=True)
        if not console.is_terminal and (starts or time.monotonic() - last_line > _SECONDS_BETWEEN_LINES):
            last_line, left = time.monotonic(), bar.tasks[0].time_remaining
            note(
                stage if starts else f"{stage}: {done}/{total}" + (f", {timedelta(seconds=left)} left" if left else "")
            )

    if console.is_terminal:
        with bar:
            yield report
    else:
        yield report
