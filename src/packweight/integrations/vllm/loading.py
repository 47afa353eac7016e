"""Gives a checkpoint's tensors to vLLM's model, one at a time. The model's own `load_weights` finds their layers."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.utils.torch_utils import set_default_torch_dtype

from packweight.errors import PackweightError
from packweight.formats.host import on_cpu
from packweight.integrations.vllm.experts import STACKS, PackedExpertsMethod
from packweight.integrations.vllm.families import name_in_vllm
from packweight.integrations.vllm.linear import PackedLinearMethod
from packweight.models.assemble import is_disposable, some_of
from packweight.models.placer import find_places, is_multiplied, misfit, reshaped
from packweight.models.pretrained import StoredModel, open_model
from packweight.tensor import PackedTensor


def method_for(layer: nn.Module) -> Any:
    if isinstance(layer, GateLinear):
        return UnquantizedLinearMethod()
    if isinstance(layer, LinearBase | VocabParallelEmbedding):
        return PackedLinearMethod()
    return PackedExpertsMethod(layer.moe_config) if isinstance(layer, RoutedExperts) else None


@on_cpu()
def load_weights(model: Any, model_config: Any) -> None:
    config = model_config.hf_config
    source = (getattr(config, "quantization_config", None) or {}).get("source")
    if source is None:
        raise PackweightError(f"packweight loads only vLLM's main model, not {model_config.model} beside it")
    blocks = {layer.layer_name: layer for layer in model.modules() if isinstance(layer, RoutedExperts)}

    def all_but_experts() -> Iterator[tuple[str, Tensor]]:
        """vLLM would take the stacks apart. Those of other pipeline stages go on to it, and it drops them."""
        for name, tensor in _checked(open_model(source), config.tie_word_embeddings):
            name = name_in_vllm(config.model_type, name)
            block, _, stack = name.rpartition(".")
            if block in blocks and stack in STACKS:
                blocks[block].quant_method.load(blocks[block], stack, tensor)
            else:
                yield name, tensor

    with set_default_torch_dtype(torch.float32):  # vLLM has set the model's, which would round what the readers compute
        loaded = model.load_weights(all_but_experts())
    filled = {id(weight) for block in blocks.values() for weight in block.parameters() if weight.dim() == 3}
    missing = [name for name, weight in model.named_parameters() if name not in loaded and id(weight) not in filled]
    if missing:
        raise PackweightError(f"{source} has nothing for {some_of(missing)} of vLLM's {type(model).__name__}")


def _checked(stored: StoredModel, is_tied: bool) -> Iterator[tuple[str, Tensor]]:
    """The tensors, fitted to the stock model first.

    vLLM passes over some that it has no use for, and takes a merged bias for loaded once any of its pieces is.
    """
    skeleton, path = stored.skeleton(), stored.checkpoint.path
    places = find_places(skeleton)
    missing = places.keys() - skeleton.all_tied_weights_keys.keys()
    for name, tensor in stored.tensors():
        if name not in places:
            if is_disposable(skeleton, name):
                continue
            raise PackweightError(f"{path}: a {type(skeleton).__name__} has no {name}")
        tensor = reshaped(tensor, places[name])
        if problem := misfit(name, tensor, places[name]):
            raise PackweightError(f"{path}: {problem}, which the config asks for")
        if is_tied and name == "lm_head.weight":
            raise PackweightError(f"{path} has a head of its own, which vLLM would drop for tie_word_embeddings")
        is_added = isinstance(tensor, PackedTensor) and not is_multiplied(places[name])
        missing.discard(name)
        yield name, tensor.dequantize() if is_added else tensor
    if missing:
        raise PackweightError(f"{path} lacks {some_of(sorted(missing))}; check that the files are complete")
