"""A GGUF file and its vision tower give the stock multimodal model and its processor."""

import pickle
import re

import numpy as np
import pytest
import torch
from gguf_files import dense, quantized, read_gguf, write_gguf
from safetensors.torch import load_file
from support import DATA, relative_error
from tiny_vision import FAMILIES, inputs_of, last_logits, picture, save_folder, stock_processor, tiny_vision_model
from tiny_vision import importable_processor as importable_processor

import packweight as pw
from packweight.quantizer.convert import convert_adapter

pytestmark = pytest.mark.usefixtures("exact", "importable_processor")

FILES = DATA / "gguf" / "vision"
EXPECTED = load_file(FILES / "expected.safetensors")


def pair(family):
    return FILES / f"{family}.gguf", FILES / f"mmproj-{family}.gguf"


def error_of(family, source, mmproj):
    model, processor = pw.from_pretrained(source, mmproj=mmproj), pw.load_processor(source, mmproj=mmproj)
    return relative_error(last_logits(model, inputs_of(processor, picture(family))), EXPECTED[family])


def edited(source, path, keys=(), tensors=()):
    """None removes a key or a tensor."""
    changed = (
        {n: v for n, v in (old | dict(new)).items() if v is not None}
        for old, new in zip(read_gguf(source), (keys, tensors), strict=True)
    )
    return write_gguf(path, *changed)


@pytest.mark.parametrize("family", FAMILIES)
def test_files_of_llama_cpps_converter(family, steps):
    text, mmproj = pair(family)
    model, processor = pw.from_pretrained(text, mmproj=mmproj), pw.load_processor(text)
    assert model.config.model_type == family and type(model).__module__.startswith("transformers.")
    inputs, stock = inputs_of(processor, picture(family)), inputs_of(stock_processor(family), picture(family))
    assert inputs.keys() == stock.keys() and torch.equal(inputs["input_ids"], stock["input_ids"])
    assert relative_error(last_logits(model, inputs), EXPECTED[family]) < 1e-4
    steps.clear()
    with pw.precision("fast"):
        model.generate(**inputs, max_new_tokens=3, min_new_tokens=3)
    assert steps[-1] == [1]
    alone = {"input_ids": inputs_of(processor)["input_ids"]}
    assert relative_error(last_logits(pw.from_pretrained(text), alone), EXPECTED[f"{family}.text"]) < 1e-4


@pytest.mark.parametrize("family", ["idefics3", "gemma4", "qwen3_vl"])
def test_a_folders_processor_needs_no_torchvision(family, tmp_path):
    save_folder(family, tmp_path / "source")
    pw.load_processor(tmp_path / "source").save_pretrained(tmp_path / "source")
    processor = pickle.loads(pickle.dumps(pw.load_processor(tmp_path / "source")))
    images = picture(family), picture(family, 1).resize((77, 131))
    got, expected = inputs_of(processor, *images), inputs_of(stock_processor(family), *images)
    assert isinstance(processor, type(stock_processor(family)))
    assert got.keys() == expected.keys() and all(torch.equal(got[name], expected[name]) for name in got)


def test_video_is_refused():
    with pytest.raises(pw.PackweightError, match="takes no videos"):
        pw.load_processor(pair("qwen3_5")[0])(text="<|video_pad|>", videos=[np.zeros((2, 32, 32, 3), np.uint8)])


def test_a_quantized_tower_stays_packed(tmp_path):
    text, mmproj = pair("qwen2_5_vl")
    matrices = {n: dense(t) for n, t in read_gguf(mmproj)[1].items() if re.search(r"attn_\w+\.weight", n)}
    mmproj = edited(mmproj, tmp_path / "x.gguf", tensors={n: quantized(t, "Q8_0") for n, t in matrices.items()})
    assert pw.from_pretrained(text, mmproj=mmproj).model.visual.blocks[0].attn.qkv.weight.format == "q8_0"
    assert error_of("qwen2_5_vl", text, mmproj) < 2e-2


def test_gemma_4s_audio_tower_is_passed_over(tmp_path):
    keys = {"clip.has_audio_encoder": True, "clip.audio.projector_type": "gemma4a"}
    tensors = dict.fromkeys(("a.blk.0.attn_q.weight", "mm.a.input_projection.weight"), np.ones((8, 8), np.float32))
    assert error_of("gemma4", pair("gemma4")[0], edited(pair("gemma4")[1], tmp_path / "x.gguf", keys, tensors)) < 1e-4


def test_quantizing_while_loading():
    model = pw.from_pretrained(pair("gemma3")[0], mmproj=True, format="q8_0")
    inputs = inputs_of(stock_processor("gemma3"), picture("gemma3"))
    assert model.model.language_model.layers[0].mlp.up_proj.weight.format == "q8_0"
    expected = last_logits(pw.quantize_model(tiny_vision_model("gemma3"), "q8_0"), inputs)
    assert relative_error(last_logits(model, inputs), expected) < 1e-4


