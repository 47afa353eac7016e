"""What commands read from standard input."""

import contextlib
import sys
from collections.abc import Iterator

from packweight.errors import PackweightError


def piped_lines() -> Iterator[str]:
    """The lines with their ends, less the byte order mark and carriage returns of a file from Windows."""
    refusal = PackweightError(f"standard input is not {sys.stdin.encoding} text; save it in that encoding")
    try:
        for line in sys.stdin:
            if "\0" in line:  # UTF-16, where the locale lets any byte through
                raise refusal
            yield line.removeprefix("\ufeff").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise refusal from error


def typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives input() editing and history)
    with contextlib.suppress(EOFError):
        while True:
            yield input("> " if sys.stdout.isatty() else "")
