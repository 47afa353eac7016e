import base64
import json

import pytest
import transformers
from gguf_files import read_gguf, write_gguf
from llama_cpp_vocabulary import ids_in_llama_cpp
from tiny_models import character_tokenizer, tiny_model
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

import packweight as pw
from packweight.checkpoints.gguf.writing import GGUFWriter
from packweight.checkpoints.publishing import Output
from packweight.models.gguf.export_tokenizer import export_tokenizer, tokenizer_keys

PREFIX, OURS, SPACE = "tokenizer.ggml.", "packweight.tokenizer", "\u2581"
LINES = [
    "The other lantern doesn't burn; it's 12345.67 times older than the three others!",
    "def f(x):\treturn {'a': x ** 2}  # two  spaces,   three and  42",
    "Gr\u00f6\u00dfe caf\u00e9 \u041f\u0440\u0438\u0432\u0435\u0442 \u4f60\u597d \U0001f642",
]
TEXTS = [*LINES, "\n\n".join(LINES), " leading ", "a<s> b </s>c <new> the<new>re", "cafe\u0301 \u16a0", ""]
SPECIALS = ["<unk>", "<s>", "</s>"]
TEMPLATES = {"default": "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}", "tool_use": "tools"}


def trained(model, trainer, pre_tokenizer):
    backend = Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizer
    backend.train_from_iterator(LINES, trainer)
    return json.loads(backend.to_str())["model"]


def pairs(pre_tokenizer, **options):
    trainer = trainers.BpeTrainer(vocab_size=420, show_progress=False, **options)
    model = trained(models.BPE(), trainer, pre_tokenizer)
    return {"vocab": model["vocab"], "merges": [tuple(merge) for merge in model["merges"]]}


def byte_pairs():
    whole = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pairs(whole, special_tokens=SPECIALS, initial_alphabet=whole.alphabet())


def piece_pairs():
    specials = SPECIALS + [f"<0x{byte:02X}>" for byte in range(256)]
    return pairs(pre_tokenizers.Metaspace(split=False), special_tokens=specials)


def unigram():
    trainer = trainers.UnigramTrainer(vocab_size=120, special_tokens=["<pad>", "</s>", "<unk>"], show_progress=False)
    pieces = trained(models.Unigram(), trainer, pre_tokenizers.Metaspace())["vocab"]
    backend = Tokenizer(models.Unigram(list(map(tuple, pieces)), 2))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", unk_token="<unk>", pad_token="<pad>")


