"""The keys of a GGUF file from a transformers tokenizer: llama.cpp's, and ours for what those cannot state."""

import base64
import contextlib
import itertools
import re
import warnings
from typing import Any

import numpy as np

from packweight.architectures.record import Values
from packweight.architectures.table import ARCHITECTURES
from packweight.errors import PackweightError
from packweight.models.gguf import tokenizer_spec as specs
from packweight.models.gguf.overrides import Overrides, as_read
from packweight.models.gguf.tokenizer import (
    FIRST_CUT,
    LISTS,
    MORE_ROLES,
    OUR_KEY,
    ROLES,
    merges_at,
    read_spec,
    small_keys,
    stated_spec,
    vocabulary_checksum,
)
from packweight.models.gguf.tokenizer_probe import PROBES, Probe, find_difference
from packweight.models.gguf.vocabulary import PREFIX, SPACE, TokenType, stored_word_piece

_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
# Some vocabularies leave their markers unflagged, and llama.cpp would print them.
_MARKER = re.compile(r"<[|\uff5c].*[|\uff5c]>|<unused.*>|<pad>|<mask>")
_NEVER_MERGED = -1e9
# These stand for an image or a sound, and never reach the embedding, so text models are published without their rows.
_PLACEHOLDER_ROLES = ("image_token", "video_token", "audio_token")
_PLACEHOLDERS = ("<image_soft_token>", "<|image|>")


class _UnstorableError(PackweightError):
    pass


def tokenizer_keys(config: Any, tokenizer: Any) -> Values:
    """For the tokenizer that came with a model. If there is none, or it is Python code, the file does without."""
    reason = "the model comes with none; pw.save takes one as tokenizer="
    if tokenizer is not None:
        try:
            return export_tokenizer(tokenizer, config)
        except _UnstorableError as error:
            reason = str(error)
    warnings.warn(f"the GGUF file gets no tokenizer, so it takes token ids and not text: {reason}", stacklevel=2)
    return {PREFIX + "model": "none"}


def export_tokenizer(tokenizer: Any, config: Any) -> Values:
    """Keys that we read back to the same tokenizer. llama.cpp gets a vocabulary only if it would cut text alike."""
    rows, config = _most_rows(config.to_dict()), config.get_text_config()
    try:
        spec = _describe(tokenizer)
        probe = Probe(spec, tokenizer.backend_tokenizer.model)
    except PackweightError as error:
        raise _UnstorableError(str(error)) from error
    size = getattr(config, "vocab_size", None) or len(spec["tokens"])
    _refuse_surplus(spec, max(size, rows))
    common = _role_keys(spec, config, size) | _template_keys(tokenizer.chat_template)
    try:
        keys = _llama_cpp_keys(spec, probe, size, common)
        stated = stated_spec(metadata := as_read(keys))
        if difference := find_difference(probe, stated, metadata):
            raise PackweightError(difference)
    except PackweightError as error:
        if any(entry.model_type == config.model_type for entry in ARCHITECTURES):
            warnings.warn(
                f"llama.cpp will take only token ids with this file, and not text, because {error}. "
                "packweight reads the tokenizer from it as it is",
                stacklevel=2,
            )
        keys = common | {PREFIX + "model": "none"}
        stated = stated_spec(metadata := as_read(keys))
    ours = Overrides(small_keys(metadata), _differences(spec, stated, metadata))
    keys[OUR_KEY] = metadata[OUR_KEY] = ours.to_json()
    read = read_spec(metadata)
    if lost := [name for name in spec | stated if read.get(name) != spec.get(name)]:
        raise _UnstorableError(f"GGUF cannot hold the tokenizer's {lost[0]}")
    return keys


def token_type_keys(config: Any) -> Values:
    """llama.cpp's BERT needs this key even without a vocabulary."""
    is_bert = config.model_type in ("bert", "distilbert")
    return {PREFIX + "token_type_count": getattr(config, "type_vocab_size", 1)} if is_bert else {}


