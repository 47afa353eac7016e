"""The GPU executor against the ordinary modules: on a GPU, or on the CPU when test_interpreter.py runs this file.

The interpreter is slow at decoding weights, so there most tests multiply with the reference kernels. No test needs the
compiled modules, since `make gpu` builds nothing.
"""

import copy
import gc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from engine_models import CHANGES, WITHOUT_HEAD, Driver, ordinary, packed_model
from peft import LoraConfig, get_peft_model
from recorded_graph import RecordedGraph
from support import relative_error
from tiny_models import IDS
from transformers import DynamicCache
from triton_support import INTERPRETED, accesses_stay_inside_arguments, quicker_interpreter  # noqa: F401

import packweight as pw
from packweight.architectures.families import FAMILIES
from packweight.engine.executor import Executor
from packweight.engine.state import KeyValues
from packweight.kernels import reference
from packweight.models.fused.cache import link_of

pytest.importorskip("triton")

from packweight.engine.gpu import executor, graphs
from packweight.engine.gpu.kernels import attention
from packweight.kernels import triton as backend

DEVICE = "cpu" if INTERPRETED else "cuda"
HALF = torch.float16 if INTERPRETED else torch.bfloat16  # the interpreter cannot multiply in bfloat16
TOLERANCE = 3e-3  # with f32 weights, only float16 queries and the float16 cache separate the two paths
LOGITS = {"return_dict_in_generate": True, "output_logits": True}

pytestmark = [
    pytest.mark.usefixtures("no_gradients"),
    pytest.mark.filterwarnings("ignore", "error:packweight launches"),
    *([] if INTERPRETED else [pytest.mark.gpu]),
]
interpreted = pytest.mark.skipif(not INTERPRETED, reason="reads the launches of a recorded graph")


def reference_project(out, x, matrices, biases, m_sizes):
    for part, matrix, bias in zip(out.split([each.shape[-2] for each in matrices], 1), matrices, biases, strict=True):
        if m_sizes is None:
            part.copy_(reference.linear(x.float(), matrix, bias, False))
        else:
            added = 0 if bias is None else bias.repeat_interleave(m_sizes, 0)
            part.copy_(reference.grouped_linear(x.float(), matrix, m_sizes, False) + added)


@pytest.fixture(autouse=True)
def captured(request, monkeypatch, accesses_stay_inside_arguments):  # noqa: F811
    """The graphs that steps capture. Memory starts as NaN, and kernels may reach only the current step's sequences."""
    made, capture = [], graphs.capture
    if not INTERPRETED:
        monkeypatch.setenv("TRITON_F32_DEFAULT", "tf32x3")  # so that rounding changes no router's choice
        monkeypatch.setattr(graphs, "capture", lambda *args: made.append(1) or capture(*args))
        yield made
        return
    opaque, current, check = [(backend, "expand")], [], Executor.check_step
    for name in ("linear", "grouped_linear"):  # the modules' products
        monkeypatch.setattr(backend, name, getattr(reference, name))
    monkeypatch.setattr(backend, "expand", lambda out, matrix, ids=None: out.copy_(rows_of(matrix, ids)))
    if "triton_products" not in request.fixturenames:
        monkeypatch.setattr(backend, "project", reference_project)
        opaque.append((backend, "project"))

    def record(work, device, pool):
        made.append(RecordedGraph())
        return made[-1], made[-1].capture(work, opaque)

    def note(self, sequences, counts):
        current[:] = sequences
        check(self, sequences, counts)

    def states():
        owners = (owner for sequence in current for owner in (sequence, *sequence.states.values()))
        return [value for owner in owners for value in vars(owner).values() if isinstance(value, torch.Tensor)]

    monkeypatch.setattr(graphs, "can_capture", lambda device: True)
    monkeypatch.setattr(graphs, "capture", record)
    monkeypatch.setattr(Executor, "check_step", note)
    accesses_stay_inside_arguments.append(states)
    torch.use_deterministic_algorithms(True)
    yield made
    torch.use_deterministic_algorithms(False)


