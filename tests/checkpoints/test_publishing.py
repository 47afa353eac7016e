import errno
import itertools
import os
import signal
import stat
import sys
import threading
from pathlib import Path

import pytest
import torch
from folders import file_bytes

import packweight as pw
from packweight.checkpoints.folder.output import FolderOutput
from packweight.checkpoints.publishing import Output

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="forks, links and modes")

OLD = {
    "config.json": b"{}",
    "model-00001-of-00002.safetensors": b"old 1",
    "model-00002-of-00002.safetensors": b"old 2",
    "special_tokens_map.json": b"old",
    "modules.json": b"old",
    "1_Pooling/config.json": b"old",
    "notes.txt": b"mine",
}
NEW = {"config.json": b'{"new": 1}', "model.safetensors": b"new", "additional_chat_templates/a.jinja": b"new"}
REPLACED = NEW | {"notes.txt": b"mine"}
CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.link", "os.symlink", "os.mkdir")


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def publish(folder, files):
    with FolderOutput(folder) as output:
        fill(output.draft, files)


def visible(folder):
    """What a program finds that opens files by their names."""
    return {name: (folder / name).read_bytes() for name in OLD | NEW if (folder / name).is_file()}


def no_links(*_, **__):
    raise OSError(errno.EPERM, "Operation not permitted")


def killed_at(step, work):
    """Whether a process that does `work` came as far as this change to the file system, and was killed there."""
    if not (child := os.fork()):
        steps = itertools.count()
        sys.addaudithook(
            lambda event, _: event in CHANGES and next(steps) == step and os.kill(os.getpid(), signal.SIGKILL)
        )
        try:
            work()
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


@pytest.mark.parametrize("links", [True, False])
def test_a_kill_at_any_step_leaves_one_model_and_the_next_save_tidies_up(links, tmp_path, monkeypatch):
    if not links:
        monkeypatch.setattr(Path, "symlink_to", no_links)
    seen = []
    for step in itertools.count():
        folder = fill(tmp_path / str(step), OLD)
        if not killed_at(step, lambda folder=folder: publish(folder, NEW)):
            break
        found = visible(folder)
        is_whole = "model.safetensors" in found or sum("-of-" in name for name in found) == 2
        assert found in (OLD, REPLACED) or not (links or is_whole)
        with pytest.raises(KeyboardInterrupt), FolderOutput(folder):
            raise KeyboardInterrupt
        seen.append(file_bytes(folder))
        assert seen[-1] in (OLD, REPLACED)
        assert not [path for path in folder.rglob("*") if path.is_symlink() or "packweight" in path.name]
    assert file_bytes(folder) == REPLACED
    assert not (folder / "1_Pooling").exists()
    assert OLD in seen and REPLACED in seen


def test_a_folder_opens_at_every_step_of_a_save_with_other_file_names(tmp_path, monkeypatch):
    old, new = ({name: torch.full((64,), value) for name in "ab"} for value in (1.0, 2.0))
    for step in itertools.count():
        with monkeypatch.context() as patch:
            patch.setattr("packweight.checkpoints.folder.writing.SHARD_BYTES", 256)
            pw.save(old, folder := tmp_path / str(step))
        killed = killed_at(step, lambda folder=folder: pw.save(new, folder))
        assert [float(tensor[0]) for tensor in pw.load(folder).values()] in ([1, 1], [2, 2])
        if not killed:
            break
    assert step > 10


@pytest.mark.parametrize("links", [True, False])
def test_a_failure_at_any_step_changes_nothing(links, tmp_path, monkeypatch):
    if not links:
        monkeypatch.setattr(Path, "symlink_to", no_links)
    real = Path.replace
    for step in itertools.count():
        folder, calls = fill(tmp_path / str(step), OLD), itertools.count()

        def replace(path, target, calls=calls, step=step):
            if next(calls) == step:
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(path, target)

        monkeypatch.setattr(Path, "replace", replace)
        try:
            publish(folder, NEW)
        except pw.PackweightError as error:
            assert "left as it was" in str(error) and "No space" in str(error)
            assert file_bytes(folder) == OLD
        else:
            break
    assert step > 5
    assert visible(folder) == REPLACED


def test_a_refused_save_leaves_no_new_folders(tmp_path):
    for name in ("a/b/x.gguf", "a/b/x"):
        with pytest.raises(pw.PackweightError):
            pw.save({"a": torch.empty(2, device="meta")}, tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("name", "weights"), [("x.gguf", ""), ("x", "model.safetensors")])
def test_links_and_modes_are_kept(name, weights, tmp_path):
    real, link = tmp_path / "store" / name, tmp_path / name
    pw.save({"a": torch.ones(2)}, real)
    link.symlink_to(real)
    (real / weights).chmod(0o600)
    pw.save({"a": torch.zeros(2)}, link)
    assert link.is_symlink()
    assert not pw.load(real)["a"].any()
    assert stat.S_IMODE((real / weights).stat().st_mode) == 0o600


def test_a_link_in_a_folder_is_replaced_and_what_it_leads_to_is_not(tmp_path):
    folder, shared = fill(tmp_path / "model", {"config.json": b"{}"}), fill(tmp_path / "store", {"blob": b"shared"})
    (folder / "model.safetensors").symlink_to("../store/blob")
    publish(folder, NEW)
    assert (file_bytes(folder), file_bytes(shared)) == (NEW, {"blob": b"shared"})


@pytest.mark.parametrize("kind", [Output, FolderOutput])
def test_a_second_run_is_refused_or_waits(kind, tmp_path):
    path = tmp_path / ("x.gguf" if kind is Output else "x")
    second = threading.Thread(target=pw.save, args=({"second": torch.ones(2)}, path))
    with kind(path) as first:
        with pytest.raises(pw.PackweightError, match="another run is writing"), kind(path, wait=False):
            pass
        second.start()
        second.join(0.2)
        assert second.is_alive()
        (first.draft if kind is Output else first.draft / "model.safetensors").write_bytes(b"first")
    second.join()
    assert list(pw.load(path)) == ["second"]
    assert not list(tmp_path.rglob("*packweight*"))


@pytest.mark.parametrize("name", ["snapshots/abc", "snapshots/abc/new.gguf", "../link.gguf"])
def test_the_hubs_cache_is_never_written_to(name, tmp_path):
    repository = fill(tmp_path / "models--owner--name", {"blobs/123": b"blob", "snapshots/abc/config.json": b"{}"})
    (tmp_path / "link.gguf").symlink_to(repository / "blobs/123")
    before = file_bytes(tmp_path)
    with pytest.raises(pw.PackweightError, match="Hub's cache"):
        pw.save({"a": torch.ones(2)}, repository / name, overwrite=True)
    assert file_bytes(tmp_path) == before


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "x.gguf")
    with pytest.raises(pw.PackweightError, match="pipe"):
        pw.save({"a": torch.ones(2)}, tmp_path / "x.gguf")
