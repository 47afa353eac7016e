"""What this machine and this process can tell about themselves. Needs no torch until a kernel is asked."""

import contextlib
import sys
from pathlib import Path

_ASSUMED_CACHE_BYTES = 32 << 20


def kernel_name(device_type: str) -> str:
    from packweight.kernels.backends import backend_for

    backend = backend_for(device_type)
    name = backend.__name__.split(".")[2]
    return backend.path() if name == "cpu" else name


def cpu_limits() -> dict[str, float | None]:
    """The measured read bandwidth in bytes a second and 8-bit dot-product peak in operations a second."""
    from packweight.kernels.backends import backend_for

    backend = backend_for("cpu")
    if not hasattr(backend, "read_bandwidth"):  # only the native kernels can measure them
        return {"bandwidth": None, "dot_peak": None}
    return {"bandwidth": backend.read_bandwidth(), "dot_peak": backend.dot_peak()}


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