def rows_of(matrix, ids):
    return reference.dequantize(matrix, torch.float32)[slice(None) if ids is None else ids]


@pytest.fixture
def triton_products():
    """In the interpreter too."""


def model_of(family="llama", format="f32", **changes):
    return packed_model(family, format, DEVICE, **changes)


def ids_of(batch, length):
    return torch.randint(3, 96, (batch, length)).to(DEVICE)


def check_generate(model, ids, mask=None, tolerance=TOLERANCE, new=3, **options):
    """Each step's logits are those that one plain call of the modules gives for the same tokens."""
    mask = torch.ones_like(ids) if mask is None else mask
    output = model.generate(ids, attention_mask=mask, max_new_tokens=new, eos_token_id=96, **LOGITS, **options)
    logits, mask = torch.stack(output.logits, 1), torch.nn.functional.pad(mask, (0, new), value=1)
    assert torch.equal(output.sequences[:, -new:], logits.argmax(-1))
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    expected = ordinary(model, output.sequences, attention_mask=mask, position_ids=positions).logits[:, -new - 1 : -1]
    assert relative_error(logits, expected) < tolerance
    return output


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(family, captured, steps):
    """The window of 5 is passed, one prompt is padded, and the last step is a replay."""
    model, ids = model_of(family), ids_of(2, 4 if family not in WITHOUT_HEAD else 6)
    assert pw.execution_path(model) == "fused step (triton, CUDA graphs)"
    mask = torch.ones_like(ids)
    mask[0, :2] = 0
    if family in WITHOUT_HEAD:
        cache = DynamicCache(config=model.config)
        cuts = [(0, 4), (4, 5), (5, 6)]
        got = torch.cat([model(ids[:, a:b], attention_mask=mask[:, :b], past_key_values=cache)[0] for a, b in cuts], 1)
        assert relative_error(got[mask.bool()], ordinary(model, ids, attention_mask=mask)[0][mask.bool()]) < TOLERANCE
    else:
        check_generate(model, ids, mask)
    assert (steps, len(captured)) == ([[4, 4], [1, 1], [1, 1]], 1)


@pytest.mark.parametrize(
    ("family", "format"),
    [
        *(("llama", "int4"), ("gpt_oss", "int8"), ("llama", "w4a16"), ("qwen3_moe", "fp8")),
        *([] if INTERPRETED else [("qwen3_moe", "exl2"), ("gemma2", "nf4")]),
    ],
)
def test_with_the_packed_products_in_sixteen_bits(family, format, triton_products):
    """Every expert is chosen, so that rounding changes no choice."""
    small = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    small |= {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    changes = {"num_experts_per_tok": 2, "num_local_experts": 2, "num_experts": 2} | (small if INTERPRETED else {})
    check_generate(model_of(family, format, **changes).to(HALF), ids_of(1, 2), tolerance=0.03, new=2)


@interpreted
@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "phi3", "qwen3_5_text"])
def test_a_dense_layer_takes_at_most_ten_launches(family, batch, captured, triton_products, monkeypatch):
    """With the keys split, and with values in another format than the queries', as in Q4_K_M."""
    from triton.runtime.interpreter import InterpretedFunction

    for layers in (1, 2):
        kinds = {"layer_types": layers * ["full_attention"]} if "layer_types" in CHANGES[family] else {}
        model = model_of(family, "q4_0", num_hidden_layers=layers, sliding_window=None, head_dim=16, **kinds).half()
        for layer in model.model.layers:
            if values := getattr(layer.self_attn, "v_proj", None):
                pw.quantize_model(pw.dequantize_model(values), "q8_0")
        with monkeypatch.context() as patch:
            patch.setattr(InterpretedFunction, "run", lambda *_, **__: None)  # only the launches count here
            model.generate(ids_of(batch, 1), max_new_tokens=1)
    one, two = ([name for name, _ in graph.launches] for graph in captured)
    assert len(two) - len(one) <= 10, " ".join(two)
    assert two.count("_merge") == 2 and len(one) <= 20


