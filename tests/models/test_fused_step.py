"""The fused step against the ordinary modules, and against llama.cpp's logits."""

import copy
import gc
import inspect
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from engine_models import ordinary, packed_model
from safetensors.torch import load_file
from support import DATA, relative_error
from tiny_models import IDS
from transformers import DynamicCache, StaticCache

import packweight as pw
from packweight.architectures.families import FAMILIES
from packweight.kernels import cpu
from packweight.models.fused.cache import link_of

pytestmark = [
    pytest.mark.usefixtures("no_gradients"),
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning"),
]

# With f32 weights neither path rounds activations, so only the float16 cache separates them.
CACHE_TOLERANCE = 2e-3


def check_logits(model, *args, tolerance=CACHE_TOLERANCE, **kwargs):
    assert relative_error(model(*args, **kwargs).logits, ordinary(model, *args, **kwargs).logits) < tolerance


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_in_pieces_with_padding(family, steps):
    model, ids = packed_model(family), torch.randint(3, 96, (2, 30))
    assert pw.execution_path(model) == f"fused step ({cpu.path()})"
    mask = torch.ones_like(ids)
    mask[0, :3] = 0
    expected = ordinary(model, ids, attention_mask=mask)[0]
    cache, pieces, done = DynamicCache(config=model.config), [], 0
    # The two paths take turns with one cache.
    for count, fused in [(19, True), (1, True), (2, False), (1, True), (3, True), (1, False), (3, True)]:
        with pw.fused_step(fused):
            output = model(ids[:, done : done + count], attention_mask=mask[:, : done + count], past_key_values=cache)
        pieces.append(output[0])
        done += count
    assert len(steps) == 5
    assert relative_error(torch.cat(pieces, 1)[mask.bool()], expected[mask.bool()]) < CACHE_TOLERANCE


@pytest.mark.parametrize("file", sorted(path.stem for path in (DATA / "gguf/models").glob("*.gguf")))
def test_golden_architectures(file, steps):
    model = pw.from_pretrained(DATA / f"gguf/models/{file}.gguf")
    golden = load_file(DATA / f"gguf/models/{file}.expected.safetensors")
    assert relative_error(model(golden["input_ids"]).logits[:, -8:], golden["logits"]) < 0.06
    check_logits(model, golden["input_ids"], tolerance=0.06)
    assert len(steps) == (0 if file == "gpt2" else 2)


@pytest.mark.parametrize("format", ["q4_0", "nf4", "int4", "higgs4", "exl2"])
@pytest.mark.parametrize("family", ["llama", "qwen2_moe"])
def test_every_kind_of_format(family, format, steps):
    model = packed_model(family, format, intermediate_size=128, moe_intermediate_size=64, num_experts_per_tok=4)
    check_logits(model, IDS, tolerance=0.02)
    check_logits(model, IDS[:1, :1], tolerance=0.02)
    assert len(steps) == 2


@pytest.mark.parametrize("format", ["q4_0", "nf4", "higgs4", "exl2"])
def test_packed_latent_attention_is_as_close_to_exact_as_the_modules(format, steps):
    """The engine multiplies in another order, so it rounds other activations than the modules do."""
    model = packed_model("deepseek_v3", format, first_k_dense_replace=2)
    with pw.precision("exact"):
        exact = model(IDS).logits
    assert relative_error(model(IDS).logits, exact) < 1.3 * relative_error(ordinary(model, IDS).logits, exact)
    assert steps


@pytest.mark.parametrize("path", cpu.native.paths())
@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "llama", "qwen3_next", "granitemoehybrid", "deepseek_v3"])
def test_long_inputs_on_every_path(family, path):
    sizes = {} if family == "deepseek_v3" else {"head_dim": 80}
    model, ids, before = packed_model(family, **sizes), torch.randint(3, 96, (3, 300)), cpu.path()
    cpu.native.use_path(path)
    try:
        output = model(ids[:, :1])
        for piece in (ids[:, 1:250], ids[:, 250:-1], ids[:, -1:]):  # past the first buffer's end
            output = model(piece, past_key_values=output.past_key_values)
        assert relative_error(output.logits, ordinary(model, ids).logits[:, -1:]) < CACHE_TOLERANCE
        check_logits(model, ids[:, :200], use_cache=False, logits_to_keep=1)
    finally:
        cpu.native.use_path(before)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_models(dtype, steps):
    model = packed_model("qwen2")
    expected = model(IDS).logits
    output = model.to(dtype)(IDS)
    assert output.logits.dtype == output.past_key_values.layers[0].keys.dtype == dtype
    assert relative_error(output.logits, expected) < 4 * torch.finfo(dtype).eps
    assert len(steps) == 2


