"""What peft's wrappers do differently around a packed weight. Around a dense one, each method here defers to peft's."""

import contextlib
import functools
import inspect
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from peft import PeftModel
from peft.tuners.lora.layer import ParamWrapper
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor, nn

from packweight import upstream
from packweight.errors import PackweightError
from packweight.integrations.peft.merging import holding
from packweight.integrations.peft.saving import saving_options
from packweight.models.parameters import standing_in
from packweight.tensor import PackedTensor
from packweight.tensor.low_rank import LowRankSum, Update, expert_update


def _target(layer: Any) -> tuple[Any, str, Any]:
    """The module that an adapter layer wraps, the name of the adapted parameter, and its value."""
    base, name = layer.get_base_layer(), getattr(layer, "parameter_name", "weight")
    return base, name, getattr(base, name, None)


# A mixin has no base of peft's, so that `super()` reaches the wrapper's own class first.
_Mixin: Any = object


class _BeforeMerge(NamedTuple):
    weight: Tensor
    # Tied layers merge into one parameter in turn. Counting its merges tells which of them holds the oldest bytes.
    merges: int


class _Merging(_Mixin):
    def merge(self, *arguments: Any, **options: Any) -> None:
        """peft merges into a dense copy, which is then packed. The layer keeps the old bytes, for unmerging."""
        base, name, weight = _target(self)
        if not isinstance(weight, PackedTensor):
            super().merge(*arguments, **options)
            return
        already_merged, old = list(self.merged_adapters), weight.with_parts(weight.parts)
        biases = [(bias, bias.detach().clone()) for bias in [getattr(base, "bias", None)] if bias is not None]
        dense = nn.Parameter(weight.dequantize(torch.float32), requires_grad=False)
        try:
            with standing_in(base, {name: dense}), torch.no_grad():
                super().merge(*arguments, **options)
            if self.merged_adapters == already_merged:
                return
            merged = holding(dense.data, old)
        except BaseException:
            self.merged_adapters[:] = already_merged
            for bias, value in biases:
                bias.data.copy_(value)
            raise
        merges = getattr(weight, "packweight_merges", 0)
        self.__dict__.setdefault("packweight_before_merge", _BeforeMerge(old, merges))
        weight.data = merged.with_parts(merged.parts)
        vars(weight)["packweight_merges"] = merges + 1

    def unmerge(self) -> None:
        """Subtracting the update would round a second time, so the old bytes are put back."""
        base, name, weight = _target(self)
        before = self.__dict__.pop("packweight_before_merge", None)
        if before is None or not isinstance(weight, PackedTensor):
            super().unmerge()
            return
        with standing_in(base, {name: nn.Parameter(weight.dequantize(), requires_grad=False)}), torch.no_grad():
            super().unmerge()  # for its records and the bias
        if before.merges < getattr(weight, "packweight_merges", math.inf):
            weight.data = before.weight.to(weight.device, weight.dtype)
            vars(weight)["packweight_merges"] = before.merges


class _LazySum(_Mixin):
    def _activate_lora(self, active_adapters: list[str]) -> contextlib.AbstractContextManager[None]:
        """peft would add each adapter's dense update to the whole stack, at every forward pass."""
        base, name, weight = _target(self)
        adapters = [adapter for adapter in active_adapters if adapter in self.lora_A]
        if not adapters or not isinstance(weight, PackedTensor):
            return super()._activate_lora(active_adapters)
        updates = []
        for adapter in adapters:
            a, b, scale = self.lora_A[adapter].weight, self.lora_B[adapter].weight, self.scaling[adapter]
            updates.append(Update(b, a, scale) if weight.dim() == 2 else expert_update(self, a, b, scale))
        return standing_in(base, {name: LowRankSum(weight, updates)})