@pytest.mark.parametrize("family", ["mistral", "qwen3_5_text", "granitemoehybrid", "deepseek_v3", "gemma4_text"])
def test_sequences_join_leave_fork_and_go_back(family, monkeypatch):
    """Steps are cut into passes, and caches move at nearly every step, under graphs that were captured before."""
    monkeypatch.setattr(executor, "PASS_TOKENS", 4)
    monkeypatch.setattr("packweight.engine.sequence._SPARE_POSITIONS", 1)
    Driver(family, DEVICE).shuffle(3, [1, 1, 2, 5])


@pytest.mark.parametrize("processors", [1, 132])
@pytest.mark.parametrize(("family", "changes"), [("gpt_oss", {"sliding_window": 150}), ("qwen3_5_text", {})])
def test_long_attention_whole_and_split(family, changes, processors, monkeypatch):
    """The modules fill the cache, which is quicker in the interpreter. Both ends of the keys have masked blocks."""
    monkeypatch.setattr(attention, "processors", lambda device: processors)
    if INTERPRETED and processors == 1:
        monkeypatch.setattr(attention, "capability", lambda device: 90)
    model, ids = model_of(family, head_dim=80 if family == "gpt_oss" else 16, **changes), ids_of(1, 300)
    mask = torch.ones_like(ids)
    mask[0, :70] = 0
    cache = DynamicCache(config=model.config)
    ordinary(model, ids[:, :262], attention_mask=mask[:, :262], past_key_values=cache)
    pieces = [
        model(ids[:, a:b], attention_mask=mask[:, :b], past_key_values=cache)[0] for a, b in [(262, 299), (299, 300)]
    ]
    assert relative_error(torch.cat(pieces, 1), ordinary(model, ids, attention_mask=mask)[0][:, 262:]) < TOLERANCE


@pytest.mark.parametrize("scale", [3e5, 1e-7])
def test_values_beyond_the_range_of_float16(scale):
    model = pw.dequantize_model(model_of(attention_bias=False))
    mixer = model.model.layers[0].self_attn
    for grown, shrunk in ((mixer.v_proj, mixer.o_proj), (mixer.k_proj, mixer.q_proj)):
        grown.weight.mul_(scale)
        shrunk.weight.div_(scale)
    check_generate(pw.quantize_model(model, "f32"), ids_of(1, 4))


def test_nan_stays_in_its_own_sequence():
    model = model_of("qwen3_next")
    embeddings = model.model.embed_tokens(ids_of(3, 3))
    embeddings[1, 0, 7] = torch.nan
    cache = DynamicCache(config=model.config)
    model(inputs_embeds=embeddings[:, :2], past_key_values=cache)
    logits = model(inputs_embeds=embeddings[:, 2:], past_key_values=cache).logits
    assert logits[1].isnan().all()
    assert relative_error(logits[::2], ordinary(model, inputs_embeds=embeddings[::2]).logits[:, 2:]) < TOLERANCE


STACKS = ["experts.gate_up_proj", "experts.down_proj"]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"r": 5, "rank_pattern": {"q_proj": 33}, "target_modules": ["q_proj", "v_proj", "lm_head"]}),
        ("deepseek_v3", {"target_modules": ["kv_b_proj", "q_b_proj"]}),
        ("gpt_oss", {"target_modules": [], "target_parameters": STACKS}),
    ],
)
def test_adapters(family, options):
    model, ids = model_of(family), ids_of(1, 2)
    before = ordinary(model, ids).logits
    config = LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM", **options)
    model = get_peft_model(model, config)
    if family == "llama":
        model.add_adapter("other", config)
        model.base_model.set_adapter(["default", "other"])
    assert pw.execution_path(model.eval()).startswith("fused")
    assert relative_error(ordinary(model, ids).logits, before) > 0.01
    check_generate(model, ids, new=2)


