"""Calls of `generate` that take up where the last one stopped."""

import inspect
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def context_limit(model: "PreTrainedModel") -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def cache_name(model: "PreTrainedModel") -> str:
    """What the model's arguments and outputs call the key-value cache, which transformers has renamed."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


class Continuation:
    """Keeps the key-value cache between calls, for as many leading tokens as agree with the last call's."""

    def __init__(self, model: "PreTrainedModel") -> None:
        self.model = model
        self.reused = 0  # tokens that the last call found in the cache
        self._cache: Any = None
        self._cache_name = cache_name(model)
        self._ids = torch.empty(0, 0)

    def generate(self, ids: Tensor, **options: Any) -> Tensor:
        """The new tokens that follow the unpadded sequences `ids`."""
        ids = ids.to(self.model.device)
        # An interrupted call leaves the cache half written, so it is ours again only when the call returns.
        cache, self._cache = self._cache, None
        self.reused = self._rewind(cache, ids)
        output = self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            return_dict_in_generate=True,
            **({self._cache_name: cache} if self.reused else {}),
            **options,
        )
        self._cache, self._ids = output.get(self._cache_name), output.sequences
        return output.sequences[:, ids.shape[1] :]

    def _rewind(self, cache: Any, ids: Tensor) -> int:
        """Cuts the cache back to the tokens that `ids` start with, and returns their number."""
        if cache is None or len(ids) != len(self._ids):
            return 0
        held = int(cache.get_seq_length())
        length = min(held, ids.shape[1] - 1)  # the last token must run, to give logits
        agreeing = int((ids[:, :length] == self._ids[:, :length]).all(dim=0).cumprod(dim=0).sum())
        from packweight.models.fused.cache import link_of  # it imports transformers

        if link := link_of(cache):
            agreeing = link.reachable(agreeing)
            link.roll_back(agreeing)
        elif 0 < agreeing < held:
            if not getattr(cache, "is_croppable", True):
                return 0
            try:
                cache.crop(agreeing - held)
            except (RuntimeError, ValueError):  # a sliding window has already dropped the earlier tokens
                return 0
        return agreeing
