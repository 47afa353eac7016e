"""All that peft saves as a LoRA, put on a model or merged into a checkpoint, against peft's own outputs and merge."""

import copy
import json

import peft
import pytest
import torch
import transformers
from gguf_settings import IDS, outputs, random_model, tiny_config
from llama_cpp_server import LlamaCpp
from safetensors.torch import load_file, save_file
from support import relative_error
from tiny_models import character_tokenizer, dense_twin, packed_formats
from trained_adapters import everywhere, save_trained

import packweight as pw
from packweight.models.adapter_loading import load_adapter
from packweight.quantizer.convert import convert_adapter, quantize_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:.*gets no tokenizer", "ignore:.*already quantized")

TIED, ENDS = {"tie_word_embeddings": True}, ["embed_tokens", "lm_head"]
GROWN = {"tokens": 66, "embeddings": True}
# The model's type and settings, the adapter's options, and whether the merged model is tied.
KINDS = {
    "patterns": ("llama", {}, {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"q_proj": 9}}, 0),
    "dora": ("llama", {}, {"use_dora": True, "target_modules": ["q_proj", "down_proj", *ENDS]}, 0),
    "dora on Conv1D": ("gpt2", {}, {"use_dora": True, "target_modules": ["c_attn", "c_proj"]}, 1),
    "biases": ("qwen2", {}, {"bias": "all"}, 0),
    "lora_bias": ("qwen2", {}, {"lora_bias": True, "target_modules": ["v_proj"]}, 0),
    "experts": ("qwen3_moe", {}, {"target_modules": "all-linear"}, 0),
    "saved modules": ("llama", {}, {"modules_to_save": [*ENDS, "norm", "up_proj"]}, 0),
    "saved head, tied": ("llama", TIED, {"modules_to_save": ["lm_head"]}, 0),
    "saved and kept tied": ("llama", TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, 1),
    "embedding, tied": ("gemma3_text", TIED, {"target_modules": ["embed_tokens"]}, 0),
    "head, tied": ("llama", TIED, {"target_modules": ["lm_head"]}, 0),
    "both kept tied": ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, 1),
    "token rows": ("llama", {}, {"trainable_token_indices": [5, 17]}, 0),
    "grown": ("llama", TIED, GROWN, 1),
    "shrunk": ("llama", {}, {"tokens": 61, "embeddings": True}, 0),
    "grown and saved": ("llama", TIED, GROWN | {"modules_to_save": ENDS}, 0),
    "grown and adapted": ("llama", {}, GROWN | {"target_modules": ENDS}, 0),
    "grown with rows": ("llama", TIED, GROWN | {"trainable_token_indices": [64, 5]}, 1),
    "grown by rows alone": ("llama", TIED, {"tokens": 66, "trainable_token_indices": [64, 65, 5]}, 1),
}


def ids_for(model):
    last = model.config.get_text_config().vocab_size - 1
    return torch.cat([IDS, torch.tensor([[5, 17, last - 1, last]])], dim=1)


def error_of(model, trained):
    assert model.config.get_text_config().vocab_size == trained.config.get_text_config().vocab_size
    return relative_error(outputs(model, ids_for(trained)), outputs(trained, ids_for(trained)))


def saved_base(model, folder, container):
    if container == "folder":
        model.save_pretrained(folder / "base")
        return folder / "base"
    pw.save(pw.quantize_model(copy.deepcopy(model), "q8_0"), folder / "base.gguf")
    return folder / "base.gguf"


