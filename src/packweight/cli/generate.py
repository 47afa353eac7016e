"""`packweight generate` and `packweight chat`."""

import contextlib
import math
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from packweight.cli import options
from packweight.cli.loading import Loader, describe_path, running
from packweight.cli.output import note
from packweight.errors import PackweightError

if TYPE_CHECKING:
    from packweight.cli.speaker import Speaker

# Dividing by a lower temperature can overflow, and the outcome would be the greedy one anyway.
_COLDEST = 1e-4

System = Annotated[str | None, typer.Option(help="A system prompt.")]
MaxNewTokens = Annotated[int, typer.Option("--max-new-tokens", "-n", min=1, help="The longest answer.")]
Temperature = Annotated[float | None, typer.Option(min=0, help="Sample at this temperature. By default, greedy.")]
TopK = Annotated[int | None, typer.Option(min=0, help="Sample from the K likeliest tokens (0: from all).")]
TopP = Annotated[float | None, typer.Option(min=0, max=1, help="Sample from the likeliest tokens that add up to P.")]
MinP = Annotated[float | None, typer.Option(min=0, max=1, help="Leave out tokens under P times the likeliest.")]
RepetitionPenalty = Annotated[float | None, typer.Option(min=0, help="Above 1, repeated tokens become less likely.")]
Seed = Annotated[int | None, typer.Option(min=0, max=2**63 - 1, help="Makes sampling repeatable.")]


def generate(
    source: options.Source,
    prompt: Annotated[str, typer.Option("--prompt", "-p", help="The prompt, or - to read it from standard input.")],
    system: System = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    max_new_tokens: MaxNewTokens = 256,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: RepetitionPenalty = None,
    seed: Seed = None,
    format: options.Format = None,
    bits: options.Bits = None,
    device: options.Device = "cpu",
    dtype: options.Dtype = None,
    threads: options.Threads = None,
    exact: options.Exact = False,
    fused: options.Fused = True,
    revision: options.Revision = None,
) -> None:
    """Answer one prompt."""
    if raw and system is not None:
        raise PackweightError("--system goes into the chat template, which --raw leaves out; drop one of them")
    prompt = sys.stdin.read() if prompt == "-" else prompt
    sampling = _sampling(repetition_penalty, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    loader = Loader(device, dtype, revision, format, bits)
    tokenizer = loader.tokenizer(source)
    if not raw and not tokenizer.chat_template:
        if system is not None:
            raise PackweightError(f"{source} has no chat template to hold a system prompt; drop --system")
        note("The model has no chat template, so it continues the prompt as it is.")
        raw = True
    options.use_threads(threads)
    with running(exact, fused):
        speaker = _speaker(loader, source, tokenizer, max_new_tokens, seed, sampling)
        if raw:
            speaker.complete(prompt)
        else:
            speaker.answer([*_opening(system), {"role": "user", "content": prompt}])


def chat(
    source: options.Source,
    system: System = None,
    max_new_tokens: MaxNewTokens = 1024,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: RepetitionPenalty = None,
    seed: Seed = None,
    format: options.Format = None,
    bits: options.Bits = None,
    device: options.Device = "cpu",
    dtype: options.Dtype = None,
    threads: options.Threads = None,
    exact: options.Exact = False,
    fused: options.Fused = True,
    revision: options.Revision = None,
) -> None:
    """Talk with a model, one line a turn."""
    sampling = _sampling(repetition_penalty, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    loader = Loader(device, dtype, revision, format, bits)
    tokenizer = loader.tokenizer(source)
    if not tokenizer.chat_template:
        raise PackweightError(f"{source} has no chat template; use an instruct model, or `packweight generate`")
    options.use_threads(threads)
    with running(exact, fused):
        _converse(_speaker(loader, source, tokenizer, max_new_tokens, seed, sampling), system)


def _sampling(repetition_penalty: float | None, **chosen: float | None) -> dict[str, Any]:
    """Arguments for the model's `generate`. Decoding is greedy unless a sampling option is given."""
    given = {name: value for name, value in chosen.items() if value is not None}
    penalty = {} if repetition_penalty is None else {"repetition_penalty": repetition_penalty}
    for name, value in (given | penalty).items():
        if not math.isfinite(value) or (name in penalty and not value):
            raise PackweightError(f"--{name.replace('_', '-')} must be a positive number, not {value}")
    if not given or given.get("temperature", 1) < _COLDEST:
        return {"do_sample": False, **penalty}
    return {"do_sample": True, **given, **penalty}


def _speaker(
    loader: Loader, source: str, tokenizer: Any, max_new_tokens: int, seed: int | None, sampling: dict[str, Any]
) -> "Speaker":
    import torch

    from packweight.cli.speaker import Speaker

    model = loader.model(source)
    note(f"loaded in {loader.seconds:.1f} s; {describe_path(model)}")
    if seed is not None:
        torch.manual_seed(seed)
    return Speaker(model, tokenizer, max_new_tokens, sampling)


def _opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives input() editing and history)
    note("/clear starts again, Ctrl-C stops an answer, /exit or Ctrl-D leaves.")
    with contextlib.suppress(EOFError):
        while True:
            yield input("> " if sys.stdout.isatty() else "")


def _converse(speaker: "Speaker", system: str | None) -> None:
    interactive = sys.stdin.isatty()
    messages = _opening(system)
    for line in map(str.strip, _typed_lines() if interactive else sys.stdin):
        if line == "/exit":
            return
        if line == "/clear":
            messages = _opening(system)
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [*asked, {"role": "assistant", "content": speaker.answer(asked)}]
            except (KeyboardInterrupt, PackweightError) as error:
                if not interactive:
                    raise
                note(f"\n{str(error) or 'Stopped'}. This turn is forgotten; /clear forgets them all.")
