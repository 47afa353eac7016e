"""What a decoder computes, as plain data around its tensors. Executors read it, and know no model family.

Dense tensors are read where they lie, so a write to one takes effect. A setting of 0 is one that is not in use.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Literal

from torch import Tensor

from packweight.formats.matrix import PackedMatrix


@dataclass(eq=False)
class Norm:
    """x / rms(x) * (weight + offset) * factor, for each `size` values in turn. A short weight repeats."""

    weight: Tensor | None
    size: int
    epsilon: float
    offset: float = 0
    factor: float = 1


@dataclass(eq=False)
class LowRank:
    """Adds scale * up(down(x))."""

    down: Tensor
    up: Tensor
    scale: float


@dataclass(eq=False)
class Linear:
    """A weight of [outputs, inputs], or a stack of them: packed matrices joined by rows, or else a dense one."""

    packed: tuple[PackedMatrix, ...] = ()
    dense: Tensor | None = None
    bias: Tensor | None = None
    low_rank: tuple[LowRank, ...] = ()

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [matrix.shape for matrix in self.packed] if self.dense is None else [tuple(self.dense.shape)]

    @property
    def outputs(self) -> int:
        return sum(shape[-2] for shape in self.shapes)


@dataclass(eq=False)
class Projection:
    """Layers that take one input, with their outputs side by side. With `order`, result i is output order[i]."""

    layers: tuple[Linear, ...]
    order: tuple[int, ...] = ()

    @property
    def outputs(self) -> int:
        return sum(layer.outputs for layer in self.layers)


Pairs = Literal["halves", "adjacent", "adjacent_to_halves"]


@dataclass(eq=False)
class Rotation:
    """RoPE on the first values of each head."""

    table: int  # which of the decoder's tables of angles, or -1 for no RoPE
    pairs: Pairs  # where the two values that turn together lie


@dataclass(eq=False, kw_only=True)
class Attention:
    input: Projection  # | queries | keys | values | gate |, as far as the layer has them
    output: Projection
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    scale: float
    rotation: Rotation
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    v_norm: Norm | None = None
    sinks: Tensor | None = None
    window: int = 0
    softcap: float = 0
    clip: float = 0  # of queries, keys and values
    gated: bool = False  # by a sigmoid, before the output
    values_are_keys: bool = False  # one projection gives both
    source: int = -1  # the earlier layer whose keys and values it reads, or -1 for its own


@dataclass(eq=False, kw_only=True)
class LatentAttention:
    """DeepSeek's attention, with the keys' and values' projection moved to the queries and the results."""

    input: Projection  # | queries, or what `query` makes them from | latent | rotary key |
    query: Projection | None
    absorb: Projection  # [heads, latent_size, plain_size]
    expand: Projection  # [heads, value_size, latent_size]
    output: Projection
    heads: int
    latent_size: int
    plain_size: int  # a query has this many values without RoPE, and then `rotary_size` with it
    rotary_size: int
    value_size: int
    q_norm: Norm | None
    latent_norm: Norm | None
    rotation: Rotation
    scale: float


@dataclass(eq=False)
class Convolution:
    """Causal, and of each channel alone."""

    weight: Tensor  # [channels, 1, taps]
    bias: Tensor | None

    @property
    def channels(self) -> int:
        return self.weight.shape[0]

    @property
    def taps(self) -> int:
        return self.weight.shape[-1]


@dataclass(eq=False, kw_only=True)
class ShortConvolution:
    input: Projection  # | gate before | gate after | values |
    output: Projection
    convolution: Convolution


@dataclass(eq=False, kw_only=True)
class StateSpace:
    """Each head remembers a matrix of [key_size, value_size], which decays at each token."""

    input: Projection
    output: Projection
    convolution: Convolution  # of the queries, keys and values
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    log_decay: Tensor
    step_bias: Tensor
    norm: Norm


@dataclass(eq=False, kw_only=True)
class DeltaNet(StateSpace):
    """The gated delta net. Its input is | queries | keys | values | gate | rates | steps |."""


@dataclass(eq=False, kw_only=True)
class Mamba2(StateSpace):
    """Its input is | gate | values | keys (B) | queries (C) | steps |."""

    skip: Tensor


