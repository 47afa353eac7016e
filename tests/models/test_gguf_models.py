import copy
import gc
import json
import weakref

import numpy as np
import pytest
import torch
import transformers
from gguf_files import CONVERTED, MODELS, dense, quantized, read_gguf, write_gguf
from safetensors.torch import load_file
from support import DATA, relative_error

import packweight as pw
from packweight.architectures import table
from packweight.architectures.records import others
from packweight.architectures.transforms import VALUE_HEAD_COLUMNS
from packweight.models.gguf.config import export_metadata
from packweight.models.gguf.weights import export_tensors
from packweight.models.pretrained import open_model

pytestmark = pytest.mark.filterwarnings("error:.*reads a dense copy", "ignore:only packweight reads")

GOLDEN = sorted(path.stem for path in MODELS.glob("*.gguf"))
EVERY_FILE = sorted([*MODELS.glob("*.gguf"), *CONVERTED.glob("*.gguf")])
SOURCE_OUTPUTS = load_file(CONVERTED / "expected.safetensors")
IDS = SOURCE_OUTPUTS["input_ids"]


def outputs(model, ids=IDS, precision="exact"):
    with torch.no_grad(), pw.precision(precision):
        return model(ids)[0][:, -8:]


def golden_error(model, name, key="logits_dequantized", precision="exact"):
    expected = load_file(MODELS / f"{name}.expected.safetensors")
    return relative_error(outputs(model, expected["input_ids"], precision), expected[key])


def changed(tmp_path, name, keys=(), tensors=(), architecture=None):
    """A golden file with some keys and tensors replaced, or removed where they are None."""
    old_keys, old_tensors = read_gguf(MODELS / f"{name}.gguf")
    if architecture:
        old = old_keys["general.architecture"]
        old_keys = {key.replace(f"{old}.", f"{architecture}."): value for key, value in old_keys.items()}
        old_keys["general.architecture"] = architecture
    merged = (old_keys | dict(keys), old_tensors | dict(tensors))
    return write_gguf(tmp_path / "changed.gguf", *({k: v for k, v in m.items() if v is not None} for m in merged))


def source_config(name):
    return json.loads((MODELS / f"{name}.config.json").read_text())


@pytest.mark.parametrize("name", GOLDEN)
def test_golden_models_match_llama_cpp_with_their_weights_packed(name):
    path = MODELS / f"{name}.gguf"
    model = pw.from_pretrained(path)
    assert golden_error(model, name) < 2e-3
    assert golden_error(model, name, "logits", "fast") < 0.06
    assert not model.training
    assert model.get_memory_footprint() < path.stat().st_size
    packed = [parameter for parameter in model.parameters() if isinstance(parameter, pw.PackedTensor)]
    assert all(part.layout.tiled and not weight.requires_grad for weight in packed for part in weight.parts)
    tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
    assert tied == source_config(name)["tie_word_embeddings"]


@pytest.mark.parametrize("name", GOLDEN)
def test_the_config_is_the_source_models(name):
    derived, source = open_model(MODELS / f"{name}.gguf").config.to_dict(), source_config(name)
    constant_in_older_transformers = {"swiglu_alpha", "swiglu_limit"} - derived.keys()
    for key in source.keys() - {
        "architectures",
        "dtype",
        "transformers_version",
        "n_ctx",
        *constant_in_older_transformers,
    }:
        if key != "head_dim" or source[key]:
            assert derived[key] == source[key], key


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.01), (torch.bfloat16, 0.06)])
@pytest.mark.parametrize("name", ["llama_rope_freqs", "gemma3", "gpt2", "gpt_oss"])
def test_sixteen_bit_compute(name, dtype, tolerance):
    model = pw.from_pretrained(MODELS / f"{name}.gguf", dtype)
    assert model.dtype == dtype
    assert golden_error(model, name) < tolerance


@pytest.mark.parametrize("name", sorted(SOURCE_OUTPUTS.keys() - {"input_ids"}))
def test_converted_models_match_their_sources(name):
    assert relative_error(outputs(pw.from_pretrained(CONVERTED / f"{name}.gguf")), SOURCE_OUTPUTS[name]) < 1e-4


