"""The private names that packweight relies on. A failure here means that their library has changed one."""

import ast
import inspect
import re
from pathlib import Path

import diffusers
import pytest
import torch
import torch.distributed as dist
import transformers
from peft import LoraConfig, get_peft_model
from peft.tuners.lora.layer import ParamWrapper
from tiny_models import tiny_model
from torch import nn
from torch.autograd import forward_ad
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations import moe
from transformers.quantizers.base import HfQuantizer

from packweight import upstream

SOURCE = Path(upstream.__file__).parent
# A named tuple's methods, keys of stored configs, our compiled modules and the inner tensors of ours.
NOT_PRIVATE = {"_replace", "_asdict", "_fields", "_class_name", "_name_or_path", "_kernels", "_encoders", "_contents"}


def private_names(tree):
    """Those that are read as an attribute, imported, or given to getattr and its like."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name):
                names = [name]
            case ast.Call(func=ast.Name(id="getattr" | "hasattr" | "setattr"), args=[_, ast.Constant(name), *_]):
                names = [name]
            case ast.ImportFrom(module=str(module), names=aliases):
                names = [*module.split("."), *(alias.name for alias in aliases)]
            case ast.Import(names=aliases):
                names = [part for alias in aliases for part in alias.name.split(".")]
            case _:
                names = []
        yield from (name for name in names if re.match(r"_(?!_|packweight)", name))


def defined_names(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                yield node.name
            case ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                yield name


def test_no_other_file_uses_a_private_name_of_another_library():
    trees = {path: ast.parse(path.read_text("utf-8")) for path in SOURCE.rglob("*.py") if path.name != "upstream.py"}
    ours = {name for tree in trees.values() for name in defined_names(tree)} | NOT_PRIVATE
    assert not [(path.name, name) for path, tree in trees.items() for name in private_names(tree) if name not in ours]


def test_what_our_subclasses_define_is_still_looked_for():
    bases = (HfQuantizer, ParamWrapper, moe, nn.Parameter)
    source = "".join(map(inspect.getsource, bases))
    assert [name for name in upstream.OVERRIDDEN if name not in source] == []
    assert all(hasattr(diffusers.DiffusersQuantizer, name) for name in upstream.OVERRIDDEN[:3])


def test_tensors_tell_of_their_views_and_writes():
    base = torch.zeros(4)
    view, writes = base[1:], upstream.write_count(base)
    assert upstream.is_view(view) and upstream.view_base(view) is base and upstream.is_alias_of(view, base)
    view.add_(1)
    assert upstream.write_count(base) == writes + 1
    assert upstream.schema(upstream.TO_COPY).name == "aten::_to_copy"


@pytest.mark.parametrize("name", [*upstream.COPYING_OPERATORS, *upstream.ALIASING_OPERATORS, "broadcast_", "scatter_"])
def test_operators_keep_their_names(name):
    assert any(hasattr(space, name) for space in (torch.ops.aten, torch.ops.c10d, torch.ops._c10d_functional))


def test_observers_of_an_operation_are_seen():
    assert not (upstream.is_any_autocast_enabled() or upstream.dispatch_mode_count() or upstream.is_in_forward_ad())
    with torch.autocast("cpu"):
        assert upstream.is_any_autocast_enabled()
        with upstream.without_autocast():
            assert not upstream.is_any_autocast_enabled()
    with TorchDispatchMode():
        assert upstream.dispatch_mode_count() == 1
    with forward_ad.dual_level():
        assert upstream.is_in_forward_ad()
    seen, x = [], torch.ones(2, requires_grad=True)
    torch.vmap(lambda row: seen.append(upstream.are_transforms_active()) or row)(x)
    x.register_hook(lambda _: seen.append(upstream.is_in_backward()))
    x.sum().backward()
    assert seen == [True, True] and not upstream.is_in_backward()


def test_a_modules_tables():
    module = nn.Sequential(nn.Linear(1, 1, bias=False))
    module.register_buffer("scratch", torch.zeros(1), persistent=False)
    assert list(upstream.children_of(module)) == ["0"] and list(upstream.parameters_of(module[0])) == ["weight", "bias"]
    assert set(upstream.buffers_of(module)) == upstream.unsaved_buffers(module) == {"scratch"}
    with module.register_forward_hook(print), module.register_forward_pre_hook(print):
        assert sum(map(len, upstream.forward_hook_tables([module]))) == 2
    assert upstream.REPLICATE in inspect.getsource(nn.parallel.replicate)
    assert upstream.uncompiled(torch.compile(module, backend="eager")) is module and not upstream.is_compiled(module)
    module.compile(backend="eager")
    assert upstream.is_compiled(module)


def test_fsdp2_cuts_parameters_as_the_stand_in_expects():
    sharded = upstream.fsdp_param_class()
    source = inspect.getsource(sharded)
    assert list(inspect.signature(sharded.__init__).parameters)[:2] == ["self", "param"]
    assert "_chunk_with_empty(param_data" in source and "param_data.new_zeros(" in source
    assert "torch.chunk(" in inspect.getsource(inspect.getmodule(sharded)._chunk_with_empty)


def test_ddp_knows_its_group_before_it_takes_its_module_and_sends_afterwards():
    source = inspect.getsource(nn.parallel.DistributedDataParallel.__init__)
    takes = source.index("self.module = module")
    assert source.rindex("self.process_group = ") < takes < source.index("_sync_module_states(")
    assert source.rindex("self.parameters_to_ignore = ") < takes


def test_the_distributed_helpers_keep_their_names():
    assert "_local_tensor" in DTensor.__slots__ and hasattr(torch.ops._c10d_functional, "all_gather_into_tensor")
    assert callable(dist.distributed_c10d._resolve_process_group)
    assert callable(dist.ProcessGroup.unbox) and callable(dist.Work.boxed)


# An attribute that a model lacks counts as empty, so a new name for it would otherwise pass unnoticed.
@pytest.mark.parametrize("name", re.findall(r'= _declared\("(\w+)"\)', inspect.getsource(upstream)))
def test_what_a_model_declares_keeps_its_name(name):
    homes = (*transformers.PreTrainedModel.__mro__[:-2], transformers.GenerationMixin, ParamWrapper)
    assert any(
        name in inspect.getsource(home) for home in homes if home.__module__.startswith(("transformers", "peft"))
    )


def test_diffusers_keeps_modules_in_float32_under_the_same_name():
    assert upstream.kept_in_float32(diffusers.WanTransformer3DModel)


def test_transformers_builds_and_generates_through_the_same_methods():
    assert [name for name in upstream.LOOP_METHODS if not hasattr(transformers.GenerationMixin, name)] == []
    assert "_pad_token_tensor" in inspect.getsource(transformers.GenerationMixin)
    model = tiny_model("mixtral")
    model = upstream.from_config(type(model), model.config, attn_implementation="eager")
    assert upstream.attention_implementation(model.config) == "eager"
    upstream.init_weights(model, layer := nn.Linear(4, 4))
    assert not layer.bias.any()
    assert upstream.apply_gate(model.model.layers[0].mlp.experts, torch.ones(1, 4)).shape == (1, 2)
    source = inspect.getsource(moe)
    assert ("has_post_expert_norm" in source) == ("_apply_post_expert_norm" in source)


def test_peft_finds_an_embeddings_scale():
    model = get_peft_model(tiny_model("gemma"), LoraConfig(target_modules=["q_proj"], trainable_token_indices=[1]))
    layer = model.get_input_embeddings().token_adapter
    assert upstream.embedding_scale(layer) == pytest.approx(model.config.hidden_size**0.5)
