import pytest
from support import DATA

import packweight as pw
from packweight.quantizer.inventory import of_llama_file
from packweight.quantizer.plan import make_plan
from packweight.quantizer.recipes import parse_recipe

EMBEDDING, HEAD = "token_embd.weight", "output.weight"


def planned_formats(format, shapes, keys, **options):
    inventory = of_llama_file(shapes, {"general.architecture": "x"} | {f"x.{key}": keys[key] for key in keys})
    return {
        name: choice.format.name for name, choice in make_plan(inventory, parse_recipe(format), options).choices.items()
    }


def plan(format, columns=256, layers=16, keys=None, **options):
    kinds = ("attn_k", "attn_v", "attn_output", "ffn_down", "ffn_gate_inp")
    names = [EMBEDDING, HEAD, *(f"blk.{i}.{kind}.weight" for i in range(layers) for kind in kinds)]
    return planned_formats(format, dict.fromkeys(names, (64, columns)), keys or {}, **options)


def types_of(formats, kind):
    return [format for name, format in formats.items() if kind in name]


@pytest.mark.parametrize(
    ("model", "mix"), [("llama", "q4_k_m"), ("qwen3moe", "q4_k_m"), ("gpt_oss", "mxfp4_moe"), ("gpt2", "q8_0")]
)
def test_mixes_choose_llama_cpps_types(model, mix):
    tensors = pw.read_metadata(DATA / f"gguf/models/{model}.gguf")["tensors"]
    chosen = planned_formats(mix, {name: tensor["shape"] for name, tensor in tensors.items()}, {})
    assert chosen == {name: tensor["format"] for name, tensor in tensors.items() if tensor["format"] != "f32"}


def test_favoured_layers():
    raised = [i for i, format in enumerate(types_of(plan("Q4_K_M"), "ffn_down")) if format == "q6_k"]
    assert raised == [0, 1, 4, 7, 10, 13, 14, 15]


def test_rules_that_depend_on_the_model():
    assert set(types_of(plan("q2_k", keys={"attention.head_count": 8, "attention.head_count_kv": 2}), "attn_v")) == {
        "q4_k"
    }
    assert set(types_of(plan("q2_k"), "attn_v")) == {"q3_k"}
    eight = plan("q4_k_s", keys={"expert_count": 8})
    assert (set(types_of(eight, "attn_k")), set(types_of(eight, "attn_output"))) == ({"q8_0"}, {"q5_k"})
    assert types_of(plan("q4_0", importance={HEAD: None}), "ffn_down")[:3] == ["q4_1", "q4_1", "q4_0"]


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
    assert set(types_of(formats, "attn_k")) == {expected}
    assert formats[HEAD] == ("f16" if columns % 32 else "q8_0")


def test_other_formats_leave_the_ends_and_routers_dense():
    assert list(plan("nf4", layers=1).values()) == ["nf4"] * 4


@pytest.mark.parametrize(("name", "message"), [("iq1_m", "only reads"), ("q4_k_x", "q4_k_m")])
def test_unknown_names(name, message):
    with pytest.raises(pw.PackweightError, match=message):
        parse_recipe(name)
