import re
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[3] / "benchmarks" / "gpu.py"


def test_the_gpu_benchmark_prints_generation_and_a_full_table():
    command = [sys.executable, SCRIPT, "--tiny", "--no-tests", "--kinds", "nf4", "q4_0"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert output.count("nf4 runs on fused step") == 2
    ways = re.findall(r"^(\w+(?: \w+)?) +[12] +\d+ +[\d.]+ +[\d.]+x$", output, re.MULTILINE)
    assert ways == 4 * ["bfloat16 eager", "bfloat16 compiled", "nf4"]
    rows = re.findall(r"^(\w+) +\w+ \d+x\d+ +[\d.]+(?: +[\d.]+ \([\d.]+x\)){2}$", output, re.MULTILINE)
    assert rows == 2 * ["bfloat16"] + 2 * ["nf4"] + 2 * ["q4_0"]
