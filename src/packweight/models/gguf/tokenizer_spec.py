"""A transformers tokenizer as plain data, which can be compared, stored, and built again without running any code.

A spec has the sections of tokenizer.json, but with the vocabulary as lists by token id (`tokens`, `flags`, `scores`)
and with `merges` and `charsmap` apart, so that no small section holds a large value. Beside them are the id of each
special token (`bos_token`, ...), the object's settings (`settings.padding_side`, ...) and its `class`, if that matters.
"""

import base64
import json
import math
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any

import numpy as np
import transformers
from tokenizers import AddedToken, Tokenizer, models
from transformers import PreTrainedTokenizerFast

from packweight.architectures.record import Values
from packweight.errors import PackweightError
from packweight.models.folder.tokenizer import stated_pre_tokenizer

STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
SETTING = "settings."

# The bits of a token's flags. An added token is found in the text before that is cut.
ADDED, SPECIAL, NORMALIZED, LSTRIP, RSTRIP, SINGLE_WORD, OUTSIDE_MODEL = (1 << bit for bit in range(7))
_OPTIONS = dict(special=SPECIAL, normalized=NORMALIZED, lstrip=LSTRIP, rstrip=RSTRIP, single_word=SINGLE_WORD)  # noqa: C408
_BPE_OPTIONS = (
    "dropout",
    "unk_token",
    "continuing_subword_prefix",
    "end_of_word_suffix",
    "fuse_unk",
    "byte_fallback",
    "ignore_merges",
)

_DEFAULTS = {
    "model_input_names": ["input_ids", "attention_mask"],
    "clean_up_tokenization_spaces": False,
    "padding_side": "right",
    "truncation_side": "right",
}
_BOOKKEEPING = ("init_kwargs", "init_inputs", "name_or_path", "files_loaded", "deprecation_warnings", "verbose")
_FILE_METHODS = ("__init__", "save_vocabulary")
_EMPTY = '{"model": {"type": "BPE", "vocab": {}, "merges": []}}'
_UNLIMITED = 10**20  # transformers' way to say that there is no model_max_length
_MOST_GROWTH = 1 << 14  # of a text on its way through all stages


def describe(tokenizer: Any) -> Values:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if not isinstance(backend, Tokenizer):
        raise PackweightError(f"a {type(tokenizer).__name__} has no form that GGUF can hold")
    try:
        sections = json.loads(backend.to_str())
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise PackweightError(f"this tokenizer has no form that GGUF can hold: {error}") from error
    sections["pre_tokenizer"] = stated_pre_tokenizer(tokenizer) or sections["pre_tokenizer"]
    spec = describe_stages(sections) | _describe_vocabulary(sections["model"], sections["added_tokens"])
    spec |= {role: backend.token_to_id(text) for role, text in tokenizer.special_tokens_map.items()}
    spec["extra_special_tokens"] = [backend.token_to_id(str(token)) for token in tokenizer.extra_special_tokens] or None
    spec["class"] = type(tokenizer).__name__ if _own_members(type(tokenizer)) else None
    plain = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(_EMPTY), **_DEFAULTS)
    for name in _setting_names(tokenizer if spec["class"] else plain):
        value: Any = getattr(tokenizer, name, None)
        is_usual = value == getattr(plain, name, None) or (name == "model_max_length" and value > _UNLIMITED)
        if not is_usual and _is_json(value):
            spec[SETTING + name] = value
    return spec


def describe_stages(sections: Values) -> Values:
    spec = {stage: sections[stage] for stage in STAGES}
    for step in steps(spec["normalizer"]):
        if step["type"] == "Precompiled" and "charsmap" not in spec:
            spec["charsmap"] = step.pop("precompiled_charsmap")
    return spec


def _describe_vocabulary(model: Values, added: list[Values]) -> Values:
    vocabulary, merges, scores = model.pop("vocab"), model.pop("merges", []), []
    if isinstance(vocabulary, dict):
        texts = {number: text for text, number in vocabulary.items()}
    else:
        texts = {number: text for number, (text, _) in enumerate(vocabulary)}
        # SentencePiece's scores are float32, but for the noise that parsing JSON adds.
        exact = np.array([score for _, score in vocabulary], np.float64)
        scores = np.where(
            np.isclose(exact.astype(np.float32), exact, 1e-14, 0), exact.astype(np.float32), exact
        ).tolist()
    flags = {}
    for token in added:
        options = sum(bit for name, bit in _OPTIONS.items() if token[name])
        flags[token["id"]] = ADDED | options | (0 if token["id"] in texts else OUTSIDE_MODEL)
        texts[token["id"]] = token["content"]
    ids = range(max(texts, default=-1) + 1)
    lists = {"tokens": list(map(texts.get, ids)), "flags": [flags.get(number, 0) for number in ids]}
    return lists | {"model": model, "scores": scores, "merges": [join_merge(*merge) for merge in merges]}


def _own_members(kind: type) -> Values:
    """Most classes only put a pipeline together. Some do more, as Whisper's does with timestamps."""
    parents = kind.__mro__[: kind.__mro__.index(PreTrainedTokenizerFast)]
    members = {name: member for parent in parents for name, member in vars(parent).items() if name not in _FILE_METHODS}
    return {
        name: member
        for name, member in members.items()
        if getattr(member, "fset", None)
        or (isinstance(member, FunctionType) and hasattr(PreTrainedTokenizerFast, name))
    }


def _setting_names(tokenizer: Any) -> list[str]:
    """The attributes that a spec may set. None of them names a file or a special token."""
    settable = [name for name, member in _own_members(type(tokenizer)).items() if getattr(member, "fset", None)]
    names = (name for name in [*vars(tokenizer), *settable] if name.islower() and name not in _BOOKKEEPING)
    return [name for name in names if name[0] != "_" and not name.endswith(("_file", "_token"))]