def byte_level(*first, model=None, **stages):
    backend = Tokenizer(models.BPE(**(model or byte_pairs())))
    backend.pre_tokenizer = pre_tokenizers.Sequence([*first, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    backend.decoder = decoders.ByteLevel()
    for name, stage in stages.items():
        setattr(backend, name, stage)
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATES)


def added(tokenizer, *tokens):
    tokenizer.add_tokens(list(tokens))
    return tokenizer


def changed(tokenizer, **settings):
    for name, value in settings.items():
        setattr(tokenizer, name, value)
    return tokenizer


def template(single):
    return processors.TemplateProcessing(single, special_tokens=[("<unk>", 0), ("<s>", 1), ("</s>", 2)])


def without_last_merges(model):
    return model | {"merges": model["merges"][:-30]}


def word_pieces(**options):
    trainer = trainers.WordPieceTrainer(
        special_tokens=["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"], show_progress=False
    )
    vocabulary = trained(models.WordPiece(), trainer, pre_tokenizers.BertPreTokenizer())["vocab"]
    return transformers.BertTokenizer(vocabulary, **options)


# With the name of the kind or the pre-tokenizer that llama.cpp is given.
FOR_LLAMA_CPP = {
    "plain": ("gpt-2", byte_level),
    "digits": ("smollm", lambda: byte_level(pre_tokenizers.Digits(True), post_processor=template("<s> $A"))),
    "qwen": ("qwen2", lambda: added(transformers.Qwen2Tokenizer(**byte_pairs()), "<new>", "<|marker|>")),
    "llama": ("llama", lambda: transformers.LlamaTokenizer(**piece_pairs(), add_bos_token=True)),
    "phi3": ("llama", lambda: added(transformers.LlamaTokenizer(**piece_pairs()), AddedToken("<new>", rstrip=True))),
    "gemma": (
        "llama",
        lambda: added(transformers.GemmaTokenizer(**piece_pairs()), AddedToken(SPACE * 2, normalized=False)),
    ),
    "unigram": ("t5", unigram),
    "word pieces": ("bert", word_pieces),
    "cased word pieces": ("bert", lambda: added(word_pieces(do_lower_case=False), "<new>")),
    "accented word pieces": ("bert", lambda: word_pieces(strip_accents=False)),
    "settings": ("gpt-2", lambda: changed(byte_level(), padding_side="left", pad_token="!", model_max_length=9)),
    "whole words": (
        "gpt-2",
        lambda: byte_level(model=pairs(pre_tokenizers.ByteLevel(False)) | {"ignore_merges": True}),
    ),
}
# With the reason why llama.cpp is given none.
NOT_FOR_LLAMA_CPP = {
    "other cuts": ("no name", lambda: byte_level(pre_tokenizers.Split("e", "isolated"))),
    "lower case": ("would cut", lambda: byte_level(normalizer=normalizers.Lowercase())),
    "compatibility": ("would cut", lambda: byte_level(normalizer=normalizers.NFKC())),
    "replacement": ("would cut", lambda: byte_level(normalizer=normalizers.Replace("lantern", "lamp"))),
    "single word": ("added token", lambda: added(byte_level(), AddedToken("ern", single_word=True))),
    "two markers": ("cannot add", lambda: byte_level(post_processor=template("<unk> <s> $A"))),
    "unmerged": ("not merge", lambda: transformers.LlamaTokenizer(**without_last_merges(piece_pairs()))),
    "unreachable": (
        "not merge",
        lambda: byte_level(model=without_last_merges(pairs(pre_tokenizers.ByteLevel(False))) | {"ignore_merges": True}),
    ),
    "added word": ("added token", lambda: added(word_pieces(), "ernie")),
    "joined Chinese": ("would cut", lambda: word_pieces(tokenize_chinese_chars=False)),
    "characters": ("no such WordLevel", character_tokenizer),
}


def write(path, tokenizer, config=None):
    keys = export_tokenizer(tokenizer, config or transformers.LlamaConfig(vocab_size=len(tokenizer) + 5))
    with Output(path / "x.gguf") as output:
        GGUFWriter(output, {"general.architecture": "llama"} | keys, ()).write(())
    return path / "x.gguf"


def edited(file, **changes):
    keys = read_gguf(file)[0] | changes
    return pw.load_tokenizer(write_gguf(file.with_name("edited.gguf"), keys))


def assert_same(ours, source):
    assert ours.get_vocab() == source.get_vocab()
    assert list(map(repr, ours.added_tokens_decoder.values())) == list(map(repr, source.added_tokens_decoder.values()))
    for name in ("special_tokens_map", "all_special_ids", "chat_template", "padding_side", "model_max_length"):
        assert getattr(ours, name) == getattr(source, name), name
    for text in TEXTS:
        assert ours(text) == source(text) and ours(text, "the", truncation=True) == source(text, "the", truncation=True)
        ids = [*source.encode(text), len(source) + 1]
        for skip in (False, True):
            assert ours.decode(ids, skip_special_tokens=skip) == source.decode(ids, skip_special_tokens=skip)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FOR_LLAMA_CPP)
def test_a_tokenizer_comes_back_whole_and_is_stored_once(name, tmp_path):
    kind, make = FOR_LLAMA_CPP[name]
    file = write(tmp_path, source := make())
    keys = pw.read_metadata(file)["metadata"]
    assert kind in (keys[PREFIX + "model"], keys[PREFIX + "pre"]) and len(keys[PREFIX + "tokens"]) == len(source) + 5
    assert name == "unigram" or len(keys[OURS]) < 2000  # only a freshly trained one has scores beyond float32
    assert_same(pw.load_tokenizer(file), source)
    pw.load_tokenizer(file).save_pretrained(tmp_path / "folder")
    assert name == "settings" or pw.load_tokenizer(tmp_path / "folder")(TEXTS) == source(TEXTS)


