"""`packweight bench SOURCE --train`."""

import importlib.util
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from packweight.cli.loading import Loader, find_device
from packweight.cli.output import note, number, plain, print_table, progress, size
from packweight.errors import PackweightError

_PLAIN_TYPES = ("f64", "f32", "f16", "bf16", "i64", "i32", "bool")


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def time_training(
    loader: Loader, source: str, peer: Path | None, alone: bool, tokens: int, rounds: int
) -> dict[str, Any]:
    if not is_installed("peft"):
        raise PackweightError("--train needs peft: pip install peft")
    import torch

    from packweight.benchmarks.machine import kernel_name
    from packweight.benchmarks.training import OURS, RANK, load_peer, measure_training
    from packweight.models.placement import resolve_dtype

    device = find_device(loader.device)
    dtype, folder = resolve_dtype(loader.dtype, device), _dense_folder(loader, source)
    if folder and not loader.format:
        loader.format = "nf4"
    if peer is not None and not (folder := _dense_folder(replace(loader, revision=None), str(peer))):
        raise PackweightError(f"with --train, --peer is an unquantized transformers model, which {peer} is not")
    sides: dict[str, Any] = {OURS: partial(loader.model, source)}
    if folder and not alone:
        if is_installed("bitsandbytes"):
            sides["bitsandbytes nf4"] = partial(load_peer, folder, dtype, device, True)
        else:
            note("To compare with bitsandbytes: pip install bitsandbytes")
        sides["dense float32"] = partial(load_peer, folder, torch.float32, device, False)
    elif not alone:
        note("To compare with bitsandbytes and dense float32, name the unquantized model with --peer.")
    with progress() as report:
        measured = measure_training(sides, tokens, rounds, loader.exact, report)
    setting = {"source": source, "format": loader.format, "dtype": str(dtype).removeprefix("torch.")}
    machine = {"kernels": kernel_name(device.type), "threads": torch.get_num_threads()}
    return setting | machine | {"tokens": tokens, "rank": RANK, "rounds": rounds, "sides": measured}


def _dense_folder(loader: Loader, source: str) -> str | None:
    """Where the source lies, if it is an unquantized model that transformers loads by itself."""
    checkpoint = loader.checkpoint(source)
    is_dense = all(tensor.format in _PLAIN_TYPES for tensor in checkpoint.tensors.values() if len(tensor.shape) == 2)
    return str(checkpoint.path) if checkpoint.path.is_dir() and is_dense else None


def print_training(result: dict[str, Any]) -> None:
    name = " in ".join(filter(None, (result["source"], result["format"])))
    print(plain(f"{name}: {result['kernels']} kernels, {result['dtype']}, threads: {result['threads']}"))
    print(f"LoRA of rank {result['rank']} on all linear layers, {result['tokens']} tokens a step")
    ours = next(iter(result["sides"].values()))["step_seconds"]
    rows = [
        [
            name,
            number(side["step_seconds"], ".2f"),
            number(side["step_seconds"] / ours, ".2f", "x"),
            size(side["peak_memory"]),
            number(side["first_loss"], ".3f"),
        ]
        for name, side in result["sides"].items()
    ]
    print_table(("", "step (s)", "over ours", "peak memory", "first loss"), rows)
