"""The private names of torch.distributed that packweight relies on. A failure here means that torch has changed one."""

import inspect

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor


def test_fsdp2_cuts_parameters_as_the_stand_in_expects():
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam, _chunk_with_empty

    source = inspect.getsource(FSDPParam)
    assert list(inspect.signature(FSDPParam.__init__).parameters)[:2] == ["self", "param"]
    assert "_chunk_with_empty(param_data" in source and "param_data.new_zeros(" in source
    assert "torch.chunk(" in inspect.getsource(_chunk_with_empty)


def test_ddp_knows_its_group_before_it_takes_its_module_and_sends_afterwards():
    source = inspect.getsource(nn.parallel.DistributedDataParallel.__init__)
    takes = source.index("self.module = module")
    assert source.rindex("self.process_group = ") < takes < source.index("_sync_module_states(")
    assert source.rindex("self.parameters_to_ignore = ") < takes


@pytest.mark.parametrize(
    "name",
    [
        "c10d::broadcast_",
        "c10d::scatter_",
        "_c10d_functional::all_gather_into_tensor",
        "_c10d_functional::wait_tensor",
    ],
)
def test_the_collective_operators_keep_their_names(name):
    namespace, operator = name.split("::")
    assert hasattr(getattr(torch.ops, namespace), operator)


def test_the_helpers_keep_their_names():
    assert "_local_tensor" in DTensor.__slots__
    assert callable(dist.distributed_c10d._resolve_process_group)
    assert callable(dist.ProcessGroup.unbox) and callable(dist.Work.boxed)
