"""The HfQuantizer. Importing this registers it, which may happen in the middle of transformers' own import."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING, register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer

from packweight.checkpoints.folder import own
from packweight.errors import PackweightError
from packweight.integrations.config import PackweightConfig

if TYPE_CHECKING:
    from torch import Tensor

    from packweight.integrations.suppliers import Stored, Supplier

_EXL2_FILES = "output*.safetensors"


class PackweightQuantizer(HfQuantizer):
    """It also stands on models that packweight has loaded or quantized itself, where it only answers questions."""

    is_trainable = is_compileable = True

    def __init__(self, quantization_config: PackweightConfig, pre_quantized: bool = True, **options: Any) -> None:
        # Either way, transformers hands over each tensor in turn, which it does only for a checkpoint that is dense.
        super().__init__(quantization_config, pre_quantized=False, **options)
        self._is_stored_packed = pre_quantized
        self._supplier: Supplier | None = None
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *arguments: Any, device_map: Any = None, **options: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise PackweightError('packed weights are not offloaded to "disk"; use "cpu", or a smaller format')

    def update_attn_implementation(self, config: Any) -> Any:
        """This sees the config before the files are looked for."""
        if getattr(config, "transformers_weights", None) == own.NOTICE:
            del config.transformers_weights
        # ExLlamaV2 has a name of its own for the weights, and writes no index. Any one file leads us to the others.
        if self._is_stored_packed and config.name_or_path:
            for file in Path(config.name_or_path).glob(_EXL2_FILES):
                config.transformers_weights = file.name
        return config

    update_tp_plan = update_attn_implementation  # transformers 5.17 calls this one there

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **options: Any) -> None:
        import torch

        from packweight.integrations.suppliers import Quantizing, Reading

        if getattr(model.config, "distributed_config", None) is not None:
            raise PackweightError("transformers cannot split packed weights; use packweight.from_pretrained(tp_plan=)")
        with torch.device("cpu"):  # the model is being built on the meta device
            if self._is_stored_packed:
                stored, unused = _stored_parameters(model, checkpoint_files)
                self._supplier = Reading(model, stored)
                checkpoint_files[:] = [self._list_of([*stored, *unused])]
            else:
                config = self.quantization_config
                self._supplier = Quantizing(model, config, lambda: _stored_parameters(model, checkpoint_files)[0])

    def _list_of(self, names: list[str]) -> str:
        """A checkpoint of empty tensors, which transformers reads in place of the files that only we can.

        So it still places each parameter, ties them, and starts and reports those that are missing.
        """
        import torch
        from safetensors.torch import save_file

        self._scratch = tempfile.TemporaryDirectory(prefix="packweight-", ignore_cleanup_errors=True)
        path = Path(self._scratch.name, "names.safetensors")
        save_file({name: torch.empty(0) for name in names}, path)
        return str(path)

    def update_weight_conversions(self, weight_conversions: list[Any], *model: Any) -> list[Any]:
        return [] if self._scratch else weight_conversions

    def param_needs_quantization(self, model: Any, param_name: str, **options: Any) -> bool:
        return self._supplier is not None and param_name in self._supplier.sizes

    def param_element_size(self, model: Any, param_name: str, param: "Tensor") -> float:
        size = self._supplier and self._supplier.sizes.get(param_name)
        packed = size / param.numel() if size else param.element_size()
        return packed if packed < 2 else param.element_size()  # floats take the model's dtype

    def get_quantize_ops(self) -> "PackweightQuantizer":
        return self

    def convert(self, tensors: dict[str, Any], model: Any, **options: Any) -> dict[str, "Tensor"]:
        """As one of transformers' operations on the tensors that it loads."""
        assert self._supplier is not None
        loaded = {name: value[0] if isinstance(value, list) else value for name, value in tensors.items()}
        return {
            name: self._supplier.value(name, value, reports_shapes=True) if name in self._supplier.sizes else value
            for name, value in loaded.items()
        }

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> Any:
        from packweight.integrations.adoption import adopt
        from packweight.models.equip import equip

        if self._scratch:
            self._scratch.cleanup()
        if self._supplier:
            self._supplier.check_shapes(model)
        self._supplier = self._scratch = None
        equip(model)
        return adopt(model)

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        from packweight.integrations.adoption import adopt
        from packweight.quantizer.in_place import dequantize_model

        return adopt(dequantize_model(model)).to(dtype or model.dtype)


def _stored_parameters(model: Any, files: list[str] | None) -> tuple["Stored", list[str]]:
    from packweight.checkpoints.folder import FolderCheckpoint
    from packweight.integrations.suppliers import open_files
    from packweight.models.folder.reading import parameter_readers

    if not files:
        raise PackweightError("a packed checkpoint or a budget of bits needs files; for a state dict, use pw.load_into")
    first = Path(files[0])
    return parameter_readers(FolderCheckpoint(first.parent) if first.match(_EXL2_FILES) else open_files(files), model)


# The others are layouts that we write, and of which transformers knows nothing.
for _method in (own.METHOD, "chatglm", "exl2"):
    if _method not in AUTO_QUANTIZER_MAPPING:
        register_quantization_config(_method)(PackweightConfig)
        register_quantizer(_method)(PackweightQuantizer)
