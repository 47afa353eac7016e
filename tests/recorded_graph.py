"""A stand-in for a CUDA graph, on CPU tensors and Triton's interpreter.

As in the real one, capturing runs no kernel, and a replay repeats the same launches on the same memory without any of
the Python that led to them. So a step that depends on anything but its inputs' values gives wrong results.
"""

import functools

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_ALLOCATIONS = (aten.empty, aten.new_empty, aten.empty_like, aten.empty_strided, aten._unsafe_view)
_WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _NoHostReads(TorchFunctionMode):
    """These are not operators for a CPU tensor."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        assert function.__name__ not in ("tolist", "numpy", "cpu", "tensor", "frombuffer"), function
        return function(*arguments, **options or {})


class RecordedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches, self.replays = [], 0  # names and calls

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        assert not _WAITS & set(operator.tags), f"{operator} waits for the device"
        call = functools.partial(operator, *arguments, **options or {})
        result = call()

        def repeat():
            for target, values in zip(tree_leaves(result), tree_leaves(call()), strict=True):
                target.copy_(values)

        if not operator.is_view and operator.overloadpacket not in _ALLOCATIONS:
            self.launches.append((str(operator), repeat))
        return result

    def record(self, name, call):
        def later(*arguments, **options):
            self.launches.append((name(*arguments), functools.partial(call, *arguments, **options)))

        return later

    def capture(self, work, opaque=()):
        """`opaque` are owners and names of functions that count as one launch."""
        from triton.runtime.interpreter import InterpretedFunction

        with pytest.MonkeyPatch.context() as patch, self, _NoHostReads():
            run = self.record(lambda kernel, *_: kernel.fn.__name__, InterpretedFunction.run)
            patch.setattr(InterpretedFunction, "run", run)
            for owner, name in opaque:
                patch.setattr(owner, name, self.record(lambda *_, name=name: name, getattr(owner, name)))
            return work()

    def replay(self):
        self.replays += 1
        for _, call in self.launches:
            call()

    def pool(self):
        return None
