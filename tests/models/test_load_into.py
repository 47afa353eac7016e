import copy

import pytest
import torch
from gguf_files import write_q8_0
from safetensors.torch import load_file
from support import DATA, relative_error
from tensor_support import assert_holds
from torch import nn

import packweight as pw

pytestmark = [pytest.mark.usefixtures("exact"), pytest.mark.filterwarnings("error:.*dense copy")]


def packed_names(module):
    return {name for name, weight in module.named_parameters() if isinstance(weight, pw.PackedTensor)}


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(50, 64), nn.LayerNorm(64), nn.Linear(64, 50, bias=False)
        self.convolutions = nn.ModuleList([nn.Conv1d(64, 64, 1), nn.Conv2d(64, 64, 3, 1, 1), nn.Conv3d(64, 64, 1)])
        self.head.weight = self.embed.weight
        self.register_buffer("gain", torch.rand(64))

    def forward(self, ids):
        x = self.norm(self.embed(ids)).T
        for convolution in self.convolutions:
            x = convolution(x)[..., None]
        return self.head(x.flatten(1).T * self.gain)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("prefix", ["", "model.diffusion_model.", "diffusion_model."])
def test_any_module_loads_packed(tmp_path, device, prefix):
    dense = Small()
    state = {name: tensor for name, tensor in dense.state_dict().items() if name != "head.weight"}
    extra = {"first_stage_model.weight": torch.ones(2)} if prefix else {}
    stored = write_q8_0(tmp_path / "m.gguf", {prefix + name: tensor for name, tensor in state.items()} | extra)
    dense.load_state_dict({name: stored[prefix + name] for name in state}, strict=False)
    with torch.device(device):
        module = Small()
    assert pw.load_into(module, tmp_path / "m.gguf") is module
    assert packed_names(module) == {"embed.weight", *(f"convolutions.{index}.weight" for index in range(3))}
    assert module.head.weight is module.embed.weight and module.embed.weight.parts[0].layout.tiled
    assert module.norm.weight.requires_grad and not isinstance(module.gain, nn.Parameter)
    ids = torch.tensor([3, 49, 0])
    assert relative_error(module(ids), dense(ids)) < 1e-5


@pytest.mark.parametrize("name", ["comfy_sdxl", "comfy_wan", "conv5d_prefixed", "quantized_1d", "conv1d"])
def test_files_of_other_writers(name):
    expected = load_file(DATA / f"gguf/files/{name}.expected.safetensors")
    if any(key.startswith("model.diffusion_model.") for key in expected):
        expected = {key.split(".", 2)[2]: value for key, value in expected.items() if "diffusion_model." in key}
    root = nn.Module()
    for key, value in expected.items():
        *path, attribute = key.split(".")
        owner = root
        for step in path:
            owner = owner._modules.setdefault(step, nn.Module())
        owner.register_parameter(attribute, nn.Parameter(torch.empty(value.shape, device="meta")))
    pw.load_into(root, DATA / f"gguf/files/{name}.gguf")
    for key, value in expected.items():
        torch.testing.assert_close(root.get_parameter(key).dequantize(), value.float())


def test_prefix_dtype_and_device():
    state = {"a.weight": pw.quantize(torch.randn(8, 32), "q8_0"), "a.bias": torch.randn(8), "ab.bias": torch.ones(1)}
    for prefix in ("a", "a."):
        layer = pw.load_into(nn.Linear(32, 8).half(), state, prefix=prefix)
        assert layer.weight.dtype == layer.bias.dtype == torch.float16
    layer = pw.load_into(nn.Linear(32, 8), state, prefix="a", dtype=torch.bfloat16, device="meta")
    assert all(weight.is_meta and weight.dtype == torch.bfloat16 for weight in layer.parameters())
    with pytest.raises(pw.PackweightError, match="they start with a, ab"):
        pw.load_into(layer, state, prefix="c.")
    with pytest.raises(pw.PackweightError, match="'abacus' cannot be used"):
        pw.load_into(layer, state, prefix="a", device="abacus")


def test_a_fused_weight_is_split_by_the_modules_sizes():
    module = nn.ModuleDict(
        {f"{name}_proj": nn.Linear(64, rows) for name, rows in zip("qkv", (40, 12, 12), strict=True)}
    )
    weight, bias = pw.quantize(torch.randn(64, 64), "q4_0"), torch.randn(64)
    pw.load_into(module, {"qkv.weight": weight, "qkv.bias": bias})
    assert_holds(module["k_proj"].weight, weight.dequantize()[40:52])
    assert torch.equal(module["v_proj"].bias, bias[52:])