CHANGES_TO_A_MODEL = {
    "norm written": lambda layer: layer.input_layernorm.weight.data.mul_(2),
    "norm replaced": lambda layer: setattr(layer.input_layernorm.weight, "data", torch.randn(64)),
    "weight written": lambda layer: layer.mlp.up_proj.weight.copy_(torch.randn(96, 64)),
    "weight made dense": lambda layer: setattr(layer.mlp.up_proj, "weight", torch.nn.Parameter(torch.randn(96, 64))),
    "module replaced": lambda layer: setattr(layer.mlp, "act_fn", torch.nn.Tanh()),
    "attribute set": lambda layer: setattr(layer.self_attn, "scaling", 2.0),
    "forward replaced": lambda layer: setattr(layer.mlp, "forward", torch.zeros_like),
    "hook added": lambda layer: layer.mlp.up_proj.register_forward_hook(lambda module, args, output: output * 3),
}


@pytest.mark.parametrize("change", CHANGES_TO_A_MODEL)
def test_changes_after_the_first_step_take_effect(change):
    model = packed_model()
    before = model(IDS).logits
    CHANGES_TO_A_MODEL[change](model.model.layers[1])
    assert relative_error(model(IDS).logits, before) > 0.02
    check_logits(model, IDS)


def test_what_it_cannot_serve_runs_on_the_modules(steps):
    model = packed_model()
    assert len(model(IDS, output_hidden_states=True).hidden_states) == 3
    model(IDS, past_key_values=StaticCache(model.config, max_cache_len=16))
    model(IDS, position_ids=torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]]), use_cache=False)
    model(IDS, attention_mask=torch.ones(2, 1, 9, 9, dtype=torch.bool))
    with torch.enable_grad():
        assert model(IDS).logits.requires_grad
    with pw.precision("exact"):
        model(IDS)
        assert pw.execution_path(model) == "modules (the precision is exact)"
    assert ordinary(pw.execution_path, model) == "modules (the fused step is switched off)"
    hook = model.model.norm.register_forward_pre_hook(lambda module, args: None)
    assert pw.execution_path(model) == "modules (a module has a hook)"
    hook.remove()
    assert not steps
    model(IDS)
    assert steps
    assert pw.execution_path(pw.dequantize_model(model)) == "modules (no layer is packed)"


def test_only_a_model_has_a_path():
    with pytest.raises(pw.PackweightError, match="takes a model"):
        pw.execution_path("model.gguf")


def test_cropping_keeps_the_buffer():
    model = packed_model()
    output = model(IDS)
    cache = output.past_key_values
    buffer = link_of(cache).sequences[0].states[0].keys
    cache.crop(-4)
    assert cache.get_seq_length() == 5
    assert relative_error(model(IDS[:, 5:], past_key_values=cache).logits, output.logits[:, 5:]) < CACHE_TOLERANCE
    assert link_of(cache).sequences[0].states[0].keys is buffer


def test_a_cache_of_another_batch_size_is_refused():
    model = packed_model()
    with pytest.raises(pw.PackweightError, match="cache"):
        model(IDS[:1], past_key_values=model(IDS).past_key_values)


def test_copies_have_their_own_step():
    model = packed_model()
    output = model(IDS)
    assert inspect.signature(model.model.forward) == inspect.signature(type(model.model).forward.__get__(model.model))
    for twin, cache in (
        copy.deepcopy((model, output.past_key_values)),
        pickle.loads(pickle.dumps((model, output.past_key_values))),
    ):
        assert torch.equal(twin(IDS).logits, output.logits)
        assert twin(IDS, past_key_values=cache).past_key_values.get_seq_length() == 18
        twin.model.norm.weight.zero_()
        assert not twin(IDS).logits.any()
    assert torch.equal(model(IDS).logits, output.logits)


def test_replaced_weights_are_freed():
    model = packed_model()
    model(IDS)
    matrix = weakref.ref(model.model.layers[0].mlp.up_proj.weight.parts[0])
    pw.dequantize_model(model)
    gc.collect()
    assert matrix() is None


def test_threads_share_a_model():
    model = packed_model("mixtral", "q4_0")
    inputs = [torch.randint(3, 96, (1, length)) for length in range(1, 17)]
    run = torch.no_grad()(lambda ids: model(ids).logits)
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(run, inputs), map(run, inputs)))


def test_a_data_parallel_replica_runs_its_own_layers():
    model = packed_model()
    for decoder in (model.model, copy.deepcopy(model.model)):
        before, replica = decoder(IDS).last_hidden_state, decoder._replicate_for_data_parallel()
        replica.norm = torch.nn.Threshold(torch.inf, 0)
        assert not replica(IDS).last_hidden_state.any()
        assert torch.equal(decoder(IDS).last_hidden_state, before)
