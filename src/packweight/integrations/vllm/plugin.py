"""The entry point. Every process of vLLM's runs it, so nothing here changes a run that has not asked for packweight."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

from packweight.integrations.vllm import NAME


class PackedConfig(QuantizationConfig):
    """It has no settings: each weight brings its own format."""

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.float16, torch.bfloat16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0  # the kernels choose their own path for each device

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "PackedConfig":
        return cls()

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        from packweight.integrations.vllm.loading import method_for

        return method_for(layer)


class PackedLoader(BaseModelLoader):
    def download_model(self, model_config: Any) -> None:
        """The checkpoint was downloaded when the arguments were read."""

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        from packweight.integrations.vllm.loading import load_weights

        load_weights(model, model_config)


def _redirecting(create: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(create)
    def redirect_and_create(arguments: Any, *args: Any, **kwargs: Any) -> Any:
        if NAME in (arguments.quantization, arguments.load_format):
            from packweight.integrations.vllm.arguments import redirect

            redirect(arguments)
        return create(arguments, *args, **kwargs)

    return redirect_and_create


@functools.cache
def register() -> None:
    register_quantization_config(NAME)(PackedConfig)
    register_model_loader(NAME)(PackedLoader)
    # vLLM reads its model as a folder with a config.json before it asks any registered parser.
    EngineArgs.create_engine_config = _redirecting(EngineArgs.create_engine_config)
    EngineArgs.create_model_config = _redirecting(EngineArgs.create_model_config)
