"""A transformers tokenizer from the keys of a GGUF file: llama.cpp's, and ours for what those cannot state."""

import json
import string
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, models, processors
from transformers import PreTrainedTokenizerFast

from packweight.architectures.record import Values
from packweight.checkpoints.base import Checkpoint
from packweight.errors import PackweightError
from packweight.models.gguf import tokenizer_spec as specs
from packweight.models.gguf.overrides import Overrides
from packweight.models.gguf.tokenizer_kinds import KINDS, end_adder
from packweight.models.gguf.vocabulary import (
    PREFIX,
    SPACE,
    TokenType,
    Vocabulary,
    list_of,
    token_id,
    tokenizer_kind,
    with_usual_ids,
    word_piece,
)

OUR_KEY = "packweight.tokenizer"
ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
MORE_ROLES = {"sep_token": "seperator", "mask_token": "mask"}  # llama.cpp's spelling
LISTS = ("tokens", "flags", "scores", "merges")  # we store their changes, as {"length": n, "runs": [[start, items]]}
FIRST_CUT = ord("0")

_TEMPLATE = "tokenizer.chat_template"
_LONGEST_MERGED_TOKEN = 256  # finding a token's merges takes the square of its length
_PADDING = r"\A\[PAD\d+\]\z"
_BERT_INPUTS = ["input_ids", "token_type_ids", "attention_mask"]
_ROBERTAS = ("roberta-bpe", "jina-v1-en", "jina-v2-code")
_MASK_TAKES_SPACE = ("roberta-bpe", "modern-bert", "mmbert", "jina-v2-de", "jina-v2-es", "jina-v2-code")
_SPECIAL = specs.ADDED | specs.SPECIAL
_FLAGS: dict[int, int] = {TokenType.CONTROL: _SPECIAL, TokenType.UNKNOWN: _SPECIAL, TokenType.USER_DEFINED: specs.ADDED}


def has_tokenizer(metadata: Values) -> bool:
    return tokenizer_kind(metadata) != "none" or OUR_KEY in metadata


def read_tokenizer(checkpoint: Checkpoint) -> PreTrainedTokenizerFast:
    metadata = checkpoint.metadata
    try:
        spec = read_spec(metadata)
        if type(length := metadata.get(f"{metadata.get('general.architecture')}.context_length")) is int:
            spec.setdefault(specs.SETTING + "model_max_length", length)
        tokenizer = specs.build(spec)
        if OUR_KEY in metadata:  # the library finds some faults only when it runs
            tokenizer.decode(tokenizer(" ", " ", verbose=False).input_ids)
    except BaseException as error:  # the tokenizers library raises plain Exceptions, and its panics are not even that
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise PackweightError(
            f"{checkpoint.path}: its tokenizer cannot be built: {error!s:.300}. "
            "Load the tokenizer of the model that the file was made from"
        ) from error
    return tokenizer


def read_spec(metadata: Values) -> Values:
    if not has_tokenizer(metadata):
        raise PackweightError("the file has none")
    ours = Overrides.read(metadata, OUR_KEY) if OUR_KEY in metadata else None
    if ours is None or ours.values.get("checksum") != vocabulary_checksum(metadata):  # or it is of another vocabulary
        return _with_conventions(metadata)
    arrays = {key: value for key, value in metadata.items() if isinstance(value, list)}
    values = ours.still_valid(small_keys(metadata), lambda keys: stated_spec(arrays | keys))
    spec = stated_spec(metadata)
    # The lists fit only each other, so they are changed together or not at all.
    for name in LISTS:
        if name == "merges" and "cuts" in ours.values:
            spec[name] = list(merges_at(spec["tokens"], list_of(metadata, "scores", int, float), ours.values["cuts"]))
        if name in ours.values:
            spec[name] = _edited(spec[name], **ours.values[name])
    return spec | {name: value for name, value in values.items() if name not in LISTS}


def small_keys(metadata: Values) -> Values:
    """Those of the tokenizer, less its arrays and templates."""
    return {key: value for key, value in metadata.items() if key.startswith(PREFIX) and not isinstance(value, list)}


def vocabulary_checksum(metadata: Values) -> int:
    texts = "\0".join(list_of(metadata, "tokens", str) + list_of(metadata, "merges", str))
    numbers = np.array(list_of(metadata, "token_type", int) + list_of(metadata, "scores", int, float), "<f8")
    return zlib.crc32(texts.encode() + numbers.tobytes())


