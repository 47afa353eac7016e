"""Weight-quantized models in ordinary PyTorch: the weights stay packed and fused kernels multiply with them."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from packweight.errors import PackweightError as PackweightError
from packweight.integrations import registration as _registration
from packweight.version import __version__ as __version__

if TYPE_CHECKING:  # for editors and type checkers, which cannot follow __getattr__
    from packweight.api.loading import from_pretrained as from_pretrained
    from packweight.api.loading import load_into as load_into
    from packweight.api.quantizing import dequantize_model as dequantize_model
    from packweight.api.quantizing import quantize_model as quantize_model
    from packweight.architectures.table import register_architecture as register_architecture
    from packweight.checkpoints.reading import load as load
    from packweight.checkpoints.reading import read_metadata as read_metadata
    from packweight.integrations.config import PackweightConfig as PackweightConfig
    from packweight.kernels.precision import precision as precision
    from packweight.models.fused import execution_path as execution_path
    from packweight.models.fused import fused_step as fused_step
    from packweight.models.grouped import GroupedLinear as GroupedLinear
    from packweight.models.saving import save as save
    from packweight.models.tokenizer import load_tokenizer as load_tokenizer
    from packweight.models.vision.processor import load_processor as load_processor
    from packweight.tensor import PackedTensor as PackedTensor
    from packweight.tensor import grouped_linear as grouped_linear
    from packweight.tensor import quantize as quantize

# Each public name is imported at first use, so that the command line starts without torch or transformers.
_HOMES = {
    "GroupedLinear": "models.grouped",
    "PackedTensor": "tensor",
    "PackweightConfig": "integrations.config",
    "dequantize_model": "api.quantizing",
    "execution_path": "models.fused",
    "from_pretrained": "api.loading",
    "fused_step": "models.fused",
    "grouped_linear": "tensor",
    "load": "checkpoints.reading",
    "load_into": "api.loading",
    "load_processor": "models.vision.processor",
    "load_tokenizer": "models.tokenizer",
    "precision": "kernels.precision",
    "quantize": "tensor",
    "quantize_model": "api.quantizing",
    "read_metadata": "checkpoints.reading",
    "register_architecture": "architectures.table",
    "save": "models.saving",
}

__all__ = ["PackweightError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'packweight' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"packweight.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)


def _rebuild(*args: Any) -> Any:
    return importlib.import_module("packweight.tensor.packed").rebuild(*args)


# `torch.load(weights_only=True)` imports nothing, so it has to be told of the function that saved weights name.
if hasattr(sys.modules.get("torch"), "serialization"):
    sys.modules["torch"].serialization.add_safe_globals([(_rebuild, "packweight.tensor.packed.rebuild")])

_registration.register_quantizers()
