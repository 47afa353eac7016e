"""The arguments that several commands share."""

import dataclasses
import functools
from collections.abc import Callable
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

SOURCE_HELP = "A file, a folder, a Hub id, or owner/repo:Q4_K_M for one GGUF file of a Hub repository."
MAX_THREADS = 1024

Source = Annotated[str, typer.Argument(metavar="SOURCE", help=SOURCE_HELP, show_default=False)]
Revision = Annotated[str | None, typer.Option(help="The branch, tag or commit of a Hub repository.")]
Adapter = Annotated[str | None, typer.Option("--adapter", help="A LoRA: a peft folder, a GGUF file or a Hub id.")]
Mmproj = Annotated[
    str | None, typer.Option("--mmproj", help="A GGUF model's vision tower. With --image, it is looked for by default.")
]
Images = Annotated[list[Path] | None, typer.Option("--image", help="A picture to ask about. May be repeated.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Threads = Annotated[int | None, typer.Option(min=1, max=MAX_THREADS, help="CPU threads. By default, torch's choice.")]
Device = Annotated[str, typer.Option(help="A torch device: cpu, cuda, cuda:1, mps.")]
Dtype = Annotated[
    Literal["float32", "float16", "bfloat16"] | None,
    typer.Option(help="The type of the activations. By default, the one that suits the device."),
]
Bits = Annotated[float | None, typer.Option(help="Bits per weight, for the formats that take a budget.")]
System = Annotated[str | None, typer.Option(help="A system prompt.")]
Think = Annotated[
    bool | None, typer.Option("--think/--no-think", help="Switch reasoning. By default, the model's template decides.")
]
MaxNewTokens = Annotated[int, typer.Option("--max-new-tokens", "-n", min=1, help="The longest answer.")]
Exact = Annotated[bool, typer.Option("--exact/--fast", help="Keep activations as they are, or round them to 8 bits.")]


def hub_options(revision: str | None) -> dict[str, Any]:
    return {} if revision is None else {"revision": revision}


def ungrouped(command: Callable[..., None]) -> Callable[..., None]:
    """Lets a command take a dataclass of options as one parameter. Typer, which has no groups, sees the fields."""
    groups: dict[str, Any] = {}
    parameters: list[Parameter] = []
    for name, parameter in signature(command).parameters.items():
        if dataclasses.is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += signature(groups[name]).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def call(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field: given.pop(field) for field in signature(group).parameters})
        command(**given)

    vars(call)["__signature__"] = Signature([each.replace(kind=Parameter.KEYWORD_ONLY) for each in parameters])
    call.__annotations__ = {each.name: each.annotation for each in parameters}
    return call
