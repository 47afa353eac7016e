"""`packweight bench`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from packweight.benchmarks.machine import kernel_name
from packweight.benchmarks.workload import Workload
from packweight.cli import options
from packweight.cli.loading import Loader, describe_path, running
from packweight.cli.output import note, number, plain, print_json, print_table, progress, size
from packweight.errors import PackweightError

_MAX_BATCH = 256  # llama.cpp's limit on sequences


def bench(
    source: Annotated[str | None, typer.Argument(metavar="SOURCE", help=options.SOURCE_HELP)] = None,
    kernels: Annotated[bool, typer.Option("--kernels", help="Time the kernels, as without a SOURCE.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Compare the kernels with the reference instead.")] = False,
    types: Annotated[str | None, typer.Option(help="Only these types' kernels, such as q4_k,nf4.")] = None,
    prompt_tokens: Annotated[int, typer.Option(min=0, help="The prompt's length (0: skip it).")] = 256,
    new_tokens: Annotated[int, typer.Option(min=0, help="Tokens to generate (0: skip it).")] = 32,
    depth: Annotated[int, typer.Option(min=0, help="Tokens in the context before generation.")] = 0,
    batch: Annotated[int, typer.Option(min=1, max=_MAX_BATCH, help="Sequences that generate together.")] = 1,
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each side takes.")] = 3,
    peer: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="The GGUF file for llama.cpp, if not SOURCE.")
    ] = None,
    alone: Annotated[bool, typer.Option("--alone", help="Leave llama.cpp out.")] = False,
    json: options.Json = False,
    format: options.Format = None,
    bits: options.Bits = None,
    device: options.Device = "cpu",
    dtype: options.Dtype = None,
    threads: options.Threads = None,
    exact: options.Exact = False,
    fused: options.Fused = True,
    revision: options.Revision = None,
) -> None:
    """Time a model or the kernels, beside llama.cpp."""
    if source is None and (format or peer or depth or batch > 1):
        raise PackweightError("--format, --peer, --depth and --batch are for a model; give a SOURCE")
    if source is not None and (kernels or check or types):
        raise PackweightError("--kernels, --check and --types use synthetic weights; leave out the SOURCE")
    if alone and peer:
        raise PackweightError("--peer names a file for llama.cpp, which --alone leaves out; drop one of them")
    options.use_threads(threads)
    if check:
        _check(types, device, json)
        return
    with_peer = not alone and _finds_llama_cpp(required=peer is not None)
    with running(exact, fused):
        if source is None:
            result, show = _time_kernels(types, device, with_peer, rounds), _print_kernels
        else:
            loader = Loader(device, dtype, revision, format, bits)
            peer_file = _peer_file(loader, source, peer) if with_peer else None
            work = Workload(prompt_tokens, new_tokens, depth, batch)
            result, show = _time_model(loader, source, peer_file, work, rounds), _print_model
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
        return str(peer)
    checkpoint = loader.checkpoint(source)
    if "general.architecture" in checkpoint.metadata and not loader.format and loader.device == "cpu":
        return str(checkpoint.path)
    note("To compare with llama.cpp on the CPU, name a GGUF file for it with --peer.")
    return None


def _time_model(loader: Loader, source: str, peer_file: str | None, work: Workload, rounds: int) -> dict[str, Any]:
    from packweight.benchmarks.model import measure_model

    model = loader.model(source)
    with progress() as report:
        measured = measure_model(model, peer_file, work, rounds, report)
    setting = {"source": source, "format": loader.format, "path": describe_path(model), "rounds": rounds}
    return setting | asdict(work) | {"load_seconds": loader.seconds} | measured


def _time_kernels(types: str | None, device: str, with_peer: bool, rounds: int) -> dict[str, Any]:
    import torch

    from packweight.benchmarks.kernels import Sizes, choose_kinds, measure_kernels

    if options.find_device(device).type != "cpu":
        raise PackweightError(f"the kernel table is for the CPU; on {device}, give a SOURCE or use --check")
    setting = {"kernels": kernel_name("cpu"), "threads": torch.get_num_threads(), "rounds": rounds}
    with progress() as report:
        return setting | measure_kernels(choose_kinds(types), Sizes(), with_peer, rounds, report)


def _rates(rates: dict[str, float | None], unit: float = 1) -> list[str]:
    ours, theirs = (rate and rate / unit for rate in (rates["packweight"], rates["peer"]))
    return [number(ours, ".1f"), number(theirs, ".1f"), number(rates["ratio"], ".2f", "x")]


def _print_model(result: dict[str, Any]) -> None:
    peer = result["peer"] or {}
    print(plain(f"{result['source']}: {result['path']}"))
    if peer:
        print(plain(f"{peer['file']}: llama-cpp-python {peer['version']}"))
    labels = {
        "prompt": f"prompt {result['prompt_tokens']}",
        "generation": f"generate {result['new_tokens']}, depth {result['depth']}, batch {result['batch']}",
    }
    rows = [[f"{label} (tokens/s)", *_rates(result[stage])] for stage, label in labels.items() if result[stage]]
    rows.append(["load (s)", *(number(side.get("load_seconds"), ".2f") for side in (result, peer)), ""])
    rows.append(["peak memory", *(size(side.get("peak_memory")) for side in (result, peer)), ""])
    columns = 4 if peer else 2
    print_table(("", "packweight", "llama.cpp", "ratio")[:columns], [row[:columns] for row in rows])
    if result["generation_limit"]:
        print(
            f"bandwidth limit on generation: {result['generation_limit']:.1f} tokens/s "
            f"({size(result['bytes_per_step'])} a step at {size(result['bandwidth'])}/s)",
            flush=True,
        )


def _print_kernels(result: dict[str, Any]) -> None:
    sizes, grouped = result["sizes"], result["grouped"]
    print(f"{result['kernels']} kernels, threads: {result['threads']}")
    if result["bandwidth"]:
        print(
            f"read bandwidth {size(result['bandwidth'])}/s, 8-bit dot-product peak {result['dot_peak'] / 1e9:.0f} GOP/s"
        )
    print(f"1 row: {list(sizes['gemv'])} weights, {size(sizes['rotation_bytes'])} in turn; more: {list(sizes['gemm'])}")
    measures = ["1 row GB/s", *(f"{rows} rows GOP/s" for rows in sizes["gemm_rows"])]
    columns = 3 if any(rates["gemv"]["peer"] for rates in result["types"].values()) else 1
    print_table(
        ["type", *(title for measure in measures for title in (measure, "ggml", "ratio")[:columns])],
        [
            [kind, *(cell for rate in (rates["gemv"], *rates["gemm"].values()) for cell in _rates(rate, 1e9)[:columns])]
            for kind, rates in result["types"].items()
        ],
    )
    print(
        f"one token through {sizes['active_experts']} experts of {grouped['type']} {list(sizes['experts'])}: "
        f"grouped {1e3 / grouped['packweight']:.2f} ms, dequantize and loop {1e3 / grouped['peer']:.2f} ms "
        f"({grouped['ratio']:.1f}x)",
        flush=True,
    )


def _check(types: str | None, device_name: str, json: bool) -> None:
    from packweight.benchmarks.check import check_kind
    from packweight.benchmarks.kernels import choose_kinds

    device, kinds = options.find_device(device_name), choose_kinds(types)
    path, outcomes = kernel_name(device.type), {}
    with progress() as report:
        for done, kind in enumerate(kinds):
            report(f"checking the {path} kernels on {device}", done, len(kinds))
            outcomes[kind] = list(check_kind(kind, device))
    failures = [{"type": kind, **asdict(case)} for kind in kinds for case in outcomes[kind] if not case.passed]
    count = sum(map(len, outcomes.values()))
    if json:
        print_json({"kernels": path, "device": str(device), "checks": count, "failures": failures})
    elif failures:
        rows = [[f["type"], f["operation"], f["case"], f"{f['error']:.1e}", f"{f['tolerance']:.0e}"] for f in failures]
        print_table(("type", "operation", "case", "error", "allowed"), rows, text_columns=3)
    else:
        print(f"the {path} kernels on {device} match the reference: {len(kinds)} types, {count} checks", flush=True)
    if failures:
        raise PackweightError(
            f"{len(failures)} of {count} checks of the {path} kernels failed; "
            "PACKWEIGHT_KERNELS=reference avoids these kernels"
        )
