"""Files of other converters are read as their makers mean them, or refused."""

import json

import numpy as np
import pytest
import torch
from gguf_files import CONVERTED, MODELS, dense, edited, read_gguf
from gguf_settings import IDS, outputs, random_model
from llama_cpp_server import LlamaCpp
from support import DATA, relative_error

import packweight as pw

pytestmark = pytest.mark.filterwarnings("ignore:the GGUF file gets no tokenizer", "ignore:only packweight reads")

SHORT = IDS % 48
TOWERS = dict.fromkeys(
    ("v.blk.0.attn_q.bias", "mm.input_projection.weight", "a.blk.0.ffn_up.weight", "mtp.fc.weight"),
    np.ones(32, np.float32),
)


def difference(path, other, **options):
    return relative_error(
        outputs(pw.from_pretrained(path, **options), SHORT), outputs(pw.from_pretrained(other), SHORT)
    )


GPTOSS_NAMES = {"attn_output": "attn_out", "attn_sinks.weight": "attn_sinks", "post_attention_norm": "ffn_norm"}
OLLAMA_QWEN = {
    "attention.head_count_kv": [0, 2],
    "full_attention_interval": None,
    "attention.recurrent_layers": None,
    "rope.dimension_sections": [2, 1, 1],
    "ssm.v_head_reordered": True,
}
OLLAMA_MINISTRAL = dict.fromkeys(("attention.temperature_scale", "rope.scaling.yarn_log_multiplier"))
OLLAMA_MINISTRAL |= {"rope.scaling_beta": 0.3, "rope.scaling.mscale": 1.0, "rope.scaling.mscale_all_dim": 0.5}
OLLAMA_MINISTRAL |= {"rope.scaling.beta_fast": 32.0, "rope.scaling.beta_slow": 1.0}
UNSCALED = {"rope.scaling.type": "default", "rope.scaling.factor": 0.0, "rope.scaling.beta_fast": 0.0}
LATENT_NAMES = {"latent_down": "latent_in", "latent_up": "latent_out"}
UNSTATED = dict.fromkeys(("rope.freq_base", "rope.freq_base_swa"))


@pytest.mark.parametrize(
    ("source", "changes"),
    [
        (
            MODELS / "gpt_oss.gguf",
            {"architecture": "gptoss", "keys": {"rope.scaling.type": None}, "renamed": GPTOSS_NAMES},
        ),
        (CONVERTED / "olmo3.gguf", {"architecture": "olmo3"}),
        (CONVERTED / "ministral3.gguf", {"keys": OLLAMA_MINISTRAL, "tensors": TOWERS}),
        (CONVERTED / "internlm2.gguf", {"architecture": "mistral3", "keys": UNSCALED}),
        (CONVERTED / "llama4.gguf", {"keys": {"use_qk_norm": True, "attention.chunk_size": 8192}, "tensors": TOWERS}),
        (CONVERTED / "lfm2.gguf", {"keys": {"feed_forward_length": 32}, "renamed": {"token_embd_norm": "output_norm"}}),
        (CONVERTED / "nemotron_h_moe.gguf", {"keys": {"moe_latent_size": None}, "renamed": LATENT_NAMES}),
        (CONVERTED / "qwen35.gguf", {"keys": OLLAMA_QWEN, "tensors": TOWERS, "renamed": {"ssm_dt.bias": "ssm_dt"}}),
        (
            CONVERTED / "gemma4_experts.gguf",
            {"tensors": TOWERS, "renamed": {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}},
        ),
        (CONVERTED / "granite.gguf", {"keys": {"attention.head_count_kv": [2, 2], "feed_forward_length": [32, 32]}}),
        (CONVERTED / "olmoe.gguf", {"keys": {"attention.head_count": [4, 4], "expert_used_count": [2, 2]}}),
        (CONVERTED / "qwen3_yarn.gguf", {"keys": {"rope.scaling.yarn_attn_factor": 0.5}}),
        (
            MODELS / "glm4.gguf",
            {
                "keys": {"block_count": 3, "nextn_predict_layers": 1, "feed_forward_length": [96, 96, 8]},
                "tensors": {"blk.2.nextn.enorm.weight": np.ones(64, np.float32)},
            },
        ),
    ],
    ids=lambda value: getattr(value, "stem", ""),
)
def test_another_way_to_state_a_model_gives_the_same_one(source, changes, tmp_path):
    path = edited(source, tmp_path / "x.gguf", **changes)
    assert difference(path, source) == 0
    pw.save(pw.from_pretrained(path), tmp_path / "again.gguf")
    assert difference(tmp_path / "again.gguf", source) < 1e-6


