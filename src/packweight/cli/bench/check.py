"""`packweight bench --check`."""

from dataclasses import asdict

from packweight.benchmarks.machine import kernel_name
from packweight.cli.loading import find_device
from packweight.cli.output import print_json, print_table, progress
from packweight.errors import PackweightError


def check_kernels(types: str | None, device_name: str, json: bool) -> None:
    from packweight.benchmarks.check import check_kind
    from packweight.benchmarks.kernels import choose_kinds

    device, kinds = find_device(device_name), choose_kinds(types)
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
