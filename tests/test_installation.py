"""What a wheel's user depends on: the right kernels for an older CPU, and advice that installs the right thing."""

import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import packweight

# Importing torch under qemu would take a minute, and the compiled modules do not need it.
_LIST_PATHS = "from packweight import _encoders, _kernels; print(*_kernels.paths())"


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user on x86")
@pytest.mark.parametrize(
    ("cpu", "paths"),
    [
        ("Nehalem", "portable"),
        ("IvyBridge", "portable"),
        ("Haswell,-fma", "portable"),
        ("Haswell,-xsave", "portable"),
        ("Haswell", "avx2 portable"),
    ],
)
def test_an_older_cpu_is_offered_only_what_it_can_run(cpu, paths):
    command = ["qemu-x86_64", "-cpu", cpu, sys.executable, "-c", _LIST_PATHS]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip() == paths


def test_no_message_sends_pip_to_look_for_our_name():
    """The name is not ours on PyPI."""
    for file in Path(packweight.__file__).parent.rglob("*.py"):
        assert not re.search(r"pip install\W+packweight", file.read_text(encoding="utf-8")), file