@pytest.mark.parametrize(
    ("context", "bases", "keys"),
    [
        (64, (300.0, 20.0), {"rope.global.freq_base": 300.0, "rope.local.freq_base": 20.0}),
        (131072, (1e6, 1e4), {"attention.layer_norm_rms_epsilon": None}),
    ],
)
def test_ollamas_gemma3_leaves_settings_to_its_engine(context, bases, keys, tmp_path):
    scaling = {"rope_type": "linear", "factor": 8.0} if context > 64 else {"rope_type": "default"}
    rope = {"full_attention": {"rope_theta": bases[0], **scaling}, "sliding_attention": {"rope_theta": bases[1]}}
    model = random_model("gemma3_text", max_position_embeddings=context, rope_parameters=rope)
    pw.save(model, tmp_path / "plain.gguf")
    unstated = UNSTATED | dict.fromkeys(("rope.scaling.type", "rope.scaling.factor"))
    path = edited(tmp_path / "plain.gguf", tmp_path / "x.gguf", unstated | keys)
    assert relative_error(outputs(pw.from_pretrained(path)), outputs(model)) < 1e-5


def test_a_long_gemma3_of_another_converter_is_not_scaled(tmp_path):
    source = MODELS / "gemma3.gguf"
    unscaled = dict.fromkeys(("rope.scaling.type", "rope.scaling.factor"))
    long = edited(source, tmp_path / "long.gguf", unscaled | {"context_length": 131072})
    assert difference(long, edited(source, tmp_path / "short.gguf", unscaled)) == 0


def test_glm_with_sections_has_its_rotating_pairs_apart(tmp_path):
    source = MODELS / "glm4.gguf"
    order = [*range(0, 16, 2), *range(1, 16, 2), *range(16, 32)]
    moved = {
        name: dense(tensor).reshape(len(dense(tensor)) // 32, 32, -1)[:, order].reshape(dense(tensor).shape)
        for name, tensor in read_gguf(source)[1].items()
        if ".attn_q." in name or ".attn_k." in name
    }
    path = edited(source, tmp_path / "x.gguf", {"rope.dimension_sections": [2, 3, 3, 0]}, moved)
    assert difference(path, source) < 1e-5
    assert difference(path, source, config=json.loads((MODELS / "glm4.config.json").read_text())) < 1e-5
    model = pw.from_pretrained(path)
    model.model.layers[0].self_attn.q_proj.weight.data *= 2
    pw.save(model, tmp_path / "again.gguf")
    assert relative_error(outputs(pw.from_pretrained(tmp_path / "again.gguf")), outputs(model)) < 1e-5


def test_attn_factor_multiplies_yarns_own_scale(tmp_path):
    path = edited(CONVERTED / "qwen3_yarn.gguf", tmp_path / "x.gguf", {"rope.scaling.attn_factor": 0.5})
    assert pw.from_pretrained(path).model.rotary_emb.attention_scaling == pytest.approx(0.5 * (1 + 0.1 * np.log(4)))


def test_the_yarn_settings_of_the_first_release_are_read_as_it_meant_them():
    model = pw.from_pretrained(DATA / "released/yarn.gguf")
    expected = torch.load(DATA / "released/yarn_logits.pt")[0]
    assert relative_error(outputs(model, torch.arange(16)[None]), expected) < 1e-5


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("granite", {"attention.head_count_kv": [2, 1]}),
        ("olmoe", {"expert_used_count": [1, 2]}),
        ("olmoe", {"expert_group_count": 3}),
        ("olmo", {"attention.layer_norm_epsilon": 0.1}),
        ("gemma", {"rope.dimension_count": 8}),
        ("gemma2", {"rope.freq_base_swa": 7.0}),
        ("qwen35", {"ssm.v_head_reordered": False}),
        ("qwen35", {"rope.dimension_sections": [1, 1, 1, 1]}),
        ("mistral", {"packweight.config": '{"sliding_window": -1}'}),
        ("mistral", {"packweight.config": '{"layer_types": ["full_attention"]}'}),
    ],
)
def test_a_setting_that_the_model_cannot_follow_is_refused(name, keys, tmp_path):
    with pytest.raises(pw.PackweightError, match=next(iter(keys))):
        pw.from_pretrained(edited(CONVERTED / f"{name}.gguf", tmp_path / "x.gguf", keys))


