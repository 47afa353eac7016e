"""A layer of experts for models that keep each projection of all their experts in one weight."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from packweight.checkpoints.folder.bnb import Bitsandbytes
from packweight.checkpoints.folder.files import held_in_memory
from packweight.errors import PackweightError
from packweight.formats.host import on_cpu
from packweight.tensor import PackedTensor, grouped_linear
from packweight.tensor.parts import arrange


class GroupedLinear(nn.Module):
    """One weight [experts, out, in], called with `(x, m_sizes)` as `grouped_linear` is.

    `load_state_dict` takes a dense weight, a packed one, or bitsandbytes' 4-bit tensors. `state_dict` gives an `nf4`
    or `fp4` weight as those tensors.

    Args:
        in_features: The inputs of each expert.
        out_features: Its outputs.
        num_experts: How many there are.
        device: With "meta", no dense weight is made before a checkpoint is loaded.
        dtype: The weight's type.

    Example:
        >>> experts = pw.quantize_model(pw.GroupedLinear(256, 64, num_experts=2), "nf4")
        >>> y = experts(torch.randn(5, 256), torch.tensor([2, 3]))
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        num_experts: int,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        shape = num_experts, out_features, in_features
        if not all(isinstance(size, int) and size > 0 for size in shape):
            raise PackweightError(f"the experts, outputs and inputs are positive integers, not {shape}")
        self.num_experts, self.out_features, self.in_features = shape
        bound = 1 / math.sqrt(in_features)  # as in nn.Linear
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype).uniform_(-bound, bound))
        self.register_load_state_dict_pre_hook(_take_packed)
        self.register_state_dict_post_hook(_give_four_bit_tensors)

    def forward(self, x: Tensor, m_sizes: Tensor) -> Tensor:
        return grouped_linear(x, self.weight, m_sizes)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, num_experts={self.num_experts}"


def _take_packed(module: GroupedLinear, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """torch copies into the parameter that is there, and a dense one cannot become packed."""
    name, old = f"{prefix}weight", module.weight
    _join_four_bit_tensors(state, name)
    new: Any = state.get(name)
    if isinstance(new, PackedTensor) and new.shape == old.shape:  # torch reports any other shape
        new = new.to(new.device if old.is_meta else old.device, old.dtype)
        state[name] = module.weight = nn.Parameter(new.tiled(), requires_grad=False)
    elif old.is_meta and isinstance(new, Tensor) and new.shape == old.shape:  # a copy into "meta" would do nothing
        module.weight = nn.Parameter(torch.empty(old.shape, dtype=old.dtype, device=new.device), old.requires_grad)


@on_cpu()
def _join_four_bit_tensors(state: dict[str, Any], name: str) -> None:
    scheme = Bitsandbytes({})
    keys = [key for key in state if key.startswith(f"{name}.")]
    if not keys:
        return
    stored = {key: held_in_memory(key, state[key]) for key in (name, *keys) if key in state}
    layer = next(filter(None, (scheme.claim(key, stored) for key in keys)), None)
    if layer is None:
        raise PackweightError(f"{name} has {keys[0]} beside it, but no quant_state; the state dict is incomplete")
    try:
        scheme.describe(layer)
        weight = scheme.read(layer)
    except PackweightError as error:
        raise PackweightError(f"{name}: {error}") from error
    for field in layer.fields.values():
        del state[field.key]
    state[name] = weight


@on_cpu()
def _give_four_bit_tensors(module: GroupedLinear, state: dict[str, Any], prefix: str, _: Any) -> None:
    name = f"{prefix}weight"
    weight = state[name]
    # With keep_vars, the caller wants the parameter itself.
    if isinstance(weight, PackedTensor) and weight is not module.weight and weight.format in Bitsandbytes.formats:
        held: Any = weight.cpu()
        state.update(Bitsandbytes({}).write(name, held.with_parts([arrange(part, tiled=False) for part in held.parts])))
