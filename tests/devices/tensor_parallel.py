"""Layers that are split among two ranks, by torch's styles and by `tp_plan`."""

import copy
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from devices.checks import WIDE, check, local_bytes, mesh, saved_model
from support import FAST_TOLERANCE, relative_error
from tensor_support import assert_holds, random_weight
from tiny_models import IDS, logits
from torch import nn

import packweight as pw
from packweight.formats.synthetic import KINDS


def packed_layer(kind, outputs, inputs):
    layer = nn.Linear(inputs, outputs)
    layer.weight = nn.Parameter(random_weight(kind, (outputs, inputs))[0])
    return layer


@check(*((kind, 0) for kind in [*KINDS, "q4_k+exl2"] if kind != "gptq_act_order"), ("q4_k", None), ("exl2", None))
def torch_styles(kind, source_rank):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    whole = nn.Sequential(packed_layer(kind, 512, 256), nn.Softsign(), packed_layer(kind, 48, 512))
    styles = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    split = parallelize_module(copy.deepcopy(whole), mesh(), styles, src_data_rank=source_rank)
    x = torch.randn(2, 3, 256, requires_grad=True)
    got, expected = split(x), whole(x)
    assert relative_error(got, expected) < 1e-5
    assert relative_error(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (got, expected))) < 1e-4
    for layer in (0, 2):
        assert isinstance(split[layer].weight.to_local(), pw.PackedTensor)
        assert local_bytes(split[layer].weight) < (0.9 if "exl2" in kind else 0.6) * whole[layer].weight.nbytes


@check()
def uneven_and_replicated_dtensors():
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    _, dense = random_weight("nf4", (37, 256))
    own, _ = random_weight("nf4", (37, 256), seed=dist.get_rank())
    split = distribute_tensor(own, mesh(), [Shard(0)])
    assert_holds(split.to_local(), dense.chunk(2)[dist.get_rank()])
    assert_holds(split.full_tensor(), dense)
    assert_holds(distribute_tensor(own, mesh(), [Replicate()]).to_local(), dense)
    with pytest.raises(pw.PackweightError, match="input 128 falls inside a q4_k block of 256"):
        distribute_tensor(random_weight("q4_k")[0], mesh(), [Shard(1)])
    with pytest.raises(pw.PackweightError, match="would get nothing"):
        distribute_tensor(random_weight("q4_k", (1, 256))[0], mesh(), [Shard(0)])
    with pytest.raises(pw.PackweightError, match="src_data_rank=None"):
        distribute_tensor(random_weight("int4", (4, 71))[0], mesh(), [Shard(1)])
    for kind, shape in (("exl2", (37, 256)), ("q4_k+nf4", (3, 10, 256))):
        weight, dense = random_weight(kind, shape)
        whole = distribute_tensor(weight, mesh(), [Shard(0)]).full_tensor()
        assert_holds(whole, dense)
        assert whole.format == weight.format


@check()
def torch_styles_for_embeddings():
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    weight, dense = random_weight("q4_k", (96, 512))
    for style in (RowwiseParallel(input_layouts=Replicate()), ColwiseParallel(output_layouts=Replicate())):
        table = nn.Embedding(96, 512)
        table.weight = nn.Parameter(weight)
        torch.testing.assert_close(parallelize_module(table, mesh(), style)(IDS) + 0, dense[IDS])


def assert_split_like_whole(path, plan="auto", most=0.56):
    whole, split = pw.from_pretrained(path), pw.from_pretrained(path, tp_plan=plan)
    assert relative_error(logits(split), logits(whole)) < 1e-5
    assert split.get_memory_footprint() < most * whole.get_memory_footprint()
    gradients = []
    for model in (split, whole):
        x = whole.get_input_embeddings()(IDS).detach().requires_grad_()
        gradients += torch.autograd.grad(model(inputs_embeds=x).logits.square().sum(), x)
    assert relative_error(*gradients) < 1e-4
    return whole, split


@check("q4_k_m", "nf4", "int4", "higgs4", "exl2")
def llama_formats(format):
    options = {"higgs4": {"hadamard_size": 256}, "exl2": {"bits": 4.5}}.get(format)
    assert_split_like_whole(saved_model("llama", format, options, **WIDE))


