"""diffusers' quantizer. Importing this registers it, which may happen in the middle of diffusers' own import."""

import functools
from collections import OrderedDict
from typing import TYPE_CHECKING, Any

from diffusers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from diffusers.quantizers.base import DiffusersQuantizer

from packweight.checkpoints.folder import own
from packweight.errors import PackweightError
from packweight.integrations.config import PackweightConfig

if TYPE_CHECKING:
    from torch import Tensor

    from packweight.checkpoints.folder import FolderCheckpoint
    from packweight.integrations.suppliers import Stored, Supplier


class PackweightQuantizer(DiffusersQuantizer):
    is_serializable = is_trainable = is_compileable = use_keep_in_fp32_modules = True
    supports_parallel_loading = False

    def __init__(self, quantization_config: PackweightConfig, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self._files: list[Any] = []
        self._checkpoint: FolderCheckpoint | None = None
        self._supplier: Supplier | None = None

    def validate_environment(self, *arguments: Any, device_map: Any = None, **options: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise PackweightError('packed weights are not offloaded to "disk"; use "cpu", or a smaller format')

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        from packweight.integrations.suppliers import open_files

        self._files = checkpoint_files
        self._checkpoint = open_files(checkpoint_files) if self.pre_quantized else None
        return loaded_keys if self._checkpoint is None else list(self._checkpoint.tensors)

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        from packweight.integrations.suppliers import Quantizing, Reading, open_files

        if self._checkpoint is not None:
            stored = _stored_parameters(self._checkpoint)
            self._supplier = Reading(model, {name: each for name, each in stored.items() if self._is_packed(name)})
        else:
            config = self.quantization_config
            self._supplier = Quantizing(model, config, lambda: _stored_parameters(open_files(self._files)))

    def _is_packed(self, name: str) -> bool:
        return self._checkpoint is not None and self._checkpoint.is_packed(name)

    def check_if_quantized_param(self, model: Any, value: "Tensor", name: str, *arguments: Any, **options: Any) -> bool:
        return self._supplier is not None and name in self._supplier.sizes

    def create_quantized_param(
        self, model: Any, value: "Tensor", name: str, device: Any, *arguments: Any, **options: Any
    ) -> None:
        from packweight.models.placer import assign

        assert self._supplier is not None
        if self.pre_quantized:  # `value` is only one of its fields
            value = value.new_empty(0, dtype=model.get_parameter(name).dtype)
        assign(model, {name: self._supplier.value(name, value.to(device))})

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        from packweight.integrations.adoption import adopt

        self._checkpoint = self._supplier = None
        model.is_quantized = False  # diffusers does nothing with it but refuse casts, which packed weights allow
        return adopt(model)

    def _dequantize(self, model: Any) -> Any:
        from packweight.integrations.adoption import adopt
        from packweight.quantizer.in_place import dequantize_model

        return adopt(dequantize_model(model))


def forget_quantizer(model: Any) -> None:
    """Or a model that is dense again would be saved as a packed one."""
    if isinstance(model.hf_quantizer, PackweightQuantizer):
        model.hf_quantizer = None
        vars(model).pop("quantization_method", None)
        OrderedDict.pop(model.config, "quantization_config", None)  # it is frozen, and holds each key twice
        vars(model.config).pop("quantization_config", None)


def _stored_parameters(checkpoint: "FolderCheckpoint") -> "Stored":
    return {name: (functools.partial(checkpoint.read, name), info.nbytes) for name, info in checkpoint.tensors.items()}


# diffusers has no function for this.
AUTO_QUANTIZATION_CONFIG_MAPPING[own.METHOD] = PackweightConfig
AUTO_QUANTIZER_MAPPING[own.METHOD] = PackweightQuantizer
