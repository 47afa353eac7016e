"""A transformers tokenizer from the keys of a GGUF file."""

import warnings
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from packweight.checkpoints.base import Checkpoint
from packweight.errors import PackweightError
from packweight.models.gguf.pre_tokenizers import PRE_TOKENIZERS
from packweight.models.gguf.vocabulary import PREFIX, SPACE, TokenType, Vocabulary, list_of, token_id

_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_USUAL_IDS = {"llama": {"unknown": 0, "bos": 1, "eos": 2}, "t5": {"padding": 0, "eos": 1, "unknown": 2}}
_LONGEST_MERGED_TOKEN = 256  # finding a token's merges takes the square of its length


def has_tokenizer(metadata: dict[str, Any]) -> bool:
    return metadata.get(PREFIX + "model", "none") not in ("none", "no_vocab")


def read_tokenizer(checkpoint: Checkpoint) -> PreTrainedTokenizerFast:
    try:
        return _build(checkpoint.metadata)
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise PackweightError(
            f"{checkpoint.path}: its tokenizer cannot be built: {error!s:.300}. "
            "Load the tokenizer of the model that the file was made from"
        ) from error


def _build(metadata: dict[str, Any]) -> PreTrainedTokenizerFast:
    kind = metadata.get(PREFIX + "model", "none")
    if kind not in _BUILDERS:
        raise PackweightError(f"the kind {kind!r} is unknown" if has_tokenizer(metadata) else "the file has none")
    metadata = {f"{PREFIX}{role}_token_id": number for role, number in _USUAL_IDS.get(kind, {}).items()} | metadata
    vocabulary = Vocabulary.read(metadata)
    ids = {role: token_id(metadata, role, len(vocabulary.tokens)) for role in _ROLES.values()}
    tokenizer, usual_ends = _BUILDERS[kind](metadata, vocabulary, ids["unknown"])
    _add_whole_tokens(tokenizer, vocabulary, is_phi3=kind == "llama" and metadata.get("general.architecture") == "phi3")
    ends = {
        role: (vocabulary.tokens[number], number)
        for role in ("bos", "eos")
        if (number := ids[role]) is not None and metadata.get(f"{PREFIX}add_{role}_token", role in usual_ends)
    }
    tokenizer.post_processor = _end_adder(ends)
    length = metadata.get(f"{metadata.get('general.architecture')}.context_length")
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        chat_template=_chat_template(metadata),
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
        model_max_length=length if type(length) is int else None,
        **{name: vocabulary.tokens[number] for name, role in _ROLES.items() if (number := ids[role]) is not None},
    )


def _byte_level(metadata: dict[str, Any], vocabulary: Vocabulary, unknown: int | None) -> tuple[Tokenizer, list[str]]:
    name = metadata.get(PREFIX + "pre") or "default"
    if name not in PRE_TOKENIZERS:
        raise PackweightError(f"the pre-tokenizer {name!r} is unknown, and another would cut text differently")
    if name == "refact" and metadata.get("general.architecture") in ("granite", "granitemoe"):
        name = "gpt-2"  # Granite 3 has Refact's vocabulary, and so gets its name, but does not cut digits apart
    if name == "default":
        warnings.warn(
            "this GGUF file does not name its pre-tokenizer, so text is cut by llama.cpp's default rules, which may "
            "not be the model's; the tokenizer of the model that the file was made from is exact",
            stacklevel=2,
        )
    family, ids = PRE_TOKENIZERS[name], vocabulary.ids()
    tokenizer = Tokenizer(models.BPE(ids, _stated_merges(metadata, ids), ignore_merges=family.whole_words))
    if metadata.get(PREFIX + "normalizer.nfc", family.composed):
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = family.build()
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, ["bos"] if family.adds_bos else []


def _stated_merges(metadata: dict[str, Any], ids: dict[str, int]) -> list[tuple[str, str]]:
    pairs = (merge.partition(" ")[::2] for merge in list_of(metadata, "merges", str))
    # The library panics at the others, which never apply.
    return [(left, right) for left, right in pairs if left in ids and right in ids and left + right in ids]


