"""A GGUF file computes what its source did, here and in llama.cpp, or is not written."""

import functools
import json
import random
import warnings

import pytest
import torch
import transformers
from gguf_settings import IDS, TINY, changes_of, outputs, random_model, tiny_config
from llama_cpp_server import LlamaCpp
from support import relative_error

import packweight as pw
from packweight.architectures.table import ARCHITECTURES
from packweight.models.gguf.config import export_metadata
from packweight.models.gguf.weights import export_tensors

pytestmark = pytest.mark.filterwarnings("ignore:the GGUF file gets no tokenizer")

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16}


def settings_of(path):
    keys = pw.read_metadata(path)["metadata"]
    return {key.removeprefix(keys["general.architecture"] + "."): value for key, value in keys.items()}


@functools.cache
def unchanged_outputs(model_type):
    return outputs(random_model(model_type))


def shows_in_short_inputs(change):
    """Dynamic RoPE acts past the context, sections on images, Gemma 1 and 2's flag not under eager attention, and
    Llama 4's temperature from 8,192 tokens on.
    """
    names = ("dynamic", "mrope_section", "use_bidirectional_attention", "attn_temperature", "floor_scale", "attn_scale")
    return not any(name in str(change) for name in names)


def check_change(model_type, change, path, llama_cpp=None):
    """What became of the change."""
    try:
        model = random_model(model_type, **change)
        expected = outputs(model)
    except Exception:
        assert change
        return "rejected by transformers"
    try:
        with warnings.catch_warnings(record=True, action="always") as warned:
            pw.save(model, path)
    except pw.PackweightError as error:
        before = unchanged_outputs(model_type)
        changes_nothing = before.shape == expected.shape and relative_error(expected, before) < 1e-5
        assert not (changes_nothing and shows_in_short_inputs(change)), error
        return "refused"
    assert relative_error(outputs(pw.from_pretrained(path)), expected) < 1e-4, change
    opens = not any("only packweight reads" in str(warning.message) for warning in warned)
    if llama_cpp:
        ids = IDS[:, : settings_of(path)["context_length"]]
        theirs = llama_cpp.outputs(path, ids[0].tolist())
        assert (theirs is not None) == opens, (change, llama_cpp.complaint(path))
        if model_type == "gpt_oss" and "'truncate': False" in str(change):  # llama.cpp rounds YaRN's ramp
            expected = outputs(random_model(model_type, rope_parameters=change["rope_parameters"] | {"truncate": True}))
        elif ids.shape != IDS.shape:
            expected = outputs(model, ids)
        # llama.cpp's GELU is a table of float16 values.
        tolerance = 3e-3 if "gelu" in str(model.config) else 1e-4
        assert not opens or relative_error(torch.tensor(theirs), expected) < tolerance, change
    return "same" if opens else "not opened by llama.cpp"


def test_every_listed_model_type_is_swept():
    assert TINY.keys() == {entry.model_type for entry in ARCHITECTURES}


@pytest.mark.parametrize("model_type", TINY)
def test_a_sample_of_changed_fields_is_kept_or_refused(model_type, tmp_path):
    for change in random.Random(model_type).sample(list(changes_of(model_type)), 2):
        check_change(model_type, change, tmp_path / "x.gguf")


@pytest.mark.peers
@pytest.mark.parametrize("model_type", TINY)
def test_each_changed_field_gives_the_same_logits_in_llama_cpp_or_is_refused(model_type, tmp_path, record_property):
    pytest.importorskip("llama_cpp")
    with LlamaCpp() as llama_cpp:
        assert check_change(model_type, {}, tmp_path / "x.gguf", llama_cpp) == "same"
        for change in changes_of(model_type):
            record_property("outcome", check_change(model_type, change, tmp_path / "x.gguf", llama_cpp))