def _describe(tokenizer: Any) -> Values:
    """A class with methods of its own is kept if it can be built again, and left out if the methods change nothing."""
    spec = specs.describe(tokenizer)
    if not spec["class"]:
        return spec
    for candidate in (spec, spec | {"class": None}):
        with contextlib.suppress(Exception):  # a constructor may raise anything
            built = specs.build(candidate)
            is_same = all(value == candidate.get(name) for name, value in specs.describe(built).items())
            if is_same and built(PROBES).input_ids == tokenizer(PROBES).input_ids:
                return candidate
    raise PackweightError(f"a {spec['class']} cuts text with code of its own, which GGUF cannot hold")


def _most_rows(settings: Values) -> int:
    """Of any embedding in the model: the text need not go into that of the part which generates."""
    own = sum(rows for name in ("vocab_size", "additional_vocab_size") if isinstance(rows := settings.get(name), int))
    return max([own, *(_most_rows(part) for part in settings.values() if isinstance(part, dict))])


def _refuse_surplus(spec: Values, size: int) -> None:
    placeholders = {spec.get(role) for role in _PLACEHOLDER_ROLES}
    beyond = enumerate(spec["tokens"][size:], size)
    if surplus := [
        text for number, text in beyond if number not in placeholders and text not in (None, *_PLACEHOLDERS)
    ]:
        raise PackweightError(
            f"the tokenizer has {len(spec['tokens'])} tokens, but the model's embedding has {size} rows, and none for "
            f"{surplus[0]!r}. Call model.resize_token_embeddings(len(tokenizer)), or use the model's own tokenizer"
        )


def _role_keys(spec: Values, config: Any, size: int) -> Values:
    keys = {}
    for name, role in (ROLES | MORE_ROLES).items():
        numbers = [spec.get(name), *np.ravel([getattr(config, f"{name}_id", None)]).tolist()]
        if valid := [number for number in numbers if isinstance(number, int) and 0 <= number < size]:
            keys[f"{PREFIX}{role}_token_id"] = valid[0]
    return keys


def _template_keys(templates: str | dict[str, str] | None) -> Values:
    named = dict(templates) if isinstance(templates, dict) else {"default": templates}
    keys: Values = {"tokenizer.chat_template": default} if (default := named.pop("default", None)) else {}
    keys |= {f"tokenizer.chat_template.{name}": text for name, text in named.items()}
    return keys | ({"tokenizer.chat_templates": list(named)} if named else {})


def _llama_cpp_keys(spec: Values, probe: Probe, size: int, common: Values) -> Values:
    tokens, types = _vocabulary(spec, size)
    keys = _algorithm(spec, probe, tokens) | {"tokens": tokens, "token_type": types, "clean_spaces": False}
    keys["normalizer.nfc"] = any(step["type"] == "NFC" for step in specs.steps(spec["normalizer"]))
    for role, added in zip(("bos", "eos"), probe.ends(), strict=True):
        keys[f"add_{role}_token"] = len(added) == 1
        if len(added) == 1 and spec.get(f"{role}_token") in (None, *added):
            keys[f"{role}_token_id"] = added[0]
        elif added:
            keys[f"add_{role}_token"] = False
            text = "".join(spec["tokens"][number] for number in added)
            if text not in common.get("tokenizer.chat_template", ""):  # GLM-4's prompts get theirs from there
                raise PackweightError(f"it cannot add {text} to every text")
    return common | {PREFIX + key: value for key, value in keys.items()}


def _vocabulary(spec: Values, size: int) -> tuple[list[str], list[int]]:
    """Cut or padded to the rows of the model's embedding."""
    model, tokens, types = spec["model"], [], []
    entries = itertools.chain(zip(spec["tokens"], spec["flags"], strict=True), itertools.repeat((None, 0)))
    has_bytes, unknown = model.get("byte_fallback"), model.get("unk_id")
    for number, (text, flags) in zip(range(size), entries, strict=False):
        kind = TokenType.NORMAL
        if text is None:
            text, kind = f"[PAD{number}]", TokenType.UNUSED
        elif number == unknown or (has_bytes and text == model.get("unk_token")):
            kind = TokenType.UNKNOWN
        elif has_bytes and _BYTE.fullmatch(text):
            kind = TokenType.BYTE
        elif flags & specs.SPECIAL or (flags and _MARKER.fullmatch(text)):
            kind = TokenType.CONTROL
        elif flags & specs.NORMALIZED:  # llama.cpp looks for these in the raw text
            text, kind = text.replace(SPACE, " "), TokenType.USER_DEFINED
        elif flags and (SPACE not in text or flags & specs.OUTSIDE_MODEL):  # Gemma's runs of spaces come from merges
            kind = TokenType.USER_DEFINED
        tokens.append(stored_word_piece(text) if model["type"] == "WordPiece" and kind == TokenType.NORMAL else text)
        types.append(int(kind))
    if len(set(tokens)) < size:
        raise PackweightError("two tokens would have the same text")
    return tokens, types


