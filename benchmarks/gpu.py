"""Runs the GPU tests, then times `generate` and single products against bfloat16. Nothing is built or downloaded."""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gpu_generation
import gpu_products
import torch

from packweight.formats.synthetic import KINDS

DEFAULT_KINDS = ["q4_k", "q4_0", "nf4", "higgs4_p2", "q6_k", "q8_0", "iq4_xs", "mxfp4", "exl2"]
TESTS = [
    *("tests/kernels/triton", "tests/engine/test_gpu_executor.py", "tests/engine/test_sampler.py"),
    *("tests/tensor/test_indices.py", "tests/models/test_on_gpu.py::test_generate_runs_in_cuda_graphs"),
]
# Seconds from the start. Generation comes before the table, so that a slow machine loses only the table's last kinds.
TESTS_END, TABLE_END = 270, 440


def run_tests() -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "gpu", *TESTS]
    if importlib.util.find_spec("xdist"):  # most of the time goes into compiling
        command += ["-n", str(min(os.cpu_count() or 1, 12))]
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], start_new_session=True) as tests:
        try:
            return tests.wait(TESTS_END) == 0
        except subprocess.TimeoutExpired:
            print(f"\nThe tests did not finish in {TESTS_END} s. Compiled kernels are cached, so run this again.")
            return False
        finally:
            if tests.poll() is None:
                os.killpg(tests.pid, signal.SIGKILL)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=DEFAULT_KINDS, help="the first also generates")
    parser.add_argument("--no-tests", action="store_true", help="only measure")
    parser.add_argument("--no-generation", action="store_true", help="time only single products")
    parser.add_argument("--tiny", action="store_true", help="check this script on the CPU; the times mean nothing")
    options, start = parser.parse_args(), time.monotonic()
    if not options.tiny and not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA device")
    models, products = (each.TINY if options.tiny else each.FULL for each in (gpu_generation, gpu_products))
    print(f"{'CPU' if options.tiny else torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    models = models._replace(models={}) if options.no_generation else models
    with gpu_generation.Generation(models, options.kinds[0]) as generation:
        passed = options.no_tests or run_tests()
        complete = options.no_generation or generation.print(start + TESTS_END)
    with torch.no_grad():
        gpu_products.print_host_time(options.kinds[0], products.device)
        complete &= gpu_products.print_table(options.kinds, products, start + TABLE_END)
    if not passed:
        print("\nThe tests did not pass, so do not trust these times.")
    return 0 if passed and complete else 1


if __name__ == "__main__":
    sys.exit(main())
