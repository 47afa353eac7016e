"""The stages of each kind of tokenizer that `tokenizer.ggml.model` names.

Each function sets the rules of a pipeline, and returns the ends that are added unless the file says not to.
"""

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from packweight.architectures.record import Values
from packweight.errors import PackweightError
from packweight.models.gguf.pre_tokenizers import PRE_TOKENIZERS
from packweight.models.gguf.tokenizer_spec import checked_charsmap
from packweight.models.gguf.vocabulary import PREFIX, SPACE, list_of, tokenizer_kind

Ends = dict[str, tuple[str, int]]  # a role -> its token and id


def _named_rules(metadata: Values, pipeline: Tokenizer) -> list[str]:
    name = metadata.get(PREFIX + "pre") or "default"
    if name not in PRE_TOKENIZERS:
        raise PackweightError(f"the pre-tokenizer {name!r} is unknown, and another would cut text differently")
    family = PRE_TOKENIZERS[name]
    if family.alphabet == "sentencepiece":
        _sentencepiece(metadata, pipeline)
        return ["bos"] if family.adds_bos else []
    steps: list[normalizers.Normalizer] = [normalizers.Replace(Regex(old), new) for old, new in family.replacements]
    if metadata.get(PREFIX + "normalizer.nfc", family.composed):
        steps.insert(0, normalizers.NFC())
    pipeline.model, pipeline.pre_tokenizer = models.BPE(ignore_merges=family.whole_words), family.build()
    pipeline.decoder = decoders.ByteLevel() if family.alphabet == "bytes" else decoders.Fuse()
    drops_spaces = tokenizer_kind(metadata) == "whitespace"
    if drops_spaces:
        pipeline.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        pipeline.decoder = decoders.WordPiece(cleanup=False)  # puts a space between tokens
    if family.lowercase or (drops_spaces and metadata.get(PREFIX + "normalizer.lowercase")):
        steps.append(normalizers.Lowercase())
    if steps:
        pipeline.normalizer = normalizers.Sequence(steps) if steps[1:] else steps[0]
    return ["bos"] if family.adds_bos else []


def _sentencepiece(metadata: Values, pipeline: Tokenizer) -> list[str]:
    pipeline.model = models.BPE(fuse_unk=True, byte_fallback=True)
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if tokenizer_kind(metadata) == "llama":
        if has_prefix := metadata.get(PREFIX + "add_space_prefix", True):
            encoding.append(normalizers.Prepend(SPACE))
    elif has_prefix := metadata.get(PREFIX + "pre") == "mmbert":
        pipeline.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "always")
    elif has_prefix := metadata.get(PREFIX + "metaspace.prepend_scheme") == "first":
        pipeline.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "first", split=False)
    if has_prefix:
        decoding.append(decoders.Strip(" ", left=1))
    pipeline.normalizer, pipeline.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
    return ["bos"]


def _unigram(metadata: Values, pipeline: Tokenizer) -> list[str]:
    steps: list[normalizers.Normalizer] = [normalizers.NFC()] if metadata.get(PREFIX + "normalizer.nfc") else []
    if table := list_of(metadata, "precompiled_charsmap", int):
        steps.append(normalizers.Precompiled(checked_charsmap(bytes(byte & 0xFF for byte in table))))
    if metadata.get(PREFIX + "remove_extra_whitespaces", False):
        steps += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Replace(Regex(r"\A | \z"), "")]
    pipeline.normalizer = normalizers.Sequence(steps)
    scheme = "always" if metadata.get(PREFIX + "add_space_prefix", True) else "never"
    pipeline.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, scheme)
    pipeline.decoder = decoders.Sequence([decoders.Metaspace(SPACE, scheme), decoders.ByteFallback(), decoders.Fuse()])
    return ["eos"]


def _word_pieces(metadata: Values, pipeline: Tokenizer) -> list[str]:
    lowercase = bool(metadata.get(PREFIX + "normalizer.lowercase", True))
    strip_accents = bool(metadata.get(PREFIX + "normalizer.strip_accents", lowercase))
    pipeline.model = models.WordPiece()
    pipeline.normalizer = normalizers.BertNormalizer(
        lowercase=lowercase, strip_accents=None if strip_accents == lowercase else strip_accents
    )
    pipeline.pre_tokenizer, pipeline.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    return []  # [CLS] and [SEP] are added whatever the file says


KINDS = {
    "gpt2": _named_rules,
    "whitespace": _named_rules,
    "llama": _sentencepiece,
    "gemma4": _sentencepiece,
    "t5": _unigram,
    "bert": _word_pieces,
}


def end_adder(ends: Ends, between: list[str] | None = None, second_type: int = 0) -> processors.PostProcessor:
    """An encoder has the tokens `between` two texts. Without those, each text has its own ends.

    Each token is named by its role, since a template cannot quote every text.
    """
    before, after = ([role] if role in ends else [] for role in ("bos", "eos"))
    second = [f"{piece}:{second_type}" for piece in ("$B", *after)]
    pair = [*before, "$A", *(after + before if between is None else between), *second]
    tokens = [{"id": role, "ids": [number], "tokens": [token]} for role, (token, number) in ends.items()]
    return processors.TemplateProcessing(single=[*before, "$A", *after], pair=pair, special_tokens=tokens)
