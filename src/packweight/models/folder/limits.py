"""The weights that a format's own runtime cannot load packed."""

from typing import Any


def kept_dense(model: Any, format: str) -> set[str]:
    """Parameter names. `model` is any module, and may be on the meta device."""
    listed = getattr(model, "_keep_in_fp32_modules", None) or () if format in ("nf4", "fp4") else ()
    names = (name for name, _ in model.named_parameters(remove_duplicate=False))
    return {name for name in names if any(f".{module}." in f".{name}" for module in listed)}