@pytest.mark.parametrize("path", EVERY_FILE, ids=lambda path: path.stem)
def test_the_table_leads_back_to_the_converters_file(path):
    model, stored = pw.from_pretrained(path), pw.load(path)
    stated = pw.read_metadata(path)["metadata"]
    keys, tensors = export_metadata(model.config)
    tensors |= export_tensors(model.config, model.state_dict().items())
    if path.stem in ("internlm2", "minicpm"):  # new files are written as Llama and Granite
        del keys["general.architecture"]
    if path.stem == "granite_attention":  # the converter repeats it for each layer
        keys["granite.attention.head_count_kv"] = [keys["granite.attention.head_count_kv"]] * 2
    for key in keys.keys() & stated.keys():
        assert keys[key] == pytest.approx(stated[key]) and type(keys[key]) is type(stated[key]), key
    fused = {name for name in stored if any(part in name for part in ("_qkv", "_gate_up_", "_beta_alpha"))}
    assert stored.keys() - fused <= tensors.keys()
    assert sum(map(torch.numel, tensors.values())) == sum(map(torch.numel, stored.values()))
    for name in stored.keys() & tensors.keys():
        got, expected = (t.dequantize() if isinstance(t, pw.PackedTensor) else t for t in (tensors[name], stored[name]))
        assert relative_error(got.reshape(expected.shape), expected) < 1e-6, name


