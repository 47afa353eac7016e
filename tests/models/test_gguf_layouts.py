"""Architectures whose files lay a model out otherwise than its class does, or in more than one way."""

import ctypes

import numpy as np
import pytest
import torch
import transformers
from gguf_files import CONVERTED, contents, dense, edited, quantized, read_gguf, write_gguf
from gguf_settings import IDS, TINY, outputs, random_model, tiny_config
from llama_cpp_server import LlamaCpp
from safetensors.torch import load_file
from support import relative_error
from tiny_models import character_tokenizer, packed_formats

import packweight as pw
from packweight.architectures.families import FAMILIES, LACKING
from packweight.architectures.table import ARCHITECTURES
from packweight.quantizer.convert import quantize_checkpoint

pytestmark = pytest.mark.filterwarnings(
    "ignore:the GGUF file gets no tokenizer", "ignore:these weights get another type", "error:.*reads a dense copy"
)

SOURCE_OUTPUTS = load_file(CONVERTED / "expected.safetensors")
SHORT = SOURCE_OUTPUTS["input_ids"]
ALSO_IN_LLAMA_CPP = pytest.mark.parametrize("peer", [False, pytest.param(True, marks=pytest.mark.peers)])


def error_from_source(model, name):
    return relative_error(outputs(model, SHORT)[-8:], SOURCE_OUTPUTS[name][0])


def error_in_llama_cpp(path, expected, ids=IDS):
    pytest.importorskip("llama_cpp")
    with LlamaCpp() as llama_cpp:
        theirs = llama_cpp.outputs(path, ids[0].tolist())
    assert theirs is not None, llama_cpp.complaint(path)
    return relative_error(torch.tensor(theirs), expected)


def typical_error(logits, expected):
    return ((logits - expected).norm(dim=1) / expected.norm(dim=1)).median()


def quantized_copy(name, folder):
    """Every matrix whose rows allow it is quantized, and pieces of one parameter differ in type."""
    keys, tensors = read_gguf(CONVERTED / f"{name}.gguf")
    for stored, tensor in tensors.items():
        if isinstance(tensor, tuple) and dense(tensor).shape[-1] % 32 == 0:
            kind = "Q4_0" if any(part in stored for part in ("_gate", "attn_k_b")) else "Q8_0"
            tensors[stored] = quantized(dense(tensor), kind)
    values = {stored: dense(tensor) for stored, tensor in tensors.items()}
    return write_gguf(folder / "packed.gguf", keys, tensors), write_gguf(folder / "dense.gguf", keys, values)


@pytest.mark.parametrize(
    ("name", "parameter"),
    [
        ("deepseek_v3", "model.layers.0.self_attn.kv_b_proj.weight"),
        ("qwen3next", "model.layers.0.linear_attn.in_proj_qkvz.weight"),
        ("granitehybrid", "model.layers.0.shared_mlp.input_linear.weight"),
        ("llama4", "model.layers.1.feed_forward.experts.gate_up_proj"),
        ("lfm2moe", "model.layers.0.conv.in_proj.weight"),
        ("nemotron_h_moe", "model.layers.0.mixer.in_proj.weight"),
        ("falcon_h1", "model.layers.0.mamba.in_proj.weight"),
    ],
)
def test_a_quantized_file_stays_packed_and_is_saved_with_its_bytes(name, parameter, tmp_path):
    path, with_values = quantized_copy(name, tmp_path)
    model, expected = pw.from_pretrained(path), outputs(pw.from_pretrained(with_values), SHORT)
    assert "q8_0" in {part.layout.format for part in model.get_parameter(parameter).parts}
    assert relative_error(outputs(model, SHORT), expected) < 1e-4
    assert pw.execution_path(model).startswith("fused step") == (model.config.model_type in FAMILIES)
    with torch.no_grad():  # the fast mode may choose other experts for a few tokens
        assert typical_error(model(SHORT).logits[0], expected) < 0.04
    pw.save(model, tmp_path / "again.gguf")
    assert contents(tmp_path / "again.gguf") == contents(path)


