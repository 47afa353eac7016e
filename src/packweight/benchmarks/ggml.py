"""libggml's matrix product, through ctypes on the libraries that llama-cpp-python ships.

Weights go into the buffer that llama.cpp would choose for them, so libggml re-lays the types that it has faster
kernels for.
"""

import ctypes
import itertools
import logging
from collections.abc import Callable
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from packaging.version import Version

from packweight.benchmarks.timing import seconds_per_call

_F32 = 0
_CONTEXT_BYTES = 1 << 24


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


# Each function's result, then its arguments.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ggml_init": (c_void_p, _InitParams),
    "ggml_free": (None, c_void_p),
    "ggml_type_name": (c_char_p, c_int),
    "ggml_new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "ggml_mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "ggml_nbytes": (c_size_t, c_void_p),
    "ggml_new_graph_custom": (c_void_p, c_void_p, c_size_t, c_bool),
    "ggml_build_forward_expand": (None, c_void_p, c_void_p),
    "ggml_backend_cpu_init": (c_void_p,),
    "ggml_backend_cpu_reg": (c_void_p,),
    "ggml_backend_cpu_buffer_type": (c_void_p,),
    "ggml_backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "ggml_backend_get_device": (c_void_p, c_void_p),
    "ggml_backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "ggml_backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "ggml_backend_buffer_free": (None, c_void_p),
    "ggml_backend_supports_op": (c_bool, c_void_p, c_void_p),
    "ggml_backend_tensor_set": (None, c_void_p, c_char_p, c_size_t, c_size_t),
    "ggml_backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "ggml_backend_graph_compute": (c_int, c_void_p, c_void_p),
}


def _bind() -> SimpleNamespace:
    import llama_cpp

    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    folder = Path(llama_cpp.__file__).parent / "lib"
    files = [file for part in ("base", "cpu") for file in sorted(folder.glob(f"*ggml-{part}.*"))[:1]]
    libraries = [ctypes.CDLL(str(file)) for file in files]
    api = SimpleNamespace()
    for name, (result, *arguments) in _SIGNATURES.items():
        function = next((getattr(library, name) for library in libraries if hasattr(library, name)), None)
        if function is None:
            raise ValueError(f"no library in {folder} has {name}")
        function.restype, function.argtypes = result, arguments
        setattr(api, name.removeprefix("ggml_"), function)
    return api


class GgmlSide:
    def __init__(self, threads: int) -> None:
        self._api = api = _bind()
        self._backend = api.backend_cpu_init()
        api.backend_cpu_set_n_threads(self._backend, threads)
        self._types = self._known_types()
        self._buffer_types = [*self._extra_buffer_types(), api.backend_cpu_buffer_type()]
        self._releases: list[tuple[Callable[[int], None], int]] = []

    def _known_types(self) -> dict[str, int]:
        import llama_cpp

        # Asking for the name of a type beyond the count can crash, and the binding's count lags its library's.
        count = max(llama_cpp.GGML_TYPE_COUNT, 44 if Version(llama_cpp.__version__) >= Version("0.3.38") else 0)
        return {(self._api.type_name(number) or b"").decode().lower(): number for number in range(count)}

    def _extra_buffer_types(self) -> list[int]:
        api = self._api
        address = api.backend_reg_get_proc_address(api.backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts")
        if not address:
            return []
        listed = ctypes.CFUNCTYPE(POINTER(c_void_p), c_void_p)(address)(api.backend_get_device(self._backend))
        return list(itertools.takewhile(bool, map(listed.__getitem__, itertools.count())))

    def prepare(self, name: str, weight: bytes, shape: tuple[int, int], copies: int, inputs: bytes) -> bool:
        """Sets up the products of float32 `inputs` with copies of a weight. False if libggml lacks the type."""
        api, (outputs, columns) = self._api, shape
        for buffer_type in self._buffer_types if name in self._types else ():
            while self._releases:
                release, pointer = self._releases.pop()
                release(pointer)
            weights_context, context = self._new_context(), self._new_context()
            weights = [api.new_tensor_2d(weights_context, self._types[name], columns, outputs) for _ in range(copies)]
            x = api.new_tensor_2d(context, _F32, columns, len(inputs) // (4 * columns))
            self._products = [api.mul_mat(context, copy, x) for copy in weights]
            self._allocate(weights_context, buffer_type)
            self._allocate(context, self._buffer_types[-1])
            if api.nbytes(weights[0]) != len(weight) or not api.backend_supports_op(self._backend, self._products[0]):
                continue
            for tensor, data in [(x, inputs), *((copy, weight) for copy in weights)]:
                api.backend_tensor_set(tensor, data, 0, len(data))
            self._graph = api.new_graph_custom(context, 2 * copies + 2, False)
            for product in self._products:
                api.build_forward_expand(self._graph, product)
            return True
        return False

    def _new_context(self) -> int:
        context = self._api.init(_InitParams(_CONTEXT_BYTES, None, True))
        self._releases.append((self._api.free, context))
        return context

    def _allocate(self, context: int, buffer_type: int) -> None:
        buffer = self._api.backend_alloc_ctx_tensors_from_buft(context, buffer_type)
        if not buffer:
            raise MemoryError("it ran out of memory")
        self._releases.append((self._api.backend_buffer_free, buffer))

    def _compute(self) -> None:
        if status := self._api.backend_graph_compute(self._backend, self._graph):
            raise ValueError(f"ggml_backend_graph_compute returned {status}")

    def seconds(self) -> float:
        """The time of one pass over all the copies."""
        return seconds_per_call(self._compute)

    def result(self) -> bytes:
        """The last product's float32 values."""
        values = ctypes.create_string_buffer(self._api.nbytes(self._products[-1]))
        self._api.backend_tensor_get(self._products[-1], values, 0, len(values))
        return values.raw
