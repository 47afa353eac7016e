"""Calls of a model, and of its `generate`, that take up where the last one stopped."""

import inspect
from collections.abc import Mapping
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


def later_logits(
    model: "PreTrainedModel", ids: Tensor, done: int, cache: Any, use_cache: bool = True
) -> tuple[Tensor, Any]:
    """Those after the first `done` of `ids`, and the next call's cache. Without one, the model starts again."""
    name, start = cache_name(model), 0 if cache is None else done
    options = {name: cache}
    # Some rotary models do not count on from the cache. Tables of positions may have an offset of their own.
    is_rotary = getattr(model.config.get_text_config(), "rope_parameters", None)
    if start and is_rotary and "position_ids" in inspect.signature(model.forward).parameters:
        options["position_ids"] = torch.arange(start, ids.shape[1], device=model.device).expand(len(ids), -1)
    output = model(ids[:, start:].to(model.device), use_cache=use_cache, **options)
    return output.logits[:, done - ids.shape[1] :], output.get(name)


def placed(inputs: Mapping[str, Any], model: "PreTrainedModel") -> dict[str, Any]:
    """A processor's outputs, on the model's device and in its dtype."""
    tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
    dtypes = {name: model.dtype if value.is_floating_point() else None for name, value in tensors.items()}
    return {**inputs, **{name: value.to(model.device, dtypes[name]) for name, value in tensors.items()}}


class Continuation:
    """Keeps the key-value cache between calls, for as many leading tokens as agree with the last call's."""

    def __init__(self, model: "PreTrainedModel") -> None:
        self.model = model
        self.reused = 0  # tokens that the last call found in the cache
        self._cache: Any = None
        self._cache_name = cache_name(model)
        self._ids = torch.empty(0, 0)
        self._images: dict[str, Any] = {}

    def generate(self, ids: Tensor, inputs: Mapping[str, Any] | None = None, **options: Any) -> Tensor:
        """The new tokens that follow the unpadded sequences `ids`. `inputs` are a processor's for images in them."""
        ids = ids.to(self.model.device)
        # An interrupted call leaves the cache half written, so it is ours again only when the call returns.
        cache, self._cache = self._cache, None
        inputs = placed(inputs or {}, self.model)
        self.reused = self._rewind(cache, ids) if self._has_same_images(inputs) else 0
        if inputs and self.reused <= self._last_image_token(ids):  # a model takes all of its images at once
            self.reused = 0
        output = self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            return_dict_in_generate=True,
            **({self._cache_name: cache} if self.reused else inputs),
            **options,
        )
        self._cache, self._ids = output.get(self._cache_name), output.sequences
        return output.sequences[:, ids.shape[1] :]

    def _has_same_images(self, inputs: dict[str, Any]) -> bool:
        """As the last call. Equal tokens may stand for other images."""
        before, self._images = self._images, {name: v for name, v in inputs.items() if "token_type" not in name}
        return before.keys() == self._images.keys() and all(
            isinstance(value, Tensor) and torch.equal(value, before[name]) for name, value in self._images.items()
        )

    def _last_image_token(self, ids: Tensor) -> int:
        places = (ids == getattr(self.model.config, "image_token_id", -1)).nonzero()[:, 1]
        return int(places.max()) if len(places) else ids.shape[1]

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