def rewritten(name, path, keys, change):
    """`change` edits the file's tensors, as float32 arrays."""
    stated, tensors = read_gguf(edited(CONVERTED / f"{name}.gguf", path, keys))
    tensors = {stored: np.array(dense(tensor)) for stored, tensor in tensors.items()}
    change(tensors)
    return write_gguf(path, stated, tensors, unsigned=True)


@ALSO_IN_LLAMA_CPP
@pytest.mark.parametrize("name", ["deepseek_v2", "deepseek_v3"])
def test_latent_attention_in_one_tensor_is_read_and_saved_apart(name, peer, tmp_path):
    def join(tensors):
        for layer in ("blk.0.attn_", "blk.1.attn_"):
            keys, values = tensors.pop(f"{layer}k_b.weight"), tensors.pop(f"{layer}v_b.weight")
            tensors[f"{layer}kv_b.weight"] = np.concatenate([keys.swapaxes(1, 2), values], axis=1).reshape(-1, 32)

    sizes = {"head_count_kv": 4, "key_length": 40, "value_length": 12, "key_length_mla": None, "value_length_mla": None}
    keys = {f"attention.{key}": size for key, size in sizes.items()}
    keys |= {"attention.q_lora_rank": 0} if name == "deepseek_v2" else {}  # llama.cpp knows V2-Lite by its depth
    model = pw.from_pretrained(older := rewritten(name, tmp_path / "older.gguf", keys, join))
    assert error_from_source(model, name) < 1e-4
    pw.save(model, again := tmp_path / "again.gguf")
    assert error_from_source(pw.from_pretrained(again), name) < 1e-4
    for path in (older, again) if peer else ():
        assert error_in_llama_cpp(path, outputs(model, SHORT), SHORT) < 1e-4


def test_the_first_layout_of_qwen3_next_is_read_and_saved_in_the_usual_one(tmp_path):
    def join(tensors):
        kinds = [*np.split(tensors.pop("blk.0.attn_qkv.weight"), [16, 32]), tensors.pop("blk.0.attn_gate.weight")]
        tensors["blk.0.ssm_in.weight"] = np.concatenate([x.reshape(2, -1, 32) for x in kinds], axis=1).reshape(-1, 32)

    model = pw.from_pretrained(rewritten("qwen3next", tmp_path / "older.gguf", {}, join))
    assert error_from_source(model, "qwen3next") < 1e-4
    pw.save(model, tmp_path / "again.gguf")
    assert error_from_source(pw.from_pretrained(tmp_path / "again.gguf"), "qwen3next") < 1e-4


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("glm4moe", {"block_count": 3}),
        ("glm4_moe_lite", {"block_count": 3}),
        ("qwen3next", {"block_count": 3, "attention.recurrent_layers": [True, False, False]}),
        (
            "nemotron_h_moe",
            {"block_count": 4, "attention.head_count_kv": [0, 2, 0, 2], "feed_forward_length": [0, 0, 8, 8]},
        ),
    ],
)
def test_a_draft_layer_is_passed_over_and_saved_again(name, keys, tmp_path):
    draft = {f"blk.{keys['block_count'] - 1}.{x}.weight": np.ones(32, np.float32) for x in ("nextn.enorm", "attn_norm")}
    path = edited(CONVERTED / f"{name}.gguf", tmp_path / "x.gguf", keys | {"nextn_predict_layers": 1}, draft)
    model = pw.from_pretrained(path)
    assert error_from_source(model, name) < 1e-4
    pw.save(model, tmp_path / "again.gguf")
    assert contents(tmp_path / "again.gguf") == contents(path)
    with pytest.raises(pw.PackweightError, match=r"blk\.\d\.|layers\.\d\."):
        pw.from_pretrained(edited(CONVERTED / f"{name}.gguf", tmp_path / "undeclared.gguf", tensors=draft))