@pytest.mark.parametrize(
    ("model_type", "change", "context"),
    [
        ("mistral", {"sliding_window": 8}, 8),
        ("mistral", {"sliding_window": None}, 64),
        ("mistral", {"sliding_window": 8, "max_position_embeddings": 8}, 8),
        ("mixtral", {"sliding_window": 8}, 8),
        ("phi3", {"sliding_window": 8}, 8),
        ("smollm3", {"use_sliding_window": True}, 16),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, 8),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 2}, 64),
        ("gemma3_text", {}, 64),
        ("llama", {"is_causal": False}, 64),
    ],
)
def test_the_declared_context_is_one_for_which_llama_cpp_is_right(model_type, change, context, tmp_path):
    model = random_model(model_type, **change)
    pw.save(model, tmp_path / "x.gguf")
    loaded = pw.from_pretrained(tmp_path / "x.gguf")
    assert settings_of(tmp_path / "x.gguf")["context_length"] == context
    assert type(loaded) is type(model)
    assert loaded.config.max_position_embeddings == model.config.max_position_embeddings
    assert relative_error(outputs(loaded), outputs(model)) < 1e-5


def test_bidirectional_gemma_keeps_its_window(tmp_path):
    model = random_model("gemma3_text", use_bidirectional_attention=True)
    pw.save(model, tmp_path / "x.gguf")
    keys = settings_of(tmp_path / "x.gguf")
    assert (keys["attention.causal"], keys["context_length"]) == (False, model.config.sliding_window)
    assert relative_error(outputs(pw.from_pretrained(tmp_path / "x.gguf")), outputs(model)) < 1e-5


@pytest.mark.parametrize("scale", [{"attention_factor": 1.0}, {"mscale": 2.0, "mscale_all_dim": 0.5}])
def test_yarns_scale_is_stated_as_llama_cpp_applies_it(scale):
    config = tiny_config("qwen3", rope_parameters=YARN | scale)
    keys = export_metadata(config)[0]
    expected = transformers.Qwen3Model(config).rotary_emb.attention_scaling
    assert keys["qwen3.rope.scaling.attn_factor"] * 1.1386294 == pytest.approx(expected)
    assert "qwen3.rope.scaling.yarn_attn_factor" not in keys


@pytest.mark.parametrize(
    ("model_type", "setting", "value"),
    [
        ("gemma2", "hidden_activation", "gelu"),
        ("gemma2", "tie_word_embeddings", False),
        ("gemma3_text", "query_pre_attn_scalar", 17),
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("olmoe", "clip_qkv", 1000.0),
        ("qwen3", "attention_bias", True),
        ("qwen3", "rope_parameters", YARN | {"beta_fast": 0.2, "beta_slow": 0.01}),
        ("qwen3_5_text", "rms_norm_eps", 1e-3),
        ("qwen3_moe", "norm_topk_prob", False),
        ("qwen3_moe", "mlp_only_layers", [0]),
        ("smollm3", "no_rope_layers", [0, 1, 1, 1]),
        ("t5", "relative_attention_max_distance", 256),
    ],
)
def test_a_refusal_names_the_setting_and_no_other(model_type, setting, value):
    with pytest.raises(pw.PackweightError, match=f"cannot state {setting}=") as refusal:
        export_metadata(tiny_config(model_type, initializer_range=0.5, **{setting: value}))
    assert "initializer_range" not in str(refusal.value)


def test_sizes_that_llama_cpp_does_not_load_are_announced():
    with pytest.warns(UserWarning, match="only packweight reads.*linear_key_head_dim = linear_value_head_dim"):
        export_metadata(tiny_config("qwen3_5_text", linear_key_head_dim=8))


def test_the_check_leaves_the_config_and_the_random_state_alone():
    config, state = tiny_config("mixtral", sliding_window=8), torch.get_rng_state()
    before = config.to_json_string(use_diff=False), config._attn_implementation
    export_metadata(config)
    assert (config.to_json_string(use_diff=False), config._attn_implementation) == before
    assert torch.equal(torch.get_rng_state(), state)


def test_a_tied_head_is_copied_where_llama_cpp_needs_one(tmp_path):
    pw.save(random_model("olmo2", tie_word_embeddings=True), tmp_path / "x.gguf")
    stored = pw.load(tmp_path / "x.gguf")
    assert torch.equal(stored["output.weight"], stored["token_embd.weight"])