@check("qwen2", "qwen3", "gemma3_text", "phi3", "gpt2", "mixtral", "qwen2_moe", "olmoe", "gpt_oss")
def architectures(model_type):
    sizes = {"vocab_size": 97} | ({"head_dim": 32} if "gemma" in model_type else {})
    sizes |= {} if model_type == "gpt2" else {"intermediate_size": 128}
    sizes |= {"n_positions": 16} if model_type == "gpt2" else {}
    whole, split = assert_split_like_whole(saved_model(model_type, "int8", **sizes), most=0.62)
    generate = {"inputs": IDS[:1], "max_new_tokens": 4, "do_sample": False}
    assert torch.equal(split.generate(**generate), whole.generate(**generate))


@check()
def exl2_experts():
    assert_split_like_whole(saved_model("mixtral", "exl2", {"bits": 4.5}), most=0.62)


@check()
def fast_mode_and_freeing():
    path = saved_model("llama", "q4_k_m", **WIDE)
    model = pw.from_pretrained(path, tp_plan="auto", dtype=torch.bfloat16)
    with pw.precision("fast"), torch.inference_mode():
        assert pw.execution_path(model).startswith("modules")
        got = logits(model)
    assert relative_error(got, logits(pw.from_pretrained(path))) < 4 * FAST_TOLERANCE
    with pytest.raises(pw.PackweightError, match="outside a packed table"):
        model(torch.tensor([[96]]))
    with pytest.raises(pw.PackweightError, match="one rank's share"):
        pw.save(model, path.with_name("split.gguf"))
    with pytest.raises(pw.PackweightError, match="split among ranks"):
        pw.dequantize_model(model)
    gc.collect()
    layer = weakref.ref(model.lm_head)
    del model
    assert layer() is None


@check()
def given_plans():
    path = saved_model("llama", "exl2", {"bits": 4.5}, **WIDE)
    plan = {f"model.layers.*.mlp.{name}_proj": "colwise" for name in ("gate", "up")}
    _, split = assert_split_like_whole(path, plan | {"model.layers.*.mlp.down_proj": "rowwise"}, most=0.9)
    assert split.model.layers[0].mlp.down_proj.weight.to_local().shape == (256, 256)
    with pytest.raises(pw.PackweightError, match="names no module"):
        pw.from_pretrained(path, tp_plan={"layers.*.mlp.up_proj": "colwise"})
    with pytest.raises(pw.PackweightError, match="a LlamaRMSNorm, as 'colwise'"):
        pw.from_pretrained(path, tp_plan={"model.norm": "colwise"})


@check()
def layers_that_the_stock_plan_cannot_split():
    narrow = saved_model("llama", "q8_0", intermediate_size=160)
    _, split = assert_split_like_whole(narrow)
    mlp = split.model.layers[0].mlp
    assert [layer.weight.to_local().shape for layer in (mlp.up_proj, mlp.down_proj)] == [(80, 64), (32, 160)]
    assert split.model.layers[0].self_attn.o_proj.weight.to_local().shape == (64, 32)
    assert_split_like_whole(saved_model("llama", "q4_k_m", **WIDE | {"intermediate_size": 768}))
    assert_split_like_whole(saved_model("llama", "q8_0", num_key_value_heads=1))
    # Blocks that cross rows, and fewer experts than ranks.
    assert_split_like_whole(saved_model("llama", "nf4", intermediate_size=43), most=1)
    assert_split_like_whole(saved_model("mixtral", "int8", num_local_experts=1, num_experts_per_tok=1), most=1)


@check()
def impossible_splits():
    from peft import LoraConfig, get_peft_model

    blocks = saved_model("llama", "q4_k_m", **WIDE | {"intermediate_size": 768})
    heads = saved_model("llama", "q8_0", num_key_value_heads=1)
    for path, plan, reason in (
        (blocks, {"model.layers.*.mlp.down_proj": "rowwise"}, r"down_proj.*inside a q\d_k block of 256"),
        (heads, {"model.layers.*.self_attn.k_proj": "colwise"}, "1 attention heads"),
    ):
        with pytest.raises(pw.PackweightError, match=f'{reason}.*tp_plan="outputs"'):
            pw.from_pretrained(path, tp_plan=plan)
        _, split = assert_split_like_whole(path, "outputs")
    with pytest.raises(pw.PackweightError, match="takes no adapter"):
        get_peft_model(split, LoraConfig(target_modules=["q_proj"]))
