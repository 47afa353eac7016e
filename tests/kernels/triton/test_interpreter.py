"""Runs the comparisons in Triton's interpreter. That needs a process of its own, since Triton decides at import."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.mark.parametrize("selection", ["test_decoder", "not test_decoder"])
def test_kernels_match_the_reference_in_the_interpreter(selection):
    comparisons = Path(__file__).with_name("test_against_reference.py")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-k", selection, comparisons],
        env=os.environ | {"TRITON_INTERPRET": "1", "PACKWEIGHT_KERNELS": "triton"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout.splitlines()[-1]
