"""The keys of a GGUF file from a transformers tokenizer."""

import base64
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from packweight.architectures.record import Values
from packweight.errors import PackweightError
from packweight.models.gguf.pre_tokenizers import PRE_TOKENIZERS
from packweight.models.gguf.vocabulary import PREFIX, SPACE, TokenType

_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
# Some vocabularies leave their markers unflagged, and llama.cpp would print them.
_MARKER = re.compile(r"<[|\uff5c].*[|\uff5c]>|<unused.*>|<pad>|<mask>")
_NEVER_MERGED = -1e9

# Every pair of pre-tokenizers that differ cuts this text differently.
_PROBE = (
    "It's 1234567 o'CLOCK, we'RE 3.14159 camelCase HTTPServer (x+=1)|`y`^~$z ...!/\n\n\tend.\r\n   _id a/b  \n "
    "cafe\u0301 \u00bd\u00b2 \u4e2d\u6587abc\u3002\u304b\u306a\uff0c\ud55c\uae00 "
    "\u0915\u093f\u0924\u093e\u092c\u0964 \U0001f999  "
)


def tokenizer_keys(config: Any, tokenizer: Any) -> Values:
    """The keys for a model's tokenizer. A file can do without one, with a warning."""
    if tokenizer is not None:
        return export_tokenizer(tokenizer, config.get_text_config())
    warnings.warn(
        "the GGUF file gets no tokenizer, so it takes token ids and not text: the model comes with none; "
        "pw.save takes one as tokenizer=",
        stacklevel=2,
    )
    return {PREFIX + "model": "none"}


