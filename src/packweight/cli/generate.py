"""`packweight generate`."""

from typing import Annotated

import typer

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
    system: options.System = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    max_new_tokens: options.MaxNewTokens = 256,
    sampling: Sampling,
    loader: Loader,
) -> None:
    """Answer one prompt."""
    if raw and system is not None:
        raise PackweightError("--system goes into the chat template, which --raw leaves out; drop one of them")
    prompt = "".join(piped_lines()) if prompt == "-" else prompt
    tokenizer = loader.tokenizer(source)
    if not raw and not tokenizer.chat_template:
        if system is not None:
            raise PackweightError(f"{source} has no chat template to hold a system prompt; drop --system")
        note("The model has no chat template, so it continues the prompt as it is.")
        raw = True
    from packweight.cli.conversation import Conversation

    with loader.running():
        conversation = Conversation(loader, source, tokenizer, sampling, max_new_tokens, system)
        if raw:
            conversation.complete(prompt)
        else:
            conversation.answer(prompt)