Mixer = Attention | LatentAttention | ShortConvolution | DeltaNet | Mamba2
Activation = Literal["silu", "gelu_tanh", "clamped_swiglu"]


@dataclass(eq=False)
class Gating:
    activation: Activation
    alpha: float = 0  # these two belong to gpt-oss's clamped SwiGLU
    limit: float = 0


@dataclass(eq=False)
class FeedForward:
    gate_up: Projection  # | gate | up |
    down: Projection
    gating: Gating
    cutoff: float | None = None  # gates count only from this many standard deviations above their mean


@dataclass(eq=False, kw_only=True)
class Router:
    logits: Projection
    top_k: int
    norm: Norm | None = None  # with one, the router reads the residual and not the normalised input
    sigmoid: bool = False  # instead of a softmax
    bias: Tensor | None = None  # counts in the choice of experts, but not in their weights
    groups: int = 1  # the choice is among the `top_groups` groups whose `group_best` best experts score highest
    top_groups: int = 1
    group_best: int = 1
    renormalise: bool = True
    scale: float = 1
    expert_scales: Tensor | None = None


@dataclass(eq=False, kw_only=True)
class Experts:
    """Their result is added to that of the layer's `mlp`, which is then the shared expert."""

    router: Router
    network: FeedForward  # of stacked weights
    shared_gate: Projection | None = None  # the logit of the shared expert's weight
    before: Norm | None = None  # of the residual, instead of the layer's own norm
    after: Norm | None = None
    after_shared: Norm | None = None


@dataclass(eq=False)
class LayerInput:
    """Adds the layer's own embedding of each token, gated by the residual."""

    gate: Projection
    output: Projection
    gating: Gating
    norm: Norm


@dataclass(eq=False, kw_only=True)
class AltUp:
    """A layer's part in Gemma 3n's several residual streams, and its low-rank branch beside the mixer."""

    router_norm: Norm
    router: Projection
    prediction: Projection
    correction: Projection
    laurel_down: Projection
    laurel_up: Projection
    laurel_norm: Norm
    output_scale: Tensor | None


@dataclass(eq=False, kw_only=True)
class Layer:
    mixer: Mixer
    before_mixer: Norm | None
    after_mixer: Norm | None
    before_feed_forward: Norm | None
    after_feed_forward: Norm | None
    mlp: FeedForward | None
    experts: Experts | None
    residual_scale: float = 1  # of what each half adds
    output_scale: Tensor | None = None  # one value, for the layer's whole result
    layer_input: LayerInput | None = None
    altup: AltUp | None = None


@dataclass(eq=False)
class LayerInputs:
    """All layers' own inputs are (norm(projection(embedding) * projection_scale) + looked up) * scale."""

    projection: Projection
    norm: Norm
    projection_scale: float
    scale: float


@dataclass(eq=False)
class Streams:
    """How the residual streams after the first are made from the embedding, and joined at the end."""

    spread: tuple[Projection, ...]
    gather: tuple[Projection, ...]
    active: int


@dataclass(eq=False, kw_only=True)
class Decoder:
    """From embeddings to final hidden states."""

    layers: tuple[Layer, ...]
    norm: Norm
    rotary_pairs: tuple[int, ...]  # the number of angles in each table
    embedding_scale: float = 1
    layer_inputs: LayerInputs | None = None
    streams: Streams | None = None

    @property
    def width(self) -> int:
        return self.norm.size


@dataclass(eq=False)
class Embedding:
    table: Linear
    scale: float = 1


@dataclass(eq=False)
class Rotary:
    frequencies: Tensor
    scale: float = 1  # of cosines and sines


@dataclass(eq=False, kw_only=True)
class Ends:
    """What turns tokens into a decoder's inputs, and its results into logits."""

    embedding: Embedding
    layer_embedding: Embedding | None
    rotaries: tuple[Rotary, ...]
    head: Projection
    logit_scale: float = 1
    softcap: float = 0


def leaves(description: Any) -> Iterator[Any]:
    """Every tensor and setting in a description or a part of one, and the length of each tuple."""
    if is_dataclass(description):
        parts = [getattr(description, field.name) for field in fields(description)]
    elif type(description) is tuple:
        parts = [len(description), *description]
    else:
        yield description
        return
    for part in parts:
        yield from leaves(part)
