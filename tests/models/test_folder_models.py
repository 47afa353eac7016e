import shutil

import pytest
import torch
import transformers
from folders import edit_json, stored_tensors
from safetensors.torch import load_file, save_file
from support import DATA, relative_error

import packweight as pw

GOLDEN = sorted(folder for kind in ("bnb4", "chatglm", "exl2", "higgs") for folder in (DATA / kind).glob("models/*/"))
LLAMA = DATA / "bnb4/models/llama_nf4_nested"
IDS = torch.arange(3, 15)[None]
SIZES = {"vocab_size": 80, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 3}
QWEN_EXPERTS = {"num_experts_per_tok": 2, "num_experts": 3, "moe_intermediate_size": 96}
GPT = {"vocab_size": 80, "n_embd": 64, "n_head": 2, "n_layer": 1, "n_positions": 32, "bos_token_id": 1}
CONFIGS = {
    "llama": SIZES | {"tie_word_embeddings": True},
    "phi3": SIZES,
    "gpt2": GPT | {"eos_token_id": 2},
    "gpt_bigcode": GPT | {"eos_token_id": 2},
    "mixtral": SIZES | EXPERTS,
    "granitemoe": SIZES | EXPERTS,
    "gpt_oss": SIZES | EXPERTS | {"head_dim": 32},
    "qwen2_moe": SIZES | QWEN_EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3_moe": SIZES | QWEN_EXPERTS,
    "olmoe": SIZES | {"num_experts_per_tok": 2, "num_experts": 3},
    "t5": {"vocab_size": 80, "d_model": 64, "d_kv": 32, "d_ff": 64, "num_layers": 1, "num_heads": 2},
}


def tiny(kind, **changes):
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | changes)
    loader = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    model = loader.from_config(config, experts_implementation="eager").eval()
    for parameter in model.parameters():
        parameter.data = (parameter + 0.05 * torch.randn_like(parameter)).half().float()  # EXL2 stores float16
    return model


@torch.no_grad()
def logits(model, ids=IDS):
    with pw.precision("exact"):
        return model(ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})).logits


def formats(model):
    """Those of the quantized weights. A model also holds 16-bit weights packed."""
    packed = {name: p.format for name, p in model.named_parameters() if isinstance(p, pw.PackedTensor)}
    return {name: format for name, format in packed.items() if format not in ("f16", "bf16")}


@pytest.mark.parametrize("folder", GOLDEN, ids=lambda folder: folder.name)
def test_golden_models_match_and_survive_saving(folder, tmp_path):
    golden = load_file(f"{folder}.expected.safetensors")
    model = pw.from_pretrained(folder, dtype=torch.float32)
    assert relative_error(logits(model, golden["input_ids"]), golden["expected_logits"]) < 1e-4
    pw.save(model, tmp_path)
    again = pw.from_pretrained(tmp_path, dtype=torch.float32)
    assert relative_error(logits(again, golden["input_ids"]), golden["expected_logits"]) < 1e-4
    assert formats(again) == formats(model) != {}


@pytest.mark.parametrize("folder", [LLAMA, *sorted(DATA.glob("chatglm/models/*/"))], ids=lambda folder: folder.name)
def test_saving_a_model_restores_its_tensors(folder, tmp_path):
    pw.save(pw.from_pretrained(folder, dtype=torch.bfloat16 if folder == LLAMA else None), tmp_path)
    original = stored_tensors(folder) or torch.load(folder / "pytorch_model.bin", weights_only=True)
    again = stored_tensors(tmp_path)
    assert again.keys() == original.keys()
    for tensors in (again, original):
        tensors.pop("transformer.rotary_pos_emb.inv_freq", None)
    torch.testing.assert_close(again, original, rtol=0, atol=0)


@pytest.mark.parametrize("kind", CONFIGS)
def test_dense_folders_pass_to_and_from_stock_transformers(kind, tmp_path):
    model = tiny(kind)
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path / "theirs")
    ours = pw.from_pretrained(tmp_path / "theirs")
    assert relative_error(logits(ours), logits(model)) < 1e-5
    pw.save(ours, tmp_path / "ours")
    torch.testing.assert_close(stored_tensors(tmp_path / "ours"), stored_tensors(tmp_path / "theirs"), rtol=0, atol=0)
    again = type(model).from_pretrained(tmp_path / "ours")
    assert relative_error(logits(again), logits(model)) < 1e-5
    assert again.generation_config.max_new_tokens == 7


