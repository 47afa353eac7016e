import re
import subprocess
import sys

import pytest
import torch
from support import relative_error
from tiny_models import dense_twin, logits, packed_formats, tiny_model
from torch import nn

import packweight as pw
from packweight.quantizer import encoding

pytestmark = [pytest.mark.usefixtures("exact"), pytest.mark.filterwarnings("error::UserWarning")]

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
@pytest.mark.parametrize("format", ["Q8_0", "q4_0", "nf4", "int8", "higgs4", "exl2"])
def test_round_trip(model_type, format):
    model = tiny_model(model_type)
    original, names = logits(model), list(model.state_dict())
    # In matrices this small, the permutation and the scales of exl2 take most of a bit from its budget.
    assert pw.quantize_model(model, format, **({"bits": 5} if format == "exl2" else {})) is model
    assert sum("layers" in name or ".h." in name for name in packed_formats(model)) == (
        4 if model_type == "gpt2" else 7
    )
    expected = logits(dense_twin(model))
    assert 0 < relative_error(expected, original) < (0.03 if "8" in format else 0.3)
    assert relative_error(logits(model), expected) < 1e-3

    assert pw.dequantize_model(model) is model
    assert list(model.state_dict()) == names
    assert all(type(weight) is nn.Parameter and weight.requires_grad for weight in model.parameters())
    assert relative_error(logits(model), expected) < 1e-6


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("format", "packed"), [("q4_0", True), ("nf4", False), ("int4", False), ("higgs4", False)])
def test_the_embedding_and_the_head_follow_the_ecosystem(format, packed, tied):
    model = pw.quantize_model(tiny_model("llama", tie_word_embeddings=tied), format)
    assert (EMBEDDING in packed_formats(model), HEAD in packed_formats(model)) == (packed, packed)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    pw.dequantize_model(model)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied


@pytest.mark.parametrize(
    ("skip", "left"),
    [
        ("lm_head", 2),  # and the embedding that is tied to it
        (["layers.1"], 7),  # not layers.10
        (["layers.0.*.[qk]_proj", "model.layers.0.mlp.up_proj.weight"], 3),
        ([re.compile(r"\.[23]\.mlp")], 6),
    ],
)
def test_skip(skip, left):
    model = tiny_model("llama", num_hidden_layers=11, hidden_size=32, intermediate_size=32, tie_word_embeddings=True)
    assert len(packed_formats(pw.quantize_model(model, "q8_0", skip=skip))) == 11 * 7 + 2 - left


def test_a_plain_module_with_a_convolution_a_shared_layer_and_attention():
    shared = nn.Linear(32, 32)
    attention = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model = nn.Sequential(nn.Conv2d(32, 8, 3), nn.Flatten(), shared, nn.ReLU(), shared, attention).eval()
    x = torch.randn(3, 32, 4, 4)
    expected = model(x)
    pw.quantize_model(model, "q8_0")
    assert set(packed_formats(model)) == {"0.weight", "2.weight", "4.weight", "5.linear1.weight", "5.linear2.weight"}
    assert relative_error(model(x), expected) < 0.02


def test_a_diffusers_model():
    from diffusers import DiTTransformer2DModel

    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1, "sample_size": 4}
    model = DiTTransformer2DModel(**sizes, num_embeds_ada_norm=4).eval()
    inputs = torch.randn(1, 4, 4, 4), torch.tensor([3]), torch.tensor([1])
    expected = model(*inputs).sample
    pw.quantize_model(model, "int8")
    assert len(packed_formats(model)) == sum(isinstance(module, nn.Linear) for module in model.modules())
    assert relative_error(model(*inputs).sample, expected) < 0.02


@pytest.mark.parametrize("format", ["q4_k_m", "q8_0", "int4", "exl2"])
def test_a_shape_that_does_not_fit_is_reported(format):
    model = nn.Sequential(nn.Linear(33, 256), nn.Linear(256, 16))
    with pytest.warns(UserWarning, match=r"0\.weight \[256, 33\]"):
        pw.quantize_model(model, format)
    assert list(packed_formats(model)) == ["1.weight"]