@pytest.mark.parametrize("container", ["folder", "gguf"])
@pytest.mark.parametrize("kind", KINDS)
def test_loading_and_merging_give_the_outputs_of_peft(kind, container, tmp_path):
    model_type, settings, options, stays_tied = KINDS[kind]
    base = saved_base(random_model(model_type, **settings), tmp_path, container)
    model = pw.from_pretrained(base)
    stock, twin = type(model), dense_twin(model)
    trained = save_trained(twin, tmp_path / "adapter", **options)
    assert relative_error(outputs(twin)[:, :61], outputs(trained)[:, :61]) > 0.02 or "embeddings" in options

    load_adapter(model, tmp_path / "adapter")
    assert type(model) is stock
    assert not model.training
    assert error_of(model, trained) < 1e-4
    for output in ("merged", "merged.gguf"):
        merged = pw.from_pretrained(quantize_checkpoint(base, tmp_path / output, "f32", adapter=tmp_path / "adapter"))
        assert error_of(merged, trained) < 1e-4
        assert (merged.get_input_embeddings().weight is merged.get_output_embeddings().weight) == stays_tied


@pytest.mark.parametrize(("format", "suffix"), [("q4_0", ".gguf"), ("nf4", "")])
def test_a_16_bit_base_is_merged_in_float32_and_then_quantized(format, suffix, tmp_path):
    model = random_model("mixtral").bfloat16()
    model.save_pretrained(tmp_path / "base")
    trained = save_trained(model.float(), tmp_path / "adapter", **everywhere(model))
    trained.merge_and_unload().save_pretrained(tmp_path / "theirs")
    ours = quantize_checkpoint(tmp_path / "base", tmp_path / f"a{suffix}", format, adapter=tmp_path / "adapter")
    ours, theirs = pw.load(ours), pw.load(quantize_checkpoint(tmp_path / "theirs", tmp_path / f"b{suffix}", format))
    assert ours.keys() == theirs.keys()
    packed = [name for name, tensor in ours.items() if getattr(tensor, "format", None) == format]
    assert len(packed) > 8
    for name in packed:  # rounding to bfloat16 on the way would move some codes
        assert relative_error(ours[name].dequantize(torch.float32), theirs[name].dequantize(torch.float32)) < 1e-5
    if format == "nf4":
        assert ours["lm_head.weight"].dtype == torch.bfloat16


@pytest.mark.usefixtures("exact")  # rounded activations would magnify the last bits in which the two merges differ
def test_calibration_sees_the_merged_model(tmp_path):
    model = random_model("llama")
    model.save_pretrained(tmp_path / "base")
    save_trained(model, tmp_path / "adapter").merge_and_unload().save_pretrained(tmp_path / "theirs")

    def importance(name, source, **options):
        options |= {"calibration": IDS, "save_imatrix": tmp_path / f"{name}.imatrix", "statistics": tmp_path / "kept"}
        quantize_checkpoint(tmp_path / source, tmp_path / f"{name}.gguf", "q4_0", **options)
        return pw.load(options["save_imatrix"])["blk.1.ffn_down.weight.in_sum2"]

    plain, theirs = importance("plain", "base"), importance("theirs", "theirs")
    assert relative_error(importance("ours", "base", adapter=tmp_path / "adapter"), theirs) < 1e-3
    assert relative_error(plain, theirs) > 0.02


@pytest.fixture
def with_new_token(tmp_path):
    """A base with a tokenizer, and an adapter whose own has one more token, which ends a turn."""
    model, tokenizer = random_model("llama", vocab_size=96, **TIED), character_tokenizer()
    model.save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    tokenizer.add_special_tokens({"eos_token": "<end>"})
    tokenizer.chat_template = "{{ messages[0].content }}<end>"
    tokenizer.save_pretrained(tmp_path / "adapter")
    return save_trained(model, tmp_path / "adapter", tokens=97, trainable_token_indices=[96])


@pytest.mark.filterwarnings("ignore:.*llama.cpp")  # it has no tokenizer of single characters
@pytest.mark.parametrize("from_gguf", [False, True])
@pytest.mark.parametrize(("output", "format"), [("merged.gguf", "q8_0"), ("merged", "int8")])
def test_the_merged_model_has_the_new_token(with_new_token, from_gguf, output, format, tmp_path):
    base = quantize_checkpoint(tmp_path / "base", tmp_path / "base.gguf", "f32") if from_gguf else tmp_path / "base"
    merged = quantize_checkpoint(base, tmp_path / output, format, adapter=tmp_path / "adapter")
    tokenizer, model = pw.load_tokenizer(merged), pw.from_pretrained(merged)
    assert tokenizer.apply_chat_template([{"role": "user", "content": "!"}], return_dict=False) == [2, 96]
    assert 96 in model.generation_config.eos_token_id
    assert error_of(model, with_new_token) < 0.05