def test_whisper_loads(tmp_path):
    sizes = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in (("layers", 1), ("ffn_dim", 64))}
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
    config = transformers.WhisperConfig(vocab_size=80, d_model=96, max_source_positions=8, **sizes, **tokens)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    pw.quantize_model(model, "nf4")
    pw.save(model, tmp_path)
    inputs = {"input_features": torch.randn(1, 80, 16), "decoder_input_ids": IDS}
    assert relative_error(pw.from_pretrained(tmp_path)(**inputs).logits, model(**inputs).logits) < 1e-5


@pytest.mark.parametrize(
    ("kind", "format"),
    [(kind, "nf4") for kind in CONFIGS]
    + [(kind, "int4") for kind in ("llama", "gpt2", "mixtral", "granitemoe", "gpt_oss")]
    + [(kind, "exl2") for kind in ("phi3", "gpt2", "gpt_bigcode", "mixtral", "granitemoe", "gpt_oss")],
)
def test_quantized_models_round_trip(kind, format, tmp_path):
    model = tiny(kind)
    pw.quantize_model(model, format, **({"bits": 4.5} if format == "exl2" else {}))
    pw.save(model, tmp_path)
    again = pw.from_pretrained(tmp_path)
    assert formats(again).items() >= formats(model).items() > set()
    assert relative_error(logits(again), logits(model)) < 1e-5


@pytest.mark.parametrize(
    ("kind", "format", "key"),
    [
        ("mixtral", "nf4", "model.layers.0.block_sparse_moe.experts.2.w3.weight.absmax"),
        ("qwen3_moe", "nf4", "model.layers.0.mlp.experts.2.up_proj.weight.absmax"),
        ("gpt_oss", "nf4", "model.layers.0.mlp.experts.down_projs.2.weight.absmax"),
        ("gpt2", "exl2", "model.layers.0.self_attn.k_proj.q_weight"),
        ("phi3", "exl2", "model.layers.0.mlp.up_proj.q_weight"),
    ],
)
def test_layers_get_their_ecosystems_names(kind, format, key, tmp_path):
    model = tiny(kind)
    pw.quantize_model(model, format, **({"bits": 4.5} if format == "exl2" else {}))
    pw.save(model, tmp_path)
    assert key in stored_tensors(tmp_path)


def test_higgs_inputs_lose_their_padding(tmp_path):
    model = tiny("llama", hidden_size=128, intermediate_size=384, num_key_value_heads=2)
    pw.quantize_model(model, "higgs4", hadamard_size=256)
    pw.save(model, tmp_path, extended=True)
    again = pw.from_pretrained(tmp_path)
    assert again.model.layers[0].mlp.down_proj.weight.format == "higgs4"
    assert relative_error(logits(again), logits(model)) < 1e-5


def test_layers_that_an_ecosystem_cannot_hold_are_saved_dense_with_a_warning(tmp_path):
    model = tiny("llama")
    pw.quantize_model(model, "higgs4")
    with pytest.warns(UserWarning, match="q_proj.*extended=True"):
        pw.save(model, tmp_path)
    assert relative_error(logits(pw.from_pretrained(tmp_path)), logits(model)) < 5e-3