def _edited(items: list[Any], length: int, runs: list[tuple[int, list[Any]]]) -> list[Any]:
    edited: list[Any] = []
    for start, run in [*runs, (length, [])]:
        edited += items[len(edited) : start]
        if len(edited) != start:
            raise PackweightError(f"the key {OUR_KEY} does not fit the vocabulary")
        edited += run
    return edited


def merges_at(tokens: list[str], scores: list[float], cuts: str) -> Iterator[str | list[str]]:
    """A token's score is minus the rank of its first merge, and `cuts` says where each merge cuts its token."""
    firsts = {-s: token for token, s in zip(tokens, scores, strict=False) if len(token or "") <= _LONGEST_MERGED_TOKEN}
    if len(cuts) > sum(len(token or "") for token in tokens):
        raise PackweightError(f"the key {OUR_KEY} has more merges than the vocabulary allows")
    token = ""
    for rank, cut in enumerate(map(ord, cuts)):
        token = firsts.get(rank) or token
        yield specs.join_merge(token[: cut - FIRST_CUT], token[cut - FIRST_CUT :])


def _scored_merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the best-scoring token, so each cut of a token is a merge."""
    known = set(vocabulary.tokens)
    entries = zip(vocabulary.tokens, vocabulary.types, vocabulary.scores, strict=True)
    return [
        (token[:cut], token[cut:])
        for token, kind, _ in sorted(entries, key=lambda entry: -entry[2])
        if kind == TokenType.NORMAL and len(token) <= _LONGEST_MERGED_TOKEN
        for cut in range(1, len(token))
        if token[:cut] in known and token[cut:] in known
    ]


def _with_conventions(metadata: Values) -> Values:
    """What llama.cpp's keys state, and what other converters' files mean without stating it."""
    architecture, kind, pre = (
        metadata.get("general.architecture"),
        tokenizer_kind(metadata),
        metadata.get(PREFIX + "pre"),
    )
    if kind == "none":
        raise PackweightError(f"the key {OUR_KEY} is of another vocabulary")
    if pre == "refact" and architecture in ("granite", "granitemoe"):
        # Granite 3 has Refact's vocabulary, and so gets its name, but does not cut digits apart.
        metadata = metadata | {PREFIX + "pre": "gpt-2"}
    if architecture in ("gemma3", "gemma3n"):  # Ollama leaves the key out
        metadata = {PREFIX + "add_space_prefix": False} | metadata
    if kind == "bert":  # early converters leave the key out, and no capital survives lowercasing
        is_cased = {SPACE + letter for letter in string.ascii_uppercase} <= set(list_of(metadata, "tokens", str))
        metadata = {PREFIX + "normalizer.lowercase": not is_cased} | metadata
    spec = stated_spec(metadata)
    if kind == "gpt2" and pre in (None, "", "default"):
        warnings.warn(
            "this GGUF file does not name its pre-tokenizer, so text is cut by llama.cpp's default rules, which may "
            "not be the model's; the tokenizer of the model that the file was made from is exact",
            stacklevel=2,
        )
    if kind == "llama":
        spec["merges"] = _scored_merges(Vocabulary.read(metadata))
    for number, token in enumerate(spec["tokens"] if kind == "llama" and architecture == "phi3" else ()):
        if spec["flags"][number] and token not in ("<unk>", "<s>", "<|endoftext|>"):
            spec["flags"][number] |= specs.RSTRIP  # Phi-3's markers swallow the whitespace after them
    for number in {spec[role] for role in (ROLES | MORE_ROLES if kind == "bert" else ROLES)} - {None}:
        spec["flags"][number] = spec["flags"][number] or _SPECIAL
    if pre in _MASK_TAKES_SPACE and spec["mask_token"] is not None:
        spec["flags"][spec["mask_token"]] |= _SPECIAL | specs.LSTRIP
    return spec


def stated_spec(metadata: Values) -> Values:
    """What llama.cpp's keys say, less the merges that SentencePiece's scores imply, which are slow to find."""
    kind, metadata = tokenizer_kind(metadata), with_usual_ids(metadata)
    if kind != "none" and kind not in KINDS:
        raise PackweightError(f"the kind {kind!r} is unknown; packweight reads {', '.join(KINDS)}")
    vocabulary = Vocabulary([], [], []) if kind == "none" else Vocabulary.read(metadata)
    size = len(vocabulary.tokens) or 2**31
    spec: Values = {name: token_id(metadata, role, size) for name, role in (ROLES | MORE_ROLES).items()}
    # The rest fill the embedding's last rows. Ids that a tokenizer does not know decode to nothing.
    used = [number for number, type in enumerate(vocabulary.types) if type != TokenType.UNUSED]
    count = max([*used[-1:], *(number for number in spec.values() if number is not None)], default=-1) + 1
    tokens, types = vocabulary.tokens[:count], vocabulary.types[:count]
    spec |= {"tokens": tokens, "flags": [_FLAGS.get(type, 0) for type in types], "scores": [], "merges": []}
    spec[specs.SETTING + "chat_template"] = _chat_template(metadata)
    if kind == "none":
        return spec
    pipeline = Tokenizer(models.BPE())
    if kind == "bert":
        tokens = spec["tokens"] = list(map(word_piece, tokens, types))
        spec["flags"] = [bits | specs.NORMALIZED if bits == specs.ADDED else bits for bits in spec["flags"]]
        spec |= {"cls_token": spec["bos_token"], specs.SETTING + "model_input_names": _BERT_INPUTS}
    pipeline.post_processor = _post_processor(metadata, spec, KINDS[kind](metadata, pipeline))
    is_byte_level = isinstance(pipeline.decoder, decoders.ByteLevel)
    if TokenType.UNUSED in types:
        pipeline.decoder = decoders.Sequence([decoders.Replace(Regex(_PADDING), ""), pipeline.decoder])
    sections, unknown = json.loads(pipeline.to_str()), spec["unk_token"]
    model = {name: value for name, value in sections["model"].items() if name not in ("vocab", "merges")}
    if kind == "t5":
        model = {"type": "Unigram", "unk_id": unknown, "byte_fallback": TokenType.BYTE in types}
        spec["scores"] = vocabulary.scores[:count]
    elif not is_byte_level:
        model["unk_token"] = None if unknown is None else tokens[unknown]
    if kind in ("gpt2", "whitespace", "gemma4"):
        spec["merges"] = list_of(metadata, "merges", str)
    return spec | specs.describe_stages(sections) | {"model": model}


def _post_processor(metadata: Values, spec: Values, usual_ends: list[str]) -> processors.PostProcessor:
    kind, pre, tokens = tokenizer_kind(metadata), metadata.get(PREFIX + "pre"), spec["tokens"]
    if kind == "bert":
        ids = {"bos": spec["cls_token"], "eos": spec["sep_token"]}
        if None in (*ids.values(), spec["unk_token"]):
            raise PackweightError("it does not say which tokens are [CLS], [SEP] and [UNK]")
        return end_adder({role: (tokens[number], number) for role, number in ids.items()}, ["eos"], second_type=1)
    is_gemma4 = kind == "gemma4" or (kind, pre) == ("gpt2", "granite-embed-multi-311m")  # early files say not to
    ends = {
        role: (tokens[number], number)
        for role in ("bos", "eos")
        if (number := spec[f"{role}_token"]) is not None
        and (metadata.get(f"{PREFIX}add_{role}_token", role in usual_ends) or (is_gemma4 and role == "bos"))
    }
    separates = metadata.get(PREFIX + "add_sep_token", True if pre in _ROBERTAS else None)
    if separates is None or len(ends) < 2:
        return end_adder(ends)
    if separates and spec["sep_token"] is not None:
        return end_adder(ends | {"sep": (tokens[spec["sep_token"]], spec["sep_token"])}, ["eos", "sep"])
    return end_adder(ends, ["eos"])


def _chat_template(metadata: Values) -> str | dict[str, str] | None:
    named = {
        key.removeprefix(f"{_TEMPLATE}."): text for key, text in metadata.items() if key.startswith(f"{_TEMPLATE}.")
    }
    default = {"default": metadata[_TEMPLATE]} if _TEMPLATE in metadata else {}
    if not all(isinstance(text, str) for text in (default | named).values()):
        raise PackweightError(f"{_TEMPLATE} is not text")
    return default | named if named else metadata.get(_TEMPLATE)
