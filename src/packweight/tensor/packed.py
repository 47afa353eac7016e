"""A quantized weight as a tensor."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from packweight import kernels
from packweight.formats.matrix import PackedMatrix


class PackedTensor(Tensor):
    """A weight with its logical shape and a float dtype, whose bytes stay packed.

    `parts` are joined along their rows (dimension -2), so gate and up may differ in format. Where `shape` is not the
    shape of the joined parts, it is a reshape of their leading values: convolutions, and blocks that cross rows.
    """

    parts: tuple[PackedMatrix, ...]

    def __new__(
        cls, parts: Sequence[PackedMatrix], shape: Sequence[int] | None = None, dtype: torch.dtype = torch.float32
    ) -> "PackedTensor":
        first = parts[0]
        if shape is None:
            shape = (*first.shape[:-2], sum(part.shape[-2] for part in parts), first.shape[-1])
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=first.rows.device)
        tensor.parts = tuple(parts)
        return tensor

    @property
    def format(self) -> str:
        return "+".join(dict.fromkeys(part.layout.format for part in self.parts))

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return sum(part.nbytes for part in self.parts)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        dense = torch.cat([kernels.dequantize(part, dtype or self.dtype) for part in self.parts], dim=-2)
        return dense.flatten()[: math.prod(self.shape)].view(self.shape)

    def tiled(self) -> "PackedTensor":
        return PackedTensor([kernels.arrange(part, tiled=True) for part in self.parts], self.shape, self.dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedTensor({self.format}, shape={list(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear:
            x, weight, bias = (*args, None)[:3]
            y = torch.cat([kernels.linear(x, part) for part in weight.parts], dim=-1)
            return y if bias is None else y + bias
        if func is F.embedding:
            return kernels.gather(args[1].parts[0], args[0], args[1].dtype)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.ops.aten.detach.default, torch.ops.aten._to_copy.default):
            return PackedTensor(args[0].parts, args[0].shape, (kwargs or {}).get("dtype") or args[0].dtype)
        raise NotImplementedError(func)
