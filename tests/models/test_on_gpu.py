"""Whole models on a GPU, against the same models on the CPU.

Each type, dtype and loop compiles a kernel, so there are few of them. Most tests are exact and in float32, where no
rounding can change a router's choice or the likeliest token.
"""

import copy
import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support import relative_error
from tiny_diffusion import flux_transformer, pipeline_of, run
from tiny_models import IDS, character_tokenizer, packed_formats, tiny_model
from transformers import CompileConfig

import packweight as pw
from packweight.cli import main

pytestmark = [
    pytest.mark.usefixtures("exact"),
    pytest.mark.gpu,
    pytest.mark.filterwarnings("error:.*dense copy", "ignore:.*gets no tokenizer"),
]

DEVICE = "cuda"
TOLERANCE = 1e-4
FILES = ["llama.gguf", "qwen3_moe.gguf", "llama", "qwen3_moe"]
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def dense_model(name):
    torch.manual_seed(0)
    changes = {"norm_topk_prob": True} if "moe" in name else {"tie_word_embeddings": True}
    return tiny_model(name.removesuffix(".gguf"), num_hidden_layers=2, **changes)


def format_of(name):
    return "q8_0" if name.endswith(".gguf") else "nf4"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("on_gpu")
    for name in FILES:
        pw.save(pw.quantize_model(dense_model(name), format_of(name)), folder / name)
    return folder


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS.to(model.device)).logits


def generated(model, **options):
    ids = IDS[:1].to(model.device)
    output = model.generate(ids, attention_mask=torch.ones_like(ids), min_new_tokens=6, max_new_tokens=6, **options)
    return output.tolist()


def devices(model):
    """Of every tensor, and of the bytes inside the packed ones."""
    tensors = [*model.parameters(), *model.buffers()]
    tensors += [part.rows for weight in tensors if isinstance(weight, pw.PackedTensor) for part in weight.parts]
    return {tensor.device.type for tensor in tensors}


@pytest.mark.parametrize("name", FILES)
def test_a_model_loads_runs_and_generates(files, name):
    expected, model = pw.from_pretrained(files / name), pw.from_pretrained(files / name, torch.float32, DEVICE)
    assert devices(model) == {DEVICE}
    assert packed_formats(model) == packed_formats(expected)
    assert relative_error(logits(model), logits(expected)) < TOLERANCE
    assert generated(model) == generated(expected)


@pytest.mark.parametrize("name", FILES[:2])
def test_the_default_dtype_and_precision(files, name):
    expected, model = logits(pw.from_pretrained(files / name)), pw.from_pretrained(files / name, device=DEVICE)
    assert model.dtype == torch.bfloat16
    with pw.precision("fast"):
        errors = sorted(map(relative_error, logits(model).flatten(0, 1), expected.flatten(0, 1)))
        assert len(generated(model)[0]) == IDS.shape[1] + 6
    assert errors[-4] < 0.04  # rounding may send a few tokens to another expert


@pytest.mark.parametrize("device_map", [None, "auto"])
@pytest.mark.parametrize("name", FILES[:2])
def test_generate_runs_in_cuda_graphs(files, name, device_map):
    model = pw.from_pretrained(files / name, **({"device_map": device_map} if device_map else {"device": DEVICE}))
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        pytest.skip("the model is on several devices")
    with pw.precision("fast"):
        assert len(generated(model, do_sample=True)[0]) == IDS.shape[1] + 6
        assert pw.execution_path(model) == "fused step (triton, CUDA graphs)"


@pytest.mark.hub
def test_a_real_model_gives_the_cpus_text():
    source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = pw.quantize_model(pw.from_pretrained(source), "q8_0"), pw.load_tokenizer(source)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "What is the capital of France?"}], add_generation_prompt=True, return_tensors="pt"
    )
    with pw.precision("fast"):
        expected = tokenizer.decode(model.generate(**inputs, max_new_tokens=7)[0])
        model.to(DEVICE, torch.bfloat16)
        assert tokenizer.decode(model.generate(**inputs.to(DEVICE), max_new_tokens=7)[0]) == expected
    assert "Paris" in expected