def test_our_own_key_sets_only_what_we_write_there(tmp_path):
    own = json.dumps({"model_type": "gpt2", "_attn_implementation": "fetched/kernel", "hidden_act": "relu"})
    source = CONVERTED / "mistral.gguf"
    assert difference(edited(source, tmp_path / "x.gguf", {"packweight.config": own}), source) == 0


SCALE, FACTOR = {"rope.scaling.attn_factor": 1.5}, {"rope.scaling.factor": 3.0}
YARN = FACTOR | {"rope.scaling.type": "yarn", "rope.scaling.original_context_length": 16}
DIVISORS = {"rope_freqs.weight": torch.arange(1.0, 9)}


@pytest.mark.peers
@pytest.mark.parametrize(
    ("model_type", "keys", "tensors"),
    [
        ("llama", SCALE, {}),
        ("llama", SCALE | FACTOR, DIVISORS),
        ("llama", FACTOR | {"rope.scaling.type": "none"}, {}),
        ("llama", {"attention.causal": False}, {}),
        ("qwen3", YARN | SCALE | {"rope.scaling.yarn_attn_factor": 0.5}, {}),
        ("qwen3_5_text", SCALE, {}),
        ("phi3", SCALE, {}),
        ("granite", {"rope.scaling.finetuned": False}, {}),
        ("granite", {"residual_scale": 0.0, "embedding_scale": 0.0}, {}),
        ("olmo", {"attention.clamp_kqv": 0.0}, {}),
        ("olmo3", YARN | SCALE, {}),
        ("gemma2", {"attention.sliding_window_pattern": 0}, {}),
        ("gemma3_text", YARN | SCALE, {}),
        ("gemma3_text", {"final_logit_softcapping": 0.0}, {}),
        ("gemma4_text", FACTOR, {}),
        ("glm4", {"rope.dimension_sections": [2, 1, 1, 0]}, {}),
    ],
)
def test_keys_mean_what_they_do_to_llama_cpp(model_type, keys, tensors, tmp_path):
    pytest.importorskip("llama_cpp")
    pw.save(random_model(model_type), tmp_path / "plain.gguf")
    state, path = pw.load(tmp_path / "plain.gguf"), tmp_path / "x.gguf"
    architecture = pw.read_metadata(tmp_path / "plain.gguf")["metadata"]["general.architecture"]
    state.gguf_keys |= {f"{architecture}.{key}": value for key, value in keys.items()}  # llama.cpp checks the types
    state.update(tensors)
    pw.save(state, path)
    with LlamaCpp() as llama_cpp:
        expected = torch.tensor(llama_cpp.outputs(path, IDS[0].tolist()))
    assert relative_error(outputs(pw.from_pretrained(path)), expected) < (3e-3 if "gemma" in model_type else 1e-4)
