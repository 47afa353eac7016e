import io
import json
import string

import pytest
import sentencepiece
import tokenizers
import transformers
from gguf_files import write_gguf
from huggingface_hub import hf_hub_download

import packweight as pw
from packweight.models.gguf.pre_tokenizers import PRE_TOKENIZERS

LINES = [
    "The quick brown fox doesn't jump; it's 12345.67 times lazier than I'LL ever be!",
    "  def f(x):\treturn {'a': x ** 2}  # two  spaces,   three and  42  ",
    "Größe café naïve Привет, мир! 你好世界 こんにちは 한국어 🙂🚀",
    "CamelCaseWords snake_case http://example.org/a?b=1&c=2 $9.99 (100%)",
]
TEXTS = [*LINES, "\n\n".join(LINES) + "\r\n", " leading", "unseen ᚠ 𝔘 characters", ""]  # noqa: RUF001


def tokenizer_file(path, keys, **prefixed):
    return write_gguf(path / "vocabulary.gguf", keys | {f"tokenizer.ggml.{k}": v for k, v in prefixed.items()})


def byte_level_keys(source, pre):
    data = json.loads(source.to_str())
    added = {token["id"]: 3 if token["special"] else 4 for token in data["added_tokens"]}
    ids = range(source.get_vocab_size())
    return {
        "model": "gpt2",
        "pre": pre,
        "tokens": [source.id_to_token(number) for number in ids],
        "token_type": [added.get(number, 1) for number in ids],
        "merges": [" ".join(merge) for merge in data["model"]["merges"]],
    }


def trained_like(tokenizer_class):
    """A small vocabulary behind the text rules that transformers has for a family."""
    source = tokenizer_class().backend_tokenizer
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    # Trained without the rules, so that there are merges which a wrong rule would allow.
    plain = tokenizers.Tokenizer(tokenizers.models.BPE())
    plain.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=450, initial_alphabet=alphabet, show_progress=False)
    plain.train_from_iterator(LINES, trainer)
    plain.normalizer, plain.pre_tokenizer = source.normalizer, source.pre_tokenizer
    plain.add_special_tokens(["<s>", "<|im_end|>"])
    plain.add_tokens(["<think>"])
    return plain


def sentencepiece_keys(source):
    ids = range(len(source))
    tests = {2: source.is_unknown, 3: source.is_control, 6: source.is_byte, 1: lambda number: True}
    return {
        "tokens": [source.id_to_piece(number) for number in ids],
        "scores": [source.get_score(number) for number in ids],
        "token_type": [next(kind for kind, holds in tests.items() if holds(number)) for number in ids],
    }


def trained_sentencepiece(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES * 5),
        model_writer=model,
        hard_vocab_limit=False,
        normalization_rule_name="identity",
        minloglevel=2,
        num_threads=1,
        **options,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.mark.parametrize(("pre", "family"), [("gpt-2", "GPT2"), ("qwen2", "Qwen2"), ("qwen35", "Qwen3_5")])
def test_byte_level_ids_are_the_sources(tmp_path, pre, family):
    source = trained_like(getattr(transformers, f"{family}Tokenizer"))
    tokenizer = pw.load_tokenizer(tokenizer_file(tmp_path, {}, **byte_level_keys(source, pre)))
    for text in [*TEXTS, "a<|im_end|> b<think>c"]:
        assert tokenizer.encode(text) == source.encode(text).ids
        assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.decode(tokenizer.encode("<s>a<think>"), skip_special_tokens=True) == "a<think>"


def test_granite_does_not_cut_digits_as_its_namesake_does(tmp_path):
    source = trained_like(transformers.GPT2Tokenizer)
    keys = byte_level_keys(source, "refact")
    granite, refact = (
        pw.load_tokenizer(tokenizer_file(tmp_path, {"general.architecture": name}, **keys)).encode(TEXTS[4])
        for name in ("granitemoe", "refact")
    )
    assert granite == source.encode(TEXTS[4]).ids != refact


def test_every_pre_tokenizer_keeps_the_whole_text(tmp_path):
    source = trained_like(transformers.GPT2Tokenizer)
    names = {family: name for name, family in PRE_TOKENIZERS.items() if family.alphabet == "bytes"}
    for name in sorted({*names.values()} - {"default"}):
        tokenizer = pw.load_tokenizer(tokenizer_file(tmp_path, {}, **byte_level_keys(source, name)))
        assert tokenizer.decode(tokenizer.encode(TEXTS[4])) == TEXTS[4], name


@pytest.mark.parametrize("prefix", [True, False])
def test_sentencepiece_ids_are_the_sources(tmp_path, prefix):
    source = trained_sentencepiece(
        model_type="bpe", vocab_size=480, byte_fallback=True, add_dummy_prefix=prefix, remove_extra_whitespaces=False
    )
    keys = sentencepiece_keys(source)
    tokenizer = pw.load_tokenizer(tokenizer_file(tmp_path, {}, model="llama", add_space_prefix=prefix, **keys))
    for text in TEXTS:
        assert tokenizer.encode(text) == source.encode(text, add_bos=True)
        assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text