@pytest.mark.parametrize("format", [None, "q8_0"])
def test_the_embedding_for_each_layer_is_padded_to_the_vocabulary(format):
    table = torch.randn(60, 64)
    weight, values = (packed := pw.quantize(table, format), packed.dequantize()) if format else (table, table)
    for device in ("meta", "cpu"):
        named = [("model.embed_tokens_per_layer.weight", weight.to(device))]
        [(_, padded)] = export_tensors(tiny_config("gemma3n_text"), named)
        assert (padded.shape, type(padded)) == ((64, 64), type(weight))
    assert torch.equal(padded.dequantize() if format else padded, torch.cat([values, values[:1].expand(4, -1)]))


def test_a_loaded_gemma_3n_is_saved_again(tmp_path):
    pw.save(random_model("gemma3n_text"), tmp_path / "first.gguf")
    pw.save(pw.from_pretrained(tmp_path / "first.gguf"), tmp_path / "second.gguf")
    first, second = (pw.load(tmp_path / name) for name in ("first.gguf", "second.gguf"))
    assert first.keys() == second.keys()
    assert all(torch.equal(first[name], second[name]) for name in first)


def rope(kind, base, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": base, **parameters}}


def sizes(layers, hidden, width, heads, key_heads, context):
    names = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads"
    values = dict(zip(names.split(), (layers, hidden, width, heads, key_heads), strict=True))
    return values | {"max_position_embeddings": context}


ORIGINAL = "original_max_position_embeddings"
DEEPSEEK_YARN = rope("yarn", 1e4, factor=40, beta_fast=32, beta_slow=1, mscale=0.707, mscale_all_dim=0.707)
DEEPSEEK_YARN["rope_parameters"][ORIGINAL] = 4096
# fmt: off
# Where a config class's defaults are no published model, or miss a kind of them.
PUBLISHED = {
    "Llama-3.1-70B": ("llama", sizes(80, 8192, 28672, 64, 8, 131072) | rope(
        "llama3", 5e5, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **{ORIGINAL: 8192})),
    "Qwen2.5-7B-1M": ("qwen2", sizes(28, 3584, 18944, 28, 4, 1010000) | rope("default", 1e7) | {
        "sliding_window": 32768, "max_window_layers": 28}),
    "DeepSeek-R1-0528-Qwen3-8B": ("qwen3", sizes(36, 4096, 12288, 32, 8, 131072) | rope(
        "yarn", 1e6, factor=4.0, attn_factor=0.8782488562869419, **{ORIGINAL: 32768})),
    "gemma-2-27b": ("gemma2", sizes(46, 4608, 36864, 32, 16, 8192) | {"head_dim": 128, "query_pre_attn_scalar": 144}),
    "gemma-3-27b": ("gemma3_text", sizes(62, 5376, 21504, 32, 16, 131072) | {
        "head_dim": 128, "query_pre_attn_scalar": 168, "sliding_window": 1024,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "gemma-4-E2B": ("gemma4_text", sizes(35, 1536, 6144, 8, 1, 131072) | {
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7, "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True, "final_logit_softcapping": 30.0}),
    "gemma-4-26B-A4B": ("gemma4_text", sizes(30, 2816, 2112, 16, 8, 262144) | {
        "attention_k_eq_v": True, "num_global_key_value_heads": 2, "hidden_size_per_layer_input": 0,
        "enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704,
        "use_bidirectional_attention": "vision", "sliding_window": 1024, "final_logit_softcapping": 30.0}),
    "Olmo-3-7B": ("olmo3", {"max_position_embeddings": 65536, "rope_theta": 5e5, "rope_scaling": {
        "rope_type": "yarn", "factor": 8.0, "attention_factor": 1.2079441541679836, "beta_fast": 32.0,
        "beta_slow": 1.0, ORIGINAL: 8192}}),
    "Phi-3-mini-4k": ("phi3", {"sliding_window": 2047}),
    "Phi-4-mini": ("phi3", sizes(32, 3072, 8192, 24, 8, 131072) | {"sliding_window": 262144} | rope(
        "longrope", 1e4, partial_rotary_factor=0.75, short_factor=[1.0] * 48,
        long_factor=[1.08**pair for pair in range(48)])),
    "Qwen3-30B-A3B": ("qwen3_moe", {"head_dim": 128, "norm_topk_prob": True}),
    "DeepSeek-V2-Lite": ("deepseek_v2", sizes(27, 2048, 10944, 16, 16, 163840) | DEEPSEEK_YARN | {
        "q_lora_rank": None, "num_experts_per_tok": 6, "moe_intermediate_size": 1408, "first_k_dense_replace": 1,
        "n_group": 1, "topk_group": 1}),
    "DeepSeek-V3": ("deepseek_v3", {"max_position_embeddings": 163840, "rope_parameters": {
        **DEEPSEEK_YARN["rope_parameters"], "mscale": 1.0, "mscale_all_dim": 1.0}}),
    "GLM-4.5-Air": ("glm4_moe", {"head_dim": 128, "attention_bias": True}),
    "Llama-4-Scout": ("llama4_text", {"max_position_embeddings": 10485760} | rope(
        "llama3", 5e5, factor=16.0, low_freq_factor=1.0, high_freq_factor=1.0, **{ORIGINAL: 8192})),
    "Llama-4-Maverick": ("llama4_text", {
        "num_local_experts": 128, "interleave_moe_layer_step": 2, "use_qk_norm": False}),
    "LFM2-8B-A1B": ("lfm2_moe", {"num_hidden_layers": 24, "layer_types": ["conv", "conv", "full_attention"] * 8}),
    "granite-4.0-h-tiny": ("granitemoehybrid", sizes(40, 1536, 512, 12, 4, 131072) | {
        "layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4, "num_local_experts": 64,
        "num_experts_per_tok": 6, "mamba_n_heads": 48, "mamba_d_state": 128, "position_embedding_type": "nope",
        "embedding_multiplier": 12, "logits_scaling": 6, "residual_multiplier": 0.22, "tie_word_embeddings": True}),
    "Nemotron-Nano-9B": ("nemotron_h", {
        "hybrid_override_pattern": "M-M-M-MM-M-M-M*-" * 3, "hidden_size": 4480, "num_attention_heads": 40,
        "mamba_head_dim": 80, "intermediate_size": 15680}),
    "Falcon-H1-7B": ("falcon_h1", sizes(44, 3072, 12288, 12, 2, 262144) | rope("default", 1e11) | {
        "head_dim": 128, "mamba_d_ssm": 3072, "mamba_n_heads": 24, "mamba_rms_norm": True,
        "mamba_norm_before_gate": False, "embedding_multiplier": 5.657, "ssm_out_multiplier": 0.118}),
    "phi-2": ("phi", sizes(32, 2560, 10240, 32, 32, 2048) | {"partial_rotary_factor": 0.4}),
    "starcoder2-3b": ("starcoder2", {"max_position_embeddings": 16384, "sliding_window": 4096}),
    "EXAONE-4.0-32B": ("exaone4", sizes(64, 5120, 27392, 40, 8, 131072) | rope(
        "llama3", 1e6, factor=16.0, low_freq_factor=1.0, high_freq_factor=4.0, **{ORIGINAL: 8192})),
    "Hunyuan-7B": ("hunyuan_v1_dense", {"head_dim": 128, "max_position_embeddings": 32768} | rope(
        "dynamic", 1e4, alpha=100000.0, factor=1.0)),
    "MiniMax-M2": ("minimax_m2", {"rotary_dim": 64}),
    "flan-t5-xxl": ("t5", {
        "d_model": 4096, "d_ff": 10240, "num_heads": 64, "num_layers": 24, "feed_forward_proj": "gated-gelu"}),
}
# fmt: on
NO_MODELS = ["qwen3_moe", "deepseek_v2", "lfm2_moe", "granitemoehybrid", "nemotron_h", "exaone4", "hunyuan_v1_dense"]
DEFAULTS = {model_type: (model_type, {}) for model_type in TINY if model_type not in NO_MODELS}
CONTEXTS = {"mistral": 4096, "starcoder2-3b": 4096, "Phi-3-mini-4k": 2047}
QUICK = ("mistral", "gemma3n_text", "gemma-4-E2B", "Olmo-3-7B")


@pytest.mark.filterwarnings("error:only packweight reads")
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.peers) for name in PUBLISHED | DEFAULTS]
)
def test_published_configs_convert(name):
    model_type, values = (PUBLISHED | DEFAULTS)[name]
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(values)))
    keys = export_metadata(config)[0]
    context = CONTEXTS.get(name, getattr(config, "max_position_embeddings", 512))
    assert keys[keys["general.architecture"] + ".context_length"] == context