def export_tokenizer(tokenizer: Any, config: Any) -> Values:
    """The vocabulary is cut or padded to the rows of the model's embedding."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise PackweightError(f"a {type(tokenizer).__name__} has no form that GGUF can hold")
    spec, size = json.loads(backend.to_str()), config.vocab_size
    tokens, types = _vocabulary(backend, spec, size)
    keys = {"tokens": tokens, "token_type": types} | _algorithm(tokenizer, spec, tokens)
    for role, attribute in _ROLES.items():
        numbers = [getattr(source, f"{attribute}_token_id", None) for source in (tokenizer, config)]
        if valid := [number for number in numbers if isinstance(number, int) and 0 <= number < size]:
            keys[f"{role}_token_id"] = valid[0]
    if isinstance(stops := getattr(config, "eos_token_id", None), list):
        others = [number for number in stops if number != keys.get("eos_token_id") and 0 <= number < size]
        keys |= dict(zip(("eot_token_id", "eom_token_id"), others[::-1], strict=False))
    added = backend.encode("a").special_tokens_mask or [0]
    keys |= {"add_bos_token": bool(added[0]), "add_eos_token": bool(added[-1]), "clean_spaces": False}
    return {PREFIX + key: value for key, value in keys.items()} | _chat_templates(tokenizer.chat_template)


def _vocabulary(backend: Any, spec: Values, size: int) -> tuple[list[str], list[int]]:
    model = spec["model"]
    added = {token["id"]: token for token in spec["added_tokens"]}
    tokens, types = [], []
    for number in range(size):
        text, kind = added[number]["content"] if number in added else backend.id_to_token(number), TokenType.NORMAL
        if text is None:
            text, kind = f"[PAD{number}]", TokenType.UNUSED
        elif number == model.get("unk_id") or (model.get("byte_fallback") and text == model.get("unk_token")):
            kind = TokenType.UNKNOWN
        elif model.get("byte_fallback") and _BYTE.fullmatch(text):
            kind = TokenType.BYTE
        elif number in added and (added[number]["special"] or _MARKER.fullmatch(text)):
            kind = TokenType.CONTROL
        elif number in added:  # these are looked for in the raw text
            text, kind = text.replace(SPACE, " "), TokenType.USER_DEFINED
        tokens.append(text)
        types.append(kind.value)
    return tokens, types


def _algorithm(tokenizer: Any, spec: Values, tokens: list[str]) -> Values:
    backend, model = tokenizer.backend_tokenizer, spec["model"]
    if model["type"] == "Unigram":
        return _unigram(backend, spec, tokens)
    if model["type"] == "BPE":
        merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
        if any(step["type"] == "ByteLevel" for step in _steps(spec["pre_tokenizer"])):
            return _byte_level(_trained_cuts(tokenizer), spec, merges)
        if model.get("byte_fallback"):
            # SentencePiece joins whichever neighbours make the best-scoring token, so early merges score high.
            scores = {left + right: -float(rank) for rank, (left, right) in reversed(list(enumerate(merges)))}
            return _sentencepiece("llama", backend, [scores.get(token, _NEVER_MERGED) for token in tokens])
    raise PackweightError(f"this kind of {model['type']} tokenizer has no form that GGUF can hold")


def _trained_cuts(tokenizer: Any) -> list[Any]:
    """Some of transformers' classes put their own rules in place of those in tokenizer.json, as GPT-2's does."""
    file = Path(tokenizer.name_or_path, "tokenizer.json")
    stated = Tokenizer.from_file(str(file)).pre_tokenizer if tokenizer.name_or_path and file.is_file() else None
    return (tokenizer.backend_tokenizer.pre_tokenizer if stated is None else stated).pre_tokenize_str(_PROBE)


def _byte_level(cuts: list[Any], spec: Values, merges: list[list[str]]) -> Values:
    composed = any(step["type"] == "NFC" for step in _steps(spec["normalizer"]))
    traits = bool(spec["model"].get("ignore_merges")), composed
    alike = {name: family for name, family in PRE_TOKENIZERS.items() if family.build().pre_tokenize_str(_PROBE) == cuts}
    if not alike:
        raise PackweightError("it cuts text by rules for which llama.cpp has no name that packweight knows")
    name = min(alike, key=lambda name: (alike[name].whole_words != traits[0], alike[name].composed != traits[1]))
    keys = {"model": "gpt2", "pre": name, "add_space_prefix": False, "normalizer.nfc": composed}
    # An array without items would have no type.
    return keys | {"merges": [" ".join(merge) for merge in merges] or ["[PAD] [PAD]"]}


def _unigram(backend: Any, spec: Values, tokens: list[str]) -> Values:
    scores = [float(score) for _, score in spec["model"]["vocab"]] + [_NEVER_MERGED] * len(tokens)
    keys = _sentencepiece("t5", backend, scores[: len(tokens)])
    keys["remove_extra_whitespaces"] = backend.encode("a   a").ids == backend.encode("a a").ids
    for step in _steps(spec["normalizer"]):
        if step.get("precompiled_charsmap"):
            keys["precompiled_charsmap"] = np.frombuffer(base64.b64decode(step["precompiled_charsmap"]), np.uint8)
    return keys


def _sentencepiece(kind: str, backend: Any, scores: list[float]) -> Values:
    pieces = backend.encode("a", add_special_tokens=False).tokens
    return {"model": kind, "pre": "default", "scores": scores, "add_space_prefix": "".join(pieces).startswith(SPACE)}


def _steps(stage: Values | None) -> Iterator[Values]:
    """A normalizer or a pre-tokenizer, and all that it chains."""
    if stage:
        yield stage
        for inner in stage.get("normalizers") or stage.get("pretokenizers") or ():
            yield from _steps(inner)


def _chat_templates(templates: str | dict[str, str] | None) -> Values:
    named = dict(templates) if isinstance(templates, dict) else {"default": templates}
    keys: Values = {"tokenizer.chat_template": default} if (default := named.pop("default", None)) else {}
    keys |= {f"tokenizer.chat_template.{name}": text for name, text in named.items()}
    return keys | ({"tokenizer.chat_templates": list(named)} if named else {})
