"""The checks that need two processes. test_two_ranks.py starts this file once with torchrun, and reads the results."""

import contextlib
import copy
import gc
import io
import json
import sys
import warnings
import weakref
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import FAST_TOLERANCE, relative_error
from tensor_support import assert_holds, random_weight
from tiny_models import IDS, logits, tiny_model
from torch import nn

import packweight as pw
from packweight.formats.synthetic import KINDS

CHECKS = {}
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128, "num_attention_heads": 4}


def check(*cases):
    def register(function):
        for case in cases or [()]:
            case = case if isinstance(case, tuple) else (case,)
            CHECKS["-".join([function.__name__, *map(str, case)])] = partial(function, *case)
        return function

    return register


def mesh():
    return dist.device_mesh.init_device_mesh("cpu", (2,))


def local_bytes(weight):
    return weight.to_local().nbytes


def saved(name, make):
    """The path of a model that rank 0 makes and saves."""
    path = Path(sys.argv[1]) / name
    if dist.get_rank() == 0 and not path.exists():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            pw.save(make(), path, extended=True)
    dist.barrier()
    return path


def saved_model(model_type, format, options=None, **sizes):
    name = "-".join([model_type, format, *map(str, sizes.values())]) + ".gguf" * format.startswith("q")
    return saved(name, lambda: pw.quantize_model(tiny_model(model_type, **sizes), format, **options or {}))


def packed_layer(kind, outputs, inputs):
    layer = nn.Linear(inputs, outputs)
    layer.weight = nn.Parameter(random_weight(kind, (outputs, inputs))[0])
    return layer


@check(*((kind, 0) for kind in [*KINDS, "q4_k+exl2"]), ("q4_k", None), ("exl2", None))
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
def impossible_splits():
    from peft import LoraConfig, get_peft_model

    blocks = saved_model("llama", "q4_k_m", **WIDE | {"intermediate_size": 768})
    heads = saved_model("llama", "q8_0", num_key_value_heads=1)
    for path, reason in ((blocks, r"down_proj.*inside a q\d_k block of 256"), (heads, "1 attention heads")):
        with pytest.raises(pw.PackweightError, match=f'{reason}.*tp_plan="outputs"'):
            pw.from_pretrained(path, tp_plan="auto")
        _, split = assert_split_like_whole(path, "outputs")
    with pytest.raises(pw.PackweightError, match="takes no adapter"):
        get_peft_model(split, LoraConfig(target_modules=["q_proj"]))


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


def command(*arguments):
    """The exit status and the messages of a command."""
    from packweight.cli import main

    with contextlib.redirect_stderr(io.StringIO()) as messages, pytest.raises(SystemExit) as ending:
        main(list(map(str, arguments)))
    dist.barrier()
    return ending.value.code, messages.getvalue()


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir()} if path.is_dir() else path.read_bytes()


@check(*(("llama", format) for format in ("q4_k_m", "nf4", "higgs4", "exl2", "bf16")), ("mixtral", "nf4"), ("", "int4"))
def quantize_writes_the_same_bytes(model_type, format):
    from packweight.quantizer import ranks
    from packweight.quantizer.convert import quantize_checkpoint

    def make():
        return tiny_model(model_type, **WIDE) if model_type else {f"{i}.weight": torch.randn(64, 64) for i in range(30)}

    source, suffix = saved(f"dense-{model_type}", make), ".gguf" * format.startswith("q")
    shared, alone = (source.with_name(f"{name}-{model_type}-{format}{suffix}") for name in ("shared", "alone"))
    with mock.patch.object(ranks._Team, "send", autospec=True, side_effect=ranks._Team.send) as send:
        assert command("quantize", source, shared, "--format", format)[0] == 0
    if dist.get_rank():
        assert send.call_count >= (2 if format != "bf16" else 0)
    else:
        assert contents(shared) == contents(quantize_checkpoint(source, alone, format))


@check()
def quantize_fails_with_one_message():
    # The first rank fails while the second has more to send, and then the second fails in a tensor of its own.
    for odd in (0, 1):
        state = {f"{i:02}.weight": torch.randn(64, 65 if i == odd else 64) for i in range(40)}
        source = saved(f"odd-{odd}", state.copy)
        status, messages = command("quantize", source, source.with_name("refused"), "--format", "int4")
        assert (status, messages) == (0, "") if dist.get_rank() else status == 1 and f"'0{odd}.weight'" in messages
    source = saved("dense-llama", lambda: tiny_model("llama", **WIDE))
    status, messages = command("quantize", source, source.with_name("refused"), "--format", "exl2", "--bits", 4)
    assert (status, messages) == (0, "") if dist.get_rank() else status == 1 and "torchrun cannot share" in messages
    assert not list(source.parent.glob("*refused*"))


def main(folder, *words):
    """Runs the checks whose names have one of `words`, or all. A failure ends it: the ranks may be out of step."""
    dist.init_process_group("gloo", timeout=timedelta(minutes=10))
    warnings.filterwarnings("error", message=".*dense copy.*")
    passed = []
    for name, run in CHECKS.items():
        if any(word in name for word in words or [""]):
            torch.manual_seed(0)
            try:
                with pw.precision("exact"):
                    run()
            except BaseException as error:
                error.add_note(f"in the check {name}")
                raise
            passed.append(name)
    (Path(folder) / f"rank{dist.get_rank()}.json").write_text(json.dumps(passed))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
