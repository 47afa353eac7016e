"""The registered operators, through which autograd, torch.compile and torch.export see the kernels.

`linear` takes the PackedTensor itself and has the derivative. The others, which compiled graphs call, take its bytes.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from packweight.kernels.precision import is_exact, precision
from packweight.tensor import compute
from packweight.tensor.parts import unflatten

_WEIGHT = "Tensor[] data, str layouts, SymInt[] shape"
_library = torch.library.Library("packweight", "DEF")
# `exact` forces that mode. Otherwise an operator follows the mode in which it runs, not the one in which it was traced.
_library.define("linear(Tensor x, Tensor weight, Tensor? bias, Tensor? m_sizes, bool transposed, bool exact) -> Tensor")
_library.define(f"product(Tensor x, {_WEIGHT}, Tensor? bias, Tensor? m_sizes, bool transposed, bool exact) -> Tensor")
_library.define(f"dequantize({_WEIGHT}, ScalarType dtype) -> Tensor")
_library.define(f"gather(Tensor ids, {_WEIGHT}, ScalarType dtype) -> Tensor")

linear = torch.ops.packweight.linear.default
product = torch.ops.packweight.product.default
dequantize = torch.ops.packweight.dequantize.default
gather = torch.ops.packweight.gather.default


def _product(
    x: Tensor,
    data: list[Tensor],
    layouts: str,
    shape: Sequence[int],
    bias: Tensor | None,
    m_sizes: Tensor | None,
    transposed: bool,
    exact: bool,
) -> Tensor:
    with precision("exact") if exact else nullcontext():
        # Detached because autograd forbids in-place changes to an operator's result that is a view.
        return compute.product(x, unflatten(data, layouts), shape, bias, m_sizes, transposed).detach()


def _empty_product(x: Tensor, data: Any, layouts: str, shape: Sequence[int], *options: Any) -> Tensor:
    _, _, transposed, _ = options
    return x.new_empty(*x.shape[:-1], shape[-1 if transposed else -2])


def _dequantize(data: list[Tensor], layouts: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return compute.dequantize(unflatten(data, layouts), shape, dtype)


def _empty_weight(data: list[Tensor], layouts: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return data[0].new_empty(shape, dtype=dtype)


def _gather(ids: Tensor, data: list[Tensor], layouts: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return compute.gather(ids, unflatten(data, layouts), shape, dtype)


def _empty_rows(ids: Tensor, data: Any, layouts: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return ids.new_empty((*ids.shape, shape[-1]), dtype=dtype)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, weight, _, m_sizes, ctx.transposed, exact = inputs
    ctx.exact = exact or is_exact()  # backward may run on another thread, or after the block has ended
    # The same bytes in another wrapper: Module.to swaps packed parameters, and refuses those that a graph holds.
    ctx.save_for_backward(weight.with_parts(weight.parts), m_sizes)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    weight, m_sizes = ctx.saved_tensors
    needs_x, _, needs_bias = ctx.needs_input_grad[:3]
    grad_x = linear(grad, weight, None, m_sizes, not ctx.transposed, ctx.exact) if needs_x else None
    grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0) if needs_bias else None
    return grad_x, None, grad_bias, None, None, None


for _operator, _real, _fake in (
    (product, _product, _empty_product),
    (dequantize, _dequantize, _empty_weight),
    (gather, _gather, _empty_rows),
):
    _library.impl(_operator, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(_operator, _fake, lib=_library)
torch.library.register_autograd(linear, _backward, setup_context=_save_for_backward, lib=_library)