@pytest.mark.parametrize("vendor_tokens", [2, 512])
def test_dense_layers_among_packed_ones(vendor_tokens, monkeypatch):
    monkeypatch.setattr(backend, "VENDOR_TOKENS", vendor_tokens)
    model = model_of("qwen2_moe", num_hidden_layers=1, qkv_bias=True)
    for name in ("lm_head", "model.embed_tokens", "model.layers.0.self_attn.k_proj", "model.layers.0.mlp.experts"):
        pw.dequantize_model(model.get_submodule(name))
    assert pw.execution_path(model).startswith("fused")
    check_generate(model, ids_of(1, 3), new=2)


def test_graphs_outlast_a_call_and_see_every_change(captured):
    model, ids = model_of(num_hidden_layers=1), ids_of(1, 1)
    head = weakref.ref(model.lm_head.weight.parts[0].rows)
    with torch.inference_mode():
        check_generate(model, ids, new=1)
    model.model.norm.weight.mul_(-2)
    check_generate(model, ids, new=1)
    assert len(captured) == 1
    model.lm_head.weight.copy_(torch.randn(96, 64, device=DEVICE))
    captured.clear()
    check_generate(model, ids, new=1)
    model.model.layers[0].self_attn.scaling = 3.0
    check_generate(model, ids, new=2)
    assert len(captured) == 2
    gc.collect()
    assert head() is None


def test_batches_and_lengths_share_a_few_graphs(captured, monkeypatch):
    monkeypatch.setattr(executor, "_LENGTHS", (2, 4))
    driver = Driver("llama", DEVICE, num_hidden_layers=1)
    sequences = [driver.new() for _ in range(4)]
    for batch in (3, 4, 3, 4, 3):
        driver.feed(dict.fromkeys(sequences[:batch], 1))
    assert len(captured) == 2


class Wrong:
    def __init__(self, graph, result):
        self.graph, self.result = graph, result

    def replay(self):
        self.graph.replay()
        self.result.mul_(1.01)


@pytest.mark.parametrize("fault", ["fails", "disagrees"])
def test_a_bad_graph_is_given_up_and_that_is_said_once(fault, monkeypatch):
    """The model is recurrent, so a step that ran twice would show."""
    model, capture = model_of("qwen3_5_text"), graphs.capture

    def spoilt(work, device, pool):
        if fault == "fails":
            return capture(lambda: work().sum().item(), device, pool)
        graph, result = capture(work, device, pool)
        return Wrong(graph, result), result

    monkeypatch.setattr(graphs, "capture", spoilt)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        check_generate(model, ids_of(1, 2))
        check_generate(model, ids_of(2, 1), new=1)
    assert sum("from Python" in str(each.message) for each in said) == 1
    assert pw.execution_path(model) == "fused step (triton, no CUDA graphs)"
    assert torch.rand(1, device=DEVICE) < 1  # a spoilt capture can leave the generator unusable


def test_a_graph_without_room_costs_no_other_graph(captured, monkeypatch):
    model = model_of("qwen3_5_text")
    with monkeypatch.context() as patch:
        patch.setattr(graphs, "capture", run_out_of_memory)
        with pytest.warns(UserWarning, match="no memory for the CUDA graph of a batch of 2"):
            check_generate(model, ids_of(2, 1), new=2)
    check_generate(model, ids_of(1, 1), new=1)
    assert len(captured) == 1 and pw.execution_path(model) == "fused step (triton, CUDA graphs)"


def run_out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory.")


def test_memory_follows_the_context_in_use():
    model = model_of(num_hidden_layers=1, max_position_embeddings=1 << 20)
    stop = [lambda ids, scores: torch.ones(1, dtype=torch.bool, device=DEVICE)]
    output = model.generate(ids_of(1, 2), max_new_tokens=1 << 19, stopping_criteria=stop, return_dict_in_generate=True)
    assert link_of(output.past_key_values).sequences[0].states[0].capacity < 300
    output = model.generate(ids_of(1, 2), max_new_tokens=1, return_dict_in_generate=True)
    assert link_of(output.past_key_values).sequences[0].states[0].capacity == 3


