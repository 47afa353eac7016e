"""What this machine and this process can tell about themselves. Needs no torch until a kernel is asked."""

import contextlib
import sys
import time
from collections.abc import Callable
from pathlib import Path

_ASSUMED_CACHE_BYTES = 32 << 20
_UNCACHED_BYTES = 1 << 30
_DOT_ROUNDS = 10_000_000
_PROBES = 7


def kernel_name(device_type: str) -> str:
    from packweight.kernels.backends import backend_for

    backend = backend_for(device_type)
    name = backend.__name__.split(".")[2]
    return backend.path() if name == "cpu" else name


def cpu_limits() -> dict[str, float | None]:
    """The measured read bandwidth in bytes a second and 8-bit dot-product peak in operations a second."""
    from packweight.kernels.backends import backend_for
    from packweight.kernels.memory import weight_memory

    backend = backend_for("cpu")
    if not hasattr(backend, "native"):  # only the C++ kernels can measure them
        return {"bandwidth": None, "dot_peak": None}
    memory = weight_memory([_UNCACHED_BYTES]).fill_(1)
    return {
        "bandwidth": _best_rate(lambda: backend.native.read_memory(memory.data_ptr(), memory.nbytes)),
        "dot_peak": _best_rate(lambda: backend.native.run_dots(_DOT_ROUNDS)),
    }


def _best_rate(work: Callable[[], int]) -> float:
    """`work` runs on torch's threads, and returns how much it did."""
    rates = []
    for _ in range(_PROBES):
        start = time.perf_counter()
        rates.append(work() / (time.perf_counter() - start))
    return max(rates)


def last_level_cache_bytes() -> int:
    """All the last-level caches together: threads on different dies each have their own."""
    sizes = {}
    with contextlib.suppress(OSError, ValueError):
        for cache in Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cache/index3"):
            sizes[(cache / "shared_cpu_list").read_text()] = 1024 * int((cache / "size").read_text().strip("K\n"))
    return sum(sizes.values()) or _ASSUMED_CACHE_BYTES


def peak_memory() -> int | None:
    """The most bytes that this process has had resident, mapped files included."""
    if sys.platform == "win32":
        return None
    if sys.platform == "linux":  # where getrusage would include the parent's memory at the time of the fork
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def forget_peak_memory() -> None:
    """Starts `peak_memory` again from what is resident now. Only Linux can."""
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
