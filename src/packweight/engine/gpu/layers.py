"""One pass of some tokens through the layers. The residual is float32, and all else has the model's dtype."""

from typing import NamedTuple

import torch
from torch import Tensor

from packweight.engine.decoder import AltUp, Decoder, Layer, LayerInput, Norm, Projection
from packweight.engine.gpu.feed_forward import feed_forward
from packweight.engine.gpu.kernels.activations import gate
from packweight.engine.gpu.kernels.norms import add_and_normalise, normalise
from packweight.engine.gpu.mixers import Mixers
from packweight.engine.gpu.products import Products


class Rows(NamedTuple):
    """What passes from layer to layer, with a row for each token."""

    hidden: Tensor  # [tokens, width], or with AltUp [tokens, streams, width]
    normed: Tensor | None  # for the next mixer or the end. The sum that finishes a layer gives it; AltUp has none
    layer_inputs: Tensor | None  # [tokens, layers, size]


class Layers:
    def __init__(self, decoder: Decoder, project: Products) -> None:
        self._decoder, self._project = decoder, project
        self._next_norms = [*(layer.before_mixer for layer in decoder.layers[1:]), decoder.norm]

    def start(self, embeddings: Tensor, layer_embeddings: Tensor | None) -> Rows:
        decoder, own = self._decoder, None
        hidden = embeddings * decoder.embedding_scale
        if (inputs := decoder.layer_inputs) and layer_embeddings is not None:
            own = self._project(inputs.projection, hidden, dtype=torch.float32).mul_(inputs.projection_scale)
            normalise(own, own, inputs.norm).add_(layer_embeddings).mul_(inputs.scale)
            own = own.unflatten(1, (len(decoder.layers), -1))
        if not decoder.streams:
            return Rows(hidden, self._normed(hidden, decoder.layers[0].before_mixer), own)
        others = (_as_large_as(hidden, self._project(each, hidden)) for each in decoder.streams.spread)
        return Rows(torch.stack([hidden, *others], 1), None, own)

    def run(self, rows: Rows, mixers: Mixers, indices: range) -> Rows:
        for index in indices:
            layer = self._decoder.layers[index]
            own = None if rows.layer_inputs is None else rows.layer_inputs[:, index]
            if layer.altup:
                rows = rows._replace(hidden=self._altup_layer(layer, layer.altup, rows.hidden, own, mixers, index))
            else:
                rows = rows._replace(normed=self._layer(layer, rows, own, mixers, index))
        return rows

    def finish(self, rows: Rows) -> Tensor:
        if rows.normed is not None:
            return rows.normed
        assert self._decoder.streams
        first, *others = rows.hidden.unbind(1)
        gathered = map(self._project, self._decoder.streams.gather, others)
        mean = torch.stack([first, *(_as_large_as(first, each) for each in gathered)]).mean(0)
        return self._normed(mean, self._decoder.norm)

    def _normed(self, x: Tensor, norm: Norm | None) -> Tensor:
        return normalise(x.new_empty(x.shape, dtype=self._project.dtype), x, norm)

    def _add(
        self,
        hidden: Tensor,
        delta: Tensor,
        after: Norm | None,
        scale: float,
        norm: Norm | None,
        output_scale: Tensor | None = None,
    ) -> Tensor:
        out = torch.empty_like(hidden, dtype=self._project.dtype)
        return add_and_normalise(out, hidden, delta, after, scale, output_scale, norm)

    def _layer(self, layer: Layer, rows: Rows, own: Tensor | None, mixers: Mixers, index: int) -> Tensor:
        """Adds to the residual in place."""
        assert rows.normed is not None
        hidden, scale, following = rows.hidden, layer.residual_scale, self._next_norms[index]
        delta = mixers.mix(layer.mixer, rows.normed, index)
        normed = self._add(hidden, delta, layer.after_mixer, scale, layer.before_feed_forward)
        delta, after = feed_forward(self._project, layer, normed, hidden), layer.after_feed_forward
        if layer.layer_input:
            delta = self._own_input(layer.layer_input, self._add(hidden, delta, after, scale, None), own)
            after, scale = layer.layer_input.norm, 1
        return self._add(hidden, delta, after, scale, following, layer.output_scale)

    def _own_input(self, input: LayerInput, x: Tensor, own: Tensor | None) -> Tensor:
        """What the layer's own embedding of the tokens adds, before its norm."""
        assert own is not None
        gates = self._project(input.gate, x)
        return self._project(input.output, gate(gates, gates, own, input.gating))

    def _altup_layer(
        self, layer: Layer, altup: AltUp, streams: Tensor, own: Tensor | None, mixers: Mixers, index: int
    ) -> Tensor:
        """Computes one stream, and predicts and then corrects all of them."""
        assert self._decoder.streams and layer.layer_input
        active, count, project = self._decoder.streams.active, streams.shape[1], self._project

        def coefficients(projection: Projection, x: Tensor) -> Tensor:
            routed = project(altup.router, self._normed(x, altup.router_norm), dtype=torch.float32)
            return project(projection, routed.tanh_(), dtype=torch.float32)

        weights = coefficients(altup.prediction, streams[:, active]).unflatten(1, (count, count))
        predictions = streams
        for other in range(count):
            predictions = predictions.addcmul(weights[:, :, other, None], streams[:, other, None])
        normed = self._normed(predictions[:, active], layer.before_mixer)
        laurel = project(altup.laurel_up, project(altup.laurel_down, normed))
        hidden = normalise(torch.empty_like(laurel, dtype=torch.float32), laurel, altup.laurel_norm)
        hidden.add_(normed).add_(predictions[:, active])
        self._add(hidden, mixers.mix(layer.mixer, normed, index), layer.after_mixer, layer.residual_scale, None)
        normed = self._normed(hidden.mul_(0.5**0.5), layer.before_feed_forward)
        delta = feed_forward(project, layer, normed, hidden)
        self._add(hidden, delta, layer.after_feed_forward, layer.residual_scale, None)

        weights = coefficients(altup.correction, hidden).add_(1)
        streams = predictions.addcmul(weights[:, :, None], hidden.sub_(predictions[:, active])[:, None])
        first = streams[:, active] if altup.output_scale is None else streams[:, active] * altup.output_scale
        delta = normalise(hidden, self._own_input(layer.layer_input, first, own), layer.layer_input.norm)
        streams[:, 1:].add_(delta[:, None])
        return streams


def _as_large_as(model: Tensor, x: Tensor) -> Tensor:
    wanted, found = (each.float().square().mean(1, keepdim=True) for each in (model, x))
    return x * (wanted / found.clamp_(min=1e-5)).sqrt_()
