"""Runs the checks that need two processes. test_two_ranks.py starts it once with torchrun, and reads the results."""

import json
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from devices import data_parallel, shared_quantizing, tensor_parallel  # noqa: F401 (they fill CHECKS)
from devices.checks import CHECKS

import packweight as pw


def main(folder, *words):
    """Runs the checks whose names have one of `words`, or all. A failure ends it: the ranks may be out of step."""
    dist.init_process_group("gloo", timeout=timedelta(minutes=10))
    warnings.filterwarnings("error", message=".*dense copy.*")
    passed = []
    for name, run in CHECKS.items():
        if any(word in name for word in words or [""]):
            torch.manual_seed(0)
            try:
                with pw.precision("exact"):
                    run()
            except BaseException as error:
                error.add_note(f"in the check {name}")
                raise
            passed.append(name)
    (Path(folder) / f"rank{dist.get_rank()}.json").write_text(json.dumps(passed))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
