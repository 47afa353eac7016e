"""A packed weight plus low-rank updates, which is multiplied with but never added up."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from packweight import upstream
from packweight.tensor.packed import PackedTensor


class Update(NamedTuple):
    """`scale * left @ right`, for one matrix or for each of a stack."""

    left: Tensor  # [..., out, rank]
    right: Tensor  # [..., rank, in]
    scale: float

    def transposed(self) -> "Update":
        return Update(self.right.mT, self.left.mT, self.scale)


def expert_update(layer: Any, a: Tensor, b: Tensor, scale: float) -> Update:
    """The update that the factors of one of peft's adapters on a stack of experts stand for."""
    # The rows of A go expert by expert, but the columns of B go rank by rank.
    experts = layer.num_experts
    update = Update(b.unflatten(1, (-1, experts)).permute(2, 0, 1), a.unflatten(0, (experts, -1)), scale)
    return update if upstream.has_swapped_features(layer) else update.transposed()


class LowRankSum(Tensor):
    """What stands in for a packed parameter during the forward pass of an adapter that targets the parameter itself.

    Products and transposes keep the terms apart. Any other operation sees the dense sum, with its gradients.
    """

    packed: Tensor
    updates: tuple[Update, ...]

    def __new__(cls, weight: Tensor, updates: Sequence[Update]) -> "LowRankSum":
        tensor = upstream.make_wrapper_subclass(cls, weight.shape, dtype=weight.dtype, device=weight.device)
        tensor.packed = weight.packed if isinstance(weight, LowRankSum) else weight
        tensor.updates = (*(weight.updates if isinstance(weight, LowRankSum) else ()), *updates)
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LowRankSum({self.packed!r}, ranks={[update.left.shape[-1] for update in self.updates]})"

    def grouped_linear(self, x: Tensor, m_sizes: Tensor) -> Tensor:
        from packweight.tensor import grouped_linear

        y = grouped_linear(x, self.packed, m_sizes)
        product = _looped_product if x.is_cpu and not torch.compiler.is_compiling() else _masked_product
        for left, right, scale in self.updates:
            y = y.add(product(x.to(right.dtype), left, right, m_sizes), alpha=scale).to(y.dtype)
        return y

    def _linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        y = F.linear(x, self.packed, bias)
        for left, right, scale in self.updates:
            y = y.add(F.linear(F.linear(x.to(right.dtype), right), left), alpha=scale).to(y.dtype)
        return y

    def _transposed(self) -> "LowRankSum":
        return LowRankSum(self.packed.transpose(-1, -2), [update.transposed() for update in self.updates])

    def _dense(self) -> Tensor:
        dense = self.packed.dequantize()
        for left, right, scale in self.updates:
            dense = dense.add(left @ right, alpha=scale).to(self.dtype)
        return dense

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with upstream.without_subclass_functions():
                return func(*args, **kwargs)
        if _swaps_last_dimensions(func, args):
            return args[0]._transposed()
        if func is torch.baddbmm and isinstance(args[0], cls) and (lazy := add_product(*args, **kwargs)) is not None:
            return lazy
        if len(args) > 1 and isinstance(args[1], cls) and not isinstance(args[0], cls) and args[1].dim() == 2:
            if func is F.linear:
                return args[1]._linear(args[0], *args[2:], **kwargs)
            if func in _PRODUCTS and not kwargs:
                return args[1]._transposed()._linear(args[0])
        warnings.warn(
            f"{getattr(func, '__name__', func)} makes a dense copy of a packed weight that has an adapter; "
            "F.linear and pw.grouped_linear do not",
            stacklevel=2,
        )
        args, kwargs = upstream.tree_map_only(cls, cls._dense, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return NotImplemented  # below autograd, the updates would lose their gradients


_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in ("device", "dtype", "is_cpu", "is_cuda", "ndim", "shape")),
    *(Tensor.dim, Tensor.is_floating_point, Tensor.numel, Tensor.size, Tensor.__len__),
}


def _swaps_last_dimensions(func: Any, args: Any) -> bool:
    if func in (Tensor.transpose, torch.transpose) and len(args) == 3:
        rank = args[0].dim()
        return {args[1] % rank, args[2] % rank} == {rank - 2, rank - 1}
    if func in (Tensor.t, torch.t, Tensor.T.__get__):  # type: ignore[attr-defined]
        return args[0].dim() == 2
    return func == Tensor.mT.__get__  # type: ignore[attr-defined]


def has_packed_bytes(weight: Tensor) -> bool:
    """With or without updates."""
    return isinstance(weight, PackedTensor | LowRankSum)


def add_product(
    weight: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1, out: None = None
) -> LowRankSum | None:
    """`torch.baddbmm` on a packed stack, or None where it is more than a low-rank update."""
    fits = has_packed_bytes(weight) and weight.shape == (*batch1.shape[:2], batch2.shape[-1])
    if beta != 1 or out is not None or not fits:
        return None
    return LowRankSum(weight, [Update(batch1, batch2, alpha)])


def dense_grouped_linear(x: Tensor, stack: Tensor, m_sizes: Tensor) -> Tensor:
    groups = zip(x.split(m_sizes.tolist()), stack.unbind(), strict=True)
    return torch.cat([F.linear(rows, matrix) for rows, matrix in groups if len(rows) or not len(x)])


def _looped_product(x: Tensor, left: Tensor, right: Tensor, m_sizes: Tensor) -> Tensor:
    return dense_grouped_linear(dense_grouped_linear(x, right, m_sizes), left.contiguous(), m_sizes)


def _masked_product(x: Tensor, left: Tensor, right: Tensor, m_sizes: Tensor) -> Tensor:
    """Two large products, for all experts at once. The extra arithmetic spares reading the counts on the host."""
    experts, rank = right.shape[:2]
    m_sizes = m_sizes.to(x.device)
    ends, row = m_sizes.cumsum(0), torch.arange(len(x), device=x.device).unsqueeze(1)
    foreign = (row < ends - m_sizes) | (row >= ends)
    hidden = F.linear(x, right.flatten(0, 1)).unflatten(1, (experts, rank)).masked_fill(foreign.unsqueeze(-1), 0)
    return hidden.flatten(1) @ left.mT.flatten(0, 1)
