"""Every name of `tokenizer.ggml.pre` against libllama, and llama.cpp's own tests of its vocabularies."""

import functools
import json
import random
import re
import unicodedata
from pathlib import Path

import pytest
import tiktoken
import transformers
from llama_cpp_vocabulary import LLAMA_CPP_SOURCE, ids_in_llama_cpp, needs_llama_cpp_source
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

import packweight as pw
from packweight.checkpoints.gguf.writing import GGUFWriter
from packweight.checkpoints.publishing import Output
from packweight.models.gguf.export_tokenizer import export_tokenizer
from packweight.models.gguf.pre_tokenizers import PRE_TOKENIZERS

SPACE = "\u2581"
FRAGMENTS = [
    *[" "] * 6, "  ", " " * 4, " " * 7, " " * 19, "\n", "\n\n", "\r\n", "\t", "\u00a0",
    "the", "cat", "A", "HTTP", "Camel", "snake_", "'s", "'LL", "'re", "IMGIMGABZ", "<sentinel:7>",
    "1", "42", "365", "2024", "1234567", "\u00bd", "\u00b2",
    ".", ",", "...", "!?", "/", "(", ")", "[", "<", "+=", "$", "|", "`", "~", "-", '"', "\u2026", "\u201c", "\u20ac",
    "\u00e9t\u00e9", "\u00df", "\u043c\u0438\u0440", "\u041c\u0438\u0440", "\u4e2d\u6587", "\u304b\u306a",
    "\ud55c\uae00", "\u3105", "\u0e40\u0e21", "\u0915\u093f", "\u0633\u0644", "\u3002", "\uff0c", "\u200c",
    "\U0001f999",
]  # fmt: skip
SEPARATOR = "\n__ggml_vocab_test__\n"
UNREACHABLE = "zzq"  # a word of the vocabulary that no merges build
# llama.cpp never looks these models' words up whole, though their own tokenizers do.
WHOLE_WORDS_IN_THE_SOURCE = ("gpt-4o", "llama4", "kimi-k2")


def approximated(name):
    """Text that llama.cpp does not cut as the model does. docs/tokenizers.md lists the same."""
    patterns = "".join(PRE_TOKENIZERS[name].patterns)
    if name == "kimi-k2":
        return "[a-z\u0080-\uffff][A-Z\u041c]|\u093f"
    found = []
    if r"\p{Lu}" in patterns:  # it knows the case of ASCII letters alone, and for some names of none
        found.append("[\u00e9\u00df\u043c\u0440\u041c]")
        if name in ("flint", "youtu", "tiny_aya", "cohere2moe"):
            found.append("[a-z\u0080-\uffff][A-Z]")
    if name in ("afmoe", "tiny_aya", "cohere2moe"):  # it does not cut before a number
        found.append(r"\s\s[0-9\u00bd\u00b2]")
    if r"\b" in patterns:
        found.append("[0-9][^\\s!-/]|[\u00bd\u00b2]")
    return "|".join(found) or "(?!)"


@functools.cache
def texts():
    choices = random.Random(0).choices
    return ["".join(choices(FRAGMENTS, k=2 + number % 7)) for number in range(1500)]


@functools.cache
def vocabulary(alphabet):
    """Trained on uncut text, so that a missing cut lets some merge apply."""
    backend, special, lines = Tokenizer(models.BPE()), ["<unk>", "<s>", "</s>"], texts()
    types, initial = [2, 3, 3], []
    if alphabet == "bytes":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        initial = pre_tokenizers.ByteLevel.alphabet()
    else:  # a merge has no way to hold a space, and these models do not merge line breaks with text
        backend.pre_tokenizer = pre_tokenizers.Split(Regex("[\n ]"), "isolated")
        lines = [*lines, *map(str.lower, lines), " "]
    if alphabet == "sentencepiece":
        backend.normalizer = normalizers.Replace(" ", SPACE)
        special, types = special + [f"<0x{byte:02X}>" for byte in range(256)], types + [6] * 256
    options = {"special_tokens": special, "initial_alphabet": initial, "max_token_length": 12}
    backend.train_from_iterator(lines, trainers.BpeTrainer(vocab_size=4000, show_progress=False, **options))
    model = json.loads(backend.to_str())["model"]
    tokens = [*model["vocab"], UNREACHABLE]
    return {
        "tokens": tokens,
        "token_type": types + [1] * (len(tokens) - len(types)),
        "merges": list(map(" ".join, model["merges"])),
    }


