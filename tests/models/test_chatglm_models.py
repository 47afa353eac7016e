import base64
import io
import json
import shutil

import pytest
import sentencepiece
import torch
from folders import edit_json
from support import DATA, relative_error
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from torch import nn
from transformers.convert_slow_tokenizer import bytes_to_unicode

import packweight as pw

TEXTS = ["People study philosophy,  and soprano singers 12345.", " leading space\n\nand lines ", "你好世界 🙂"]
CHAT = [{"role": role, "content": text} for role, text in [("user", "Hi"), ("assistant", "Yes"), ("user", "你好")]]
GLM4_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(DATA / "chatglm/models/chatglm3_int8", tmp_path / "model", copy_function=shutil.copyfile)


@pytest.fixture
def pieces(folder):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS[:2] * 4),
        model_writer=model,
        model_type="bpe",
        vocab_size=320,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.fixture
def table(folder):
    tiktoken = pytest.importorskip("tiktoken")
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trained.train_from_iterator(TEXTS, trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet))
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    ranks = {bytes(map(byte_of.get, token)): rank for token, rank in trained.get_vocab().items()}
    lines = [b"%s %d\n" % (base64.b64encode(token), ranks[token]) for token in sorted(ranks, key=ranks.get)]
    (folder / "tokenizer.model").write_bytes(b"".join(lines))
    return tiktoken.Encoding("table", pat_str=GLM4_PATTERN, mergeable_ranks=ranks, special_tokens={})


def chat_ids(tokenizer):
    return tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=True)["input_ids"]


def test_chatglm3_tokenizes_as_sentencepiece_does(folder, pieces):
    (folder / "tokenization_chatglm.py").write_text("raise SystemExit('<|assistant|>')")
    tokenizer, size = pw.load_tokenizer(folder), len(pieces)
    prefix, roles = [size + 1, size + 3], {"user": size + 6, "assistant": size + 7}
    for text in TEXTS:
        assert tokenizer(text)["input_ids"] == prefix + pieces.encode(text)
        assert tokenizer.decode([*prefix, *pieces.encode(text), size + 50], skip_special_tokens=True) == text
    turns = [[roles[turn["role"]], *pieces.encode("\n"), *pieces.encode(turn["content"])] for turn in CHAT]
    expected = [*prefix, *(token for turn in turns for token in turn), roles["assistant"]]
    assert chat_ids(tokenizer) == expected
    assert tokenizer(["a", "a b c"], padding=True)["input_ids"][0][0] == pieces.unk_id()
    assert pw.from_pretrained(folder).generation_config.eos_token_id == [2, size + 6, size + 8]
    tokenizer.chat_template = tokenizer.chat_template.replace("<sop>", "sop")  # the published spelling
    assert chat_ids(tokenizer) == expected


def test_chatglm2_chats_in_rounds(folder, pieces):
    edit_json(folder / "tokenizer_config.json", name_or_path="THUDM/chatglm2-6b")
    tokenizer, size = pw.load_tokenizer(folder), len(pieces)
    prompt = "[Round 1]\n\n问:Hi\n\n答:Yes\n\n[Round 2]\n\n问:你好\n\n答:".replace(":", "\uff1a")
    assert chat_ids(tokenizer) == [size + 1, size + 3, *pieces.encode(prompt)]
    assert len(tokenizer) == size + 5


def test_glm4_tokenizes_as_tiktoken_does(folder, table):
    tokenizer, size = pw.load_tokenizer(folder), table.n_vocab
    prefix, roles = [size + 2, size + 4], {"user": size + 7, "assistant": size + 8}
    for text in TEXTS:
        assert tokenizer(text)["input_ids"] == prefix + table.encode(text)
        assert tokenizer.decode(prefix + table.encode(text), skip_special_tokens=True) == text
    turns = [[roles[turn["role"]], *table.encode("\n" + turn["content"])] for turn in CHAT]
    assert chat_ids(tokenizer) == [*prefix, *(token for turn in turns for token in turn), roles["assistant"]]


@pytest.mark.parametrize("kind", ["chatglm2", "chatglm3", "glm-4"])
@pytest.mark.parametrize("layout", ["chatglm", "glm"])
def test_a_tokenizer_survives_saving(folder, kind, layout, request, tmp_path):
    request.getfixturevalue("table" if kind == "glm-4" else "pieces")
    edit_json(folder / "config.json", _name_or_path=kind)
    model, tokenizer = pw.from_pretrained(folder), pw.load_tokenizer(folder)
    if layout == "glm":
        pw.dequantize_model(model)
    pw.save(model, tmp_path / "again", tokenizer=tokenizer if layout == "glm" else None)
    assert json.loads((tmp_path / "again/config.json").read_text())["model_type"] == layout
    again = pw.load_tokenizer(tmp_path / "again")
    assert (chat_ids(again), again(TEXTS), len(again)) == (chat_ids(tokenizer), tokenizer(TEXTS), len(tokenizer))


def test_a_damaged_tokenizer_is_refused(folder):
    (folder / "tokenizer.model").write_bytes(b"\xff" * 40)
    with pytest.raises(pw.PackweightError, match="tokenizer"):
        pw.load_tokenizer(folder)


@pytest.mark.parametrize(
    ("changes", "rope"),
    [
        ({"rope_ratio": 50}, {"rope_type": "default", "rope_theta": 5e5}),
        ({"rope_ratio": 16}, {"rope_type": "linear", "rope_theta": 1e4, "factor": 16}),
        ({"rope_ratio": 16, "_name_or_path": "chatglm3"}, {"rope_type": "default", "rope_theta": 16e4}),
        ({"rope_ratio": 4, "_name_or_path": "chatglm2"}, {"rope_type": "linear", "rope_theta": 1e4, "factor": 4}),
    ],
)
def test_rope_ratio_keeps_its_meaning(folder, changes, rope):
    edit_json(folder / "config.json", **changes)
    pw.save(pw.from_pretrained(folder), folder)
    assert pw.from_pretrained(folder).config.rope_parameters == rope | {"partial_rotary_factor": 0.5}


@pytest.mark.parametrize(
    "change", [{"rmsnorm": False}, {"pre_seq_len": 8}, {"add_bias_linear": True}, {"kv_channels": 0}]
)
def test_what_glm_cannot_express_is_refused(folder, change):
    edit_json(folder / "config.json", **change)
    with pytest.raises(pw.PackweightError, match=next(iter(change))):
        pw.from_pretrained(folder)


def test_first_generation_weights_open_without_a_model(tmp_path):
    def module():
        layers = nn.ModuleDict({"word_embeddings": nn.Embedding(40, 64), "dense": nn.Linear(64, 64)})
        return nn.ModuleDict({"transformer": layers, "lm_head": nn.Linear(64, 40, bias=False)})

    state = module().half().state_dict()
    state |= {name: pw.quantize(weight, "int4") for name, weight in state.items() if weight.dim() == 2}
    state["lm_head.weight"] = table = state["transformer.word_embeddings.weight"]
    edit_json(tmp_path / "config.json", model_type="chatglm", position_encoding_2d=True, inner_hidden_size=256)
    pw.save(state, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_embeddings"]
    target, ids = module(), torch.tensor([3, 39])
    pw.load_into(target, tmp_path)
    assert relative_error(target.transformer.word_embeddings(ids), table.dequantize(torch.float32)[ids]) < 1e-3
    assert target.lm_head.weight.format == "int4"
    with pytest.raises(pw.PackweightError, match=r"first-generation.*pw\.load_into"):
        pw.from_pretrained(tmp_path)
