"""Tiny Flux and Wan transformers, from GGUF files under diffusers' names and under their authors'."""

import re
from types import SimpleNamespace

import pytest
import torch
from gguf_files import write_q8_0
from support import relative_error
from tiny_diffusion import flux_transformer, pipeline_of, run, wan_transformer

import packweight as pw

pytestmark = pytest.mark.filterwarnings("error:.*dense copy")

FLUX_NAMES = {
    "^transformer_blocks": "double_blocks",
    "^single_transformer_blocks": "single_blocks",
    r"time_text_embed.timestep_embedder": "time_in",
    r"time_text_embed.text_embedder": "vector_in",
    "linear_1": "in_layer",
    "linear_2": "out_layer",
    "context_embedder": "txt_in",
    "x_embedder": "img_in",
    "^proj_out": "final_layer.linear",
    "norm_out.linear": "final_layer.adaLN_modulation.1",
    r"(single_blocks.\d+).(attn.to_.|proj_mlp)": r"\1.linear1",
    r"(single_blocks.\d+).attn.norm_q.weight": r"\1.norm.query_norm.scale",
    r"(single_blocks.\d+).attn.norm_k.weight": r"\1.norm.key_norm.scale",
    r"\.norm\.linear": ".modulation.lin",
    "proj_out": "linear2",
    "norm1.linear": "img_mod.lin",
    "norm1_context.linear": "txt_mod.lin",
    "attn.to_[qkv]": "img_attn.qkv",
    "attn.add_[qkv]_proj": "txt_attn.qkv",
    "attn.to_out.0": "img_attn.proj",
    "attn.to_add_out": "txt_attn.proj",
    "attn.norm_q.weight": "img_attn.norm.query_norm.scale",
    "attn.norm_k.weight": "img_attn.norm.key_norm.scale",
    "attn.norm_added_q.weight": "txt_attn.norm.query_norm.scale",
    "attn.norm_added_k.weight": "txt_attn.norm.key_norm.scale",
    r"ff.net.(\d)(.proj)?": r"img_mlp.\1",
    r"ff_context.net.(\d)(.proj)?": r"txt_mlp.\1",
}
WAN_NAMES = {
    r"condition_embedder.(time|text)_embedder.linear_1": r"\1_embedding.0",
    r"condition_embedder.(time|text)_embedder.linear_2": r"\1_embedding.2",
    "condition_embedder.time_proj": "time_projection.1",
    "attn1": "self_attn",
    "attn2": "cross_attn",
    "to_out.0": "o",
    r"to_([qkv])": r"\1",
    r"ffn.net.(\d)(.proj)?": r"ffn.\1",
    "norm2": "norm3",
    "^scale_shift_table": "head.modulation",
    "scale_shift_table": "modulation",
    "proj_out": "head.head",
}


