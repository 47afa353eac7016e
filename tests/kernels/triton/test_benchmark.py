import re
import runpy
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[3] / "benchmarks" / "gpu.py"


def test_the_gpu_benchmark_prints_generation_and_a_full_table(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["gpu.py", "--tiny", "--no-tests", "--kinds", "q4_0", "nf4"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(SCRIPT), run_name="__main__")
    output = capsys.readouterr().out
    assert re.search(r"q4_0 [\d.]+ tokens/s", output)
    rows = re.findall(r"^(\w+) +\w+ \d+x\d+ +[\d.]+(?: +[\d.]+ \([\d.]+x\)){2}$", output, re.MULTILINE)
    assert rows == 4 * ["bfloat16"] + 4 * ["q4_0"] + 4 * ["nf4"]
