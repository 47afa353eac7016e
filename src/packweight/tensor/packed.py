"""A quantized weight as a tensor."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from packweight import upstream
from packweight.errors import PackweightError
from packweight.formats.matrix import PackedMatrix
from packweight.tensor import operators, read_only
from packweight.tensor.parts import Parts, arrange, flatten, has_values, joined_shape, unflatten
from packweight.tensor.table import FUNCTIONS, OPERATORS

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
# `dense.data = packed` cannot be intercepted, and leaves a plain tensor with no memory. That tensor inherits this key,
# which has no kernels, so using it raises instead of crashing. On a PackedTensor, the Python key comes first.
_NO_KERNELS = upstream.dispatch_key_set(upstream.dispatch_key("CustomRNGKeyId"))


def swap_last(shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2])


class Contents:
    """What a tensor shares with its aliases (`.data`, `.detach()`).

    Packed bytes are never written to. A write puts new parts here, so tensors may share bytes with each other and with
    a mapped file, and a write may change the layout.
    """

    __slots__ = ("matrix", "parts", "regular", "shape", "transposed")

    def __init__(self, parts: Parts, shape: Sequence[int], transposed: bool) -> None:
        self.hold(parts, shape, transposed)

    def hold(self, parts: Parts, shape: Sequence[int], transposed: bool) -> None:
        self.parts = tuple(parts)
        self.shape = tuple(shape)  # before any transposition
        self.transposed = transposed
        self.regular = self.shape == joined_shape(parts)
        # Set where one kernel call serves the whole weight.
        self.matrix = parts[0] if self.regular and len(parts) == 1 else None


class PackedTensor(Tensor):
    """A weight with its logical shape and a float dtype, whose bytes stay packed. It never requires a gradient.

    `parts` are joined along their rows (dimension -2), so gate and up may differ in format. Where `shape` is not the
    shape of the joined parts, it is a reshape of their leading values: convolutions, and blocks that cross rows.
    If `transposed`, the tensor is the transpose of all that in its last two dimensions.
    """

    _contents: Contents
    # A slice, reshape or transpose of another tensor, which a write to this one would not reach.
    _is_cut = False
    _is_param = False  # torch's mark on a subclass that is an nn.Parameter

    def __new__(
        cls,
        parts: "Parts | Tensor",
        shape: Sequence[int] | None = None,
        dtype: torch.dtype = torch.float32,
        *,
        transposed: bool = False,
        requires_grad: bool = False,
        **attributes: Any,
    ) -> "PackedTensor":
        if isinstance(parts, Tensor):  # accelerate remakes a parameter as `type(old)(value, **vars(old))`
            return torch.nn.Parameter(parts, requires_grad)  # type: ignore[return-value]
        stored = joined_shape(parts) if shape is None else swap_last(shape) if transposed else shape
        _check_parts(parts, stored, dtype)
        shape = swap_last(stored) if transposed else stored
        tensor = upstream.make_wrapper_subclass(
            cls, shape, dtype=dtype, device=parts[0].rows.device, _extra_dispatch_keys=_NO_KERNELS
        )
        tensor._contents = Contents(parts, stored, transposed)
        return tensor

    @property
    def parts(self) -> tuple[PackedMatrix, ...]:
        return self._contents.parts

    @property
    def transposed(self) -> bool:
        return self._contents.transposed

    @property
    def format(self) -> str:
        return "+".join(dict.fromkeys(part.layout.format for part in self.parts))

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return sum(part.nbytes for part in self.parts)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The dense weight, as a new tensor."""
        if dtype is not None and dtype not in DTYPES:
            raise PackweightError(f"packed weights decode to float16, bfloat16, float32 or float64, not {dtype}")
        return torch.dequantize(self.to(dtype or self.dtype))

    def tiled(self) -> "PackedTensor":
        """The same weight in the arrangement that kernels read fastest."""
        return self.with_parts([arrange(part, tiled=True) for part in self.parts])

    def with_parts(self, parts: Parts, dtype: torch.dtype | None = None) -> "PackedTensor":
        return PackedTensor(parts, self.shape, dtype or self.dtype, transposed=self.transposed)

    def data_ptr(self) -> int:
        # Wrappers report 0, from which accelerate concludes that all of them are tied to each other.
        return self.parts[0].rows.data_ptr()

    def __repr__(self) -> str:  # type: ignore[override]
        device = "" if self.is_cpu else f", device='{self.device}'"
        return f"PackedTensor({self.format}, shape={list(self.shape)}, dtype={self.dtype}{device})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedTensor":
        copy: Any = self.clone()
        vars(copy).update({**vars(self), "_contents": copy._contents, "_is_cut": False})
        return copy

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        data, layouts = flatten(self.parts)
        # Pickling a view would write its whole storage, which may be a whole file.
        data = [tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor for tensor in data]
        return rebuild, (data, layouts, tuple(self.shape), self.dtype, self.transposed, self._is_param)

    def __getattr__(self, name: str) -> Tensor:
        if not name.startswith("_bytes_"):
            raise AttributeError(f"'PackedTensor' object has no attribute {name!r}")
        return flatten(self.parts)[0][int(name.removeprefix("_bytes_"))]

    def __tensor_flatten__(self) -> tuple[list[str], tuple[str, torch.dtype, bool]]:
        data, layouts = flatten(self.parts)
        return [f"_bytes_{index}" for index in range(len(data))], (layouts, self.dtype, self.transposed)

    def _stable_hash_for_caching(self) -> str:
        """The key of torch.compile's cache: everything but the bytes."""
        return repr((self.shape, self.device, self.__tensor_flatten__(), [part.shape for part in self.parts]))

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, shape: Any, strides: Any) -> "PackedTensor":
        layouts, dtype, transposed = context
        data = [inner[f"_bytes_{index}"] for index in range(len(inner))]
        return PackedTensor(unflatten(data, layouts), shape, dtype, transposed=transposed)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handler = FUNCTIONS.get(func)
        if handler is not None:
            result = handler(*args, **kwargs) if kwargs else handler(*args)
            if result is not NotImplemented:
                return result
        with upstream.without_subclass_functions():
            result = func(*args, **(kwargs or {}))
            return tuple(map(_unlinked, result)) if type(result) is tuple else _unlinked(result)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference():
            with torch.inference_mode(False), torch.no_grad():  # torch wants a view of a normal tensor to be normal
                return _dispatch(func, args, kwargs or {})
        return _dispatch(func, args, kwargs or {})