def test_a_fallback_type_is_reported():
    with pytest.warns(UserWarning, match=r"weight \[8, 64\].*q5_0"):
        assert pw.quantize_model(nn.Linear(64, 8), "q4_k_m").weight.format == "q5_0"


def test_expert_stacks_of_an_unknown_block_are_reported():
    model = nn.ModuleDict({"linear": nn.Linear(32, 32), "experts": nn.ParameterDict({"w": torch.randn(2, 32, 32)})})
    with pytest.warns(UserWarning, match=r"experts\.w"):
        pw.quantize_model(model, "nf4")


def test_quantizing_twice_warns():
    model = pw.quantize_model(tiny_model("gpt2"), "q8_0")
    before = logits(model)
    with pytest.warns(UserWarning, match="second loss"):
        pw.quantize_model(model, "int8")
    assert packed_formats(model)["transformer.h.0.mlp.c_fc.weight"] == "int8"
    assert relative_error(logits(model), before) < 0.03


def test_weights_packed_as_floats_quantize_without_a_warning():
    assert pw.quantize_model(pw.quantize_model(nn.Linear(32, 8), "bf16"), "nf4").weight.format == "nf4"


def poisoned(value):
    model = tiny_model("llama")
    model.model.layers[0].mlp.down_proj.weight.data[3, 5] = value
    return model


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (lambda: poisoned(torch.nan), {}, r"layers\.0\.mlp\.down_proj\.weight.*NaN"),
        (lambda: poisoned(-torch.inf), {}, r"layers\.0\.mlp\.down_proj\.weight.*infinity"),
        (lambda: tiny_model("llama"), {"skip": ["lm_haed"]}, "'lm_haed' matches no parameter"),
        (lambda: tiny_model("llama"), {"skip": 3}, "skip takes a pattern"),
        (lambda: tiny_model("llama"), {"format": "nf5"}, "unknown format"),
        (lambda: tiny_model("llama"), {"blocks": 64}, "no option 'blocks'"),
        (lambda: nn.Linear(32, 32, device="meta"), {}, "no values"),
        (lambda: nn.Linear(32, 32).double(), {}, "float64"),
        (lambda: nn.LayerNorm(32), {}, "no weight"),
    ],
)
def test_a_refusal_changes_nothing(make, arguments, message):
    model = make()
    with pytest.raises(pw.PackweightError, match=message):
        pw.quantize_model(model, **{"format": "nf4", **arguments})
    assert not packed_formats(model)


def test_an_interruption_leaves_a_usable_model(monkeypatch):
    model, real = tiny_model("mixtral"), encoding._pack

    def interrupted(weight, *args, **options):
        if weight.shape == (4, 64, 96):
            raise KeyboardInterrupt
        return real(weight, *args, **options)

    monkeypatch.setattr(encoding, "_pack", interrupted)
    with pytest.raises(KeyboardInterrupt):
        pw.quantize_model(model, "int8")
    assert [name.rpartition(".")[2] for name in packed_formats(model) if "experts" in name] == ["gate_up_proj"]
    assert relative_error(logits(model), logits(dense_twin(model))) < 1e-5


def test_adapters_stay_dense_and_the_base_stays_frozen():
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(tiny_model("llama"), LoraConfig(r=32, target_modules=["q_proj", "lm_head"]))
    trainable = [name for name, weight in model.named_parameters() if weight.requires_grad]
    pw.quantize_model(model, "nf4")
    assert len(packed_formats(model)) == 7
    pw.dequantize_model(model)
    assert [name for name, weight in model.named_parameters() if weight.requires_grad] == trainable


def test_a_plain_module_needs_neither_transformers_nor_peft():
    code = (
        "import sys, torch, packweight as pw; pw.quantize_model(torch.nn.Linear(32, 8), 'q8_0');"
        "assert not {'transformers', 'peft'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
