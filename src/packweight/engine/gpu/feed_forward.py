"""The half of a layer that works on each token alone: one gated network, a mixture of experts, or both."""

import torch
from torch import Tensor

from packweight.engine.decoder import Experts, FeedForward, Layer
from packweight.engine.gpu.kernels.activations import gate
from packweight.engine.gpu.kernels.norms import normalise
from packweight.engine.gpu.kernels.routing import combine, route, sort_pairs
from packweight.engine.gpu.products import Products


def feed_forward(project: Products, layer: Layer, x: Tensor, residual: Tensor) -> Tensor:
    if layer.experts:
        return _mixture(project, layer.experts, layer.mlp, x, residual)
    assert layer.mlp
    return _network(project, layer.mlp, x)


def _network(project: Products, network: FeedForward, x: Tensor, m_sizes: Tensor | None = None) -> Tensor:
    gates, ups = project(network.gate_up, x, m_sizes).chunk(2, 1)
    if network.cutoff is not None:
        deviation, mean = torch.std_mean(gates.float(), 1, correction=0, keepdim=True)
        gates = (gates - mean.add_(deviation, alpha=network.cutoff)).relu_()
    return project(network.down, gate(ups.new_empty(ups.shape), gates, ups, network.gating), m_sizes)


def _mixture(project: Products, experts: Experts, mlp: FeedForward | None, x: Tensor, residual: Tensor) -> Tensor:
    router, shared = experts.router, _network(project, mlp, x) if mlp else None
    shares = project(experts.shared_gate, x, dtype=torch.float32) if experts.shared_gate else None
    routed = normalise(torch.empty_like(x), residual, router.norm) if router.norm else x
    logits = project(router.logits, routed, dtype=torch.float32)
    routes = route(logits, router)
    if experts.before:
        x = normalise(torch.empty_like(x), residual, experts.before)
    rows, m_sizes, places = sort_pairs(x, routes, logits.shape[1])
    results = _network(project, experts.network, rows, m_sizes)
    if not experts.after and not experts.after_shared:
        return combine(results, places, routes.weights, shared, shares)
    sums = combine(results, places, routes.weights, None, None)
    normalise(sums, sums, experts.after)
    if shared is None:
        return sums
    shared = shared if shares is None else shared * shares.sigmoid()
    return sums.add_(normalise(torch.empty_like(sums), shared, experts.after_shared))
