"""`packweight chat`."""

import sys
from typing import TYPE_CHECKING

from packweight.cli import options
from packweight.cli.input import piped_lines, typed_lines
from packweight.cli.loading import Loader
from packweight.cli.output import note
from packweight.cli.sampling import Sampling
from packweight.errors import PackweightError

if TYPE_CHECKING:
    from packweight.cli.conversation import Conversation

_HELP = "/clear starts again, Ctrl-C stops an answer, /exit or Ctrl-D leaves."


def chat(
    *,
    source: options.Source,
    system: options.System = None,
    max_new_tokens: options.MaxNewTokens = 1024,
    sampling: Sampling,
    loader: Loader,
) -> None:
    """Talk with a model, one line a turn."""
    tokenizer = loader.tokenizer(source)
    if not tokenizer.chat_template:
        raise PackweightError(f"{source} has no chat template; use an instruct model, or `packweight generate`")
    from packweight.cli.conversation import Conversation

    with loader.running():
        _converse(Conversation(loader, source, tokenizer, sampling, max_new_tokens, system))


def _converse(conversation: "Conversation") -> None:
    interactive = sys.stdin.isatty()
    if interactive:
        note(_HELP)
    # Any other line that starts with a slash is the model's: some have switches such as /no_think.
    for line in map(str.strip, typed_lines() if interactive else piped_lines()):
        if line in ("/exit", "/quit"):
            return
        if line == "/help":
            note(_HELP)
        elif line == "/clear":
            conversation.forget()
        elif line:
            try:
                conversation.answer(line)
            except (KeyboardInterrupt, PackweightError) as error:
                if not interactive:
                    raise
                note(f"\n{str(error) or 'Stopped'}. This turn is forgotten; /clear forgets them all.")