@pytest.mark.peers
@pytest.mark.filterwarnings("ignore:this GGUF file does not name")
@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_each_name_gives_the_ids_of_llama_cpp(name, tmp_path):
    keys = {"model": "whitespace" if name == "whitespace" else "gpt2", "pre": name}
    keys |= vocabulary(PRE_TOKENIZERS[name].alphabet) | {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if name == "domyn-small":
        keys["metaspace.prepend_scheme"] = "first"
    if name == "mmbert":  # its line breaks are added tokens
        keys["token_type"] = [4 if t == "\n" else k for t, k in zip(keys["tokens"], keys["token_type"], strict=True)]
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    with Output(file := tmp_path / "x.gguf") as output:
        GGUFWriter(output, {"general.architecture": "llama"} | keys, ()).write(())
    cases = [text for text in texts() if not re.search(approximated(name), text)]
    assert len(cases) > 500
    if name not in WHOLE_WORDS_IN_THE_SOURCE and PRE_TOKENIZERS[name].alphabet == "bytes":
        cases.append(UNREACHABLE)
    pairs = zip(cases, pw.load_tokenizer(file)(cases).input_ids, ids_in_llama_cpp(file, cases), strict=True)
    assert sorted((text for text, ours, theirs in pairs if ours != theirs), key=len)[:8] == []


@pytest.mark.peers
@needs_llama_cpp_source
def test_no_name_of_llama_cpp_is_missing():
    source = (LLAMA_CPP_SOURCE / "src" / "llama-vocab.cpp").read_text()
    assert set(re.findall(r'tokenizer_pre == "(.+?)"', source)) == set(PRE_TOKENIZERS)


@pytest.mark.peers
@needs_llama_cpp_source
@pytest.mark.filterwarnings("ignore:this GGUF file does not name")
@pytest.mark.parametrize("file", sorted(LLAMA_CPP_SOURCE.glob("models/ggml-vocab-*.gguf")), ids=lambda file: file.stem)
def test_the_vocabularies_of_llama_cpp(file):
    tokenizer, tests = pw.load_tokenizer(file), Path(f"{file}.inp")
    if tests.exists():
        cases = tests.read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
        expected = [list(map(int, line.split())) for line in Path(f"{file}.out").read_text().splitlines()]
        found = tokenizer(cases, add_special_tokens=False).input_ids
    else:
        cases = [text for text in texts()[:300] if text.strip()]
        expected, found = ids_in_llama_cpp(file, cases), tokenizer(cases).input_ids
    for text, ours, theirs in zip(cases, found, expected, strict=True):
        is_composed = isinstance(tokenizer.backend_tokenizer.normalizer, normalizers.NFC)
        assert ours == theirs or (is_composed and not unicodedata.is_normalized("NFC", text)), text


def pieces(name, text):
    return [decoders.ByteLevel().decode([piece]) for piece, _ in PRE_TOKENIZERS[name].build().pre_tokenize_str(text)]


def test_kimi_cuts_as_tiktoken_does_by_its_published_pattern():
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
    words = [rf"[^\r\n\p{{L}}\p{{N}}]?{upper}{a}{lower}{b}(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for a, b in ("*+", "+*")]
    pattern = "|".join([r"[\p{Han}]+", *words, r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"])
    cases = texts()[:150]
    parts = {t[a:b].encode() for t in cases for b in range(len(t) + 1) for a in range(b)}  # so each piece is a token
    ranks = {part: rank for rank, part in enumerate(sorted(parts))}
    source = tiktoken.Encoding("kimi", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    for text in cases:
        assert pieces("kimi-k2", text) == [source.decode([number]) for number in source.encode(text)]


def test_the_writer_tells_all_rules_apart():
    families = {family: name for name, family in PRE_TOKENIZERS.items() if family.alphabet == "bytes"}
    alphabet = {letter: number for number, letter in enumerate(pre_tokenizers.ByteLevel.alphabet())}
    for family in families:
        backend = Tokenizer(models.BPE(alphabet, [], ignore_merges=family.whole_words))
        backend.pre_tokenizer, backend.decoder = family.build(), decoders.ByteLevel()
        source = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
        written = export_tokenizer(source, transformers.LlamaConfig(vocab_size=256))["tokenizer.ggml.pre"]
        assert PRE_TOKENIZERS[written][:2] == family[:2], (families[family], written)
