"""What commands read from standard input."""

import contextlib
import sys
from collections.abc import Iterator

from packweight.quantizer.text import decoded_lines


def piped_lines() -> Iterator[str]:
    return decoded_lines(sys.stdin.buffer, "standard input")


def typed_turns() -> Iterator[str]:
    """A paste is one turn, and so are lines that Alt-Enter joins. The history stays in memory."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session = PromptSession[str]([("ansigreen", "> ")], key_bindings=keys, output=create_output(always_prefer_tty=True))
    with contextlib.suppress(EOFError):
        while True:
            try:
                turn = session.prompt()
            except KeyboardInterrupt:
                if not session.default_buffer.text:  # otherwise it only drops what was typed
                    raise
            else:
                yield turn