@pytest.mark.parametrize("name", FILES)
def test_a_model_moves_there_and_back(files, name):
    model = pw.from_pretrained(files / name)
    expected, size = logits(model), model.get_memory_footprint()
    with pw.precision("fast"):
        fused = logits(model)
    assert devices(model.to(DEVICE)) == {DEVICE}
    assert model.get_memory_footprint() == size
    assert relative_error(logits(model), expected) < TOLERANCE
    assert devices(model.to("cpu")) == {"cpu"}
    with pw.precision("fast"):
        assert pw.execution_path(model).startswith("fused step")
        assert torch.equal(logits(model), fused)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", FILES[:2])
def test_generating_with_a_static_cache(files, name, compiled):
    expected = generated(pw.from_pretrained(files / name))
    model = pw.from_pretrained(files / name, torch.float32, DEVICE)
    options = {"compile_config": CompileConfig(fullgraph=True)} if compiled else {"disable_compile": True}
    for _ in range(2):  # the second call replays the CUDA graphs
        assert generated(model, cache_implementation="static", **options) == expected
    assert hasattr(model, "_compiled_call") == compiled


ALL_BUT_LAYERS = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), DEVICE)


@pytest.mark.parametrize(
    "device_map",
    ["auto", DEVICE, ALL_BUT_LAYERS | {"model.layers.0": DEVICE, "model.layers.1": "cpu"}],
    ids=["auto", "one", "offloaded"],
)
@pytest.mark.parametrize("name", FILES[:2])
def test_device_map(files, name, device_map):
    expected = pw.from_pretrained(files / name)
    model = pw.from_pretrained(files / name, torch.float32, device_map=device_map)
    assert model.device.type == DEVICE
    assert relative_error(logits(model), logits(expected)) < TOLERANCE
    assert generated(model) == generated(expected)


@pytest.mark.parametrize("name", FILES)
def test_quantizing_saving_and_dequantizing(files, name, tmp_path):
    expected = logits(pw.from_pretrained(files / name))
    model = pw.quantize_model(dense_model(name).to(DEVICE), format_of(name))
    assert devices(model) == {DEVICE}
    result = logits(model)
    assert relative_error(result, expected) < 1e-2  # a scale may round the other way there
    pw.save(model, tmp_path / name)
    assert relative_error(logits(pw.from_pretrained(tmp_path / name)), result) < TOLERANCE
    assert relative_error(logits(pw.dequantize_model(model)), result) < TOLERANCE
    assert not packed_formats(model)


def test_a_loaded_file_is_saved_as_it_was(files, tmp_path):
    pw.save(pw.from_pretrained(files / "qwen3_moe.gguf", device=DEVICE), tmp_path / "again.gguf")
    original, again = pw.load(files / "qwen3_moe.gguf"), pw.load(tmp_path / "again.gguf")
    assert again.keys() == original.keys()
    assert all(again[name].tolist() == tensor.tolist() for name, tensor in original.items())


@pytest.mark.parametrize(("format", "bits"), [("gguf", 6), ("higgs", 4), ("exl2", 5)])
def test_calibrating_within_a_budget(format, bits):
    dense = tiny_model("qwen3_moe")
    errors = []
    for device in ("cpu", DEVICE):
        model = pw.quantize_model(copy.deepcopy(dense).to(device), format, bits=bits, calibration_tokens=32)
        assert devices(model) == {device}
        errors.append(relative_error(logits(model.cpu()), logits(dense)))
    assert 0 < errors[1] < 2 * errors[0]


def with_lora(path):
    torch.manual_seed(1)
    config = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], target_parameters=STACKS, init_lora_weights=False)
    return get_peft_model(pw.from_pretrained(path), config)


def gradients(model):
    ids = IDS.to(model.device)
    loss = model(input_ids=ids, labels=ids).loss
    return torch.cat([*map(torch.flatten, torch.autograd.grad(loss, trained(model)))]).cpu()


