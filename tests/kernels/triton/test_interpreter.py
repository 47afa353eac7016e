"""Runs the GPU's tests in Triton's interpreter. That needs a process of its own, since Triton decides at import."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

KERNELS = Path(__file__).with_name("test_against_reference.py")
EXECUTOR = Path(__file__).parents[2] / "engine" / "test_gpu_executor.py"
# Between them, these families have every kind of layer.
SAMPLE = "llama or gpt_oss or gemma3n or gemma4 or qwen3_next or lfm2_moe or moehybrid or deepseek_v3 or qwen3_vl_text"


@pytest.mark.parametrize(
    ("file", "selection"),
    [
        (KERNELS, "test_decoder"),
        (KERNELS, "not test_decoder"),
        (EXECUTOR, f"test_every_family and ({SAMPLE})"),
        pytest.param(EXECUTOR, f"test_every_family and not ({SAMPLE})", marks=pytest.mark.peers),
        (EXECUTOR, "not test_every_family and not on_a_device"),
    ],
    ids=["decoders", "loops", "some families", "other families", "executor"],
)
def test_in_the_interpreter(file, selection):
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-k", selection, file],
        env=os.environ | {"TRITON_INTERPRET": "1", "PACKWEIGHT_KERNELS": "triton"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout.splitlines()[-1]