@pytest.mark.usefixtures("bitsandbytes_as_reference")
@pytest.mark.parametrize("width", [96, 43])
@pytest.mark.parametrize("layout", ["single", "fused", "parameters"])
def test_every_layout_of_bitsandbytes_experts_loads_packed(layout, width, tmp_path):
    """The tensors come from bitsandbytes. At the odd width, the blocks of down_proj cross its rows."""
    functional = pytest.importorskip("bitsandbytes.functional")
    model = tiny("qwen3_moe", moe_intermediate_size=width)
    model.config.save_pretrained(tmp_path)
    state, mlp = model.state_dict(), "model.layers.0.mlp"
    weights = {name: state.pop(name) for name in (f"{mlp}.experts.gate_up_proj", f"{mlp}.experts.down_proj")}
    gate_up, down = weights.values()
    stacks = {"gate_proj": gate_up[:, :width], "up_proj": gate_up[:, width:], "down_proj": down}
    if layout == "fused":
        weights = {f"{mlp}.{name}.weight": stack for name, stack in stacks.items()}
        edit_json(tmp_path / "config.json", architectures=["Qwen3MoeFusedForCausalLM"])
    if layout == "single":
        weights = {f"{mlp}.experts.{e}.{name}.weight": stack[e] for name, stack in stacks.items() for e in range(3)}
    for name, weight in (weights | {f"{mlp}.gate.weight": state[f"{mlp}.gate.weight"]}).items():
        data, record = functional.quantize_4bit(weight.contiguous(), compress_statistics=True, quant_type="nf4")
        state |= {name: data} | {f"{name}.{key}": value.clone() for key, value in record.as_dict(packed=True).items()}
        weight.copy_(functional.dequantize_4bit(data, record))
    save_file(state, tmp_path / "model.safetensors")
    ours = pw.from_pretrained(tmp_path)
    assert list(formats(ours).values()) == ["nf4"] * 3
    assert relative_error(logits(ours), logits(model)) < 1e-5
    pw.save(ours, tmp_path / "again")
    assert relative_error(logits(pw.from_pretrained(tmp_path / "again")), logits(model)) < 1e-5
    if layout == "single" and width == 96:
        torch.testing.assert_close(stored_tensors(tmp_path / "again"), state, rtol=0, atol=0)


@pytest.mark.usefixtures("bitsandbytes_as_reference")
@pytest.mark.parametrize(("kind", "skip"), [("llama", []), ("phi3", ["o_proj"]), ("gpt2", [])])
def test_stock_transformers_gives_our_nf4_logits(kind, skip, tmp_path):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    tiny(kind).bfloat16().save_pretrained(tmp_path)
    model = pw.from_pretrained(tmp_path)
    pw.quantize_model(model, "nf4", skip=skip)
    pw.save(model, tmp_path, overwrite=True)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cpu")
    packed = {f"{name}.weight" for name, m in stock.named_modules() if isinstance(m, bitsandbytes.nn.Linear4bit)}
    assert packed == formats(model).keys()
    assert relative_error(logits(stock), logits(model)) < 1e-4


def test_a_base_models_names_and_stored_ties_are_accepted(tmp_path):
    model = tiny("gpt2")
    model.config.save_pretrained(tmp_path)
    state = {name.removeprefix("transformer."): tensor for name, tensor in model.state_dict().items()}
    torch.save(state | {"h.0.attn.bias": torch.ones(1, 1, 32, 32)}, tmp_path / "pytorch_model.bin")
    ours = pw.from_pretrained(tmp_path)
    assert ours.lm_head.weight is ours.transformer.wte.weight
    assert relative_error(logits(ours), logits(model)) < 1e-5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "unheard_of"}, "never run"),
        ({"model_type": None}, "model_type"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"hidden_size": "wide"}, "config"),
        ({"hidden_act": "SILU"}, "no hidden_act 'SILU'"),
        ({"intermediate_size": 128}, "gate_proj"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(change, message, tmp_path):
    shutil.copytree(LLAMA, tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    edit_json(tmp_path / "config.json", **change)
    with pytest.raises(pw.PackweightError, match=message):
        pw.from_pretrained(tmp_path)


def test_a_config_cannot_choose_code_to_run(tmp_path):
    shutil.copytree(LLAMA, tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    edit_json(tmp_path / "config.json", attn_implementation="not a kernel", auto_map={"AutoConfig": "absent.Config"})
    assert pw.from_pretrained(tmp_path).config._attn_implementation == "sdpa"


def test_a_missing_expert_is_named(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    tensors = {key: tensor.clone() for key, tensor in stored_tensors(tmp_path).items() if ".1.w3." not in key}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(pw.PackweightError, match=r"experts\.1\.w3"):
        pw.from_pretrained(tmp_path)


@pytest.mark.hub
def test_a_plain_hub_model_generates():
    source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = pw.from_pretrained(source), pw.load_tokenizer(source)
    output = model.generate(**tokenizer("The capital of France is", return_tensors="pt"), max_new_tokens=2)
    assert "Paris" in tokenizer.decode(output[0])
    assert model.generation_config.eos_token_id == tokenizer.eos_token_id
