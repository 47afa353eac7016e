"""A projection's packed, dense and low-rank parts, in as few launches as their kinds allow."""

from itertools import accumulate, groupby, zip_longest

import torch
from torch import Tensor

from packweight.engine.decoder import Linear, Projection
from packweight.engine.gpu.kernels.dense import Term, multiply
from packweight.formats.matrix import PackedMatrix
from packweight.kernels import triton as backend

_Placed = list[tuple[Linear, int]]  # with each layer's first output


class Products:
    """Results have the model's dtype, unless another is asked for."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self._device = dtype, device
        self._orders: dict[Projection, Tensor] = {}

    def order(self, projection: Projection) -> Tensor | None:
        if projection.order and projection not in self._orders:  # a step is run before it is captured
            self._orders[projection] = torch.tensor(projection.order, dtype=torch.int32, device=self._device)
        return self._orders.get(projection)

    def __call__(
        self, projection: Projection, x: Tensor, m_sizes: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        out, order = self.unordered(projection, x, m_sizes, dtype), self.order(projection)
        return out if order is None else out.index_select(1, order)

    def unordered(
        self, projection: Projection, x: Tensor, m_sizes: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        """The layers' outputs side by side. With `m_sizes`, the weights are stacks."""
        x = x.to(self.dtype).contiguous()
        starts = [0, *accumulate(layer.outputs for layer in projection.layers)]
        out = x.new_empty(len(x), starts[-1], dtype=dtype or self.dtype)
        placed = list(zip(projection.layers, starts, strict=False))
        for is_packed, run in groupby(placed, key=lambda each: each[0].dense is None):
            (_packed if is_packed else _dense)(out, x, list(run), m_sizes)
        _low_rank(out, x, placed, m_sizes)
        return out


def _packed(out: Tensor, x: Tensor, layers: _Placed, m_sizes: Tensor | None) -> None:
    matrices: list[PackedMatrix] = []
    biases: list[Tensor | None] = []
    for layer, _ in layers:
        sizes = [matrix.shape[-2] for matrix in layer.packed]
        matrices += layer.packed
        if layer.bias is None:
            biases += [None] * len(sizes)
        else:
            bias = layer.bias.view(*layer.packed[0].shape[:-2], -1)
            biases += [each.contiguous() for each in bias.split(sizes, -1)]
    (_, start), (last, last_start) = layers[0], layers[-1]
    backend.project(out[:, start : last_start + last.outputs], x, matrices, biases, m_sizes)


def _dense(out: Tensor, x: Tensor, layers: _Placed, m_sizes: Tensor | None) -> None:
    terms = [Term.of(layer.dense, start, bias=layer.bias) for layer, start in layers if layer.dense is not None]
    dtypes = {out.dtype, x.dtype, *(term.weight.dtype for term in terms)}
    if len(x) < backend.VENDOR_TOKENS or m_sizes is not None or len(dtypes) > 1:
        multiply(out, x, terms, m_sizes)
        return
    for term in terms:
        part = torch.mm(x, term.weight.T, out=out[:, term.first_output : term.first_output + term.outputs])
        if term.biases:
            part += term.bias.flatten()


def _low_rank(out: Tensor, x: Tensor, layers: _Placed, m_sizes: Tensor | None) -> None:
    """One launch takes all the down projections. Adapters of one layer add to the same outputs, so they take turns."""
    downs: list[Term] = []
    turns, rank = [], 0
    for adapters in zip_longest(*(layer.low_rank for layer, _ in layers)):
        ups = []
        for adapter, (_, start) in zip(adapters, layers, strict=True):
            if adapter:
                downs.append(Term.of(adapter.down, rank))
                ups.append(Term.of(adapter.up, start, rank, scale=adapter.scale))
                rank += adapter.up.shape[-1]
        turns.append(ups)
    if downs:
        inner = x.new_empty(len(x), rank, dtype=torch.float32)
        multiply(inner, x, downs, m_sizes)
        for ups in turns:
            multiply(out, inner, ups, m_sizes, add=True)