def test_glm_4_7_flash_is_known_by_its_vocabulary(tmp_path):
    def widen(tensors):
        del tensors["output.weight"]
        tensors["token_embd.weight"] = np.zeros((154880, 32), np.float16)

    path = rewritten("glm4_moe_lite", tmp_path / "x.gguf", {}, widen)
    assert type(pw.from_pretrained(path)) is transformers.Glm4MoeLiteForCausalLM


def test_a_mistral3_file_without_a_scale_of_queries_is_mistral(tmp_path):
    model = pw.from_pretrained(edited(CONVERTED / "mistral.gguf", tmp_path / "x.gguf", architecture="mistral3"))
    assert type(model) is transformers.MistralForCausalLM
    assert error_from_source(model, "mistral") < 1e-4


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("deepseek_v2", "expert_weights_norm", True),
        ("deepseek_v2", "expert_gating_func", 2),
        ("deepseek_v3", "expert_gating_func", 1),
        ("deepseek_v3", "attention.temperature_scale", 0.1),
        ("deepseek_v3", "rope.scaling.attn_factor", 2.0),
        ("granitehybrid", "rope.dimension_count", 4),
        ("granitehybrid", "ssm.inner_size", 48),
        ("lfm2", "attention.sliding_window", 4),
        ("lfm2", "attention.causal", False),
        ("lfm2", "attention.head_count_kv", [2]),
        ("minimax_m2", "expert_group_count", 3),
        ("nemotron_h", "attention.head_count_kv", [0, 2, 4]),
    ],
)
def test_what_the_class_cannot_follow_is_refused_by_name(name, key, value, tmp_path):
    with pytest.raises(pw.PackweightError, match=key):
        pw.from_pretrained(edited(CONVERTED / f"{name}.gguf", tmp_path / "x.gguf", {key: value}))


