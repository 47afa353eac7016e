"""The arguments that several commands share."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from packweight.errors import PackweightError

if TYPE_CHECKING:
    import torch

SOURCE_HELP = "A file, a folder, a Hub id, or owner/repo:Q4_K_M for one GGUF file of a Hub repository."
MAX_THREADS = 1024

Source = Annotated[str, typer.Argument(metavar="SOURCE", help=SOURCE_HELP, show_default=False)]
Revision = Annotated[str | None, typer.Option(help="The branch, tag or commit of a Hub repository.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Threads = Annotated[int | None, typer.Option(min=1, max=MAX_THREADS, help="CPU threads. By default, torch's choice.")]
Device = Annotated[str, typer.Option(help="A torch device: cpu, cuda, cuda:1, mps.")]
Dtype = Annotated[
    Literal["float32", "float16", "bfloat16"] | None,
    typer.Option(help="The type of the activations. By default, the one that suits the device."),
]
Format = Annotated[str | None, typer.Option("--format", help="Quantize while loading: q4_k_m, q8_0, nf4, higgs4, ...")]
Bits = Annotated[float | None, typer.Option(help="Bits per weight, for the formats that take a budget.")]
Exact = Annotated[bool, typer.Option("--exact/--fast", help="Keep activations as they are, or round them to 8 bits.")]
Fused = Annotated[bool, typer.Option("--fused/--no-fused", help="Use the fused decoder step where it applies.")]


def hub_options(revision: str | None) -> dict[str, Any]:
    return {} if revision is None else {"revision": revision}


def use_threads(threads: int | None) -> None:
    import torch

    if threads is not None:
        torch.set_num_threads(threads)


def find_device(name: str) -> "torch.device":
    import torch

    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise PackweightError(f"unknown device {name!r}; use cpu, cuda, cuda:1 or mps") from error
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    if device.type != "cpu" and (device.index or 0) >= count:
        raise PackweightError(f"torch {torch.__version__} finds no device {name} here; use --device cpu")
    return device