def test_new_rows_and_new_tokens_are_only_merged_together(with_new_token, tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    save_trained(random_model("llama", vocab_size=96, **TIED), other := tmp_path / "other")
    for file in adapter.glob("tokenizer*"):
        file.rename(other / file.name)
    with pytest.raises(pw.PackweightError, match="save the tokenizer"):
        quantize_checkpoint(base, tmp_path / "x", "int8", adapter=adapter)
    with pytest.raises(pw.PackweightError, match="97 tokens"):
        quantize_checkpoint(base, tmp_path / "x", "int8", adapter=other)
    assert not (tmp_path / "x").exists()


@pytest.mark.peers
@pytest.mark.parametrize("container", ["folder", "gguf"])
@pytest.mark.parametrize("kind", ["dora", "embedding, tied", "grown and saved", "grown by rows alone", "shrunk"])
def test_llama_cpp_runs_the_merged_file(kind, container, tmp_path):
    pytest.importorskip("llama_cpp")
    model_type, settings, options, _ = KINDS[kind]
    base = saved_base(random_model(model_type, **settings), tmp_path, container)
    trained = save_trained(dense_twin(pw.from_pretrained(base)), tmp_path / "adapter", **options)
    merged = quantize_checkpoint(base, tmp_path / "merged.gguf", "f32", adapter=tmp_path / "adapter")
    with LlamaCpp() as llama_cpp:
        theirs = llama_cpp.outputs(merged, ids_for(trained)[0].tolist())
    assert theirs is not None, llama_cpp.complaint(merged)
    tolerance = 3e-3 if "gemma" in model_type else 1e-4  # llama.cpp's GELU is a table of float16 values
    assert relative_error(torch.tensor(theirs), outputs(trained, ids_for(trained))) < tolerance


def test_a_saved_copy_of_a_packed_embedding_leaves_it_packed(tmp_path):
    model = pw.from_pretrained(saved_base(random_model("llama", **TIED), tmp_path, "gguf"))
    save_trained(dense_twin(model), tmp_path / "adapter", embeddings=True)
    load_adapter(model, tmp_path / "adapter")
    assert {"model.embed_tokens.weight", "lm_head.weight"} <= packed_formats(model).keys()


def test_experts_that_were_saved_one_by_one_are_merged(tmp_path):
    """As peft saved them while transformers had a module for each."""
    model = random_model("qwen3_moe")
    model.save_pretrained(tmp_path / "base")
    shapes = {"gate_proj": (16, 64), "up_proj": (16, 64), "down_proj": (64, 16)}
    peft.LoraConfig(r=2, lora_alpha=4, target_modules=list(shapes)).save_pretrained(adapter := tmp_path / "adapter")
    state = {}
    for layer, expert in torch.cartesian_prod(torch.arange(2), torch.arange(4)).tolist():
        prefix, updates = f"base_model.model.model.layers.{layer}.mlp.experts.{expert}", []
        for name, (rows, columns) in shapes.items():
            b, a = 0.2 * torch.randn(rows, 2), 0.2 * torch.randn(2, columns)
            state |= {f"{prefix}.{name}.lora_B.weight": b, f"{prefix}.{name}.lora_A.weight": a}
            updates.append(2 * b @ a)
        experts = model.model.layers[layer].mlp.experts
        experts.gate_up_proj.data[expert] += torch.cat(updates[:2])
        experts.down_proj.data[expert] += updates[2]
    save_file(state, adapter / "adapter_model.safetensors")
    merged = quantize_checkpoint(tmp_path / "base", tmp_path / "merged", "f32", adapter=adapter)
    assert error_of(pw.from_pretrained(merged), model) < 1e-4
    load_adapter(loaded := pw.from_pretrained(tmp_path / "base"), adapter)
    assert error_of(loaded, model) < 1e-4


@pytest.mark.filterwarnings("ignore:the file holds the language model")
@pytest.mark.parametrize("trained_on", ["whole", "text"])
def test_a_multimodal_model_and_its_language_model_share_adapters(trained_on, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision = sizes | {"image_size": 16, "patch_size": 8}
    config = transformers.Gemma3Config(
        text_config=tiny_config("gemma3_text"), vision_config=vision, mm_tokens_per_image=4
    )
    whole = transformers.Gemma3ForConditionalGeneration(config).eval()
    whole.save_pretrained(folder := tmp_path / "base")
    gguf, adapter = quantize_checkpoint(folder, tmp_path / "base.gguf", "f32"), tmp_path / "adapter"
    model = whole if trained_on == "whole" else dense_twin(pw.from_pretrained(gguf))
    name = next(name for name, _ in model.named_modules() if name.endswith("layers.1.self_attn.q_proj"))
    trained = save_trained(model, adapter, alpha_pattern={name: 30})
    for base in (folder, gguf):
        load_adapter(loaded := pw.from_pretrained(base), adapter)
        assert error_of(loaded, trained) < 1e-4
        merged = quantize_checkpoint(base, tmp_path / "merged.gguf", "f32", adapter=adapter, force=True)
        assert error_of(pw.from_pretrained(merged), trained) < 1e-4
    lora = convert_adapter(adapter, tmp_path / "lora.gguf", "f32", base=gguf)
    for base in (folder, gguf):
        load_adapter(loaded := pw.from_pretrained(base), lora)
        assert error_of(loaded, trained) < 1e-4


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"num_hidden_layers": 1}, GROWN, "another model"),
        ({"num_hidden_layers": 3}, GROWN, "another model"),
        ({"intermediate_size": 64}, GROWN, "does not fit"),
        ({"hidden_size": 32}, GROWN, "does not fit"),
        ({"attention_bias": True}, {"bias": "all"}, "another model"),
        ({"vocab_size": 70}, {"target_modules": ENDS, "embeddings": False}, "does not fit"),
        ({}, {"tokens": 66, "trainable_token_indices": [64, 65]}, "lacks new rows of lm_head"),
        ({}, {"init_lora_weights": "pissa"}, "pissa"),
    ],
)
def test_an_adapter_that_does_not_fit_changes_nothing(settings, options, message, tmp_path):
    save_trained(random_model("llama", **settings), tmp_path / "adapter", **options)
    base = saved_base(random_model("llama"), tmp_path, "gguf")
    model = pw.from_pretrained(base)
    before = repr(model), model.config.to_dict(), outputs(model)
    with pytest.raises(pw.PackweightError, match=message):
        load_adapter(model, tmp_path / "adapter")
    assert (repr(model), model.config.to_dict()) == before[:2]
    assert torch.equal(outputs(model), before[2])
    with pytest.raises(pw.PackweightError, match=message):
        quantize_checkpoint(base, tmp_path / "merged.gguf", "q8_0", adapter=tmp_path / "adapter")
    assert not (tmp_path / "merged.gguf").exists()


@pytest.mark.parametrize(
    "change",
    [{"r": "4"}, {"r": 0}, {"target_modules": "("}, {"trainable_token_indices": [1 << 40]}, {"lora_alpha": None}],
)
def test_a_damaged_config_is_refused(change, tmp_path):
    save_trained(model := random_model("llama"), tmp_path)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(pw.PackweightError, match="adapter"):
        load_adapter(model, tmp_path)


def test_a_pickled_adapter_is_taken_and_a_second_adapter_is_refused(tmp_path):
    trained = save_trained(model := random_model("llama"), tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    torch.save(load_file(file), tmp_path / "adapter_model.bin")
    file.unlink()
    load_adapter(model, tmp_path)
    assert error_of(model, trained) < 1e-5
    with pytest.raises(pw.PackweightError, match="has an adapter already"):
        load_adapter(model, tmp_path)
