"""How BPE tokenizers cut text before merging. A GGUF file gives only a name for it, `tokenizer.ggml.pre`.

The rules are the source models' own. llama.cpp approximates some of them, as docs/tokenizers.md lists.
"""

from typing import Literal, NamedTuple

from tokenizers import Regex, pre_tokenizers


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    whole_words: bool = False  # a piece that is in the vocabulary is one token, whatever the merges say
    composed: bool = False  # the text is first normalized to NFC
    adds_bos: bool = False  # where the file does not say
    # What is merged: bytes; characters with SentencePiece's space and a fallback to bytes; or characters alone.
    alphabet: Literal["bytes", "sentencepiece", "characters"] = "bytes"
    lowercase: bool = False
    replacements: tuple[tuple[str, str], ...] = ()  # (pattern, text), before any cut

    def build(self) -> pre_tokenizers.PreTokenizer:
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*cuts, to_bytes] if self.alphabet == "bytes" else cuts)


_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_OTHERS = r" ?[^\s\p{L}\p{N}]+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"  # groups of three, counted from the right
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u30ff]+"
_DEEPSEEK_SCRIPTS = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+"
_DEEPSEEK_LETTERS = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376\u0377"
    "\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556"
    "\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a"
    "\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f"
    "\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b"
    "\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_AFMOE_SCRIPTS = (
    "[\u4e00-\u9fff\u3400-\u4dbf\u8c48-\ufaff\u3040-\u30ff\uff65-\uff9f\u2f00-\u2fdf\u0e40-\u0eff\u1780-\u17ff"
    "\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af\u1100-\u11ff]+"
)
_YOUTU_SCRIPTS = (
    "[\uac00-\ud7a3\u3131-\u318e]+|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f"
    f"\ufe30-\ufe4f]+|[\u3105-\u312f]+|{_HAN_AND_KANA}"
)
_SPACES_BY_HALVES = "".join(rf"\s{{{2**power}}}(?!\S)|" for power in range(9, 1, -1)) + r"\s{1,2}(?!\S)|\s"


def _words(digits: str, letters: str = r"\p{L}", spaces: str = _SPACES) -> str:
    return rf"{_ENDINGS}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{spaces}"


def _cased(ending: str = "", upper: str = _UPPER, lower: str = _LOWER) -> str:
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


def _cased_words(digits: str, ending: str = "") -> str:
    return rf"{_cased(ending)}|{digits}|{_OTHERS}[\r\n/]*|{_SPACES}"


_ENDING = f"{_ENDINGS}?"
_O200K = _cased_words(_THREE_DIGITS, _ENDING)
_KIMI_WORDS = _cased(_ENDING, *(rf"[{letters}&&[^\p{{Han}}]]" for letters in (_UPPER, _LOWER)))