@pytest.mark.parametrize("name", NOT_FOR_LLAMA_CPP)
def test_llama_cpp_gets_no_vocabulary_that_it_would_use_differently(name, tmp_path):
    reason, make = NOT_FOR_LLAMA_CPP[name]
    with pytest.warns(UserWarning, match=f"only token ids.*{reason}"):
        file = write(tmp_path, source := make())
    keys = pw.read_metadata(file)["metadata"]
    assert keys[PREFIX + "model"] == "none" and PREFIX + "tokens" not in keys
    assert_same(pw.load_tokenizer(file), source)


@pytest.mark.peers
@pytest.mark.parametrize("name", [name for name in FOR_LLAMA_CPP if name != "whole words"])
def test_llama_cpp_gives_the_sources_ids(name, tmp_path):
    source = FOR_LLAMA_CPP[name][1]()
    assert ids_in_llama_cpp(write(tmp_path, source), LINES) == source(LINES).input_ids


@pytest.mark.hub
@pytest.mark.peers
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2"),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "gpt2"),
        ("openai-community/gpt2", "gpt2"),
        ("google/flan-t5-small", "t5"),
        ("openai/whisper-tiny", "none"),
        ("google-bert/bert-base-uncased", "bert"),
        ("google-bert/bert-base-cased", "bert"),
    ],
)
def test_published_tokenizers(name, kind, tmp_path):
    file = write(tmp_path, source := pw.load_tokenizer(name), transformers.AutoConfig.from_pretrained(name))
    assert pw.read_metadata(file)["metadata"][PREFIX + "model"] == kind
    assert_same(pw.load_tokenizer(file), source)
    assert kind == "none" or ids_in_llama_cpp(file, TEXTS) == source(TEXTS).input_ids


@pytest.mark.filterwarnings("error")
def test_a_class_with_its_own_decoding_is_kept(tmp_path):
    markers = ["<|startoftranscript|>", "<|en|>", "<|zh|>", "<|transcribe|>", "<|notimestamps|>"]
    source = transformers.WhisperTokenizer(**byte_pairs(), extra_special_tokens=markers)
    source.set_prefix_tokens(language="zh")
    ours = pw.load_tokenizer(write(tmp_path, source, transformers.WhisperConfig(vocab_size=600)))
    assert_same(ours, source)
    timed = [len(source), 70, len(source) + 50]
    assert ours.decode(timed, decode_with_timestamps=True) == source.decode(timed, decode_with_timestamps=True)
    assert ours.language == "zh"


def test_a_class_with_a_choice_of_languages_is_kept(tmp_path):
    source = transformers.NllbTokenizer(**piece_pairs(), src_lang="fra_Latn")
    ours = pw.load_tokenizer(write(tmp_path, source, transformers.M2M100Config()))
    french = source.encode("the")
    assert ours.encode("the") == french
    ours.src_lang = source.src_lang = "deu_Latn"
    assert ours.encode("the") == source.encode("the") != french


def test_the_rules_in_tokenizer_json_win_over_those_of_its_class(tmp_path):
    source = byte_level(pre_tokenizers.Digits(True))
    source.save_pretrained(tmp_path)
    file = write(tmp_path, transformers.GPT2Tokenizer.from_pretrained(tmp_path))
    assert pw.read_metadata(file)["metadata"][PREFIX + "pre"] == "smollm"
    assert pw.load_tokenizer(file)(TEXTS).input_ids == source(TEXTS).input_ids


def test_tokens_without_a_row_are_refused_but_for_placeholders(tmp_path):
    source = byte_level()
    config = transformers.LlamaConfig(vocab_size=len(source))
    file = write(tmp_path, added(source, AddedToken("<image_soft_token>", special=True)), config)
    assert len(pw.read_metadata(file)["metadata"][PREFIX + "tokens"]) == config.vocab_size
    assert_same(pw.load_tokenizer(file), source)
    with pytest.raises(pw.PackweightError, match=r"none for '<new>'.*resize_token_embeddings"):
        tokenizer_keys(config, added(source, "<new>"))


