"""The manual is true: its examples run, its lists are complete, and its links lead somewhere."""

import io
import itertools
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path
from unittest import mock

import huggingface_hub
import pytest
import torch
import torch.distributed as dist
import typer
from stand_ins import write_stand_ins

import packweight as pw
from packweight import cli
from packweight.architectures.table import ARCHITECTURES
from packweight.benchmarks import child
from packweight.formats.registry import FORMATS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ONLY_RANK = {
    "RANK": "0",
    "LOCAL_RANK": "0",
    "WORLD_SIZE": "1",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "0",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


def examples():
    """Each page's blocks of Python and shell, with those that need a GPU apart."""
    for page, on_gpu in itertools.product(PAGES, (False, True)):
        blocks = re.findall(r"^ *```(\w*)\n(.*?)^ *```$", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)
        assert {language for language, _ in blocks} <= {"python", "sh", "cpp", "text"}, f"label each block of {page}"
        chosen = [(kind, code) for kind, code in blocks if kind in ("python", "sh") and ("cuda" in code) == on_gpu]
        if chosen:
            yield pytest.param(chosen, id=page.stem + "-gpu" * on_gpu, marks=[pytest.mark.gpu] * on_gpu)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    write_stand_ins(folder := tmp_path_factory.mktemp("stand_ins"))
    return folder


@pytest.fixture
def workplace(stand_ins, small_benchmarks, tmp_path, monkeypatch):
    """An offline folder of stand-ins. What an example changes in the process is put back."""
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "work"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Hello\n")))
    monkeypatch.setattr("packweight.server.running.run", lambda *_: None)  # tests/server has it answer
    monkeypatch.setattr(child, "has_llama_cpp", lambda: False)
    architectures, threads = list(ARCHITECTURES), torch.get_num_threads()
    yield
    ARCHITECTURES[:] = architectures
    torch.set_num_threads(threads)


def run_command(line):
    """In this process, since starting one costs more than any example."""
    match words := shlex.split(line, comments=True):
        case ["packweight", "serve", *arguments] if "--port" not in arguments:
            run_command(shlex.join(["packweight", "serve", *arguments, "--port", "0"]))
        case ["packweight", *arguments] | ["torchrun", "--nproc-per-node", _, "-m", "packweight", *arguments]:
            with pytest.raises(SystemExit) as ended:
                cli.main(arguments)
            assert ended.value.code == 0, line
        case ["python", script, *arguments] if script.startswith("examples/"):
            runpy.run_path(str(ROOT / script))["main"](arguments)
        case _:  # setting up and developing
            assert "packweight" not in words, f"this test cannot run: {line}"


@pytest.mark.parametrize("blocks", list(examples()))
def test_the_examples_run(blocks, workplace):
    names = {"pw": pw, "torch": torch}
    for language, code in blocks:
        with mock.patch.dict("os.environ", ONLY_RANK if "torchrun" in code else {}):
            try:
                if language == "python":
                    exec(code, names)
                else:
                    for line in code.replace("\\\n", "").splitlines():
                        run_command(line)
            finally:
                if dist.is_initialized():
                    dist.destroy_process_group()


def table(page, heading):
    """The rows, as lists of cells, of the table whose first column has this heading."""
    lines = (ROOT / "docs" / page).read_text("utf-8").partition(f"\n| {heading} |")[2].partition("\n\n")[0]
    return [line.strip("| ").split(" | ") for line in lines.splitlines()[2:]]


def quoted(cell):
    return re.findall(r"`([\w-]+)[(`]", cell)


def test_the_public_names_are_the_documented_ones():
    assert {name for row in table("interface.md", "Name") for name in quoted(row[0])} == set(pw.__all__)


def test_the_flags_are_the_documented_ones():
    commands = typer.main.get_command(cli.app).commands
    flags = {
        (name, flag)
        for name, command in commands.items()
        for parameter in command.params
        for flag in [*parameter.opts, *parameter.secondary_opts]
        if flag.startswith("--")
    }
    assert flags == {
        pair
        for options, names, _ in table("command-line.md", "Options")
        for pair in itertools.product(commands if names == "all" else quoted(names), quoted(options))
    }


def test_the_architectures_are_the_documented_ones():
    rows = table("models.md", "Family | `general.architecture`")
    assert {name for row in rows for name in quoted(row[1])} == {entry.name for entry in ARCHITECTURES}


def test_the_formats_are_the_documented_ones():
    rows = table("formats.md", "Family | Read and written")
    for column, writable in ((1, True), (2, False)):
        listed = [name for row in rows for name in quoted(row[column])]
        assert sorted(listed) == sorted(name for name, format in FORMATS.items() if format.writable == writable)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
