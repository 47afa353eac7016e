"""Starting processes is the cost, so one launch runs every check that ranks.py gathers."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from devices.ranks import CHECKS
from folders import file_bytes
from safetensors.torch import save_file

from packweight.quantizer.convert import quantize_checkpoint

TESTS = Path(__file__).parent.parent

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the launch names the loopback interface")


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONPATH": os.pathsep.join([str(TESTS), os.environ.get("PYTHONPATH", "")]),
    }
    command = [sys.executable, "-m", "torch.distributed.run", *launch, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_every_check_passes_on_both_ranks(tmp_path):
    run = torchrun(TESTS / "devices" / "ranks.py", tmp_path)
    assert run.returncode == 0, run.stderr[-8000:]
    for rank in (0, 1):
        assert json.loads((tmp_path / f"rank{rank}.json").read_text()) == list(CHECKS)


def test_the_command_line_under_torchrun(tmp_path):
    source = tmp_path / "source.safetensors"
    save_file({f"blocks.{i}.weight": torch.randn(64, 256) for i in range(5)}, source)
    run = torchrun("-m", "packweight", "quantize", source, tmp_path / "shared", "--format", "nf4")
    assert run.returncode == 0, run.stderr[-8000:]
    assert run.stderr.count("wrote ") == 1
    assert file_bytes(tmp_path / "shared") == file_bytes(quantize_checkpoint(source, tmp_path / "alone", "nf4"))