def _unlinked(result: Any) -> Any:
    """A view holds its base, which would keep the base's bytes alive and stop Module.to from swapping it."""
    if type(result) is PackedTensor:
        return result.detach() if upstream.is_view(result) else result
    is_decoded_view = (
        type(result) is Tensor and is_packed(upstream.view_base(result)) and not torch.compiler.is_compiling()
    )
    return read_only.guard(result.detach()) if is_decoded_view else result


def _dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    handler = OPERATORS.get(func) or OPERATORS.get(upstream.schema(func).name)
    result = handler(*args, **kwargs) if handler else NotImplemented
    if result is NotImplemented:  # inference mode hands over composite operators whole
        result = func.decompose(*args, **kwargs)
    return _run_dense(func, args, kwargs) if result is NotImplemented else result


_warned: set[Any] = set()


def _run_dense(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Serves a read-only operation from a dense copy that lives no longer than the call."""
    for position, argument in enumerate(upstream.schema(func).arguments):
        value = args[position] if position < len(args) else kwargs.get(argument.name)
        if argument.alias_info and argument.alias_info.is_write and any(map(is_packed, upstream.tree_leaves(value))):
            raise PackweightError(
                f"{func} cannot write to a packed weight; change `weight.dequantize()` and `weight.copy_()` the result"
            )
    # A norm or a bias is no larger than the activations that it meets.
    is_large = any(is_packed(value) and value.dim() > 1 for value in upstream.tree_leaves((args, kwargs)))
    if is_large and func.overloadpacket not in _warned:
        _warned.add(func.overloadpacket)
        warnings.warn(
            f"{func.overloadpacket} has no packed form for these arguments, so it reads a dense copy of the weight; "
            "call `weight.dequantize()` where that is intended",
            stacklevel=5,  # past _dispatch, __torch_dispatch__ and __torch_function__
        )
    args, kwargs = upstream.tree_map_only(PackedTensor, decode, (args, kwargs))
    return func(*args, **kwargs)


def is_packed(value: Any) -> bool:
    return isinstance(value, PackedTensor)


def decode(weight: PackedTensor, dtype: torch.dtype | None = None) -> Tensor:
    """`dequantize` for handlers, which run below autograd."""
    dense = operators.dequantize(*flatten(weight.parts), weight._contents.shape, dtype or weight.dtype)
    return dense.mT.contiguous() if weight.transposed else dense


def _check_parts(parts: Parts, shape: Sequence[int], dtype: torch.dtype) -> None:
    if dtype not in DTYPES:
        raise PackweightError(f"a packed weight's dtype is float16, bfloat16, float32 or float64, not {dtype}")
    kinds = [(part.shape[:-2], part.layout.columns, part.rows.device) for part in parts]
    if any(kind != kinds[0] for kind in kinds[1:]):
        raise PackweightError(f"parts that are joined by rows need the same experts, columns and device, not {kinds}")
    if math.prod(shape) > math.prod(joined_shape(parts)):
        raise PackweightError(f"packed rows of shape {list(joined_shape(parts))} cannot fill the shape {list(shape)}")


def rebuild(
    data: list[Tensor], layouts: str, shape: Sequence[int], dtype: torch.dtype, transposed: bool, is_parameter: bool
) -> PackedTensor:
    """Unpickles. Saved files name this function, so its name and arguments stay as they are."""
    if type(transposed) is not bool or not _is_shape(shape):
        raise PackweightError(f"a saved packed weight is damaged: shape={shape!r:.80}, transposed={transposed!r:.80}")
    try:
        parts = unflatten(data, layouts)
    except (StopIteration, TypeError, AttributeError) as error:
        raise PackweightError("a saved packed weight is damaged: some of its bytes are missing") from error
    if not all(part.tables_stay_inside() for part in parts if has_values(part.rows)):
        raise PackweightError("a saved packed weight is damaged: its tables point outside its rows")
    tensor = PackedTensor(parts, shape, dtype, transposed=transposed)
    tensor._is_param = is_parameter
    return tensor


def _is_shape(shape: Any) -> bool:
    return isinstance(shape, tuple | list) and all(type(size) is int and 0 <= size < 2**63 for size in shape)


torch.serialization.add_safe_globals([rebuild])
