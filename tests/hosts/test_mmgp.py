"""mmgp loads GGUF files through packweight. Each model is compared with a dense twin that the gguf package decoded."""

import contextlib
import types

import pytest
import torch
import transformers
from accelerate import init_empty_weights
from gguf_files import quantized, read_gguf, write_gguf, write_q8_0
from safetensors.torch import save_file
from tiny_diffusion import flux_transformer, pipeline_of, run, wan_transformer
from torch import nn
from torch.overrides import TorchFunctionMode

import packweight as pw
from packweight.integrations import mmgp

offload = pytest.importorskip("mmgp.offload")
quant_router = pytest.importorskip("mmgp.quant_router")

SPLIT = {"qkv": {"mapped_modules": ["q", "k", "v"], "split_sizes": [40, 12, 12]}}  # none is a whole number of tiles
IDS = torch.arange(14).view(2, 7)


class Attention(nn.Module):
    def __init__(self, fused):
        super().__init__()
        for name, size in {"qkv": 64}.items() if fused else zip("qkv", SPLIT["qkv"]["split_sizes"], strict=True):
            self.add_module(name, nn.Linear(32, size))

    def forward(self, x):
        return torch.cat([layer(x) for layer in self.children()], dim=-1)


class Speech(nn.Module):
    """Every kind of layer, and a norm and a bias whose sizes let a file quantize them."""

    def __init__(self, fused=True):
        super().__init__()
        self.embed, self.conv = nn.Embedding(50, 32), nn.Conv1d(32, 32, 3, padding=1)
        self.attention, self.norm, self.head = Attention(fused), nn.LayerNorm(64), nn.Linear(64, 5)

    def forward(self, ids):
        return self.head(self.norm(self.attention(self.conv(self.embed(ids).mT).mT)))


class CpuAsCuda(TorchFunctionMode):
    """A move to the GPU is a copy, and what was allocated as pinned says that it is."""

    def __init__(self):
        super().__init__()
        self.pinned = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.cuda or (func is torch.Tensor.to and isinstance(args[-1], str) and args[-1] == "cuda"):
            return args[0].clone().tiled() if isinstance(args[0], pw.PackedTensor) else args[0].clone()
        if func is torch.Tensor.is_pinned:
            return any(0 <= args[0].data_ptr() - block.data_ptr() < block.nbytes for block in self.pinned)
        if kwargs.pop("pin_memory", False):
            self.pinned.append(func(*args, **kwargs))
            return self.pinned[-1]
        return func(*args, **kwargs)


@pytest.fixture(autouse=True)
def registered():
    mmgp.register()
    torch.manual_seed(0)
    with pw.precision("exact"), torch.no_grad():
        yield


