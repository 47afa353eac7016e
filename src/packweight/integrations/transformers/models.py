"""What a transformers model says of itself once it has packed weights, and the methods that would then refuse."""

import logging
import re
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from packweight.integrations.config import PackweightConfig
from packweight.integrations.methods import LAYOUT_KEYS
from packweight.integrations.transformers.quantizer import PackweightQuantizer
from packweight.models.placer import assign
from packweight.models.sampling_defaults import SAMPLING, SamplingDefaults
from packweight.models.stand_ins import StandIn, install
from packweight.models.training import dense_weights_train, is_frozen_for_floats, thaw
from packweight.quantizer.layers import owner, tied_groups
from packweight.tensor import PackedTensor

# TRL, peft and Trainer know a quantized model by nothing but these two.
_FOUR_BITS, _EIGHT_BITS = "is_loaded_in_4bit", "is_loaded_in_8bit"
_FLAGS = ("hf_quantizer", "is_quantized", "quantization_method", _FOUR_BITS, _EIGHT_BITS)


def adopt_model(model: Any, sizes: Counter[tuple[str, int]] | None) -> None:
    """`sizes` counts the packed values by format and bits. A model inside another has none, and no flags."""
    install(model, _Half, _Float, _RequiresGrad, _NumParameters, _ResizeTokenEmbeddings, _AdapterStateDict)
    if isinstance(getattr(model, "generation_config", None), SamplingDefaults):
        # `generate` copies the settings into a config of its own class, whose check only a filter can reach.
        logging.getLogger(GenerationConfig.__module__).addFilter(_is_of_interest)
    attributes = vars(model)
    quantizer = attributes.get("hf_quantizer")
    if sizes is None or not isinstance(quantizer, PackweightQuantizer | None):
        return
    for flag in _FLAGS if quantizer else ():
        attributes.pop(flag, None)
    if not sizes:
        for key in LAYOUT_KEYS if quantizer else ():
            vars(model.config).pop(key, None)
        return
    (format, bits), _ = sizes.most_common(1)[0]
    if quantizer is None or quantizer.quantization_config.format is None:
        quantizer = PackweightQuantizer(PackweightConfig())
        quantizer.quantization_config.format = format  # it may be one that we only read
    attributes.update(
        hf_quantizer=quantizer, is_quantized=True, quantization_method=quantizer.quantization_config.quant_method
    )
    if bits < 16:
        attributes[_FOUR_BITS if bits < 7 else _EIGHT_BITS] = True


def _is_of_interest(record: logging.LogRecord) -> bool:
    flags = re.search(r"generation flags are not valid and may be ignored: \[(.*?)\]", record.getMessage())
    return not flags or not {*re.findall(r"\w+", flags[1])} <= {*SAMPLING}


class _Half(StandIn):
    """transformers refuses to cast a quantized model. A packed weight's dtype is only a label."""

    name = "half"

    def __call__(self) -> Any:
        return nn.Module.half(self.module)


class _Float(StandIn):
    name = "float"

    def __call__(self) -> Any:
        return nn.Module.float(self.module)


class _RequiresGrad(StandIn):
    """This unpacks a 16-bit source, and Trainer has to learn of it."""

    name = "requires_grad_"

    def __call__(self, requires_grad: bool = True) -> Any:
        from packweight.integrations.adoption import adopt

        return adopt(self.__wrapped__(requires_grad))


class _NumParameters(StandIn):
    """The stock method imports bitsandbytes for any model in 4 bits."""

    name = "num_parameters"

    def __call__(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        model = self.module
        tables = {id(each.weight) for each in model.modules() if exclude_embeddings and isinstance(each, nn.Embedding)}
        counted = (weight for weight in model.parameters() if id(weight) not in tables)
        return sum(weight.numel() for weight in counted if weight.requires_grad or not only_trainable)


class _AdapterStateDict(StandIn):
    """For adapters that transformers' own `add_adapter` or `load_adapter` has put on."""

    name = "get_adapter_state_dict"

    def __call__(self, adapter_name: str | None = None, state_dict: dict[str, Tensor] | None = None) -> Any:
        from peft import get_peft_model_state_dict

        from packweight.integrations.peft.saving import saving_options

        model = self.module
        options = saving_options(model, state_dict, "auto")
        return get_peft_model_state_dict(model, adapter_name=adapter_name or model.active_adapters()[0], **options)


class _ResizeTokenEmbeddings(StandIn):
    """The matrices with a row for each token are decoded first, so that old rows stay and new ones can train."""

    name = "resize_token_embeddings"

    def __call__(
        self, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, *more: Any, **options: Any
    ) -> Any:
        from packweight.integrations.adoption import adopt

        model = self.module
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        rows = len(embedding.weight)
        wanted = rows if new_num_tokens is None else new_num_tokens
        if wanted == rows and not wanted % (pad_to_multiple_of or 1):
            return self.__wrapped__(new_num_tokens, pad_to_multiple_of, *more, **options)
        trains = dense_weights_train(model)
        if trains and is_frozen_for_floats(model):  # or a training loop would change nothing but these tables
            thaw(model)
            nn.Module.requires_grad_(model, True)
        packed: dict[str, Tensor] = {}
        for names in tied_groups(model):
            weight, modules = model.get_parameter(names[0]), [owner(model, name)[0] for name in names]
            is_table = any(each is head or isinstance(each, nn.Embedding) for each in modules)
            if isinstance(weight, PackedTensor) and is_table and len(weight) == rows:
                packed |= dict.fromkeys(names, weight)
                assign(model, dict.fromkeys(names, nn.Parameter(weight.dequantize().contiguous(), trains)))
        try:
            with torch.no_grad():
                return self.__wrapped__(new_num_tokens, pad_to_multiple_of, *more, **options)
        except BaseException:
            assign(model, packed)
            raise
        finally:
            adopt(model)