def _scored_merges(vocabulary: Vocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the best-scoring token, so each cut of a token is a merge."""
    ranked = sorted(vocabulary.of_type(TokenType.NORMAL), key=lambda token: -vocabulary.scores[ids[token]])
    return [
        (token[:cut], token[cut:])
        for token in ranked
        if len(token) <= _LONGEST_MERGED_TOKEN
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]


def _sentencepiece(
    metadata: dict[str, Any], vocabulary: Vocabulary, unknown: int | None
) -> tuple[Tokenizer, list[str]]:
    ids = vocabulary.ids()
    has_merges = metadata[PREFIX + "model"] == "gemma4"
    merges = _stated_merges(metadata, ids) if has_merges else _scored_merges(vocabulary, ids)
    unk_token = None if unknown is None else vocabulary.tokens[unknown]
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unk_token, fuse_unk=True, byte_fallback=True))
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if metadata.get(PREFIX + "add_space_prefix", True):
        encoding.append(normalizers.Prepend(SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
    return tokenizer, ["bos"]


def _unigram(metadata: dict[str, Any], vocabulary: Vocabulary, unknown: int | None) -> tuple[Tokenizer, list[str]]:
    pieces = list(zip(vocabulary.tokens, map(float, vocabulary.scores), strict=True))
    tokenizer = Tokenizer(models.Unigram(pieces, unknown, byte_fallback=TokenType.BYTE in vocabulary.types))
    steps: list[normalizers.Normalizer] = []
    if table := list_of(metadata, "precompiled_charsmap", int):
        steps.append(normalizers.Precompiled(_checked_character_table(bytes(byte & 0xFF for byte in table))))
    if metadata.get(PREFIX + "remove_extra_whitespaces", False):
        steps += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Replace(Regex(r"\A | \z"), "")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    scheme = "always" if metadata.get(PREFIX + "add_space_prefix", True) else "never"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme)
    restore = decoders.Metaspace(SPACE, scheme)
    tokenizer.decoder = decoders.Sequence([restore, decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer, ["eos"]


def _checked_character_table(table: bytes) -> bytes:
    """The table starts with the size of its trie, which the library allocates unchecked."""
    if not 0 < int.from_bytes(table[:4], "little") <= len(table) - 4:
        raise PackweightError(f"{PREFIX}precompiled_charsmap is damaged")
    return table


_BUILDERS = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _sentencepiece, "t5": _unigram}


def _add_whole_tokens(tokenizer: Tokenizer, vocabulary: Vocabulary, is_phi3: bool) -> None:
    """The tokens that are found in the text before it is cut."""
    for special, types in ((True, (TokenType.CONTROL, TokenType.UNKNOWN)), (False, (TokenType.USER_DEFINED,))):
        added = []
        for token in vocabulary.of_type(*types):
            # Phi-3's markers swallow the whitespace after them. No key says so.
            swallows = is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>")
            added.append(AddedToken(token, special=special, normalized=False, rstrip=swallows))
        tokenizer.add_tokens(added)


def _end_adder(ends: dict[str, tuple[str, int]]) -> processors.PostProcessor:
    """Names each token by its role, since a template cannot quote every text."""

    def around(text: str) -> list[str]:
        return [piece for piece in ("bos", text, "eos") if piece in ends or piece == text]

    tokens = [{"id": role, "ids": [number], "tokens": [token]} for role, (token, number) in ends.items()]
    return processors.TemplateProcessing(single=around("$A"), pair=around("$A") + around("$B"), special_tokens=tokens)


def _chat_template(metadata: dict[str, Any]) -> str | dict[str, str] | None:
    key = "tokenizer.chat_template"
    named = {name.removeprefix(f"{key}."): text for name, text in metadata.items() if name.startswith(f"{key}.")}
    default = {"default": metadata[key]} if key in metadata else {}
    if not all(isinstance(text, str) for text in (default | named).values()):
        raise PackweightError(f"{key} is not text")
    return default | named if named else metadata.get(key)