DENSE_GRANITE = {"num_local_experts": 0, "num_experts_per_tok": 0}
DEEP = {"num_hidden_layers": 64, "hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
KINDS = {
    "Granite 4 without experts": ("granitemoehybrid", DENSE_GRANITE | {"position_embedding_type": "nope"}),
    "Granite 4 without Mamba": (
        "granitemoehybrid",
        DENSE_GRANITE | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    ),
    "Granite 4 with only experts": (
        "granitemoehybrid",
        {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    ),
    "Nemotron-H": ("nemotron_h", {"hybrid_override_pattern": "M-*-"}),
    "Nemotron 3 Super": ("nemotron_h", {"moe_latent_size": 32}),
    "Llama 4 Maverick": ("llama4_text", {"num_local_experts": 128, "num_experts_per_tok": 1, "use_qk_norm": False}),
    "Hunyuan": ("hunyuan_v1_dense", {"rope_parameters": {"rope_type": "dynamic", "alpha": 1000.0, "factor": 1.0}}),
    "Command R+": ("cohere", DEEP | {"use_qk_norm": True}),
    "EXAONE 4 32B": ("exaone4", DEEP | {"sliding_window": 8, "layer_types": None}),
}


@pytest.mark.peers
@pytest.mark.filterwarnings("error:only packweight reads")
@pytest.mark.parametrize("kind", KINDS)
def test_other_kinds_of_a_model_type_give_the_same_logits_in_llama_cpp(kind, tmp_path):
    model = random_model(KINDS[kind][0], **KINDS[kind][1])
    pw.save(model, path := tmp_path / "x.gguf")
    assert relative_error(outputs(pw.from_pretrained(path)), outputs(model)) < 1e-4
    assert error_in_llama_cpp(path, outputs(model)) < 1e-4


@pytest.mark.peers
@pytest.mark.parametrize(
    "model_type",
    ["deepseek_v3", "qwen3_next", "llama4_text", "lfm2_moe", "granitemoehybrid", "nemotron_h", "falcon_h1"],
)
def test_quantized_files_pass_both_ways_with_llama_cpp(model_type, tmp_path):
    """llama.cpp rounds the activations of a quantized file, so the logits are compared on one with its values."""
    llama = pytest.importorskip("llama_cpp")
    random_model(model_type).bfloat16().save_pretrained(tmp_path / "source")
    ours = quantize_checkpoint(tmp_path / "source", tmp_path / "ours.gguf", "q4_k_m")
    floats, theirs = quantize_checkpoint(tmp_path / "source", tmp_path / "f32.gguf", "f32"), tmp_path / "theirs.gguf"
    options = llama.llama_model_quantize_default_params()
    options.ftype, options.nthread = llama.LLAMA_FTYPE_MOSTLY_Q4_K_M, 1
    assert llama.llama_model_quantize(bytes(floats), bytes(theirs), ctypes.byref(options)) == 0
    for path in (ours, theirs):
        expected, (keys, tensors) = outputs(pw.from_pretrained(path)), read_gguf(path)
        values = {name: dense(tensor).astype(np.float32) for name, tensor in tensors.items()}
        assert error_in_llama_cpp(write_gguf(tmp_path / "values.gguf", keys, values, unsigned=True), expected) < 1e-4
    with LlamaCpp() as server:
        assert server.outputs(ours, IDS[0].tolist()) is not None


MULTIPLIERS = {"embedding_multiplier": 5.6, "lm_head_multiplier": 0.04, "key_multiplier": 0.39}
MULTIPLIERS |= {"mlp_multipliers": [0.88, 0.58], "ssm_multipliers": [0.35, 0.25, 0.36, 0.5, 0.7]}


@ALSO_IN_LLAMA_CPP
@pytest.mark.parametrize("tied", [False, True])
def test_falcon_h1s_multipliers_go_into_the_weights(tied, peer, tmp_path):
    model = random_model("falcon_h1", tie_word_embeddings=tied, **MULTIPLIERS)
    model.save_pretrained(tmp_path / "source")
    expected, saved = outputs(model), tmp_path / "saved.gguf"
    pw.save(model, saved)
    assert relative_error(outputs(pw.from_pretrained(saved, config=model.config)), expected) < 1e-4
    for format, limit in (("f32", 1e-4), ("q8_0", 0.02)):
        path = quantize_checkpoint(tmp_path / "source", tmp_path / f"{format}.gguf", format)
        assert relative_error(outputs(pw.from_pretrained(path)), expected) < limit
    assert not peer or max(error_in_llama_cpp(path, expected) for path in (saved, tmp_path / "f32.gguf")) < 1e-4
    with pytest.raises(pw.PackweightError, match=r"multipliers.*packweight quantize"):
        pw.save(pw.quantize_model(model, "q8_0"), tmp_path / "late.gguf")


def test_llama_4_multiplies_only_with_the_chosen_experts():
    model = random_model("llama4_text", num_experts_per_tok=1)
    stock, packed = model.model.layers[1].feed_forward, pw.quantize_model(random_model("llama4_text"), "f32")
    block = packed.model.layers[1].feed_forward
    block.router.top_k = 1
    assert isinstance(block.experts.down_proj, pw.PackedTensor)
    x = torch.randn(7, 64, requires_grad=True)
    with pw.precision("exact"):
        (got, _), (expected, _) = block(x), stock(x)
        gradients = [torch.autograd.grad(y.square().sum(), x)[0] for y in (got, expected)]
    assert relative_error(got, expected) < 1e-5
    assert relative_error(*gradients) < 1e-5
    unchosen = (int(stock.router(x[:1])[1].argmax()) + 1) % 4
    block.experts.down_proj.parts[0].rows[unchosen] = 255  # NaN
    assert block(x[:1])[0].isfinite().all()


@pytest.mark.parametrize("model_type", ["llama4_text", "falcon_h1"])
def test_calibration_reaches_every_quantized_weight(model_type, tmp_path):
    model = random_model(model_type, vocab_size=96, **MULTIPLIERS if model_type == "falcon_h1" else {})
    model.save_pretrained(tmp_path / "source")
    character_tokenizer().save_pretrained(tmp_path / "source")
    options = {"calibration": "self", "calibration_tokens": 256, "save_imatrix": tmp_path / "imatrix.gguf"}
    path = quantize_checkpoint(tmp_path / "source", tmp_path / "x.gguf", "q5_1", **options)
    stored = {name for name, tensor in pw.load(path).items() if name.startswith("blk.") and hasattr(tensor, "parts")}
    assert {name.rpartition(".")[0] for name in pw.load(tmp_path / "imatrix.gguf")} >= stored
    assert typical_error(outputs(pw.from_pretrained(path)), outputs(model)) < 0.2


def multimodal_config(text_type):
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    tower |= {"image_size": 16, "patch_size": 8}
    if text_type == "llama4_text":
        tower |= dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 32)
        return transformers.Llama4Config(text_config=TINY[text_type], vision_config=tower)
    text = tiny_config(text_type, sliding_window=None)
    return transformers.Mistral3Config(text_config=text, vision_config=tower | {"model_type": "pixtral"})


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("text_type", ["llama4_text", "ministral3", "mistral"])
def test_the_language_model_of_a_multimodal_source_is_written(text_type, tmp_path):
    model = transformers.AutoModelForImageTextToText.from_config(multimodal_config(text_type)).eval()
    model.save_pretrained(tmp_path / "source")
    loaded = pw.from_pretrained(quantize_checkpoint(tmp_path / "source", tmp_path / "x.gguf", "q8_0"))
    assert loaded.config.model_type == text_type
    assert any("experts" in name for name in packed_formats(loaded)) == (text_type == "llama4_text")
    assert relative_error(outputs(loaded), outputs(pw.quantize_model(model, "q8_0"))) < 1e-4


def test_a_file_from_before_its_architecture_was_listed_is_saved_for_llama_cpp(tmp_path):
    model = random_model("starcoder2")
    keys = {"general.architecture": "starcoder2", "config": model.config.to_json_string()}
    state = {name: tensor.numpy() for name, tensor in model.state_dict().items() if name != "lm_head.weight"}
    pw.save(pw.from_pretrained(write_gguf(tmp_path / "own.gguf", keys, state)), tmp_path / "x.gguf")
    assert "token_embd.weight" in pw.load(tmp_path / "x.gguf")
    assert relative_error(outputs(pw.from_pretrained(tmp_path / "x.gguf")), outputs(model)) < 1e-5


def test_each_decoder_is_on_the_engine_or_names_what_that_lacks():
    decoders = {entry.model_type for entry in ARCHITECTURES if not entry.model_class}
    assert decoders - FAMILIES.keys() == LACKING.keys()
    assert pw.execution_path(pw.from_pretrained(CONVERTED / "phi2.gguf")) == "modules (the engine has no LayerNorm)"


@pytest.mark.usefixtures("no_gradients")
def test_ministral_3_leaves_the_engine_where_its_queries_are_scaled(steps):
    model = pw.from_pretrained(CONVERTED / "ministral3.gguf")
    cache = transformers.DynamicCache(config=model.config)
    pieces = [model(ids, past_key_values=cache).logits for ids in SHORT.split([15, 1, 1, 7], dim=1)]
    assert len(steps) == 2
    assert relative_error(torch.cat(pieces, dim=1)[:, -8:], SOURCE_OUTPUTS["ministral3"]) < 3e-3
    with pw.fused_step(False):
        expected = model.generate(SHORT[:, :10], max_new_tokens=12, do_sample=False)
    assert torch.equal(model.generate(SHORT[:, :10], max_new_tokens=12, do_sample=False), expected)