def _algorithm(spec: Values, probe: Probe, tokens: list[str]) -> Values:
    model, merges = spec["model"], spec["merges"]
    if model["type"] == "BPE" and any(step["type"] == "ByteLevel" for step in specs.steps(spec["pre_tokenizer"])):
        # No byte-level text has a space, and an array without items would have no type.
        texts = [merge for merge in merges if isinstance(merge, str)] or ["[PAD] [PAD]"]
        return {"model": "gpt2", "pre": probe.pre_tokenizer_name(), "add_space_prefix": False, "merges": texts}
    if model["type"] == "WordPiece":
        return _word_piece_keys(spec, probe)
    keys = {"pre": "default", "add_space_prefix": "".join(probe.pieces("a")).startswith(SPACE)}
    for step in specs.steps(spec["pre_tokenizer"]):
        if step["type"] == "Metaspace":
            keys["metaspace.prepend_scheme"] = step["prepend_scheme"]
    if model["type"] == "Unigram":
        padded = np.array(spec["scores"] + [_NEVER_MERGED] * len(tokens), np.float32)[: len(tokens)]
        keys |= {
            "model": "t5",
            "scores": padded.tolist(),
            "remove_extra_whitespaces": probe.ids("a   a") == probe.ids("a a"),
        }
        table = base64.b64decode(spec.get("charsmap") or "")
        return keys | ({"precompiled_charsmap": np.frombuffer(table, np.uint8)} if table else {})
    if model["type"] == "BPE" and model.get("byte_fallback"):
        # SentencePiece joins whichever neighbours make the best-scoring token, so early merges score high.
        scores = {"".join(specs.split_merge(merges[rank])): -float(rank) for rank in reversed(range(len(merges)))}
        texts = (spec["tokens"] + [None] * len(tokens))[: len(tokens)]
        return keys | {"model": "llama", "scores": [scores.get(text, _NEVER_MERGED) for text in texts]}
    raise PackweightError(f"it has no such {model['type']} tokenizer")


def _word_piece_keys(spec: Values, probe: Probe) -> Values:
    before, after = probe.ends()
    if spec["model"]["continuing_subword_prefix"] != "##" or spec["model"]["unk_token"] not in spec["tokens"]:
        raise PackweightError("it has no such WordPiece tokenizer")
    if len(before) != 1 or len(after) != 1:
        raise PackweightError("it always adds one token at each end of a WordPiece text")
    return {
        "model": "bert",
        "pre": "default",
        "bos_token_id": before[0],
        "seperator_token_id": after[0],
        "unknown_token_id": spec["tokens"].index(spec["model"]["unk_token"]),
        "normalizer.lowercase": probe.pieces("A") == ["a"],
        "normalizer.strip_accents": probe.pieces("\u00e9") == ["e"],
    }


def _differences(spec: Values, stated: Values, metadata: Values) -> Values:
    """What turns the spec that llama.cpp's keys state into the source's."""
    values: Values = {"checksum": vocabulary_checksum(metadata)}
    if metadata[PREFIX + "model"] == "llama":
        values["cuts"] = "".join([chr(FIRST_CUT + len(left)) for left, _ in map(specs.split_merge, spec["merges"])])
        stated["merges"] = list(merges_at(spec["tokens"], metadata[PREFIX + "scores"], values["cuts"]))
    for name in spec | stated:
        if spec.get(name) != stated.get(name):
            values[name] = _edit(stated[name], spec[name]) if name in LISTS else spec.get(name)
    return values


def _edit(old: list[Any], new: list[Any]) -> Values:
    runs: list[tuple[int, list[Any]]] = []
    for index in [index for index, item in enumerate(new) if index >= len(old) or item != old[index]]:
        if not runs or runs[-1][0] + len(runs[-1][1]) < index:
            runs.append((index, []))
        runs[-1][1].append(new[index])
    return {"length": len(new), "runs": runs}