def test_pieces_of_different_types_are_fused():
    pieces = [pw.quantize(torch.randn(32, 32), "q4_0"), pw.quantize(torch.randn(32, 32), "nf4"), torch.randn(32, 32)]
    state = {f"{name}_proj.weight": piece for name, piece in zip("qkv", pieces, strict=True)}
    module = pw.load_into(nn.MultiheadAttention(32, 2, bias=False), state | {"out_proj.weight": pieces[0]})
    assert module.in_proj_weight.format == "q4_0+nf4+f32"
    dense = nn.MultiheadAttention(32, 2, bias=False)
    joined = torch.cat([piece.dequantize() for piece in pieces])
    dense.load_state_dict({"in_proj_weight": joined, "out_proj.weight": pieces[0].dequantize()})
    x, memory = torch.randn(3, 32), torch.randn(5, 32)
    assert relative_error(module(x, memory, memory)[0], dense(x, memory, memory)[0]) < 1e-5


def test_torchs_own_transformer_layer_stays_packed_in_inference():
    dense = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    state = {name: pw.quantize(x, "q8_0") if x.dim() == 2 else x for name, x in dense.state_dict().items()}
    layer, x = pw.load_into(copy.deepcopy(dense), state), torch.randn(2, 3, 32)
    with torch.no_grad():
        assert relative_error(layer(x), dense(x)) < 0.01


@pytest.mark.parametrize("stored_turned", [False, True])
def test_conv1d_of_transformers_in_either_orientation(tmp_path, stored_turned):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=40, n_embd=32, n_layer=1, n_head=2, n_positions=8, bos_token_id=0, eos_token_id=0)
    dense = GPT2LMHeadModel(config).eval()

    def turn(state):
        return {name: x.t() if stored_turned and ".c_" in name else x for name, x in state.items()}

    dense.load_state_dict(turn(write_q8_0(tmp_path / "m.gguf", turn(dense.state_dict()))))
    with torch.device("meta"):
        model = GPT2LMHeadModel(config).eval()
    pw.load_into(model, tmp_path / "m.gguf")
    assert "transformer.h.0.attn.c_proj.weight" in packed_names(model)
    assert model.lm_head.weight is model.transformer.wte.weight
    ids = torch.tensor([[1, 5, 39]])
    assert relative_error(model(ids).logits, dense(ids).logits) < 1e-5


@pytest.mark.parametrize("width", [64, 96])
def test_square_conv1d_weights_of_a_folder_keep_their_orientation(tmp_path, width):
    from transformers.pytorch_utils import Conv1D

    def build():
        return nn.Sequential(Conv1D(64, 64), Conv1D(64, 64), Conv1D(width, 64))

    module, x = pw.quantize_model(build(), "nf4", skip="0"), torch.randn(3, 64)
    pw.save(module, tmp_path)
    assert relative_error(pw.load_into(build(), tmp_path)(x), module(x)) < 1e-5


@pytest.mark.parametrize("with_accelerate", [False, True])
def test_an_empty_transformers_model_gets_its_ties_and_rotary_buffers(with_accelerate):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True)
    dense = LlamaForCausalLM(config)
    with pytest.importorskip("accelerate").init_empty_weights() if with_accelerate else torch.device("meta"):
        model = LlamaForCausalLM(config)
    pw.load_into(model, dict(dense.named_parameters()))
    ids = torch.tensor([[1, 5, 39]])
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model(ids).logits, dense(ids).logits)


def test_tied_names_with_different_values_are_untied():
    state = Small().state_dict() | {"head.weight": torch.zeros(50, 64)}
    module = pw.load_into(Small(), state)
    assert torch.equal(module.embed.weight, state["embed.weight"]) and not module.head.weight.any()


def test_one_tensor_under_two_names_ties_nothing():
    layer = pw.load_into(nn.LayerNorm(4), dict.fromkeys(["weight", "bias"], torch.ones(4)))
    assert layer.weight.data_ptr() != layer.bias.data_ptr()


def test_a_misfit_lists_everything_and_changes_nothing(tmp_path):
    module = Small()
    before = dict(module.named_parameters())
    state = Small().state_dict() | {"stray": torch.ones(1), "norm.bias": torch.ones(3)}
    del state["gain"]
    write_q8_0(tmp_path / "m.gguf", state)
    with pytest.raises(pw.PackweightError) as error:
        pw.load_into(module, tmp_path / "m.gguf")
    for text in ("m.gguf", "Missing (1): gain", "Unexpected (1): stray", "norm.bias is [3] but should be [64]"):
        assert text in str(error.value)
    assert all(weight is before[name] for name, weight in module.named_parameters())


def test_an_empty_buffer_that_nothing_can_fill_is_an_error():
    layer = nn.Linear(4, 4, device="meta")
    layer.register_buffer("frequencies", torch.empty(4, device="meta"), persistent=False)
    with pytest.raises(pw.PackweightError, match=r"frequencies.*init_empty_weights"):
        pw.load_into(layer, nn.Linear(4, 4).state_dict())
    assert layer.weight.is_meta


@pytest.mark.parametrize("arguments", [("m.gguf", nn.ReLU()), (nn.ReLU(), {"a": 1}), (nn.ReLU(), None)])
def test_bad_arguments(arguments):
    with pytest.raises(pw.PackweightError):
        pw.load_into(*arguments)
