import pytest
from support import DATA

import packweight as pw
from packweight.architectures.matrices import is_matrix
from packweight.quantizer.recipes import plan_formats, recipe_name


def plan(format, columns=256, layers=16, has_importance=False, **config):
    kinds = ("self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj", "mlp.down_proj", "mlp.gate")
    names = ["embed", "head", *(f"model.layers.{i}.{kind}.weight" for i in range(layers) for kind in kinds)]
    shapes = dict.fromkeys(names, (64, columns))
    return plan_formats(format, shapes, config, embedding="embed", head="head", has_importance=has_importance)


def types_of(formats, kind):
    return [format for name, format in formats.items() if kind in name]


@pytest.mark.parametrize(
    ("model", "mix"), [("llama", "q4_k_m"), ("qwen3moe", "q4_k_m"), ("gpt_oss", "mxfp4_moe"), ("gpt2", "q8_0")]
)
def test_mixes_choose_llama_cpps_types(model, mix):
    tensors = pw.read_metadata(DATA / f"gguf/models/{model}.gguf")["tensors"]
    shapes = {name: tensor["shape"] for name, tensor in tensors.items() if is_matrix(name, tensor["shape"])}
    head = "output.weight" if "output.weight" in shapes else "token_embd.weight"
    chosen = plan_formats(mix, shapes, {}, embedding="token_embd.weight", head=head)
    assert chosen == {name: tensor["format"] for name, tensor in tensors.items() if tensor["format"] != "f32"}


def test_favoured_layers():
    raised = [i for i, format in enumerate(types_of(plan("Q4_K_M"), "down_proj")) if format == "q6_k"]
    assert raised == [0, 1, 4, 7, 10, 13, 14, 15]


def test_rules_that_depend_on_the_model():
    assert set(types_of(plan("q2_k", num_attention_heads=8, num_key_value_heads=2), "v_proj")) == {"q4_k"}
    assert set(types_of(plan("q2_k"), "v_proj")) == {"q3_k"}
    eight = plan("q4_k_s", num_local_experts=8)
    assert (set(types_of(eight, "k_proj")), set(types_of(eight, "o_proj"))) == ({"q8_0"}, {"q5_k"})
    assert types_of(plan("q4_0", has_importance=True), "down_proj")[:3] == ["q4_1", "q4_1", "q4_0"]


@pytest.mark.parametrize(
    ("mix", "columns", "expected"),
    [
        ("q4_k_s", 96, "q5_0"),
        ("q5_k_s", 96, "q5_1"),
        ("q2_k", 96, "q4_0"),
        ("iq3_s", 96, "iq4_nl"),
        ("q6_k", 40, "f16"),
    ],
)
def test_fallback_types(mix, columns, expected):
    formats = plan(mix, columns)
    assert set(types_of(formats, "k_proj")) == {expected}
    assert formats["head"] == ("f16" if columns % 32 else "q8_0")


def test_other_formats_leave_the_ends_and_routers_dense():
    assert list(plan("nf4", layers=1).values()) == ["nf4"] * 4


@pytest.mark.parametrize(("name", "message"), [("iq1_m", "only reads"), ("q4_k_x", "q4_k_m")])
def test_unknown_names(name, message):
    with pytest.raises(pw.PackweightError, match=message):
        recipe_name(name)
