"""`packweight bench SOURCE`."""

from dataclasses import asdict
from typing import Any

from packweight.benchmarks.workload import Workload
from packweight.cli.loading import Loader, describe_path
from packweight.cli.output import number, plain, print_table, progress, rate_cells, size


def time_model(loader: Loader, source: str, peer_file: str | None, work: Workload, rounds: int) -> dict[str, Any]:
    from packweight.benchmarks.model import measure_model

    model = loader.model(source)
    with progress() as report:
        measured = measure_model(model, peer_file, work, rounds, report)
    setting: dict[str, Any] = {"source": source, "format": loader.format, "adapter": loader.adapter}
    setting |= {"path": describe_path(model), "rounds": rounds}
    return setting | asdict(work) | {"load_seconds": loader.seconds} | measured


def print_model(result: dict[str, Any]) -> None:
    peer = result["peer"] or {}
    print(plain(f"{result['source']}: {result['path']}"))
    if peer:
        print(plain(f"{peer['file']}: llama-cpp-python {peer['version']}"))
    labels = {
        "prompt": f"prompt {result['prompt_tokens']}",
        "generation": f"generate {result['new_tokens']}, depth {result['depth']}, batch {result['batch']}",
    }
    rows = [[f"{label} (tokens/s)", *rate_cells(result[stage])] for stage, label in labels.items() if result[stage]]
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
