"""`packweight chat`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from packweight.chat.images import read_image
from packweight.cli import options
from packweight.cli.input import piped_lines, typed_turns
from packweight.cli.loading import Loader
from packweight.cli.output import note
from packweight.cli.sampling import Sampling
from packweight.errors import PackweightError

if TYPE_CHECKING:
    from packweight.cli.conversation import Conversation

_HELP = "Alt-Enter adds a line, /thinking on|off switches, /clear starts again, Ctrl-C stops an answer, Ctrl-D leaves."
_IMAGE = "/image "
_IMAGE_HELP = f" {_IMAGE}FILE adds a picture to the next question."


def chat(
    *,
    source: options.Source,
    image: options.Images = None,
    system: options.System = None,
    think: options.Think = None,
    max_new_tokens: options.MaxNewTokens = 1024,
    sampling: Sampling,
    loader: Loader,
) -> None:
    """Talk with a model."""
    images = [read_image(path) for path in image or ()]
    tokenizer = loader.tokenizer(source)
    processor = loader.processor(source, tokenizer) if images or loader.mmproj else None
    if not (processor or tokenizer).chat_template:
        raise PackweightError(f"{source} has no chat template; use an instruct model, or `packweight generate`")
    from packweight.chat.prompts import Prompter
    from packweight.cli.conversation import Conversation

    with Prompter(tokenizer, processor) as prompter, loader.running():
        conversation = Conversation(loader, source, prompter, sampling, max_new_tokens, system)
        conversation.think(think)
        _converse(conversation, images)


def _converse(conversation: "Conversation", images: list[bytes]) -> None:
    """`images` go with the next question."""
    interactive, help = sys.stdin.isatty(), _HELP + _IMAGE_HELP * conversation.takes_images
    if interactive:
        note(help)
    # Any other line that starts with a slash is the model's: some have switches such as /no_think.
    for line in map(str.strip, typed_turns() if interactive else piped_lines()):
        if line in ("/exit", "/quit"):
            return
        try:
            if line == "/help":
                note(help)
            elif line == "/clear":
                conversation.forget()
                images = []
            elif line in ("/thinking on", "/thinking off"):
                conversation.think(line.endswith("on"))
            elif line.startswith(_IMAGE):
                if not conversation.takes_images:
                    raise PackweightError("the chat takes pictures if it is started with --image or --mmproj")
                images = [*images, read_image(Path(line.removeprefix(_IMAGE).strip(" '\"")))]
            elif line:
                shown, images = images, []
                conversation.answer(line, shown)
        except (KeyboardInterrupt, PackweightError) as error:
            if not interactive:
                raise
            forgotten = "" if line.startswith("/") else " This turn is forgotten; /clear forgets them all."
            note(f"\n{str(error) or 'Stopped'}.{forgotten}")