def test_the_config_of_the_whole_model_serves():
    model = pw.from_pretrained(pair("qwen3_vl")[0], mmproj=True, config=tiny_vision_model("qwen3_vl").config)
    inputs = inputs_of(stock_processor("qwen3_vl"), picture("qwen3_vl"))
    assert relative_error(last_logits(model, inputs), EXPECTED["qwen3_vl"]) < 1e-4


def test_early_files_swap_up_and_down(tmp_path):
    text, mmproj = pair("idefics3")
    keys, tensors = read_gguf(mmproj)
    swapped = {
        re.sub("ffn_(up|down)", lambda m: "ffn_" + ("down" if m[1] == "up" else "up"), n): t for n, t in tensors.items()
    }
    assert error_of("idefics3", text, write_gguf(tmp_path / "x.gguf", keys, swapped)) < 1e-4


@pytest.mark.parametrize("padding", [[], ["[PAD262]"]])
def test_gemma_3_without_its_image_token_or_a_template_for_images(padding, tmp_path):
    """As many published files are."""
    text, mmproj = pair("gemma3")
    keys, tensors = read_gguf(text)
    *tokens, last = keys["tokenizer.ggml.tokens"]
    size = len(tokens + padding)
    assert last == "<image_soft_token>"
    keys = {
        "tokenizer.ggml.tokens": tokens + padding,
        "tokenizer.ggml.token_type": keys["tokenizer.ggml.token_type"][:-1] + [5] * len(padding),
        "tokenizer.chat_template": "{% for m in messages %}{{ m.role + ':' + m.content }};{% endfor %}assistant:",
    }
    text = edited(text, tmp_path / "x.gguf", keys, {"token_embd.weight": dense(tensors["token_embd.weight"])[:size]})
    model = pw.from_pretrained(text, mmproj=mmproj)
    inputs = inputs_of(pw.load_processor(text, mmproj=mmproj), picture("gemma3"))
    assert relative_error(last_logits(model, inputs), EXPECTED["gemma3"][:, :size]) < 1e-4
    options = {"max_new_tokens": 3, "repetition_penalty": 1.3 if padding else 1.0}
    expected = model.generate(**inputs, **options)
    with pw.precision("fast"):
        assert torch.equal(model.generate(**inputs, **options), expected)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_adapters_fit_the_whole_model(family, tmp_path):
    peft = pytest.importorskip("peft")
    source = save_folder(family, tmp_path / "source")
    config = peft.LoraConfig(r=2, target_modules=r".*(text|language)_model.*[qv]_proj", init_lora_weights=False)
    (trained := peft.get_peft_model(source, config)).save_pretrained(tmp_path / "adapter")
    convert_adapter(tmp_path / "adapter", tmp_path / "lora.gguf", "f32", base=tmp_path / "source")
    inputs = inputs_of(stock_processor(family), picture(family))
    for adapter in (tmp_path / "adapter", tmp_path / "lora.gguf"):
        model = pw.from_pretrained(pair(family)[0], mmproj=True, adapter=adapter)
        assert relative_error(last_logits(model, inputs), last_logits(trained, inputs)) < 1e-4


def as_ollamas(family, path):
    """The tower under the names that Ollama's converter gives transformers' tensors, in the language model's file."""
    (keys, tensors), (clip, tower) = map(read_gguf, pair(family))
    architecture = {"qwen2vl": "qwen25vl"}.get(old := keys["general.architecture"], old)
    keys = {key.replace(f"{old}.", f"{architecture}."): value for key, value in keys.items()}
    keys |= {
        key.replace("clip.", f"{architecture}."): clip[key]
        for key in clip
        if re.search(r"vision\.(\w+_count|att|patch|image_[ms])", key)
    }
    keys["general.architecture"] = architecture
    if family == "gemma4":
        return write_gguf(path, keys, tensors | tower | {"v.clamp_data": np.zeros(60, np.float32)})
    names = {
        r"^model\.(visual|vision_tower(\.vision_model)?)(\.embeddings)?": "v",
        r"^model\.multi_modal_projector": "mm",
        r"encoder\.layers|blocks": "blk",
        r"self_attn\.([qkv])_proj": r"attn_\1",
        r"self_attn\.out_proj": "attn_output",
        r"attn\.proj": "attn_out",
        r"projection_weight": "projection.weight",
        r"_list|(?<=patch_embed)\.proj": "",
        **({r"\.norm(\d)": r".ln\1", r"mlp\.(\w+)_proj": r"ffn_\1"} if family == "qwen2_5_vl" else {}),
    }
    for name, tensor in tiny_vision_model(family).state_dict().items():
        for pattern, short in names.items():
            name = re.sub(pattern, short, name)
        if "attn.qkv" in name:
            tensors |= {
                name.replace("attn.qkv", f"attn_{x}"): t.numpy() for x, t in zip("qkv", tensor.chunk(3), strict=True)
            }
        elif tensor.dim() == 5 and family == "qwen2_5_vl":
            tensors |= {f"v.patch_embd_{frame}.weight": tensor[:, :, frame].numpy() for frame in (0, 1)}
        elif name.startswith(("v.", "mm.")):
            tensors[name] = (tensor.flatten(0, 1) if tensor.dim() == 5 else tensor + ("soft_emb_norm" in name)).numpy()
    more = {
        "gemma3": {"mm.tokens_per_image": 16},
        "qwen2_5_vl": {"vision.fullatt_block_indexes": [1], "rope.mrope_section": [3, 3, 2]},
        "qwen3_vl": {"vision.deepstack_visual_indexes": [1]},
    }
    keys |= {f"{architecture}.{key}": value for key, value in more.get(family, {}).items()}
    gone = ("qwen25vl.rope.dimension_sections", "qwen3vl.n_deepstack_layers")
    return write_gguf(path, {key: value for key, value in keys.items() if key not in gone}, tensors)


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_the_tower_inside_a_file_of_ollamas(family, tmp_path):
    file = as_ollamas(family, tmp_path / "sha256-0123")
    assert error_of(family, file, True) < 1e-4
    pw.save(pw.from_pretrained(file, mmproj=True), tmp_path / "again.gguf")
    assert not any(name.startswith("v.") for name in pw.read_metadata(tmp_path / "again.gguf")["tensors"])
    assert error_of(family, tmp_path / "again.gguf", True) < 1e-4


