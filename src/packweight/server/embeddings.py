"""An embedding model behind the server. Requests take turns, a few texts at a time."""

import asyncio
import base64
from collections.abc import Awaitable, Callable
from typing import Any

import torch
from torch import Tensor

from packweight.errors import PackweightError
from packweight.models.embedding.embedder import Embedder
from packweight.server.protocol import MOST_TEXTS, ApiError, EmbeddingRequest, listed

_TEXTS_A_TURN = 16


class Embeddings:
    def __init__(self, model: Any, tokenizer: Any, context: int | None) -> None:
        self._model, self._embedder, self._turn = model, Embedder(model, tokenizer), asyncio.Lock()
        self.context = context or self._embedder.max_length
        if self.context > self._embedder.max_length:
            raise PackweightError(f"this model embeds at most {self._embedder.max_length} tokens, not {context}")
        self._size = self._embedder.embed(model, [[0]]).shape[1]
        self._vocabulary = len(model.get_input_embeddings().weight)
        self._most_characters = self.context * max(map(len, tokenizer.get_vocab()))

    async def answer(self, request: EmbeddingRequest, has_left: Callable[[], Awaitable[bool]]) -> dict[str, Any]:
        texts = listed(request.input)
        if not 0 < len(texts) <= MOST_TEXTS or not all(texts):
            raise ApiError(400, f"the input is 1 to {MOST_TEXTS} texts, none of them empty", "input")
        if request.dimensions not in (None, self._size):
            raise ApiError(400, f"this model's embeddings have {self._size} dimensions", "dimensions")
        async with self._turn:
            ids = await asyncio.to_thread(self._tokenize, texts)
        parts = []
        for first in range(0, len(ids), _TEXTS_A_TURN):
            async with self._turn:
                if await has_left():
                    raise ApiError(499, "the client has left")
                parts.append(await asyncio.to_thread(self._embedder.embed, self._model, ids[first:][:_TEXTS_A_TURN]))
        encode = _as_base64 if request.encoding_format == "base64" else Tensor.tolist
        rows = enumerate(torch.cat(parts).cpu())
        data = [{"object": "embedding", "index": index, "embedding": encode(row)} for index, row in rows]
        count = sum(map(len, ids))
        return {"object": "list", "data": data, "usage": {"prompt_tokens": count, "total_tokens": count}}

    def _tokenize(self, texts: list[Any]) -> list[list[int]]:
        fits = max(map(len, texts)) <= self._most_characters
        ids = self._embedder.tokenize(texts, truncate=False) if fits and isinstance(texts[0], str) else texts
        if max(map(len, ids)) > self.context:
            message = f"a text is longer than the maximum context length of {self.context} tokens"
            raise ApiError(400, message, "input", "context_length_exceeded")
        if not all(0 <= token < self._vocabulary for text in ids for token in text):
            raise ApiError(400, f"the model's token ids are from 0 to {self._vocabulary - 1}", "input")
        return ids


def _as_base64(row: Tensor) -> str:
    return base64.b64encode(row.numpy().astype("<f4").tobytes()).decode()