@pytest.fixture
def cpu_as_cuda(monkeypatch):
    """Lets mmgp's own offloader run here. It applies adapters, too."""
    for name in ("default_stream", "current_stream", "Stream", "synchronize", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, lambda *args: None)
    for name in ("memory_reserved", "memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda *args: 0)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(total_memory=2**34))
    monkeypatch.setattr(torch, "set_default_device", lambda _: None)
    with CpuAsCuda():
        yield


def stored(tmp_path, build, prefix=""):
    """A file, and the dense model of its values."""
    twin, path = build().eval(), tmp_path / "model.gguf"
    values = write_q8_0(path, {prefix + name: tensor for name, tensor in twin.state_dict().items()})
    twin.load_state_dict({name.removeprefix(prefix): tensor for name, tensor in values.items()})
    return path, twin


def loaded(build, path, default_dtype=torch.float32, **options):
    with init_empty_weights():
        model = build()
    offload.load_model_data(model, str(path), default_dtype=default_dtype, **options)
    return model.eval()


def offloaded(model, **options):
    options = {"loras": "transformer", "convertWeightsFloatTo": None, "verboseLevel": 0} | options
    return offload.all({"transformer": model}, **options)


def packed(model):
    return {name for name, weight in model.named_parameters() if isinstance(weight, pw.PackedTensor)}


def denoise(model):
    text, video = torch.linspace(-1, 1, 128).view(1, 4, 32), torch.arange(512.0).sin().view(1, 16, 2, 4, 4)
    return model(video, torch.tensor([500]), text).sample


def add_adapter(model, tmp_path, tensors, strength=1.0):
    save_file(tensors, tmp_path / "lora.safetensors")
    offload.load_loras_into_model(model, str(tmp_path / "lora.safetensors"), [strength])
    assert not model._loras_errors


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("build", [wan_transformer, flux_transformer])
@pytest.mark.parametrize("options", [{}, {"modelPrefix": "diffusion_model"}], ids=["found", "given"])
def test_pipelines_give_the_dense_latents_from_a_file_with_a_prefix(tmp_path, build, options):
    path, twin = stored(tmp_path, build, "model.diffusion_model.")
    model = loaded(build, path, **options)
    assert packed(model) >= {f"{name}.weight" for name, x in twin.named_modules() if isinstance(x, nn.Linear)}
    assert_same(run(pipeline_of(model)), run(pipeline_of(twin)))


def test_linear_conv1d_and_embedding_stay_packed_and_the_rest_is_decoded(tmp_path):
    path, twin = stored(tmp_path, Speech)
    model = loaded(Speech, path)
    assert packed(model) == {"embed.weight", "conv.weight", "attention.qkv.weight", "head.weight"}
    assert_same(model(IDS), twin(IDS))


@pytest.mark.parametrize("prefix", ["", "model."])
def test_parameters_take_the_default_dtype_unless_a_module_locks_its_own(tmp_path, prefix):
    def build():
        model = Speech()
        model.norm._lock_dtype = torch.float32
        return model

    path, twin = stored(tmp_path, Speech, prefix)
    for name, weight in loaded(build, path, torch.bfloat16).named_parameters():
        expected = twin.get_parameter(name).to(torch.float32 if "norm" in name else torch.bfloat16)
        assert weight.dtype == expected.dtype
        assert torch.equal(weight.dequantize() if isinstance(weight, pw.PackedTensor) else weight, expected)


def test_a_prefix_chooses_between_two_models_in_one_file(tmp_path):
    twins = nn.ModuleDict({"high": Speech(), "low": Speech()})
    twins.load_state_dict(write_q8_0(path := tmp_path / "both.gguf", twins.state_dict()))
    assert_same(loaded(Speech, path, modelPrefix="low")(IDS), twins["low"](IDS))
    with pytest.raises(pw.PackweightError, match=r"high.*low.*modelPrefix"):
        loaded(Speech, path)


def test_another_models_tensor_fills_no_gap(tmp_path):
    state = {name.replace("head.weight", "vocoder.head.weight"): x for name, x in Speech().state_dict().items()}
    write_q8_0(path := tmp_path / "gap.gguf", state)
    with pytest.raises(Exception, match="Missing keys"):
        loaded(Speech, path)


@pytest.mark.parametrize("prefix", ["", "model."])
def test_fused_weights_are_split_while_loading(tmp_path, prefix):
    path, twin = stored(tmp_path, Speech, prefix)
    model = loaded(lambda: Speech(fused=False), path, fused_split_map=SPLIT)
    assert packed(model.attention) == {"q.weight", "k.weight", "v.weight"}
    assert_same(model(IDS), twin(IDS))


def test_fused_layers_are_split_after_loading(tmp_path):
    path, twin = stored(tmp_path, Speech)
    offload.split_linear_modules(model := loaded(Speech, path), SPLIT)
    assert packed(model.attention) == {"q.weight", "k.weight", "v.weight"}
    assert_same(model(IDS), twin(IDS))


def test_names_can_be_changed_and_flattened_kernels_are_reshaped(tmp_path):
    path, twin = stored(tmp_path, Speech)
    tensors = {name.replace("head", "output"): tensor for name, tensor in read_gguf(path)[1].items()}
    bare = write_gguf(tmp_path / "bare.gguf", {}, tensors)
    model = loaded(Speech, bare, preprocess_sd=lambda sd: {k.replace("output", "head"): v for k, v in sd.items()})
    assert_same(model(IDS), twin(IDS))


def test_a_file_of_another_model_is_refused_before_any_weight_changes(tmp_path):
    path, model = stored(tmp_path, Speech)
    model.head = nn.Linear(64, 6, bias=False)
    with pytest.raises(pw.PackweightError, match=r"head.weight is \[5, 64\] but should be \[6, 64\]"):
        offload.load_model_data(model, str(path))
    assert not packed(model)


def test_a_damaged_file_is_refused(tmp_path):
    path, _ = stored(tmp_path, Speech)
    (cut := tmp_path / "cut.gguf").write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(pw.PackweightError, match=r"cut\.gguf"):
        loaded(Speech, cut)


def test_a_model_is_built_from_the_config_beside_the_file(tmp_path):
    path, twin = stored(tmp_path, wan_transformer)
    twin.save_config(tmp_path)
    shapes = {name: tensor.shape for name, tensor in quant_router.load_metadata_state_dict(str(path))[0].items()}
    assert shapes == {name: tensor.shape for name, tensor in twin.state_dict().items()}
    model = offload.fast_load_transformers_model(str(path), modelClass=type(twin), default_dtype=torch.float32)
    assert_same(denoise(model), denoise(twin))


def test_other_files_load_as_before(tmp_path):
    save_file((twin := Speech()).state_dict(), path := tmp_path / "model.safetensors")
    assert torch.equal(loaded(Speech, path)(IDS), twin(IDS))


@pytest.mark.parametrize("pinned", [False, True])
def test_the_offloader_counts_pins_and_moves_the_packed_bytes(tmp_path, cpu_as_cuda, pinned, capsys):
    path, twin = stored(tmp_path, wan_transformer)
    model = loaded(wan_transformer, path)
    names, size = packed(model), sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    manager = offloaded(model, pinnedMemory=pinned, budgets={"*": 0.001})
    assert "already quantized" in capsys.readouterr().out
    assert sum(manager.blocks_of_modules_sizes.values()) == size and len(manager.blocks_of_modules) > 1
    for mode in (torch.no_grad, torch.inference_mode, torch.inference_mode):
        with mode():
            assert_same(denoise(model), denoise(twin))
            manager.unload_all()
    assert packed(model) == names
    assert {model.get_parameter(name).parts[0].rows.is_pinned() for name in names} == {pinned}


@pytest.mark.parametrize("format", ["q4_k", "q6_k", "nf4"])
def test_sub_tensors_can_be_put_at_any_address(format):
    weight = nn.Parameter(pw.quantize(torch.randn(19, 256), format))
    expected, subtensors = weight.dequantize(), weight.get_quantized_subtensors()
    assert sum(data.nbytes for data in subtensors.values()) == weight.nbytes
    moved = {name: torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x) for name, x in subtensors.items()}
    weight.set_quantized_subtensors(moved)
    assert weight.data_ptr() == moved["bytes_0"].data_ptr() and torch.equal(weight.dequantize(), expected)
    with pytest.raises(pw.PackweightError, match="sub-tensors"):
        weight.set_quantized_subtensors({name: data[1:] for name, data in moved.items()})