@pytest.mark.parametrize(
    ("text", "tower", "keys", "tensors", "message"),
    [
        ("gemma3", "idefics3", {}, {}, "it is for a llama model, not a gemma3 one"),
        ("qwen3_5", "qwen3_vl", {}, {}, "1 DeepStack outputs, and the language model takes 0"),
        ("qwen3_vl", "qwen3_5", {}, {}, "0 DeepStack outputs, and the language model takes 1"),
        ("idefics3", "idefics3", {}, {"mm.model.fc.weight": np.zeros((48, 512), np.float32)}, "of 48 values"),
        ("idefics3", "idefics3", {"clip.projector_type": "pixtral"}, {}, "'pixtral', and the known ones are"),
        ("idefics3", "idefics3", {"clip.vision.block_count": 10**9}, {}, "declares 1000000000 layers"),
        ("idefics3", "idefics3", {"clip.vision.block_count": 1}, {}, "Unexpected: 'v.blk.1"),
        ("idefics3", "idefics3", {"clip.vision.image_size": 64}, {}, r"position_embd.weight is \[64, 32\] but"),
        ("idefics3", "idefics3", {"clip.use_gelu": None}, {}, "use_gelu"),
        ("idefics3", "idefics3", {"clip.vision.image_std": [1.0, 0.0, 1.0]}, {}, "image_std"),
        ("gemma4", "gemma4", {"clip.vision.projector.scale_factor": 0}, {}, "scale_factor is 0"),
        ("gemma4", "gemma4", {}, {"v.std_scale": None}, "Missing: 'v.std_scale'"),
        ("qwen3_5", "qwen3_5", {"clip.vision.attention.head_count": 3}, {}, "3 heads"),
        ("qwen3_5", "qwen3_5", {"packweight.vision": "["}, {}, "cannot be the vision tower"),
    ],
)
def test_a_tower_that_does_not_fit_is_refused(text, tower, keys, tensors, message, tmp_path):
    mmproj = edited(pair(tower)[1], tmp_path / "x.gguf", keys, tensors)
    with pytest.raises(pw.PackweightError, match=message):
        pw.from_pretrained(pair(text)[0], mmproj=mmproj)


def test_a_language_model_of_the_same_size_without_image_tokens_is_refused(tmp_path):
    text, mmproj = pair("idefics3")
    tokens = [token.replace("<image>", "<other>") for token in read_gguf(text)[0]["tokenizer.ggml.tokens"]]
    with pytest.raises(pw.PackweightError, match="has no token <image>"):
        pw.from_pretrained(edited(text, tmp_path / "x.gguf", {"tokenizer.ggml.tokens": tokens}), mmproj=mmproj)


def test_other_things_than_a_pair_are_refused(tmp_path):
    text, mmproj = pair("gemma3")
    pw.save(pw.from_pretrained(text), tmp_path / "text")
    for source, tower, message in (
        (text, text, "holds no vision tower"),
        (text, FILES / "expected.safetensors", "not a GGUF file"),
        (text, tmp_path / "mmproj.gguf", "does not exist"),
        (text, 3, "takes a file"),
        (mmproj, None, "is a vision tower"),
        (tmp_path / "text", mmproj, "in llama.cpp's form"),
        (tmp_path / "text", True, "takes no images"),
    ):
        with pytest.raises(pw.PackweightError, match=message):
            pw.from_pretrained(source, mmproj=tower)
    with pytest.raises(pw.PackweightError, match="takes no images"):
        pw.load_processor(tmp_path / "text")