def test_a_folder_needs_no_more_than_its_sentencepiece_model(tmp_path):
    pytest.importorskip("google.protobuf")
    source = trained_sentencepiece(model_type="bpe", vocab_size=480, byte_fallback=True)
    (tmp_path / "tokenizer.model").write_bytes(source.serialized_model_proto())
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    assert pw.load_tokenizer(tmp_path).encode(LINES[0], add_special_tokens=False) == source.encode(LINES[0])


def test_unigram_ids_are_the_sources(tmp_path):
    source = trained_sentencepiece(vocab_size=150, pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
    keys = sentencepiece_keys(source)
    tokenizer = pw.load_tokenizer(tokenizer_file(tmp_path, {}, model="t5", remove_extra_whitespaces=True, **keys))
    assert [tokenizer.encode(text) for text in TEXTS] == source.encode(TEXTS, add_eos=True)
    assert tokenizer(["a", LINES[0]], padding=True).input_ids[0][-1] == 0


@pytest.mark.parametrize("cased", [False, True])
@pytest.mark.parametrize("early", [False, True])
def test_word_piece_ids_are_the_sources(tmp_path, cased, early):
    """Early converters state neither the casing nor a BOS token, and leave every [marker] without a space."""
    markers = ["[UNK]", "[PAD]", "[SEP]", "[CLS]", "[MASK]"]
    source = transformers.BertTokenizer(do_lower_case=not cased).backend_tokenizer
    trainer = tokenizers.trainers.WordPieceTrainer(vocab_size=300, special_tokens=markers, show_progress=False)
    source.train_from_iterator([*LINES, " ".join(string.ascii_uppercase)], trainer)
    words = [*sorted(source.get_vocab(), key=source.token_to_id)[5:], "[unused0]"]
    source = transformers.BertTokenizer({text: n for n, text in enumerate(markers + words)}, do_lower_case=not cased)
    stored = [word[2:] if word.startswith("##") else "\u2581" + word for word in words]
    keys = {"unknown_token_id": 0, "padding_token_id": 1, "seperator_token_id": 2, "mask_token_id": 4}
    keys |= {"cls_token_id": 3} if early else {"bos_token_id": 3, "normalizer.lowercase": not cased}
    keys["tokens"] = markers + stored[:-1] + (words if early else stored)[-1:]
    ours = pw.load_tokenizer(tokenizer_file(tmp_path, {}, model="bert", token_type=[3] * 5 + [1] * len(words), **keys))
    assert ours.get_vocab() == source.get_vocab() and ours.cls_token == "[CLS]"
    for text in [*TEXTS, "a [MASK] fox", "x" * 101]:
        assert ours(text) == source(text) and ours(text, "The fox") == source(text, "The fox")
        assert ours.decode(ours.encode(text)) == source.decode(source.encode(text))


@pytest.mark.parametrize(
    ("keys", "pair"),
    [
        ({"pre": "roberta-bpe"}, "<a>>b>"),
        ({"pre": "modern-bert", "add_sep_token": False}, "<a>b>"),
        ({"pre": "gpt-2"}, "<a><b>"),
    ],
)
def test_an_encoder_separates_a_pair_of_texts(tmp_path, keys, pair):
    ends = {"bos_token_id": 0, "eos_token_id": 1, "seperator_token_id": 1, "add_bos_token": True, "add_eos_token": True}
    tokenizer = pw.load_tokenizer(tokenizer_file(tmp_path, {}, model="gpt2", tokens=list("<>ab"), **ends, **keys))
    assert tokenizer.decode(tokenizer("a", "b").input_ids) == pair


def test_end_tokens_and_chat_templates(tmp_path):
    source = trained_like(transformers.GPT2Tokenizer)
    bos, eos = map(source.token_to_id, ("<s>", "<|im_end|>"))
    keys = byte_level_keys(source, "llama-bpe") | {"bos_token_id": bos, "eos_token_id": eos, "padding_token_id": -1}
    templates = {
        "tokenizer.chat_template": "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}",
        "tokenizer.chat_template.unsafe": "{{ messages.__class__.__mro__[1].__subclasses__() }}",
    }
    tokenizer = pw.load_tokenizer(tokenizer_file(tmp_path, templates, **keys))
    chat, letter = [{"role": "user", "content": "a"}], source.token_to_id("a")
    assert (tokenizer.encode("a"), tokenizer.pad_token) == ([bos, letter], None)
    assert tokenizer.apply_chat_template(chat)["input_ids"] == [bos, letter, eos]
    with pytest.raises(Exception, match="unsafe"):
        tokenizer.apply_chat_template(chat, chat_template="unsafe")
    tokenizer = pw.load_tokenizer(tokenizer_file(tmp_path, {}, **keys, add_bos_token=False, add_eos_token=True))
    tokenizer.save_pretrained(tmp_path / "saved")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "saved").encode("a") == [letter, eos]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pre": "novel"}, "pre-tokenizer 'novel' is unknown"),
        ({"model": "rwkv"}, "'rwkv' is unknown"),
        ({"model": "bert"}, r"which tokens are \[CLS\]"),
        ({"model": "none"}, "has none"),
        ({"tokens": [1, 2]}, "not a list of str"),
        ({"token_type": [1]}, "2 tokens, 1 token types"),
        ({"model": "t5", "precompiled_charsmap": [255] * 8}, "charsmap is damaged"),
    ],
)
def test_what_cannot_be_built_is_refused(tmp_path, keys, message):
    path = tokenizer_file(tmp_path, {}, **{"model": "gpt2", "pre": "gpt-2", "tokens": ["a", "b"]} | keys)
    with pytest.raises(pw.PackweightError, match=rf"vocabulary\.gguf.*{message}"):
        pw.load_tokenizer(path)


