"""Finds out whether llama.cpp, given a file's keys, would cut ordinary text as the source's tokenizer does.

Some differences are those of every GGUF file of a family, and are let pass: text that is not in NFC, spaces around
special tokens and at the very start, and characters that the vocabulary lacks.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from tokenizers import Tokenizer, decoders, models

from packweight.architectures.record import Values
from packweight.errors import PackweightError
from packweight.models.gguf import tokenizer_spec as specs
from packweight.models.gguf.pre_tokenizers import PRE_TOKENIZERS
from packweight.models.gguf.vocabulary import PREFIX, TokenType

PROBES = [
    "It's 1234567 o'CLOCK, we'RE 3.14159 camelCase HTTPServer (x+=1)|`y`^~$z ...!/\n\n\tend.\r\n   _id a/b  \n x",
    "Caf\u00e9 \u00bd\u00b2 \u201cso\u201d\u2026 \u4e2d\u6587abc\u3002\u304b\u306a\uff0c\ud55c\uae00 "
    "\u0915\u093f\u0924\u093e\u092c\u0964 \u041c\u0438\u0440 \U0001f999",
    "The cat  sat on the mat, and \"that\" wasn't all; see https://example.org/a?b=1 - or don't: #2 & 50% [ok] {x}",
]
# Every pair of pre-tokenizers that differ cuts this text differently.
_EVERY_RULE = " ".join([*PROBES, "cafe\u0301   12 a\u200cb \n\n", " " * 6, "x\u0e40\u3105 1234th o'the ;\n/  "])
_SAMPLED_TOKENS = 2000


class Probe:
    """Runs the rules of a spec, in front of a model that is already built."""

    def __init__(self, spec: Values, model: Any) -> None:
        self.spec, self.model, self._stages = spec, model, specs.build_stages(spec)

    def pieces(self, text: str) -> list[str]:
        normalizer, pre_tokenizer = self._stages.normalizer, self._stages.pre_tokenizer
        text = normalizer.normalize_str(text) if normalizer else text
        return [piece for piece, _ in pre_tokenizer.pre_tokenize_str(text)] if pre_tokenizer else [text]

    def ids(self, text: str) -> list[int]:
        try:
            return [token.id for piece in self.pieces(text) for token in self.model.tokenize(piece)]
        except Exception:  # a model without an unknown token raises a plain one
            return []

    def ends(self) -> tuple[list[int], list[int]]:
        """The tokens that are added before and after a text."""
        marked = Tokenizer(models.WordLevel({"a": 2**31}, "a"))
        marked.post_processor = self._stages.post_processor
        ids = marked.encode("a").ids
        if ids.count(2**31) != 1:
            raise PackweightError("it cannot repeat or drop a text")
        return ids[: ids.index(2**31)], ids[ids.index(2**31) + 1 :]

    def pre_tokenizer_name(self) -> str:
        def cuts(rules: Any) -> list[str]:
            return [piece for piece, _ in rules.pre_tokenize_str(_EVERY_RULE)]

        wanted, whole_words = cuts(self._stages.pre_tokenizer), bool(self.spec["model"].get("ignore_merges"))
        composed = any(step["type"] == "NFC" for step in specs.steps(self.spec["normalizer"]))
        families = {family for family in PRE_TOKENIZERS.values() if family.alphabet == "bytes"}
        fitting = {family for family in families if not family.replacements and cuts(family.build()) == wanted}
        alike = {name: family for name, family in PRE_TOKENIZERS.items() if family in fitting}
        if not alike:
            raise PackweightError("the tokenizer cuts text by rules for which it has no name that packweight knows")
        return min(alike, key=lambda name: (alike[name].whole_words != whole_words, alike[name].composed != composed))


def find_difference(source: Probe, stated: Values, metadata: Values) -> str | None:
    """Why llama.cpp, which reads `stated` from the keys `metadata`, would not give the source's ids."""
    kind, spec, theirs = metadata[PREFIX + "model"], source.spec, Probe(stated, source.model)
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if spec["model"].get(option) and kind != "bert":
            return f"it has no {option}"
    for text, flags in zip(spec["tokens"], spec["flags"], strict=True):
        is_picky = flags & (specs.LSTRIP | specs.RSTRIP | specs.SINGLE_WORD)
        if kind == "bert" and flags & specs.NORMALIZED and source.pieces("A") == ["a"]:
            is_picky = is_picky or text.lower() != text.upper()  # llama.cpp looks before it lowercases
        if is_picky and not flags & specs.SPECIAL and not text.startswith(("<", "[")):
            return f"it would find the added token {text!r} in other places"
    for text in _texts(spec, kind):
        if source.pieces(text) != theirs.pieces(text) and (kind == "gpt2" or source.ids(text) != theirs.ids(text)):
            return f"it would cut {text!r:.60} differently"
    if kind == "llama":
        token = next(_merged_further(source, metadata), None)
    elif bool(spec["model"].get("ignore_merges")) != bool(stated["model"].get("ignore_merges")):
        token = next(_unreachable_words(source), None)
    else:
        token = None
    return None if token is None else f"it would not merge {token!r} as the tokenizer does"


def _texts(spec: Values, kind: str) -> Iterator[str]:
    yield from PROBES
    yield from {"gpt2": [" a ", "a\n"], "llama": ["a ", "a\n"]}.get(kind, [])
    for step in itertools.chain(specs.steps(spec["normalizer"]), specs.steps(spec["pre_tokenizer"])):
        if literal := step.get("pattern", {}).get("String"):
            yield f"a{literal}a"


def _merged_further(source: Probe, metadata: Values) -> Iterator[str]:
    """llama.cpp joins any neighbours that make a token. So does a trained list of merges, but not an edited one."""
    entries = zip(*(metadata[PREFIX + key] for key in ("tokens", "token_type", "scores")), strict=True)
    scores = {token: score for token, kind, score in entries if kind == TokenType.NORMAL and len(token) > 1}
    unmerged = [token for token, score in scores.items() if -score > len(source.spec["merges"])]
    for token in unmerged + list(scores)[:: 1 + len(scores) // _SAMPLED_TOKENS]:
        pieces = [piece.value for piece in source.model.tokenize(token)]
        if any(left + right in scores for left, right in itertools.pairwise(pieces)):
            yield token


def _unreachable_words(source: Probe) -> Iterator[str]:
    """Words of the vocabulary that the merges do not build. Only for these does `ignore_merges` matter."""
    spec = source.spec
    merging = specs.build_model(spec | {"model": {"type": "BPE"}})
    for text, flags in zip(spec["tokens"], spec["flags"], strict=True):
        is_built = flags or not text or len(merging.tokenize(text)) == 1
        if not is_built and source.pieces(decoders.ByteLevel().decode([text])) == [text]:
            yield text