def test_tied_weights_share_their_pinned_bytes(tmp_path, cpu_as_cuda):
    path = write_gguf(tmp_path / "tied.gguf", {}, {"0.weight": quantized(torch.randn(50, 32).numpy(), "Q4_0")})
    model = loaded(
        lambda: nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 50, bias=False)),
        path,
        preprocess_sd=lambda sd: (sd, None, {"0.weight": ["1.weight"]}),
        pinToMemory=True,
    )
    assert model[0].weight.data_ptr() == model[1].weight.data_ptr() and model[1].weight.is_pinned()


def test_a_lora_adds_to_packed_layers_and_comes_off_again(tmp_path, cpu_as_cuda):
    path, twin = stored(tmp_path, wan_transformer)
    manager = offloaded(model := loaded(wan_transformer, path))
    plain, tensors = denoise(twin), {}
    for name, layer in twin.blocks.named_modules(prefix="blocks"):
        if isinstance(layer, nn.Linear):
            down, up = torch.randn(4, layer.in_features) / 4, torch.randn(layer.out_features, 4) / 4
            tensors |= {f"diffusion_model.{name}.lora_A.weight": down, f"diffusion_model.{name}.lora_B.weight": up}
            layer.weight += 0.5 * up @ down
    add_adapter(model, tmp_path, tensors, 0.5)
    with torch.inference_mode():
        assert_same(denoise(model), denoise(twin))
    assert torch.dist(denoise(twin), plain) > 0.1
    manager.unload_all()
    offload.unload_loras_from_model(model)
    assert_same(denoise(model), plain)