def test_padding_decodes_to_nothing(tmp_path):
    keys = {"tokens": ["a", "[PAD1]", "b", "[PAD3]", "[PAD4]"], "token_type": [1, 5, 1, 5, 5]}
    tokenizer = pw.load_tokenizer(tokenizer_file(tmp_path, {}, model="gpt2", pre="gpt-2", **keys))
    assert (tokenizer.decode([0, 1, 4, 2]), len(tokenizer)) == ("ab", 3)


def test_a_missing_pre_tokenizer_is_not_guessed_silently(tmp_path):
    with pytest.warns(UserWarning, match="does not name its pre-tokenizer"):
        pw.load_tokenizer(tokenizer_file(tmp_path, {}, model="gpt2", tokens=["a", "b"]))


@pytest.mark.hub
def test_a_published_vocabulary(tmp_path):
    source = tokenizers.Tokenizer.from_file(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"))
    tokenizer = pw.load_tokenizer(tokenizer_file(tmp_path, {}, **byte_level_keys(source, "smollm")))
    assert [tokenizer.encode(text) for text in TEXTS] == [source.encode(text).ids for text in TEXTS]


@pytest.mark.parametrize(
    "converter",
    [
        {"model": "gemma4", "add_space_prefix": False},
        {"model": "gemma4", "add_bos_token": False},  # an early file, which llama.cpp corrects
        {"model": "llama", "pre": "gemma4"},  # Ollama's
    ],
)
def test_gemma4_merges_whole_texts_and_falls_back_to_bytes(tmp_path, converter):
    source = transformers.GemmaTokenizer().backend_tokenizer
    source.train_from_iterator(TEXTS[:5], tokenizers.trainers.BpeTrainer(vocab_size=300, show_progress=False))
    trained = json.loads(source.to_str())["model"]
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256))]
    types = [3] * 5 + [6] * 256 + [1] * len(trained["vocab"])
    tokens += trained["vocab"]
    merges = [tuple(merge) for merge in trained["merges"]]
    source = transformers.GemmaTokenizer({token: number for number, token in enumerate(tokens)}, merges)
    keys = {"tokens": tokens, "token_type": types, "merges": list(map(" ".join, merges))} | converter
    ours = pw.load_tokenizer(tokenizer_file(tmp_path, {}, bos_token_id=2, **keys))
    for text in TEXTS:
        assert ours(text).input_ids == [2, *source(text, add_special_tokens=False).input_ids]
        assert ours.decode(ours(text).input_ids[1:]) == text


def test_a_folders_tokenizer_keeps_the_cuts_that_its_file_states(tmp_path):
    """transformers' GPT2Tokenizer replaces them with its own, which loses SmolLM2's splitting of digits."""
    source = trained_like(transformers.GPT2Tokenizer)
    plain = [source.encode(text).ids for text in TEXTS]
    digits = tokenizers.pre_tokenizers.Digits(individual_digits=True)
    source.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([digits, source.pre_tokenizer])
    source.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    ours = pw.load_tokenizer(tmp_path)
    assert [ours(text).input_ids for text in TEXTS] == [source.encode(text).ids for text in TEXTS] != plain


def test_byte_order_marks_in_a_folder(tmp_path):
    trained_like(transformers.GPT2Tokenizer).save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}", encoding="utf-8-sig")
    assert pw.load_tokenizer(tmp_path).apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "a"
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}', encoding="utf-8-sig")
    with pytest.raises(pw.PackweightError, match=r"save tokenizer_config\.json as UTF-8 without a BOM"):
        pw.load_tokenizer(tmp_path)
