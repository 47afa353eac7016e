"""GGUF files for mmgp, the loader and offloader of Wan2GP. Importing this does not import mmgp."""

from packweight.errors import PackweightError
from packweight.integrations.mmgp import handler, subtensors

__all__ = ["register"]


def register() -> None:
    """Makes packweight mmgp's handler for `.gguf`, in place of any earlier one. Calling it again is harmless."""
    try:
        from mmgp.quant_router import register_file_extension, register_handler
    except ImportError as error:
        raise PackweightError(f"mmgp cannot be imported ({error}); run `pip install --upgrade mmgp`") from error
    subtensors.install()
    register_handler(handler)
    register_file_extension("gguf", handler)
