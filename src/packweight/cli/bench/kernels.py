"""`packweight bench --kernels`."""

from typing import Any

from packweight.benchmarks.machine import kernel_name
from packweight.cli.loading import find_device
from packweight.cli.output import print_table, progress, rate_cells, size
from packweight.errors import PackweightError


def time_kernels(types: str | None, device: str, with_peer: bool, rounds: int) -> dict[str, Any]:
    import torch

    from packweight.benchmarks.kernels import Sizes, choose_kinds, measure_kernels

    if find_device(device).type != "cpu":
        raise PackweightError(f"the kernel table is for the CPU; on {device}, give a SOURCE or use --check")
    setting = {"kernels": kernel_name("cpu"), "threads": torch.get_num_threads(), "rounds": rounds}
    with progress() as report:
        return setting | measure_kernels(choose_kinds(types), Sizes(), with_peer, rounds, report)


def print_kernels(result: dict[str, Any]) -> None:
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
            [
                kind,
                *(
                    cell
                    for rate in (rates["gemv"], *rates["gemm"].values())
                    for cell in rate_cells(rate, 1e9)[:columns]
                ),
            ]
            for kind, rates in result["types"].items()
        ],
    )
    print(
        f"one token through {sizes['active_experts']} experts of {grouped['type']} {list(sizes['experts'])}: "
        f"grouped {1e3 / grouped['packweight']:.2f} ms, dequantize and loop {1e3 / grouped['peer']:.2f} ms "
        f"({grouped['ratio']:.1f}x)",
        flush=True,
    )