@pytest.mark.parametrize(("kind", "head_size"), [("Q4_K", 64), ("Q8_0", 64), ("Q8_0", 16)])
def test_value_head_columns_move_without_unpacking(tmp_path, kind, head_size):
    types = load_file(DATA / "gguf" / "types.safetensors")
    stored = pw.load(write_gguf(tmp_path / "w", {}, {"w": (types[f"{kind}.blocks"].numpy(), kind)}))["w"]
    config = transformers.PretrainedConfig(linear_num_key_heads=2, linear_num_value_heads=512 // head_size)
    expected = types[f"{kind}.expected"].view(8, -1, 2, head_size).transpose(1, 2).reshape(8, 512)
    weight, x = VALUE_HEAD_COLUMNS.read(stored, config).tiled(), torch.randn(3, 512)
    assert torch.equal(weight.dequantize(), expected)
    with pw.precision("exact"):
        assert relative_error(torch.nn.functional.linear(x, weight), x @ expected.T) < 1e-5
    restored = VALUE_HEAD_COLUMNS.write(weight, config).parts[0]
    assert restored.layout == stored.parts[0].layout and torch.equal(restored.rows, stored.parts[0].rows)


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_mixed_expert_types_and_quantized_norms_equal_their_dense_values(tmp_path, name):
    keys, tensors = read_gguf(MODELS / f"{name}.gguf")
    for key, kind in [("ffn_up_exps.weight", "Q5_0"), ("attn_norm.weight", "Q8_0"), ("ffn_down_exps.bias", "Q8_0")]:
        if f"blk.0.{key}" in tensors:
            tensors[f"blk.0.{key}"] = quantized(dense(tensors[f"blk.0.{key}"]), kind)
    tensors["blk.1.ffn_gate_exps.weight"] = dense(tensors["blk.1.ffn_gate_exps.weight"]).astype(np.float16)
    model = pw.from_pretrained(write_gguf(tmp_path / "mixed", keys, tensors))
    reference = pw.from_pretrained(write_gguf(tmp_path / "dense", keys, {k: dense(t) for k, t in tensors.items()}))
    assert "q5_0" in model.model.layers[0].mlp.experts.gate_up_proj.format
    assert type(model.model.layers[0].input_layernorm.weight) is torch.nn.Parameter
    assert relative_error(outputs(model), outputs(reference)) < 1e-4


def test_sixteen_bit_matrices_are_not_widened(tmp_path):
    path = CONVERTED / "olmoe.gguf"
    model = pw.from_pretrained(path)
    for weight in (model.lm_head.weight, model.model.embed_tokens.weight, model.model.layers[0].mlp.experts.down_proj):
        assert (weight.format, weight.dtype, weight.nbytes) == ("bf16", torch.float32, 2 * weight.numel())
    assert not any(isinstance(p, pw.PackedTensor) for p in pw.from_pretrained(path, "bfloat16").parameters())
    config = transformers.GPT2Config(vocab_size=48, n_embd=32, n_layer=1, n_head=2, n_positions=32)
    source = transformers.GPT2LMHeadModel(config).half().eval()
    source.save_pretrained(tmp_path)
    model = pw.from_pretrained(tmp_path)
    config.layer_norm_epsilon = 0.5
    assert pw.from_pretrained(tmp_path, config=config).transformer.ln_f.eps == 0.5
    assert model.transformer.h[0].mlp.c_fc.weight.format == model.lm_head.weight.format == "f16"
    assert relative_error(outputs(model), outputs(source.float())) < 1e-5


@pytest.mark.parametrize("name", ["gemma3n", "gemma4"])
def test_published_gemma_files_hold_keys_for_layers_that_share_them(tmp_path, name):
    state = pw.load(CONVERTED / f"{name}.gguf")
    state["blk.2.attn_k.weight"] = state["blk.2.attn_v.weight"] = torch.ones(16, 32)
    state["blk.2.attn_k_norm.weight"] = torch.ones(8)
    pw.save(state, tmp_path / "x.gguf")
    model = pw.from_pretrained(tmp_path / "x.gguf")
    assert relative_error(outputs(model), SOURCE_OUTPUTS[name]) < 1e-4
    pw.save(model, tmp_path / "again.gguf")
    assert "blk.2.attn_k.weight" in pw.load(tmp_path / "again.gguf")


def test_the_config_of_a_multimodal_model_serves_for_its_text_model():
    config = transformers.Gemma3Config(text_config=source_config("gemma3"))
    assert golden_error(pw.from_pretrained(MODELS / "gemma3.gguf", config=config), "gemma3") < 2e-3


def test_generation_stops_at_the_files_end_of_turn(tmp_path):
    model = pw.from_pretrained(MODELS / "qwen2.gguf")
    assert model.generation_config.eos_token_id[0] == 271
    first = int(model.generate(IDS, max_new_tokens=1)[0, -1])
    tokens = [str(number) for number in range(272)]
    tokens[first] = "<|im_end|>"
    model = pw.from_pretrained(changed(tmp_path, "qwen2", {"tokenizer.ggml.tokens": tokens}))
    assert model.generate(IDS, max_new_tokens=5)[0, IDS.shape[1] :].tolist() == [first]


def test_a_copy_of_the_model_is_whole():
    model = pw.from_pretrained(MODELS / "qwen3.gguf")
    twin = copy.deepcopy(model)
    model.model.layers = model.model.layers[:1]
    assert golden_error(twin, "qwen3") < 2e-3
    assert twin.get_memory_footprint() > model.get_memory_footprint()


def test_a_dropped_model_is_freed_without_the_collector():
    model = pw.from_pretrained(MODELS / "qwen3.gguf")
    gc.collect()
    reference = weakref.ref(model)
    del model
    assert reference() is None


def test_options_reach_transformers_or_are_refused():
    path = MODELS / "qwen2.gguf"
    config = pw.from_pretrained(path, attn_implementation="eager", use_cache=False).config
    assert (config._attn_implementation, config.use_cache) == ("eager", False)
    assert pw.from_pretrained(path, torch_dtype=torch.float16).dtype == torch.float16
    for option, value in [("dtype", torch.int8), ("device", "abacus"), ("colour", "red"), ("config", 3)]:
        with pytest.raises(pw.PackweightError, match=option):
            pw.from_pretrained(path, **{option: value})
    with pytest.raises(pw.PackweightError, match="cannot have max_position_embeddings='long'"):
        pw.from_pretrained(path, max_position_embeddings="long")


@pytest.mark.parametrize(
    ("option", "way_out"),
    [("gguf_file", "owner/repo:FILE"), ("trust_remote_code", "never run"), ("load_in_4bit", "nf4")],
)
def test_transformers_own_options_get_a_way_out_before_anything_is_opened(option, way_out):
    with pytest.raises(pw.PackweightError, match=f"{option}=.*{way_out}"):
        pw.from_pretrained(MODELS, **{option: True})


@pytest.fixture
def registrations_undone():
    listed = list(table.ARCHITECTURES)
    yield
    table.ARCHITECTURES[:] = listed


def test_an_unlisted_architecture_takes_a_config_or_an_entry(tmp_path, registrations_undone):
    name = "llama_rope_freqs"
    path = changed(tmp_path, name, architecture="novel")
    with pytest.raises(pw.PackweightError, match=r"'novel'.*config=.*register_architecture"):
        pw.from_pretrained(path)
    assert golden_error(pw.from_pretrained(path, config=source_config(name)), name) < 2e-3
    pw.register_architecture("novel", "llama", like="llama")
    assert golden_error(pw.from_pretrained(path), name) < 2e-3


@pytest.mark.parametrize("wrong", [{"name": 3}, {"model_type": None}, {"like": "lama"}, {"tensors": ["a"]}])
def test_a_malformed_entry_is_refused(wrong, registrations_undone):
    with pytest.raises(pw.PackweightError):
        pw.register_architecture(**{"name": "novel", "model_type": "llama", "like": "llama"} | wrong)


def test_an_unlisted_model_type_with_names_of_its_own(tmp_path, registrations_undone):
    """Seed-OSS computes what Qwen2 does, but llama.cpp calls one of its norms differently."""
    table.ARCHITECTURES.remove(others.SEED_OSS)
    norms = {name: tensor for name, tensor in read_gguf(MODELS / "qwen2.gguf")[1].items() if "ffn_norm" in name}
    renamed = dict.fromkeys(norms) | {name.replace("ffn", "post_attention"): norms[name] for name in norms}
    path = changed(tmp_path, "qwen2", tensors=renamed, architecture="seed_oss")
    with pytest.warns(UserWarning, match="values are taken as they are"):
        by_config = pw.from_pretrained(path, config=source_config("qwen2") | {"model_type": "seed_oss", "head_dim": 16})
    names = {"model.layers.{}.post_attention_layernorm": "blk.{}.post_attention_norm"}
    pw.register_architecture("seed_oss", "seed_oss", like="qwen3", tensors=names)
    for model in (by_config, pw.from_pretrained(path)):
        assert type(model).__name__ == "SeedOssForCausalLM"
        assert golden_error(model, "qwen2") < 2e-3


def test_a_registered_model_type_is_held_to_what_its_keys_state(registrations_undone):
    keys = {"rms_norm_eps": None, "layer_norm_eps": "attention.layer_norm_epsilon"}
    pw.register_architecture("stablelm", "stablelm", like="qwen3", keys=keys)
    stated, _ = export_metadata(transformers.StableLmConfig(num_hidden_layers=1))
    assert stated["stablelm.rope.dimension_count"] == 20  # a quarter of a head
    with pytest.raises(pw.PackweightError, match="cannot state hidden_act='relu'"):
        export_metadata(transformers.StableLmConfig(num_hidden_layers=1, hidden_act="relu"))


def test_a_config_key_describes_a_file_with_the_models_own_names(tmp_path):
    config = transformers.GPTNeoXConfig(
        vocab_size=48, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    source = transformers.GPTNeoXForCausalLM(config).eval()
    text = json.dumps(config.to_dict() | {"attn_implementation": "fetched/kernel", "_attn_implementation": "a/b"})
    path = write_gguf(tmp_path / "own", {"config": text}, {k: t.numpy() for k, t in source.state_dict().items()})
    assert torch.equal(outputs(pw.from_pretrained(path)), outputs(source))


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"llama.block_count": 1 << 30}, {}, "has tensors for 2"),
        ({"llama.block_count": 1}, {}, "Unexpected: 'model.layers.1"),
        ({"llama.embedding_length": None}, {}, "embedding_length is missing"),
        ({"llama.embedding_length": "wide"}, {}, "do not describe"),
        ({"llama.attention.head_count": 0}, {}, "0 attention heads"),
        ({"llama.attention.key_length": 1 << 30}, {}, "the config asks for"),
        ({"llama.rope.dimension_count": 1 << 30}, {}, "dimension_count"),
        ({"llama.rope.scaling.type": "spiral"}, {}, "'spiral'"),
        ({"llama.expert_used_count": 9}, {}, "more experts"),
        ({}, {"blk.1.attn_v.weight": None}, "Missing: 'model.layers.1.self_attn.v_proj.weight'"),
        ({}, {"blk.1.ffn_up_exps.weight": None}, "belongs with 'blk.1.ffn_gate_exps.weight'"),
        ({}, {"blk.0.extra.weight": np.ones(2, np.float32)}, "'blk.0.extra.weight'"),
        ({}, {"blk.0.attn_q.weight": np.ones((7, 64), np.float32)}, "'blk.0.attn_q.weight'"),
        ({}, {"output_norm.weight": np.ones(64, np.int32)}, "int32"),
        ({}, {"rope_freqs.weight": np.zeros(4, np.float32)}, "positive"),
    ],
)
def test_a_file_that_makes_no_model_is_explained(tmp_path, keys, tensors, message):
    with pytest.raises(pw.PackweightError, match=rf"changed\.gguf.*{message}"):
        pw.from_pretrained(changed(tmp_path, "mixtral", keys, tensors))
