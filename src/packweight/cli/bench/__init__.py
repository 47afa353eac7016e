"""`packweight bench`."""

from pathlib import Path
from typing import Annotated

import typer

from packweight.benchmarks.workload import Workload
from packweight.checkpoints.paths import user_path
from packweight.cli import options
from packweight.cli.bench.check import check_kernels
from packweight.cli.bench.kernels import print_kernels, time_kernels
from packweight.cli.bench.model import print_model, time_model
from packweight.cli.bench.training import print_training, time_training
from packweight.cli.loading import Loader, use_threads
from packweight.cli.output import note, print_json
from packweight.cli.sampling import Sampling
from packweight.errors import PackweightError

_MAX_BATCH = 256  # llama.cpp's limit on sequences


def bench(
    *,
    source: Annotated[str | None, typer.Argument(metavar="SOURCE", help=options.SOURCE_HELP)] = None,
    kernels: Annotated[bool, typer.Option("--kernels", help="Time the kernels, as without a SOURCE.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Compare the kernels with the reference instead.")] = False,
    types: Annotated[str | None, typer.Option(help="Only these types' kernels, such as q4_k,nf4.")] = None,
    prompt_tokens: Annotated[int, typer.Option(min=0, help="The prompt's length (0: skip it).")] = 256,
    new_tokens: Annotated[int, typer.Option(min=0, help="Tokens to generate (0: skip it).")] = 32,
    depth: Annotated[int, typer.Option(min=0, help="Tokens in the context before generation.")] = 0,
    batch: Annotated[int, typer.Option(min=1, max=_MAX_BATCH, help="Sequences that generate together.")] = 1,
    train: Annotated[bool, typer.Option("--train", help="Time a LoRA step instead, beside bitsandbytes.")] = False,
    train_tokens: Annotated[int, typer.Option(min=2, help="Tokens in a training step.")] = 512,
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each side takes.")] = 3,
    peer: Annotated[Path | None, typer.Option(help="The other side's model, if not SOURCE.")] = None,
    alone: Annotated[bool, typer.Option("--alone", help="Time only packweight.")] = False,
    json: options.Json = False,
    sampling: Sampling,
    loader: Loader,
) -> None:
    """Time a model or the kernels beside llama.cpp, or a training step beside bitsandbytes."""
    if source is None and (loader.format or loader.adapter or peer or depth or batch > 1 or sampling != Sampling()):
        raise PackweightError(
            "--format, --adapter, --peer, --depth, --batch and sampling are for a model; give a SOURCE"
        )
    if source is not None and (kernels or check or types):
        raise PackweightError("--kernels, --check and --types use synthetic weights; leave out the SOURCE")
    if alone and peer:
        raise PackweightError("--peer names a model for the other side, which --alone leaves out; drop one of them")
    if train:
        if source is None or loader.adapter or depth or batch > 1 or sampling != Sampling():
            raise PackweightError("--train needs a SOURCE, and takes no --adapter, --depth, --batch or sampling")
        use_threads(loader.threads)
        (print_json if json else print_training)(time_training(loader, source, peer, alone, train_tokens, rounds))
        return
    if check:
        use_threads(loader.threads)
        check_kernels(types, loader.device, json)
        return
    with_peer = not alone and _finds_llama_cpp(required=peer is not None)
    with loader.running():
        if source is None:
            result, show = time_kernels(types, loader.device, with_peer, rounds), print_kernels
        else:
            peer_file = _peer_file(loader, source, peer) if with_peer else None
            sampling.apply_seed()
            work = Workload(prompt_tokens, new_tokens, depth, batch, sampling.arguments())
            result, show = time_model(loader, source, peer_file, work, rounds), print_model
    (print_json if json else show)(result)


def _finds_llama_cpp(required: bool) -> bool:
    from packweight.benchmarks.child import has_llama_cpp

    if has_llama_cpp():
        return True
    advice = "To compare with llama.cpp: pip install llama-cpp-python"
    if required:
        raise PackweightError(f"--peer has nothing to run it. {advice}")
    note(advice)
    return False


def _peer_file(loader: Loader, source: str, peer: Path | None) -> str | None:
    if peer is not None:
        if not user_path(peer).is_file():
            raise PackweightError(f"the --peer {peer} is not a file")
        return str(user_path(peer))
    checkpoint = loader.checkpoint(source)
    if "general.architecture" in checkpoint.metadata and not loader.format and loader.device == "cpu":
        return str(checkpoint.path)
    note("To compare with llama.cpp on the CPU, name a GGUF file for it with --peer.")
    return None
