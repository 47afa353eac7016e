"""The operations that layers perform with a weight: products, embeddings and convolutions."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from packweight import kernels, upstream
from packweight.errors import PackweightError
from packweight.tensor import compute, low_rank, operators
from packweight.tensor.packed import PackedTensor, decode, is_packed
from packweight.tensor.parts import flatten
from packweight.tensor.table import function, operator

aten = torch.ops.aten


def _multiply(x: Tensor, weight: PackedTensor, bias: Tensor | None, m_sizes: Tensor | None, transposed: bool) -> Tensor:
    """Calls the kernel directly unless autograd or a tracer has to see the product: the operator costs far more."""
    if upstream.are_transforms_active() or upstream.is_in_forward_ad():  # a tangent would be dropped unnoticed
        raise PackweightError(
            "torch.func transforms and forward-mode gradients do not pass through a packed weight; "
            "use torch.autograd.grad, or call packweight.dequantize_model first"
        )
    if upstream.is_any_autocast_enabled() and not x.is_meta and torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    recorded = (x.requires_grad or (bias is not None and bias.requires_grad)) and torch.is_grad_enabled()
    if recorded or type(x) is not Tensor or upstream.dispatch_mode_count() or upstream.is_tracing():
        return operators.linear(x, weight, bias, m_sizes, transposed, False)
    held = weight._contents
    if held.matrix is not None and m_sizes is None:
        return kernels.linear(x, held.matrix, bias, transposed != held.transposed)
    return compute.product(x, held.parts, held.shape, bias, m_sizes, transposed != held.transposed)


@operator(operators.linear)
def multiply_bytes(
    x: Tensor, weight: PackedTensor, bias: Tensor | None, m_sizes: Tensor | None, transposed: bool, exact: bool
) -> Tensor:
    held = weight._contents
    return operators.product(x, *flatten(held.parts), held.shape, bias, m_sizes, transposed != held.transposed, exact)


@function(F.linear, aten.linear.default)
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if type(weight) is not PackedTensor or type(input) is PackedTensor:
        return NotImplemented
    return _multiply(input, weight, bias.dequantize() if type(bias) is PackedTensor else bias, None, False)


@function(torch.matmul, Tensor.matmul, Tensor.__matmul__)
def matmul(input: Tensor, other: Tensor, out: Tensor | None = None) -> Any:
    if is_packed(input) == is_packed(other) or out is not None:
        return NotImplemented
    if isinstance(other, PackedTensor):
        return _multiply(input, other, None, None, True) if other.dim() == 2 else NotImplemented
    if isinstance(input, PackedTensor) and input.dim() == 2 < other.dim():  # torch would expand the weight to the batch
        return _multiply(other.mT, input, None, None, False).mT.contiguous()
    return NotImplemented


@function(torch.addmm, Tensor.addmm)
def matmul_with_bias(input: Tensor, mat1: Tensor, mat2: Tensor, **options: Any) -> Any:
    """transformers' Conv1D."""
    if options or not isinstance(mat2, PackedTensor) or is_packed(input) or is_packed(mat1):
        return NotImplemented
    return _multiply(mat1, mat2, input, None, True) if input.shape == mat2.shape[1:] else NotImplemented


@function(F.multi_head_attention_forward)
def attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Any:
    """Its projections bypass `linear` above, and torch broadcasts the weight over an input that is not contiguous."""
    contiguous = {id(x): x.contiguous() for x in (query, key, value)}  # it compares the three by identity
    query, key, value = (contiguous[id(x)] for x in (query, key, value))
    with upstream.without_subclass_functions():
        return F.multi_head_attention_forward(query, key, value, *args, **options)


@operator(aten.mm.default, aten.mv.default)
def mm(left: Tensor, right: Tensor) -> Any:
    if isinstance(right, PackedTensor):
        return (
            NotImplemented
            if is_packed(left) or right.dim() != 2
            else multiply_bytes(left, right, None, None, True, False)
        )
    assert isinstance(left, PackedTensor)
    return multiply_bytes(right.t(), left, None, None, False, False).t().contiguous()


