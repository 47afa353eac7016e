"""`packweight generate`."""

from typing import Annotated

import typer

from packweight.chat.images import read_image
from packweight.cli import options
from packweight.cli.input import piped_lines
from packweight.cli.loading import Loader
from packweight.cli.output import note
from packweight.cli.sampling import Sampling
from packweight.errors import PackweightError


def generate(
    *,
    source: options.Source,
    prompt: Annotated[str, typer.Option("--prompt", "-p", help="The prompt, or - to read it from standard input.")],
    image: options.Images = None,
    system: options.System = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    think: options.Think = None,
    max_new_tokens: options.MaxNewTokens = 256,
    sampling: Sampling,
    loader: Loader,
) -> None:
    """Answer one prompt."""
    if raw and (system is not None or think is not None):
        raise PackweightError("--system and --think go into the chat template, which --raw leaves out; drop one")
    prompt = "".join(piped_lines()) if prompt == "-" else prompt
    if not (prompt if raw else prompt.strip()):
        raise PackweightError("the prompt is empty; give some text")
    images = [read_image(path) for path in image or ()]
    tokenizer = loader.tokenizer(source)
    processor = loader.processor(source, tokenizer) if images else None
    if not raw and not (processor or tokenizer).chat_template:
        if system is not None:
            raise PackweightError(f"{source} has no chat template to hold a system prompt; drop --system")
        note("The model has no chat template, so it continues the prompt as it is.")
        raw = True
    from packweight.chat.prompts import Prompter
    from packweight.cli.conversation import Conversation

    with Prompter(tokenizer, processor) as prompter, loader.running():
        conversation = Conversation(loader, source, prompter, sampling, max_new_tokens, system)
        conversation.think(think)
        (conversation.continue_raw if raw else conversation.answer)(prompt, images)
