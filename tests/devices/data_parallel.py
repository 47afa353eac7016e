"""FSDP2 and DDP on two ranks."""

import copy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from devices.checks import WIDE, check, local_bytes, mesh, saved_model
from support import relative_error
from tensor_support import assert_holds, random_weight
from tiny_models import IDS, logits, tiny_model
from torch import nn

import packweight as pw
from packweight.integrations import distributed


def with_lora(model_type, format):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    model = pw.quantize_model(tiny_model(model_type, vocab_size=97, num_hidden_layers=2), format)
    targets = {"target_modules": ["c_attn"], "fan_in_fan_out": True} if model_type == "gpt2" else {}
    if model_type == "mixtral":
        targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}
    return get_peft_model(model, LoraConfig(r=4, init_lora_weights=False, **targets))


def train(model, ids):
    optimizer = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], lr=0.1)
    for _ in range(2):
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def assert_trained_alike(model, expected):
    before = copy.deepcopy(expected.state_dict())
    train(expected, IDS)
    for name, weight in expected.named_parameters():
        got = model.get_parameter(name)
        got = got.full_tensor() if hasattr(got, "full_tensor") else got
        if weight.requires_grad:
            assert relative_error(got - before[name], weight - before[name]) < 1e-3
        elif isinstance(weight, pw.PackedTensor):
            assert torch.equal(got.dequantize(), weight.dequantize())


def fully_sharded(model, **options):
    from torch.distributed.fsdp import fully_shard

    for module in model.modules():
        if type(module).__name__ in model._no_split_modules:
            fully_shard(module, mesh=mesh(), **options)
    return fully_shard(model, mesh=mesh(), **options)


@check(("llama", "q8_0"), ("llama", "exl2"), ("gpt2", "q4_0"), ("mixtral", "nf4"))
def fsdp2_trains_lora(model_type, format):
    model, expected = fully_sharded(with_lora(model_type, format)), with_lora(model_type, format)
    train(model, IDS.chunk(2)[dist.get_rank()])
    for name, weight in expected.named_parameters():
        if isinstance(weight, pw.PackedTensor):
            assert local_bytes(model.get_parameter(name)) <= weight.nbytes / 2 + 128
    assert_trained_alike(model, expected)


@check()
def fsdp2_shards_any_weight():
    from torch.distributed.fsdp import fully_shard

    distributed.install()  # no function of packweight has seen these layers
    # Joined formats, blocks that cross rows, and fewer rows than ranks.
    for kind, shape, viewed_as in (("q4_k+exl2", (38, 256), None), ("nf4", (5, 64), (7, 45)), ("q8_0", (1, 64), None)):
        weight, dense = random_weight(kind, shape, viewed_as=viewed_as)
        layer, x = nn.Linear(1, 1, bias=False), torch.randn(3, dense.shape[1])
        layer.weight = nn.Parameter(weight)
        fully_shard(layer, mesh=mesh(), reshard_after_forward=True)
        layer.load_state_dict(copy.deepcopy(layer.state_dict()))
        assert relative_error(layer(x), x @ dense.T) < 1e-5
        assert_holds(layer.weight.full_tensor(), dense)


@check()
def fsdp2_after_tensor_parallelism():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    distributed.install()
    ranks = dist.device_mesh.init_device_mesh("cpu", (2, 1), mesh_dim_names=("dp", "tp"))
    weight, dense = random_weight("q4_k")
    layer, x = nn.Linear(256, 40, bias=False), torch.randn(3, 256)
    layer.weight = nn.Parameter(weight)
    fully_shard(parallelize_module(layer, ranks["tp"], ColwiseParallel()), mesh=ranks["dp"])
    assert local_bytes(layer.weight) <= weight.nbytes / 2 + 128
    assert relative_error(layer(x), x @ dense.T) < 1e-5


@check()
def fsdp2_with_checkpointing_and_bfloat16():
    from peft import PeftModel
    from torch.distributed.fsdp import MixedPrecisionPolicy

    model = with_lora("llama", "q8_0").train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = fully_sharded(model, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    before = logits(model)
    train(model, IDS)
    assert before.dtype == torch.bfloat16
    folder = Path(sys.argv[1]) / "adapter"
    model.save_pretrained(folder, is_main_process=dist.get_rank() == 0)
    dist.barrier()
    loaded = PeftModel.from_pretrained(with_lora("llama", "q8_0").unload(), folder)
    assert relative_error(logits(model), logits(loaded)) < 0.03 < relative_error(before, logits(loaded))
    with pytest.raises(pw.PackweightError, match="full_tensor"):
        model.base_model.model.model.layers[0].mlp.up_proj.weight.to_local().dequantize()


@check()
def fsdp2_and_the_fused_step():
    from torch.distributed.fsdp import fully_shard

    path = saved_model("llama", "q4_k_m", **WIDE)
    model = fully_shard(pw.from_pretrained(path), mesh=mesh(), reshard_after_forward=True)
    with pw.precision("fast"):
        assert pw.execution_path(model).startswith("modules")
        expected, others = logits(pw.from_pretrained(path)), []
        for _ in range(3):
            assert relative_error(logits(model), expected) < 1e-5
            others += [
                torch.ones(weight.to_local().nbytes // 2) for weight in model.parameters()
            ]  # in the freed memory


@check(("llama", "q4_0"), ("mixtral", "exl2"))
def ddp_trains_lora(model_type, format):
    model = with_lora(model_type, format)
    if dist.get_rank():  # DDP gives every rank the weights of rank 0
        weight = model.base_model.model.model.layers[0].self_attn.k_proj.weight
        weight.copy_(torch.randn(weight.shape))
    train(nn.parallel.DistributedDataParallel(model), IDS.chunk(2)[dist.get_rank()])
    assert_trained_alike(model, with_lora(model_type, format))