@operator(aten.addmm.default)
def addmm(bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    if is_packed(bias) or is_packed(left) == is_packed(right):
        return NotImplemented
    y = mm(left, right) if alpha == 1 else mm(left, right) * alpha
    return y if beta == 0 else y.add(bias.to(y.dtype), alpha=beta)


@operator(aten.mm.out)
def mm_into(left: Tensor, right: Tensor, *, out: Tensor) -> Any:
    """TRL's loss multiplies with some rows of the head at a time, in this way and the next two."""
    result = NotImplemented if is_packed(out) else mm(left, right)
    return result if result is NotImplemented else out.resize_(result.shape).copy_(result)


@operator(aten.addmm_.default)
def addmm_(sums: Tensor, left: Tensor, right: Tensor, **factors: float) -> Any:
    result = addmm(sums, left, right, **factors)
    return result if result is NotImplemented else sums.copy_(result)


@operator(aten.addmm.dtype_out)
def addmm_into(
    bias: Tensor, left: Tensor, right: Tensor, dtype: torch.dtype, *, beta: float = 1, alpha: float = 1, out: Tensor
) -> Any:
    if is_packed(bias) or is_packed(out) or is_packed(left) == is_packed(right):
        return NotImplemented
    y = mm(left, right).to(dtype).mul_(alpha)
    return out.resize_(y.shape).copy_(y if beta == 0 else y.add_(bias, alpha=beta))


@operator(aten.bmm.default)
def bmm(x: Tensor, weight: Tensor) -> Any:
    if is_packed(x) or not isinstance(weight, PackedTensor) or len(x) != len(weight):
        return NotImplemented
    m_sizes = torch.full((len(x),), x.shape[1], device=x.device)
    return multiply_bytes(x.flatten(0, 1), weight, None, m_sizes, True, False).unflatten(0, x.shape[:2])


@function(torch.baddbmm, Tensor.baddbmm)
def add_low_rank(input: Tensor, batch1: Tensor, batch2: Tensor, **options: Any) -> Any:
    """peft's LoRA on a stack of experts."""
    lazy = low_rank.add_product(input, batch1, batch2, **options)
    return NotImplemented if lazy is None else lazy


def grouped_linear(x: Tensor, weight: Tensor, m_sizes: Tensor) -> Tensor:
    """`x @ weight[expert].T` for each expert's `m_sizes[expert]` consecutive rows of x, in the dtype of x.

    Args:
        x: [rows, in], sorted by expert.
        weight: [experts, out, in], packed or dense.
        m_sizes: The number of rows for each expert. An expert with none is not read.

    Example:
        >>> experts = pw.quantize(torch.randn(2, 64, 256), "q4_k")
        >>> y = pw.grouped_linear(torch.randn(5, 256), experts, torch.tensor([2, 3]))
    """
    if isinstance(weight, low_rank.LowRankSum):
        return weight.grouped_linear(x, m_sizes)
    m_sizes = torch.as_tensor(m_sizes)
    if x.dim() != 2 or weight.dim() != 3 or m_sizes.shape != weight.shape[:1] or x.shape[1] != weight.shape[2]:
        raise PackweightError(
            "grouped_linear takes x [rows, in], a weight [experts, out, in] and m_sizes [experts], "
            f"not {list(x.shape)}, {list(weight.shape)} and {list(m_sizes.shape)}"
        )
    if m_sizes.is_floating_point():
        raise PackweightError(f"m_sizes must be int32 or int64, not {m_sizes.dtype}")
    if isinstance(weight, PackedTensor):
        if torch.compiler.is_compiling():
            return operators.linear(x, weight, None, m_sizes, False, False)
        return _multiply(x, weight, None, m_sizes, False).to(x.dtype)
    kernels.check_counts(m_sizes.tolist(), len(x))
    return low_rank.dense_grouped_linear(x, weight.to(x.dtype), m_sizes).to(x.dtype)


@function(F.embedding)
def embedding(
    input: Tensor,
    weight: PackedTensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """`max_norm` limits the rows that are returned and leaves the table alone. Other options concern its gradient."""
    held = weight._contents
    traced = type(input) is not Tensor or upstream.dispatch_mode_count() or upstream.is_tracing()
    if traced or held.transposed or len(held.shape) != 2:
        rows = aten.embedding.default(weight, input)
    else:
        rows = compute.gather(input, held.parts, held.shape, weight.dtype)
    return rows if max_norm is None else rows.reshape(-1, rows.shape[-1]).renorm(norm_type, 0, max_norm).view_as(rows)


@operator(aten.embedding.default)
def gather_rows(weight: PackedTensor, ids: Tensor, *gradient_options: Any) -> Any:
    if weight.transposed or weight.dim() != 2:
        return NotImplemented
    return operators.gather(ids, *flatten(weight.parts), weight.shape, weight.dtype)


def _on_an_alias(original: Any) -> None:
    """torch's own derivatives save their weight, and Module.to refuses to swap a parameter that a graph holds."""

    @function(original)
    def call(*args: Any, **options: Any) -> Any:
        with upstream.without_subclass_functions():
            return original(*(arg.detach() if is_packed(arg) else arg for arg in args), **options)


for _name in ("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "mm", "bmm"):
    _on_an_alias(getattr(torch, _name))


@operator(aten.convolution.default)
def convolution(x: Tensor, weight: Tensor, *options: Any) -> Any:
    """Every convolution and transposed convolution. Autograd, above this, has saved the packed weight."""
    if not isinstance(weight, PackedTensor):
        return NotImplemented
    return aten.convolution.default(x, decode(weight, x.dtype), *options)


@operator(aten.convolution_backward.default)
def convolution_backward(grad: Tensor, x: Tensor, weight: Tensor, *options: Any) -> Any:
    if not isinstance(weight, PackedTensor):
        return NotImplemented
    return aten.convolution_backward.default(grad, x, decode(weight, x.dtype), *options)
