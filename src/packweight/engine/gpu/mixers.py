"""The half of a layer that mixes tokens."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packweight.engine.decoder import (
    Attention,
    DeltaNet,
    Gating,
    LatentAttention,
    Mamba2,
    Mixer,
    Projection,
    Rotation,
    ShortConvolution,
)
from packweight.engine.gpu.batch import Batch
from packweight.engine.gpu.kernels.activations import gate
from packweight.engine.gpu.kernels.attention import Gates, attend
from packweight.engine.gpu.kernels.heads import prepare_heads
from packweight.engine.gpu.kernels.norms import normalise
from packweight.engine.gpu.kernels.recurrent import convolve, scan
from packweight.engine.gpu.products import Products

_SILU = Gating("silu")


class Mixers(NamedTuple):
    """For the tokens of one pass."""

    project: Products
    batch: Batch
    angles: list[Tensor]
    padding: Tensor | None  # bool [tokens, 1], for the tokens that recurrent layers take as zeros

    def mix(self, mixer: Mixer, x: Tensor, layer: int) -> Tensor:
        if isinstance(mixer, Attention):
            mixed = self._attention(mixer, x, layer)
        elif isinstance(mixer, LatentAttention):
            mixed = self._latent_attention(mixer, x, layer)
        else:
            inputs = self.project(mixer.input, self._unpadded(x))
            if isinstance(mixer, ShortConvolution):
                before, after, values = inputs.chunk(3, 1)
                mixed = convolve(before * values, mixer.convolution, False, self.batch, layer).mul_(after)
            elif isinstance(mixer, DeltaNet):
                mixed = self._delta_net(mixer, inputs, layer)
            else:
                mixed = self._mamba(mixer, inputs, layer)
        return self.project(mixer.output, mixed)

    def _new(self, like: Tensor, columns: int) -> Tensor:
        return like.new_empty(len(like), columns, dtype=self.project.dtype)

    def _angles(self, rotation: Rotation) -> Tensor | None:
        return None if rotation.table < 0 else self.angles[rotation.table]

    def _unpadded(self, x: Tensor) -> Tensor:
        return x if self.padding is None else x.masked_fill(self.padding, 0)

    def _attention(self, a: Attention, x: Tensor, layer: int) -> Tensor:
        inputs, order = self.project.unordered(a.input, x), self.project.order(a.input)
        for name, start in (("q_norm", 0), ("k_norm", a.heads * a.key_size)):
            norm = getattr(a, name)
            if norm and norm.size > a.key_size:  # across all heads
                inputs, order = inputs if order is None else inputs.index_select(1, order), None
                part = inputs[:, start : start + norm.size]
                normalise(part, part, norm)
                a = replace(a, **{name: None})  # type: ignore[arg-type]
        queries = prepare_heads(inputs, order, a, self._angles(a.rotation), self.batch, layer)
        width = a.heads * a.value_size
        gates = Gates(inputs, inputs.stride(0), inputs.shape[1] - width) if a.gated else None
        return attend(self._new(x, width), queries, gates, order, a, self.batch, layer)

    def _latent_attention(self, a: LatentAttention, x: Tensor, layer: int) -> Tensor:
        """The cache holds one latent row for all heads. Each query is taken into that space, and each result out."""
        key_size = a.latent_size + a.rotary_size
        queries, keys = self.project(a.input, x).tensor_split([-key_size], 1)
        queries = normalise(self._new(x, queries.shape[1]), queries, a.q_norm) if a.q_norm else queries
        queries = self.project(a.query, queries) if a.query else queries
        plain, rotary = queries.unflatten(1, (a.heads, -1)).tensor_split([a.plain_size], 2)
        m_sizes = torch.full((a.heads,), len(x), dtype=torch.int64, device=x.device)

        def by_head(projection: Projection, heads: Tensor) -> Tensor:
            results = self.project(projection, heads.transpose(0, 1).flatten(0, 1), m_sizes)
            return results.unflatten(0, (a.heads, -1)).transpose(0, 1)

        inputs = torch.cat([torch.cat([by_head(a.absorb, plain), rotary], 2).flatten(1), keys], 1)
        sizes: Any = {"heads": a.heads, "kv_heads": 1, "key_size": key_size, "value_size": a.latent_size}
        shared = Attention(
            input=a.input, output=a.output, scale=a.scale, rotation=a.rotation, k_norm=a.latent_norm, **sizes
        )
        prepared = prepare_heads(inputs, None, shared, self._angles(a.rotation), self.batch, layer, a.latent_size)
        latents = self._new(x, a.heads * a.latent_size)
        attend(latents, prepared, None, None, shared, self.batch, layer, latent=True)
        return by_head(a.expand, latents.unflatten(1, (a.heads, -1))).flatten(1)

    def _delta_net(self, mixer: DeltaNet, inputs: Tensor, layer: int) -> Tensor:
        width, key_width = mixer.heads * mixer.value_size, mixer.key_heads * mixer.key_size
        convolved, gates, rates, steps = inputs.split([2 * key_width + width, width, mixer.heads, mixer.heads], 1)
        convolved = convolve(convolved, mixer.convolution, True, self.batch, layer)
        queries, keys, values = convolved.split([key_width, key_width, width], 1)
        mixed = scan(mixer, queries, keys, values, steps, rates, self.batch, layer)
        return gate(self._new(inputs, width), gates, normalise(mixed, mixed, mixer.norm), _SILU)

    def _mamba(self, mixer: Mamba2, inputs: Tensor, layer: int) -> Tensor:
        width, key_width = mixer.heads * mixer.value_size, mixer.key_heads * mixer.key_size
        gates, convolved, steps = inputs.split([width, width + 2 * key_width, mixer.heads], 1)
        convolved = self._unpadded(convolve(convolved, mixer.convolution, True, self.batch, layer))
        values, keys, queries = convolved.split([width, key_width, key_width], 1)
        mixed = scan(mixer, queries, keys, values, steps, None, self.batch, layer)
        return normalise(self._new(inputs, width), gate(mixed, gates, mixed, _SILU), mixer.norm)
