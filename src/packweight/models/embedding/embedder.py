"""Embeds texts with a model's own tokenizer and pooling."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from packweight.errors import PackweightError
from packweight.models.embedding.pooling import MODULES, read_pooling
from packweight.models.origin import origin_of
from packweight.models.stand_ins import StandIn, install

_UNLIMITED = 1 << 30
_BATCH_TOKENS = 4096
_SURROGATE = re.compile("[\ud800-\udfff]")


def _positions(model: Any) -> int:
    """RoBERTa and its kin count on from the padding token's id."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    rows = getattr(model.config.get_text_config(), "max_position_embeddings", None) or _UNLIMITED
    return rows if padding is None else rows - padding - 1


@contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


class Embedder:
    """The tokenizer and the pooling of a model's source. It holds no weights of the model itself."""

    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        origin = origin_of(model)
        try:
            if MODULES not in origin.files:
                raise PackweightError("it has neither a pooling_type nor sentence-transformers' modules.json")
            self.pooling = read_pooling(origin.files)
            self.tokenizer = origin.tokenizer() if tokenizer is None else tokenizer
            if self.tokenizer is None:
                raise PackweightError("it has no tokenizer")
        except PackweightError as error:
            raise PackweightError(f"{origin.path or 'this model'} cannot embed texts: {error}") from error
        self.max_length = min(self.pooling.max_length or self.tokenizer.model_max_length, _positions(model), _UNLIMITED)

    def tokenize(self, texts: Sequence[str], prompt_name: str | None = None, truncate: bool = True) -> list[list[int]]:
        """Each text after the prompt. One that is too long is cut, as sentence-transformers does, or else refused."""
        if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
            raise PackweightError("embed takes a text or a list of texts")
        if any(map(_SURROGATE.search, texts)):
            raise PackweightError("a text has a lone surrogate, which is no character; check how it was decoded")
        prompts = self.pooling.prompts
        if prompt_name is not None and prompt_name not in prompts:
            raise PackweightError(f"the model has no prompt {prompt_name!r}; it has {', '.join(prompts) or 'none'}")
        prompt = self.pooling.default_prompt if prompt_name is None else prompts[prompt_name]
        if prompt and not self.pooling.includes_prompt:
            raise PackweightError("this model leaves its prompt out of the pooling, which packweight does not do")
        texts = [(prompt + text).lower() if self.pooling.lowercase else prompt + text for text in texts]
        options = {"truncation": True, "max_length": self.max_length} if truncate else {"verbose": False}
        return self.tokenizer(texts, **options).input_ids if texts else []

    @torch.no_grad()
    def embed(self, model: Any, texts: Sequence[Sequence[int]]) -> Tensor:
        """A float32 row for each list of token ids. Texts of like length run together."""
        if wrong := [len(ids) for ids in texts if not 0 < len(ids) <= self.max_length]:
            raise PackweightError(f"a text has {wrong[0]} tokens, and this model embeds 1 to {self.max_length}")
        if not texts:
            return self.embed(model, [[0]])[:0]
        encoder = model.get_encoder() if model.config.is_encoder_decoder else model.base_model
        padding, device = self.tokenizer.pad_token_id or 0, model.get_input_embeddings().weight.device
        order = sorted(range(len(texts)), key=lambda number: -len(texts[number]))
        vectors, done = [], 0
        while done < len(order):
            count = max(_BATCH_TOKENS // len(texts[order[done]]), 1)
            batch = [torch.tensor(texts[number]) for number in order[done : done + count]]
            ids = nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_value=padding).to(device)
            lengths = torch.tensor(list(map(len, batch)), device=device)
            mask = (torch.arange(ids.shape[1], device=device) < lengths[:, None]).long()
            with _without_dropout(model):
                output = encoder(input_ids=ids, attention_mask=mask, use_cache=False, return_dict=True)
            states = output.last_hidden_state
            vectors.append(self.pooling(states, lengths.to(states.device)))
            done += count
        return torch.cat(vectors)[torch.tensor(order).argsort()]


class Embed(StandIn):
    """Gives the sentence embeddings of texts, as sentence-transformers' `encode` does.

    Args:
        texts: A list, which gives one row for each, or one text, which gives a vector.
        prompt_name: One of the model's prompts, such as "query", to put before each text.
        truncate: Cuts a text that is longer than the model's limit. Otherwise such a text is refused.

    Example:
        >>> vectors = pw.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").embed(["A cat.", "A dog."])
    """

    name = "embed"
    _embedder: Embedder | None = None

    def __call__(self, texts: str | Sequence[str], *, prompt_name: str | None = None, truncate: bool = True) -> Tensor:
        if isinstance(texts, Mapping) or not isinstance(texts, Iterable):
            raise PackweightError(f"embed takes a text or a list of texts, not a {type(texts).__name__}")
        model = self.module
        embedder = self._embedder = self._embedder or Embedder(model)
        ids = embedder.tokenize([texts] if isinstance(texts, str) else list(texts), prompt_name, truncate)
        vectors = embedder.embed(model, ids)
        return vectors[0] if isinstance(texts, str) else vectors


def offer_embed(model: Any) -> None:
    """An encoder from a GGUF file gets the method even without a pooling, so that it can say what is missing."""
    is_embedder = MODULES in origin_of(model).files or (hasattr(model, "gguf_keys") and not model.can_generate())
    if is_embedder and not hasattr(model, Embed.name):
        install(model, Embed)