@pytest.mark.parametrize("kept", [2, 0])
def test_a_recurrent_cache_that_goes_back_says_how_far(kept, monkeypatch):
    model, ids = model_of("qwen3_5_text"), ids_of(1, 4)
    cache = model(ids[:, :2], past_key_values=DynamicCache(config=model.config)).past_key_values
    model(ids[:, 2:3], past_key_values=cache)
    with monkeypatch.context() as patch:
        patch.setattr(graphs.Graphs, "run", run_out_of_memory)
        if not kept:
            patch.setattr("packweight.engine.state.Recurrence.copy", run_out_of_memory)
        with pytest.raises(pw.PackweightError, match=f"gone back to {kept} tokens"):
            model(ids[:, 3:], past_key_values=cache)
    again = model(ids[:, kept:], past_key_values=cache)[0]
    assert relative_error(again, ordinary(model, ids)[0][:, kept:]) < TOLERANCE


def test_a_call_without_a_cache_runs_on_the_modules(steps):
    model, ids = model_of(num_hidden_layers=1), ids_of(1, 3)
    cache = model(ids[:, :2]).past_key_values
    assert not steps
    assert relative_error(model(ids[:, 2:], past_key_values=cache)[0], model(ids)[0][:, 2:]) < TOLERANCE
    assert steps == [[1]]


@pytest.mark.parametrize("place", ["cache", "layer"])
def test_running_out_of_memory_is_an_error_after_which_all_works(place, monkeypatch):
    monkeypatch.setattr("packweight.engine.sequence._SPARE_POSITIONS", 0)
    model, ids = model_of("qwen3_5_text"), ids_of(1, 4)
    cache = model(ids[:, :2], past_key_values=DynamicCache(config=model.config)).past_key_values

    with monkeypatch.context() as patch:
        patch.setattr(*((KeyValues, "empty") if place == "cache" else (attention, "processors")), run_out_of_memory)
        with pytest.raises(torch.OutOfMemoryError, match=r"2 tokens after 2 .* CUDA out of memory") as error:
            model(ids[:, 2:], past_key_values=cache)
    assert isinstance(error.value, pw.PackweightError)
    assert relative_error(model(ids[:, 2:], past_key_values=cache)[0], ordinary(model, ids)[0][:, 2:]) < TOLERANCE


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.5, "suppress_tokens": list(range(40, 96)), "eos_token_id": list(range(10, 30))},
        {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
        {"num_beams": 2},
    ],
    ids=lambda options: ",".join(options),
)
def test_generate_gives_transformers_tokens(options, steps):
    model, ids = model_of(num_hidden_layers=1), IDS[:, :2].to(DEVICE)
    got = model.generate(ids, max_new_tokens=4, **options)
    assert steps and got.device == ids.device
    assert torch.equal(got, ordinary(model.generate, ids, max_new_tokens=4, **options))


def test_the_returned_cache_serves_the_modules():
    model = model_of("granitemoehybrid")
    output = check_generate(model, ids_of(1, 3), new=2)
    got = ordinary(model, output.sequences[:, -1:], past_key_values=copy.deepcopy(output.past_key_values))
    assert relative_error(got.logits, ordinary(model, output.sequences).logits[:, -1:]) < TOLERANCE


@pytest.mark.skipif(INTERPRETED, reason="the interpreter serves one thread")
def test_threads_with_their_own_streams_share_a_model_on_a_device():
    model, prompts = model_of("qwen3_next"), [ids_of(1 + length % 3, length) for length in range(1, 13)]
    torch.cuda.synchronize()

    def answer(ids):
        with torch.cuda.stream(torch.cuda.Stream()):
            return model.generate(ids, max_new_tokens=20, min_new_tokens=20).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, prompts)) == list(map(answer, prompts))


@pytest.mark.skipif(INTERPRETED, reason="needs a device to wait for")
@pytest.mark.parametrize("family", ["llama", "qwen3_next", "deepseek_v3"])
def test_no_step_waits_on_a_device(family):
    driver = Driver(family, DEVICE)
    sequence = driver.new()
    for mode in ("default", "error"):  # the first round captures
        torch.cuda.set_sync_debug_mode(mode)
        try:
            for count in (5, 1):
                driver.feed({sequence: count}, check=False)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    driver.feed({sequence: 1})
