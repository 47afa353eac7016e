"""What one layer remembers of one sequence: a row for each token, or a recurrent state of a fixed size."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from packweight.engine.decoder import Attention, LatentAttention, Mixer, ShortConvolution
from packweight.formats.layout import ceil_div

# A head's matrix is kept in blocks of this many columns, each of which a thread holds in its first-level cache.
STATE_COLUMNS = 32


class CacheShape(NamedTuple):
    heads: int
    key_size: int
    value_size: int  # 0 where the values are the start of the keys
    window: int


class RecurrenceShape(NamedTuple):
    channels: int
    taps: int
    heads: int = 0
    key_size: int = 0
    value_size: int = 0


Shape = CacheShape | RecurrenceShape | None


def state_shape(mixer: Mixer) -> Shape:
    if isinstance(mixer, Attention):
        return CacheShape(mixer.kv_heads, mixer.key_size, mixer.value_size, mixer.window) if mixer.source < 0 else None
    if isinstance(mixer, LatentAttention):
        return CacheShape(1, mixer.latent_size + mixer.rotary_size, 0, 0)
    sizes = () if isinstance(mixer, ShortConvolution) else (mixer.heads, mixer.key_size, mixer.value_size)
    return RecurrenceShape(mixer.convolution.channels, mixer.convolution.taps, *sizes)


@dataclass(eq=False)
class KeyValues:
    """The KV cache, from position `start` on. Each float16 row has a scale, so it has the range of float32."""

    keys: Tensor  # [heads, capacity, key_size]
    values: Tensor
    scales: Tensor  # powers of two, [2, heads, capacity]
    start: int

    @classmethod
    def empty(cls, shape: CacheShape, start: int, capacity: int, device: torch.device) -> "KeyValues":
        keys = torch.empty(shape.heads, capacity, shape.key_size, dtype=torch.float16, device=device)
        values = keys.new_empty(shape.heads, capacity, shape.value_size)
        return cls(keys, values, keys.new_empty(2, shape.heads, capacity, dtype=torch.float32), start)

    @classmethod
    def of(cls, keys: Tensor, values: Tensor, start: int) -> "KeyValues":
        (keys, key_scales), (values, value_scales) = _narrowed(keys), _narrowed(values)
        return cls(keys, values, torch.stack([key_scales, value_scales]), start)

    @property
    def capacity(self) -> int:
        return self.keys.shape[1]

    def moved(self, start: int, stop: int, capacity: int) -> "KeyValues":
        """A copy of the positions from `start` to `stop`."""
        heads, _, key_size = self.keys.shape
        copy = self.empty(CacheShape(heads, key_size, self.values.shape[2], 0), start, capacity, self.keys.device)
        old, new = slice(start - self.start, stop - self.start), slice(stop - start)
        copy.keys[:, new], copy.values[:, new] = self.keys[:, old], self.values[:, old]
        copy.scales[..., new] = self.scales[..., old]
        return copy

    def read(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        rows = slice(start - self.start, stop - self.start)
        key_scales, value_scales = self.scales[:, :, rows, None]
        return self.keys[:, rows] * key_scales, self.values[:, rows] * value_scales


def _narrowed(rows: Tensor) -> tuple[Tensor, Tensor]:
    rows = rows.float()
    peaks = rows.abs().amax(-1) if rows.shape[-1] else rows.new_ones(rows.shape[:-1])
    scales = torch.ldexp(torch.ones_like(peaks), (peaks.frexp().exponent - 15).clamp(min=-126))
    return (rows / scales[..., None]).half().contiguous(), scales


@dataclass(eq=False)
class Recurrence:
    history: Tensor  # the convolution's last inputs, [taps - 1, channels]
    memory: Tensor  # [heads, blocks, key_size, STATE_COLUMNS]

    @classmethod
    def empty(cls, shape: RecurrenceShape, device: torch.device) -> "Recurrence":
        history = torch.zeros(shape.taps - 1, shape.channels, dtype=torch.float32, device=device)
        blocks = ceil_div(shape.value_size, STATE_COLUMNS)
        return cls(history, history.new_zeros(shape.heads, blocks, shape.key_size, STATE_COLUMNS))

    @classmethod
    def of(cls, history: Tensor, matrices: Tensor) -> "Recurrence":
        """A copy, from matrices of [heads, key_size, value_size]."""
        heads, key_size, value_size = matrices.shape
        blocks = ceil_div(value_size, STATE_COLUMNS)
        memory = pad(matrices, (0, -value_size % STATE_COLUMNS)).reshape(heads, key_size, blocks, STATE_COLUMNS)
        return cls(history.float(), memory.transpose(1, 2).float()).copy()

    def copy(self) -> "Recurrence":
        history, memory = (each.clone(memory_format=torch.contiguous_format) for each in (self.history, self.memory))
        return Recurrence(history, memory)

    def matrices(self, value_size: int) -> Tensor:
        return self.memory.transpose(1, 2).flatten(2)[..., :value_size]
