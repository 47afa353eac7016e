"""Small operations on parameters, packed or dense, that loading, saving and adapting share."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from packweight import upstream
from packweight.errors import PackweightError
from packweight.formats.planar import FLOAT_TYPES
from packweight.formats.registry import FORMATS
from packweight.tensor import PackedTensor
from packweight.tensor.parts import flatten

FLOAT_FORMATS = {dtype: name for name, dtype in FLOAT_TYPES.items()}


def pack_floats(matrix: Tensor) -> PackedTensor:
    """The same values, unrounded, in a form that kernels can multiply with in any dtype."""
    if matrix.dtype not in FLOAT_FORMATS:
        raise PackweightError(f"a weight cannot be of the type {matrix.dtype}")
    return PackedTensor([FORMATS[FLOAT_FORMATS[matrix.dtype]].encode(matrix)], matrix.shape)


def is_packed_share(tensor: Any) -> bool:
    """Whether it is a packed weight, or a rank's share of one."""
    return isinstance(upstream.local_tensor(tensor), PackedTensor)


def same_values(one: Tensor, other: Tensor) -> bool:
    if isinstance(one, PackedTensor) and isinstance(other, PackedTensor):
        (data, layouts), (other_data, other_layouts) = flatten(one.parts), flatten(other.parts)
        return layouts == other_layouts and all(map(same_values, data, other_data))
    if isinstance(one, PackedTensor) or isinstance(other, PackedTensor) or one.device != other.device:
        return False
    return one is other or one.is_meta or torch.equal(one, other)


def state_without_copies(model: Any) -> dict[str, Tensor]:
    """A transformers model's state, with each tied parameter under its source's name alone."""
    state = model.state_dict(keep_vars=True)
    copies = [copy for copy, source in model.all_tied_weights_keys.items() if state.get(copy) is state.get(source)]
    return {name: tensor for name, tensor in state.items() if name not in copies}


@contextlib.contextmanager
def standing_in(module: nn.Module, values: Mapping[str, Any]) -> Iterator[None]:
    """Hides parameters behind instance attributes, which Python finds first. The parameters are not touched."""
    vars(module).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(module)[name]