def under_original_names(state, renames):
    """Pieces that get the same name are joined by rows, in the module's order."""
    groups = {}
    for name, tensor in sorted(state.items(), key=lambda item: "proj_mlp" in item[0]):
        if name.startswith("norm_out.linear"):  # diffusers has scale first, Flux shift
            tensor = tensor.roll(len(tensor) // 2, 0)
        for pattern, replacement in renames.items():
            name = re.sub(pattern, replacement, name)
        groups.setdefault(name, []).append(tensor)
    return {name: torch.cat(pieces) for name, pieces in groups.items()}


@pytest.fixture(
    scope="module", params=[(flux_transformer, FLUX_NAMES), (wan_transformer, WAN_NAMES)], ids=["flux", "wan"]
)
def family(request, tmp_path_factory):
    (build, renames), folder = request.param, tmp_path_factory.mktemp("diffusion")
    torch.manual_seed(0)
    dense = build().eval()
    dense.save_config(folder)
    write_q8_0(folder / "original.gguf", under_original_names(dense.state_dict(), renames))
    dense.load_state_dict(write_q8_0(folder / "diffusers.gguf", dense.state_dict()))

    def load(name="diffusers", **options):
        with torch.device("meta"):
            empty = build().eval()
        return pw.load_into(empty, folder / f"{name}.gguf", **options)

    return SimpleNamespace(build=build, folder=folder, dense=dense, load=load, expected=run(pipeline_of(dense)))


def assert_packed(transformer):
    layers = [
        layer for name, layer in transformer.named_modules() if type(layer) is torch.nn.Linear and "lora" not in name
    ]
    assert all(isinstance(layer.weight, pw.PackedTensor) for layer in layers)


@pytest.mark.parametrize("names", ["diffusers", "original"])
def test_it_loads_packed_and_runs_in_a_pipeline(family, names):
    transformer = family.load(names)
    assert_packed(transformer)
    assert relative_error(run(pipeline_of(transformer)), family.expected) < 1e-5


def test_bfloat16(family):
    transformer, dense = family.load(dtype=torch.bfloat16), family.build().eval()
    pw.load_into(dense, family.dense.state_dict(), dtype=torch.bfloat16)
    assert_packed(transformer)
    assert relative_error(run(pipeline_of(transformer)), run(pipeline_of(dense))) < 0.02


def test_an_incomplete_file_is_explained(family):
    state = pw.load(family.folder / "original.gguf")
    name = next(name for name in state if "blocks.0" in name and name.endswith("weight"))
    state["stray"] = state.pop(name)
    with pytest.raises(pw.PackweightError, match=r"(?s)Missing.*Unexpected"):
        pw.load_into(family.build(), state)


@pytest.mark.parametrize("names", ["diffusers", "original"])
def test_from_single_file(family, names):
    if names == "original" and family.build is flux_transformer:
        pytest.skip("diffusers' converter takes only the published width")
    state = pw.load(family.folder / f"{names}.gguf")
    state = {name: x.dequantize() if name.endswith(("table", "modulation")) else x for name, x in state.items()}
    transformer = type(family.dense).from_single_file(state, config=str(family.folder), torch_dtype=torch.float32)
    assert_packed(transformer)
    assert relative_error(run(pipeline_of(transformer)), family.expected) < 1e-5


@pytest.mark.parametrize(
    "offload",
    [
        lambda pipeline: pipeline.enable_model_cpu_offload(device="cpu"),
        lambda pipeline: pytest.importorskip("accelerate").cpu_offload(pipeline.transformer, "cpu"),
        lambda pipeline: pipeline.transformer.enable_group_offload("cpu", "cpu", "block_level", 1),
        lambda pipeline: pipeline.transformer.enable_group_offload("cpu", "cpu", "leaf_level"),
    ],
    ids=["model", "sequential", "blocks", "leaves"],
)
def test_offloading(family, offload):
    pipeline = pipeline_of(family.load())
    offload(pipeline)
    for _ in range(2):
        assert relative_error(run(pipeline), family.expected) < 1e-5
    assert_packed(pipeline.transformer)


def test_load_lora_weights(family):
    pytest.importorskip("peft")
    layers = [name for name, _ in family.dense.named_modules() if name.endswith(("to_q", "to_v"))]
    factors = {"lora_A": (4, 32), "lora_B": (32, 4)}
    adapter = {f"transformer.{name}.{key}.weight": torch.randn(factors[key]) / 2 for name in layers for key in factors}
    packed, dense = (
        pipeline_of(family.load()),
        pipeline_of(pw.load_into(family.build().eval(), family.dense.state_dict())),
    )
    for pipeline in (packed, dense):
        pipeline.load_lora_weights(dict(adapter))
    expected = run(dense)
    effect = relative_error(expected, family.expected)
    assert relative_error(run(packed), expected) < 1e-5 < effect / 100
    packed.fuse_lora()
    packed.unload_lora_weights()
    assert_packed(packed.transformer)
    assert relative_error(run(packed), expected) < effect / 10
