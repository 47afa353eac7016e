"""How long work tells of its progress."""

from collections.abc import Callable

# Told the stage, how many of its steps are done, and how many there are.
Report = Callable[[str, int, int], None]


def silent(stage: str, done: int, total: int) -> None:
    """Reports to nobody."""