def _is_json(value: Any) -> bool:
    """Other attributes are tables and patterns that the constructor derives."""
    try:
        return json.loads(json.dumps(value)) == value
    except (TypeError, ValueError):
        return False


def steps(stage: Values | None) -> Iterator[Values]:
    """A stage and all that it chains."""
    if stage:
        yield stage
        for chain in ("normalizers", "pretokenizers", "processors", "decoders"):
            for inner in stage.get(chain) or ():
                yield from steps(inner)


def build_stages(spec: Values) -> Tokenizer:
    """With an empty vocabulary."""
    return Tokenizer.from_str(json.dumps(json.loads(_EMPTY) | _checked_stages(spec)))


def build(spec: Values) -> PreTrainedTokenizerFast:
    """The spec may come from a stranger, so the constructor, which opens files that it is given, sees only tokens."""
    backend, tokens, flags = build_stages(spec), spec["tokens"], spec["flags"]
    backend.model = build_model(spec)
    added = [(text, bits) for text, bits in zip(tokens, flags, strict=True) if bits and text]
    backend.add_tokens(
        [AddedToken(text, **{name: bool(bits & _OPTIONS[name]) for name in _OPTIONS}) for text, bits in added]
    )
    kind = getattr(transformers, spec["class"], None) if spec.get("class") else PreTrainedTokenizerFast
    if not isinstance(kind, type) or not issubclass(kind, PreTrainedTokenizerFast):
        raise PackweightError(f"transformers {transformers.__version__} has no tokenizer class {spec['class']!r:.80}")
    roles = {name: n for name, n in spec.items() if name.endswith("_token") and name.isidentifier() and n is not None}
    # The constructor makes an added token of each that it is given, which would change how text is cut.
    given = {name: tokens[number] for name, number in roles.items() if flags[number]}
    unset = dict.fromkeys(PreTrainedTokenizerFast.SPECIAL_TOKENS_ATTRIBUTES) if spec.get("class") else {}
    tokenizer = kind(tokenizer_object=backend, **_DEFAULTS, **unset | given)
    for name in roles.keys() & {*tokenizer.SPECIAL_TOKENS_ATTRIBUTES} - given.keys():
        setattr(tokenizer, name, tokens[roles[name]])
    if extra := spec.get("extra_special_tokens"):
        tokenizer.extra_special_tokens = [tokens[number] for number in dict.fromkeys(extra)]
    for name in _setting_names(tokenizer):
        if (value := spec.get(SETTING + name)) is not None:
            object.__setattr__(tokenizer, name, value)  # its own would take some names for special tokens
            tokenizer.init_kwargs[name] = value  # so that save_pretrained keeps it
    if backend.post_processor is not None:
        tokenizer.backend_tokenizer.post_processor = backend.post_processor
    return tokenizer


def build_model(spec: Values) -> models.Model:
    options, entries = spec["model"], enumerate(zip(spec["tokens"], spec["flags"], strict=True))
    own = [(text, number) for number, (text, flags) in entries if text is not None and not flags & OUTSIDE_MODEL]
    ids = dict(reversed(own))  # where a text is listed twice, its first number
    if options["type"] != "BPE":
        vocabulary = [(text, spec["scores"][number]) for text, number in own] if options["type"] == "Unigram" else ids
        return Tokenizer.from_str(json.dumps({"model": options | {"vocab": vocabulary, "merges": None}})).model
    skip = len(options.get("continuing_subword_prefix") or "")
    # The library panics at the other merges, which never apply.
    merges = [(a, b) for a, b in map(split_merge, spec["merges"]) if a in ids and b in ids and a + b[skip:] in ids]
    return models.BPE(ids, merges, **{name: options[name] for name in _BPE_OPTIONS if options.get(name) is not None})


def join_merge(left: str, right: str) -> str | list[str]:
    """One text as in GGUF, if that is clear. Half a million lists would keep the garbage collector busy."""
    return [left, right] if " " in left else f"{left} {right}"


def split_merge(merge: str | list[str]) -> Sequence[str]:
    return merge.partition(" ")[::2] if isinstance(merge, str) else merge


def _checked_stages(spec: Values) -> Values:
    stages = json.loads(json.dumps({stage: spec.get(stage) for stage in STAGES}))
    every = [step for stage in stages.values() for step in steps(stage)]
    growth = 1
    for step in every:
        if (growth := growth * _growth(step)) > _MOST_GROWTH:
            raise PackweightError("its rules could make a text thousands of times as long")
        if "type" not in step:
            raise PackweightError("one of its rules has no type")
        if step["type"] == "Precompiled":
            step.setdefault("precompiled_charsmap", spec.get("charsmap"))
            checked_charsmap(base64.b64decode(step["precompiled_charsmap"]))
    return stages


def checked_charsmap(table: bytes) -> bytes:
    """The table starts with the size of its trie, which the library allocates unchecked."""
    if not 0 < int.from_bytes(table[:4], "little") <= len(table) - 4:
        raise PackweightError("its precompiled_charsmap is damaged")
    return table


def _growth(step: Values) -> int:
    """Roughly the factor by which a step can lengthen a text. Chained, a few lines of JSON could fill any memory."""
    inserted = len(step.get("content") or step.get("prepend") or "") + ("Regex" in (step.get("pattern") or ()))
    marker = max((len(token["ids"]) for token in (step.get("special_tokens") or {}).values()), default=1)
    template = max(len(step.get("single") or ()), len(step.get("pair") or ()) // 2) * marker
    return math.prod(
        max(n, 1) for n in (inserted, template, {"ByteLevel": 2, "Precompiled": 16}.get(step.get("type", ""), 1))
    )