def test_a_tokenizer_that_is_code_cannot_be_stored():
    class Shouting(PreTrainedTokenizerFast):
        def __call__(self, texts, **options):
            return super().__call__([text.upper() for text in texts], **options)

    config = transformers.LlamaConfig(vocab_size=600)
    for tokenizer in (transformers.ByT5Tokenizer(), Shouting(tokenizer_object=byte_level().backend_tokenizer)):
        with pytest.raises(pw.PackweightError, match="GGUF can"):
            export_tokenizer(tokenizer, config)
        with pytest.warns(UserWarning, match="gets no tokenizer"):
            assert tokenizer_keys(config, tokenizer) == {PREFIX + "model": "none"}


def test_a_given_tokenizer_is_stored_or_refused(tmp_path):
    with pytest.raises(pw.PackweightError, match="GGUF can"):
        pw.save(tiny_model("llama"), tmp_path / "x.gguf", tokenizer=transformers.ByT5Tokenizer())
    assert not list(tmp_path.iterdir())


def test_a_broken_tokenizer_is_not_taken_for_none(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{")
    model = pw.from_pretrained(tmp_path)
    with pytest.raises(pw.PackweightError, match="cannot read the tokenizer"):
        pw.save(model, tmp_path / "x.gguf")


def test_later_edits_to_the_keys_of_llama_cpp_win(tmp_path):
    source = changed(byte_level(post_processor=template("<s> $A")), eos_token=None, padding_side="left")
    file = write(tmp_path, source)
    assert pw.load_tokenizer(file).eos_token is None
    ours = edited(file, **{PREFIX + "eos_token_id": 0, "tokenizer.chat_template": "new"})
    assert (ours.eos_token, ours.chat_template["default"], ours.padding_side) == ("<unk>", "new", "left")
    assert ours("a", "b") == source("a", "b")
    assert edited(file, **{PREFIX + "add_bos_token": False}).encode("a") == source.encode("a")[1:]
    assert edited(file, **{PREFIX + "pre": "smollm"}).tokenize("12345") == list("12345") != source.tokenize("12345")
    tokens = read_gguf(file)[0][PREFIX + "tokens"]
    assert edited(file, **{PREFIX + "tokens": ["<unk>", "<b>", *tokens[2:]]}).encode("<b>") == [1, 1]


DOUBLING = {"type": "Replace", "pattern": {"String": "a"}, "content": "aa"}
HUGE_TRIE = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(b"\xff" * 8).decode()}
NO_MARKER = {"type": "TemplateProcessing", "special_tokens": {}}
NO_MARKER |= dict.fromkeys(("single", "pair"), ({"SpecialToken": {"id": "x", "type_id": 0}},))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"class": "AutoModel"}, "no tokenizer class"),
        ({"tokens": {"length": 10**12, "runs": []}}, "does not fit"),
        ({"flags": {"length": 10**12, "runs": [[10**12 - 1, [1]]]}}, "does not fit"),
        ({"cuts": "1" * 10**5}, "more merges"),
        ({"normalizer": {"type": "Sequence", "normalizers": [DOUBLING] * 60}}, "times as long"),
        ({"normalizer": {"normalizers": [DOUBLING]}}, "no type"),
        ({"normalizer": HUGE_TRIE}, "charsmap is damaged"),
        ({"post_processor": NO_MARKER}, "cannot be built"),
        ({"eos_token": 10**9}, "cannot be built"),
    ],
)
def test_a_bad_key_of_ours_is_refused(values, message, tmp_path):
    file = write(tmp_path, byte_level())
    stored = json.loads(read_gguf(file)[0][OURS])
    stored["values"] |= values
    with pytest.raises(pw.PackweightError, match=message):
        edited(file, **{OURS: json.dumps(stored)})


def test_a_key_of_ours_names_no_file_and_has_a_version(tmp_path):
    file = write(tmp_path, source := byte_level())
    stored = json.loads(read_gguf(file)[0][OURS])
    stored["values"] |= {
        f"settings.{name}": str(file) for name in ("vocab_file", "name_or_path", "encode", "_tokenizer")
    }
    ours = edited(file, **{OURS: json.dumps(stored)})
    assert str(file) not in repr(vars(ours)) and ours.encode("the") == source.encode("the")
    for text, message in ((json.dumps(stored | {"version": 2}), "newer packweight"), ("[" * 10**5, "damaged")):
        with pytest.raises(pw.PackweightError, match=message):
            edited(file, **{OURS: text})