class _DenseRows(_Mixin):
    def update_layer(self, adapter_name: str, *arguments: Any, **options: Any) -> None:
        """Rows that are cut from a packed table are packed themselves, and would never train."""
        super().update_layer(adapter_name, *arguments, **options)
        rows, originals = self.trainable_tokens_delta, self.trainable_tokens_original
        if adapter_name in rows and isinstance(rows[adapter_name], PackedTensor):
            rows[adapter_name] = nn.Parameter(rows[adapter_name].dequantize())
        if adapter_name in originals and isinstance(originals[adapter_name], PackedTensor):
            originals[adapter_name] = originals[adapter_name].dequantize()

    def forward_adapters(self, x: Tensor, active_adapters: list[str], *arguments: Any, **options: Any) -> Tensor:
        """peft would copy the whole table at each call, to put the trained rows into it."""
        base, _, weight = _target(self)
        adapters = [adapter for adapter in active_adapters if adapter in self.trainable_tokens_delta]
        if self.disable_adapters or self.merged or not adapters or not isinstance(weight, PackedTensor):
            return super().forward_adapters(x, active_adapters, *arguments, **options)
        tokens = [token for adapter in adapters for token in self.token_indices[adapter]]
        if len(set(tokens)) < len(tokens):
            raise PackweightError(f"the active adapters {adapters} train the same token twice; activate one of them")
        y, index = base(x, *arguments, **options), torch.tensor(tokens, device=x.device)
        rows = torch.cat([self.trainable_tokens_delta[adapter] for adapter in adapters]).to(y.device, weight.dtype)
        if not isinstance(base, nn.Embedding):
            return y.index_copy(-1, index, F.linear(x, rows, None if base.bias is None else base.bias[index]).to(y))
        is_trained, place = (x.unsqueeze(-1) == index).max(dim=-1)
        trained = F.embedding(place, rows, tokens.index(base.padding_idx) if base.padding_idx in tokens else None)
        scale = upstream.embedding_scale(self)
        return torch.where(is_trained.unsqueeze(-1), (trained if scale is None else trained * scale).to(y), y)


class _HeadBias(_Mixin):
    @property
    def bias(self) -> Tensor | None:
        """TRL's loss reads it, and peft's wrapper passes on only the weight."""
        return self.original_module.bias


class _DenseCopy(_Mixin):
    def update(self, adapter_name: str, *arguments: Any, **options: Any) -> None:
        """`modules_to_save` are trained in full, so the adapter's copy of each is dense."""
        super().update(adapter_name, *arguments, **options)
        for module in self.modules_to_save[adapter_name].modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                if isinstance(weight, PackedTensor):
                    trains = adapter_name == self.active_adapter
                    setattr(module, name, nn.Parameter(weight.dequantize().contiguous(), trains))


class _Saving(_Mixin):
    def save_pretrained(self, *arguments: Any, **options: Any) -> None:
        stock = super().save_pretrained
        given = inspect.signature(stock).bind(*arguments, **options).arguments
        given |= given.pop("kwargs", {})
        stock(**given | saving_options(self, given.get("state_dict"), given.get("save_embedding_layers", "auto")))


_MIXINS = {
    BaseTunerLayer: _Merging,
    ParamWrapper: _LazySum,
    TrainableTokensLayer: _DenseRows,
    TrainableTokensWrapper: _HeadBias,
    ModulesToSaveWrapper: _DenseCopy,
    PeftModel: _Saving,
}


@functools.cache
def packed_class(stock: type) -> type:
    """The subclass of a peft class, or the class itself if it needs none."""
    mixins = [mixin for base, mixin in _MIXINS.items() if issubclass(stock, base)]
    if not mixins or "stock_class" in vars(stock):
        return stock

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return new_wrapper, (stock,), self.__getstate__()

    attributes = {"__module__": __name__, "__reduce_ex__": reduce, "stock_class": stock}
    return type(stock.__name__, (*mixins, stock), attributes)


def new_wrapper(stock: type) -> Any:
    """Pickles name this function."""
    return object.__new__(packed_class(stock))
