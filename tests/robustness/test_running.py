"""Threads, forks, interrupts, long runs, NaN and global settings."""

import gc
import multiprocessing
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import DATA
from tiny_models import IDS, tiny_model
from torch.utils.data import DataLoader

import packweight as pw
from packweight.engine.state import KeyValues
from packweight.formats.synthetic import KINDS, random_matrix

pytestmark = pytest.mark.usefixtures("no_gradients")

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, signals or /proc")


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def weight_of(kind, *shape):
    return pw.PackedTensor([random_matrix(kind, shape)]).tiled()


def test_threads_keep_their_own_memory_and_precision(two_threads):
    jobs = [(weight_of(kind, 40, 256), torch.randn(1 + index % 5, 256)) for index, kind in enumerate(KINDS)]

    def run(index):
        weight, x = jobs[index]
        with pw.precision("exact" if index % 2 else "fast"):
            return torch.cat([F.linear(x, weight) @ weight, F.embedding(torch.tensor([39]), weight)])

    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(run, range(len(jobs))), map(run, range(len(jobs)))))


@linux
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_children_after_the_parent_has_used_its_threads(two_threads):
    weight, x = weight_of("q4_k", 512, 256), torch.randn(4, 256)
    expected = F.linear(x, weight)
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 300}
    (got,) = DataLoader([x], batch_size=None, collate_fn=lambda rows: F.linear(rows, weight), **options)
    assert torch.equal(got, expected)

    # Unlike a data loader's worker, this child does not give up torch's threads.
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(not torch.equal(F.linear(x, weight), expected))
    )
    child.start()
    child.join(300)
    child.kill()
    assert child.exitcode == 0


@linux
def test_ctrl_c_stops_a_long_prompt_and_leaves_the_cache_whole(monkeypatch):
    model = pw.quantize_model(tiny_model("llama", num_hidden_layers=2), "q8_0").model
    held = model(IDS[:1]).past_key_values
    expected = model(IDS[1:], past_key_values=model(IDS[:1]).past_key_values).last_hidden_state
    buffers, empty = [], KeyValues.empty

    def zeroed(*sizes):
        state = empty(*sizes)
        buffers.append(state.keys.zero_())
        return state

    def interrupt_once_it_runs(*_):
        if buffers and buffers[0][..., IDS.shape[1] :, :].any():
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            raise KeyboardInterrupt

    monkeypatch.setattr(KeyValues, "empty", staticmethod(zeroed))
    handler = signal.signal(signal.SIGVTALRM, interrupt_once_it_runs)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.01, 0.01)
    try:
        with pytest.raises(KeyboardInterrupt):
            model(torch.ones(1, 16384, dtype=torch.long), past_key_values=held)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
    assert not buffers[0][:, 16384].any()  # the end of the prompt was never reached
    assert torch.equal(model(IDS[1:], past_key_values=held).last_hidden_state, expected)


@linux
@pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="the sanitizer holds on to freed memory")
def test_ten_thousand_passes_do_not_grow_memory():
    model, ids = pw.quantize_model(tiny_model("mixtral"), "q4_0").model, IDS[:1, :1]
    weight, x = weight_of("exl2", 16, 256), torch.randn(1, 256)

    def memory_after(passes):
        for _ in range(passes):
            model(ids)
            F.linear(x, weight)
        gc.collect()
        return sys.getallocatedblocks(), int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf(
            "SC_PAGESIZE"
        )

    blocks, resident = memory_after(200)
    later_blocks, later_resident = memory_after(10_000)
    assert later_blocks - blocks < 1000 and later_resident - resident < 2 << 20


@pytest.mark.parametrize("mode", ["fast", "exact"])
@pytest.mark.parametrize("kind", KINDS)
def test_nan_stays_in_its_row_of_a_grouped_product(kind, mode):
    stack, x, m_sizes = weight_of(kind, 3, 20, 256), torch.randn(7, 256), torch.tensor([1, 0, 6])
    poisoned = torch.tensor([True, False, False, True, False, False, False])
    with pw.precision(mode):
        expected = pw.grouped_linear(x, stack, m_sizes)
        x[poisoned, 200] = torch.nan
        got = pw.grouped_linear(x, stack, m_sizes)
    assert got[poisoned].isnan().all() and torch.equal(got[~poisoned], expected[~poisoned])


@pytest.mark.parametrize("family", ["llama", "qwen2_moe", "gpt_oss"])
@pytest.mark.parametrize("length", [1, 9])
def test_nan_stays_in_its_sequence_in_the_fused_step(family, length):
    model, clean = pw.quantize_model(tiny_model(family, num_hidden_layers=2), "q4_0"), torch.randn(3, length, 64)
    assert pw.execution_path(model).startswith("fused")
    expected, poisoned = model(inputs_embeds=clean).logits, clean.clone()
    poisoned[1, 0, 5] = torch.nan
    got = model(inputs_embeds=poisoned).logits
    assert got[1].isnan().all() and torch.equal(got[::2], expected[::2])
    assert torch.equal(model(inputs_embeds=clean).logits, expected)  # nothing of it is left in working memory


@pytest.mark.parametrize(
    "source",
    [
        "gguf/models/llama.gguf",
        "exl2/models/qwen3_moe",
        "higgs/models/llama_b4_p2_fp16",
        "bnb4/models/llama_nf4_nested",
    ],
)
def test_the_default_dtype_and_device_do_not_matter(source):
    ids = IDS % 64
    expected = pw.from_pretrained(DATA / source)(ids).logits
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            assert all(tensor.is_cpu for tensor in pw.load(DATA / source).values())
            got = pw.from_pretrained(DATA / source)(ids).logits
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(got, expected)


@pytest.mark.parametrize("format", ["q4_k", "iq4_xs", "nf4", "int4", "higgs4", "exl2"])
def test_nor_do_they_when_quantizing_and_saving(format, tmp_path):
    dense, path = torch.randn(128, 256), tmp_path / ("x.gguf" if "q" in format else "x")
    expected = pw.quantize(dense, format).dequantize()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            pw.save({"layer.weight": pw.quantize(dense, format)}, path)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(pw.load(path)["layer.weight"].dequantize(torch.float32), expected)
