"""What only a real process shows: imports, signals and pipes."""

import os
import signal
import subprocess
import sys

import pytest
from support import DATA

import packweight as pw

LLAMA = DATA / "gguf/models/llama.gguf"
COMMAND = [sys.executable, "-m", "packweight"]


@pytest.mark.parametrize("arguments", [["--help"], ["quantize", "--help"], ["inspect", LLAMA, "--headers-only"]])
def test_help_and_inspect_import_neither_torch_nor_transformers(arguments):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], *arguments], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "packweight.cli" in imported
    assert not imported & {"torch", "transformers"}


def test_version(run):
    assert run("--version").out == f"packweight {pw.__version__}\n"


def test_a_closed_pipe_is_quiet():
    read_end, write_end = os.pipe()
    os.close(read_end)
    result = subprocess.run([*COMMAND, "inspect", LLAMA], stdout=write_end, stderr=subprocess.PIPE)
    os.close(write_end)
    assert result.stderr == b""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a named pipe")
def test_ctrl_c_is_quiet(tmp_path):
    os.mkfifo(tmp_path / "text")
    process = subprocess.Popen(
        [*COMMAND, "eval", LLAMA, "--text", tmp_path / "text"],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # background jobs inherit SIG_IGN
    )
    with (tmp_path / "text").open("w"):  # returns once the command is reading
        process.send_signal(signal.SIGINT)
    assert process.communicate()[1].strip() == b""
    assert process.returncode == 130


@pytest.mark.parametrize("command", [["inspect"], ["generate", "--prompt", "Hi"], ["chat"], ["bench", "--alone"]])
def test_a_bad_file_gets_one_message(refusal, tmp_path, command):
    (tmp_path / "cut.gguf").write_bytes(LLAMA.read_bytes()[:300])
    assert "cut.gguf" in refusal(*command, tmp_path / "cut.gguf")
    assert "absent.gguf" in refusal(*command, tmp_path / "absent.gguf")