def test_differences_apply_to_a_linear_and_to_a_convolutions_bias(tmp_path, cpu_as_cuda):
    path, twin = stored(tmp_path, Speech)
    manager = offloaded(model := loaded(Speech, path))
    add_adapter(model, tmp_path, tensors := {"head.diff": torch.randn(5, 64), "conv.diff_b": torch.randn(32)})
    twin.head.weight += tensors["head.diff"]
    twin.conv.bias += tensors["conv.diff_b"]
    for mode in (torch.no_grad, torch.inference_mode, torch.no_grad):
        with mode():
            assert_same(model(IDS), twin(IDS))
            manager.unload_all()


def test_dora_is_refused_until_its_layer_is_dense(tmp_path, cpu_as_cuda):
    path, twin = stored(tmp_path, Speech)
    shapes = {"lora_A.weight": (2, 64), "lora_B.weight": (5, 2), "dora_scale": (5, 1)}
    tensors = {f"head.{name}": torch.rand(shape) for name, shape in shapes.items()}
    refusing, model = loaded(Speech, path), loaded(Speech, path)
    pw.dequantize_model(model.head)
    for each in (refusing, model, twin):
        offloaded(each, quantizeTransformer=False)
        add_adapter(each, tmp_path, tensors)
    with pytest.raises(pw.PackweightError, match=r"DoRA.*dequantize_model"):
        refusing(IDS)
    assert_same(model(IDS), twin(IDS))


def test_a_difference_to_a_packed_convolution_is_refused(tmp_path, cpu_as_cuda):
    offloaded(model := loaded(Speech, stored(tmp_path, Speech)[0]))
    add_adapter(model, tmp_path, {"conv.diff": torch.randn(32, 32, 3)})
    with pytest.raises(pw.PackweightError, match="'conv', which is packed"):
        model(IDS)


def test_a_fused_layers_lora_is_split_with_it(tmp_path, cpu_as_cuda):
    path, twin = stored(tmp_path, Speech)
    offloaded(model := loaded(lambda: Speech(fused=False), path, fused_split_map=SPLIT))
    down, up = torch.randn(2, 32), torch.randn(64, 2)
    save_file({"attention.qkv.lora_A.weight": down, "attention.qkv.lora_B.weight": up}, lora := tmp_path / "qkv.sft")
    offload.load_loras_into_model(model, str(lora), split_linear_modules_map=SPLIT)
    twin.attention.qkv.weight += up @ down
    assert_same(model(IDS), twin(IDS))


def test_a_text_encoder_is_offloaded(tmp_path, cpu_as_cuda):
    def build():
        sizes = {"vocab_size": 50, "d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2}
        return transformers.UMT5EncoderModel(transformers.UMT5Config(**sizes))

    path, twin = stored(tmp_path, build)
    offloaded(model := loaded(build, path), pinnedMemory=True)
    assert model.is_quantized and "encoder.embed_tokens.weight" in packed(model)
    assert_same(model(IDS).last_hidden_state, twin(IDS).last_hidden_state)


def test_mmgps_defaults_compute_in_bfloat16(tmp_path, cpu_as_cuda):
    path, twin = stored(tmp_path, Speech)
    with init_empty_weights():
        model = Speech()
    offload.load_model_data(model, str(path))
    offload.all({"transformer": model})
    found, exact = model(IDS), twin(IDS)
    assert found.dtype == torch.bfloat16 and len(packed(model)) == 4
    assert torch.dist(found, exact) < 2 * torch.dist(twin.bfloat16()(IDS), exact)


def test_a_split_model_is_saved_packed(tmp_path):
    path, twin = stored(tmp_path, Speech)
    model = loaded(lambda: Speech(fused=False), path, fused_split_map=SPLIT)
    pw.save(model.state_dict(), split := tmp_path / "split.gguf")
    again = loaded(lambda: Speech(fused=False), split)
    assert packed(again) == packed(model)
    assert_same(again(IDS), twin(IDS))