# The writer takes the first name that fits, so those that older versions of llama.cpp know come first. Files that it
# wrote store their differences from these patterns as text, so a pattern is never reworded.
_FAMILIES = {
    "gpt-2 phi-2 gigachat mellum jais trillion granite-docling exaone4 a.x-4.0 roberta-bpe "
    "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": PreTokenizer((_GPT2,)),
    "mpt olmo modern-bert": PreTokenizer((_GPT2,), composed=True),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano": PreTokenizer(
        (_words(_THREE_DIGITS),), whole_words=True, adds_bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_words(_THREE_DIGITS),)),
    "glm4 glm5": PreTokenizer((_words(_THREE_DIGITS),), whole_words=True),
    "qwen2 deepseek-r1-qwen f2llmv2": PreTokenizer((_words(_DIGIT),), composed=True),
    "stablelm2 megrez hunyuan solar-open grok-2 kormo domyn-edge bailingmoe bailingmoe2 llada-moe": PreTokenizer(
        (_words(_DIGIT),)
    ),
    "qwen35": PreTokenizer((_words(_DIGIT, letters=r"\p{L}\p{M}"),), composed=True),
    "tekken pixtral": PreTokenizer((_cased_words(_DIGIT),), whole_words=True, adds_bos=True),
    "gpt-4o llama4 granite-embed-multi-97m inkling2": PreTokenizer((_O200K,), whole_words=True),
    "minimax-m2 kanana2 talkie": PreTokenizer((_O200K,)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT)),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": PreTokenizer(
        (_THREE_DIGITS, _HAN_AND_KANA, rf"{_DEEPSEEK_WORDS}[\r\n]*|{_SPACES}")
    ),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, _DIGIT)),
    # What llama.cpp applies to a file that names none.
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "afmoe": PreTokenizer((_THOUSANDS, _AFMOE_SCRIPTS, rf"{_DEEPSEEK_WORDS}[\r\n]*|{_SPACES}")),
    "chameleon": PreTokenizer(
        ("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]| {4}| {2}", _DIGIT, r"[\p{P}!-/:-@\[-`{-~]", _GPT2),
        adds_bos=True,
    ),
    "deepseek-llm": PreTokenizer(
        (
            r"[\r\n]",
            rf"\s?[{_DEEPSEEK_LETTERS}]+",
            "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+\z",
            _DEEPSEEK_SCRIPTS,
            r"\p{N}+",
        )
    ),
    "exaone-moe": PreTokenizer(
        (rf"{_ENDINGS}|{_LEAD}\p{{L}}\p{{M}}*(?: ?\p{{L}}\p{{M}}*)*|{_DIGIT}|{_OTHERS}[\r\n/]?|{_SPACES}",)
    ),
    "flint": PreTokenizer((_THREE_DIGITS, _HAN_AND_KANA, rf"{_cased(_ENDING)}| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}")),
    "jais-2": PreTokenizer((_words(_THREE_DIGITS, spaces=rf"\s*[\r\n]+|{_SPACES_BY_HALVES}"),)),
    "k2-horizon": PreTokenizer(
        (rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}\x{{200c}}\x{{200d}}]+|{_THREE_DIGITS}|{_OTHERS}[\r\n]*|{_SPACES}",)
    ),
    "kimi-k2": PreTokenizer(
        (rf"\p{{Han}}+|{_KIMI_WORDS}|{_THREE_DIGITS}|{_OTHERS}[\r\n]*|{_SPACES}",), whole_words=True
    ),
    "laguna": PreTokenizer((r"\n+", _words(_DIGIT))),
    "minicpm5": PreTokenizer((_THREE_DIGITS, _words(r"\p{N}+")), whole_words=True),
    "nemotron-3.5-embed": PreTokenizer(
        (_cased_words(_DIGIT),), whole_words=True, adds_bos=True, replacements=(("(?<=[<\\[])\u200c", ""),)
    ),
    "seed-coder": PreTokenizer((rf"{_ENDINGS}|{_LEAD}\p{{L}}+|{_DIGIT}|{_OTHERS}|{_SPACES}",)),
    "spark2_5": PreTokenizer((_THREE_DIGITS, _HAN_AND_KANA, rf"{_DEEPSEEK_WORDS}|[\r\n]|\s+(?!\S)|\s+", _DIGIT)),
    "superbpe": PreTokenizer((r"\p{N}+", r"(?=(\d{3})+(?!\d))")),
    "tekken-num3": PreTokenizer((_cased_words(_THOUSANDS),), whole_words=True, adds_bos=True),
    "tiny_aya cohere2moe": PreTokenizer((r"\d{1,3}(?=(?:\d{3})*\b)", _O200K)),
    "ufakzeka": PreTokenizer((rf"{_LEAD}\p{{L}}+|{_DIGIT}|{_OTHERS}[\r\n]*|{_SPACES}",)),
    "youtu": PreTokenizer((_YOUTU_SCRIPTS, _cased_words(_DIGIT, _ENDING)), whole_words=True),
    "zonos3": PreTokenizer((r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)",)),
    "gemma4 granite-embed-multi-311m": PreTokenizer((), adds_bos=True, alphabet="sentencepiece"),
    "sarvam-moe domyn-small mmbert": PreTokenizer((), alphabet="sentencepiece"),
    "soprano": PreTokenizer(
        (_DIGIT, r"\s+|[\p{L}\p{N}_]+|[^\p{L}\p{N}_\s]+"),
        alphabet="characters",
        lowercase=True,
        replacements=((r"\s+", " "),),
    ),
    "whitespace": PreTokenizer((r"\S+",), alphabet="characters"),
}

PRE_TOKENIZERS = {name: family for names, family in _FAMILIES.items() for name in names.split()}