def trained(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


@pytest.mark.parametrize("name", ["qwen3_moe.gguf", "qwen3_moe"])
def test_lora_gradients(files, name):
    model = with_lora(files / name)
    expected = gradients(model)
    assert relative_error(gradients(model.to(DEVICE)), expected) < TOLERANCE


def test_lora_learns_under_autocast_with_checkpointing(files):
    model = pw.from_pretrained(files / "qwen3_moe.gguf", device=DEVICE)
    model = get_peft_model(model, LoraConfig(r=4, target_modules=["v_proj"], target_parameters=STACKS)).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer, ids, losses = torch.optim.AdamW(trained(model), lr=1e-2), IDS.to(DEVICE), []
    for _ in range(8):
        with pw.precision("fast"):
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = model(input_ids=ids, labels=ids).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < 0.9 * losses[0]


def test_merging_and_unmerging_lora(files):
    expected = with_lora(files / "qwen3_moe.gguf").eval()
    model = with_lora(files / "qwen3_moe.gguf").eval().to(DEVICE)
    before = logits(model)
    model.merge_adapter()
    model.unmerge_adapter()
    assert torch.equal(logits(model), before)
    merged, expected = model.merge_and_unload(), expected.merge_and_unload()
    assert devices(merged) == {DEVICE}
    assert packed_formats(merged) == packed_formats(expected)
    assert relative_error(logits(merged), logits(expected)) < 1e-2


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("on_gpu") / "flux.gguf"
    pw.save(pw.quantize_model(flux_transformer(), "q8_0"), path)
    return path, run(pipeline_of(pw.load_into(flux_transformer().eval(), path)))


@pytest.mark.parametrize(("built_on", "options"), [(DEVICE, {}), ("meta", {"device": DEVICE})], ids=["built", "empty"])
def test_load_into_a_diffusers_model(flux, built_on, options):
    path, expected = flux
    with torch.device(built_on):
        transformer = flux_transformer().eval()
    assert devices(pw.load_into(transformer, path, **options)) == {DEVICE}
    assert relative_error(run(pipeline_of(transformer)), expected) < TOLERANCE


OFFLOADS = {
    "model": lambda pipeline: pipeline.enable_model_cpu_offload(device=DEVICE),
    "sequential": lambda pipeline: pipeline.enable_sequential_cpu_offload(device=DEVICE),
    "blocks": lambda pipeline: pipeline.transformer.enable_group_offload(DEVICE, "cpu", "block_level", 1),
    "streamed": lambda pipeline: pipeline.transformer.enable_group_offload(
        DEVICE, "cpu", "leaf_level", use_stream=True, record_stream=True
    ),
}


@pytest.mark.parametrize("way", OFFLOADS)
def test_offloading_a_diffusers_model(flux, way):
    path, expected = flux
    pipeline = pipeline_of(pw.load_into(flux_transformer().eval(), path))
    formats = packed_formats(pipeline.transformer)
    OFFLOADS[way](pipeline)
    for _ in range(2):
        result = run(pipeline)
        assert result.device.type == DEVICE
        assert relative_error(result, expected) < TOLERANCE
    assert packed_formats(pipeline.transformer) == formats


def test_the_command_line(tmp_path, capsys):
    tokenizer = character_tokenizer()
    pw.save(dense_model("llama"), tmp_path / "dense", tokenizer=tokenizer)
    pw.save(pw.quantize_model(dense_model("llama"), "nf4"), tmp_path / "packed", tokenizer=tokenizer)
    (tmp_path / "text.txt").write_text("The weights stay packed.")

    def output(device, *arguments):
        with pytest.raises(SystemExit) as ended:
            main([*map(str, arguments), "--device", device, "--dtype", "float32", "--exact"])
        out, err = capsys.readouterr()
        assert ended.value.code == 0, err
        return out

    generate = ["generate", tmp_path / "dense", "--format", "q8_0", "--raw", "--prompt", "Packed", "-n", 6]
    assert output(DEVICE, *generate) == output("cpu", *generate)
    evaluate = ["eval", tmp_path / "packed", "--reference", tmp_path / "dense", "--text", tmp_path / "text.txt"]
    got, expected = (json.loads(output(device, *evaluate, "--json")) for device in (DEVICE, "cpu"))
    assert got["kl"] == pytest.approx(expected["kl"], rel=1e-2)
