import json
import logging

import pytest
import torch
import transformers
from gguf_files import read_gguf, write_gguf
from tiny_models import tiny_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GenerationConfig

import packweight as pw
from packweight.checkpoints.gguf.writing import GGUFWriter
from packweight.checkpoints.publishing import Output
from packweight.cli.sampling import Sampling
from packweight.models.gguf.generation import with_generation_config
from packweight.models.gguf.stop_tokens import stop_tokens

pytestmark = pytest.mark.filterwarnings("ignore:the GGUF file gets no tokenizer")

PREFIX, OURS = "tokenizer.ggml.", "packweight.generation_config"
IDS = torch.tensor([[5, 6, 7]])
IM_END = 3


def tokenizer(**roles):
    texts = ["<unk>", "<s>", "<stop>", "<|im_end|>", *map(chr, range(33, 120))]
    backend = Tokenizer(models.BPE({text: number for number, text in enumerate(texts)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **{"eos_token": "<stop>"} | roles)


def saved(path, **settings):
    model = tiny_model("llama")
    model.generation_config = GenerationConfig(**settings)
    pw.save(model, path / "x.gguf", tokenizer=tokenizer())
    return path / "x.gguf"


def edited(file, changes, foreign=False):
    keys, tensors = read_gguf(file)
    keys = {key: value for key, value in keys.items() if not (foreign and key.startswith("packweight."))}
    return write_gguf(file.with_name("edited.gguf"), keys | changes, tensors)


def settings_of(file):
    stored = json.loads(pw.from_pretrained(file).generation_config.to_json_string(ignore_metadata=True))
    return {name: value for name, value in stored.items() if value is not None}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"eos_token_id": 2},  # and not <|im_end|>, which llama.cpp would add
        {"eos_token_id": [9, 2, 8, IM_END, 7, 6], "pad_token_id": 0, "bos_token_id": 4},
        {"do_sample": True, "temperature": 0.6, "top_k": 0, "top_p": 0.123456789012, "repetition_penalty": 1.05},
        {"num_beams": 3, "max_length": 448, "suppress_tokens": [4, 500], "lang_to_id": {"<|en|>": 9}},
        {"suppress_tokens": [], "stop_strings": ["\n"], "sequence_bias": [[[5, 6], -1.5]]},
    ],
)
def test_the_settings_come_back_as_they_were(settings, tmp_path):
    assert settings_of(saved(tmp_path, **settings)) == settings


def test_llama_cpp_is_told_what_it_has_keys_for(tmp_path):
    sampling = {"temperature": 0.5, "top_k": 7, "top_p": 0.75, "min_p": 0.25, "repetition_penalty": 2}
    file = saved(tmp_path, do_sample=True, suppress_tokens=[4, 500], eos_token_id=[9, IM_END, 2, 8], **sampling)
    keys = read_gguf(file)[0]
    names = ("temp", "top_k", "top_p", "min_p", "penalty_repeat")
    assert [keys[f"general.sampling.{name}"] for name in names] == list(sampling.values())
    assert keys[PREFIX + "suppress_tokens"] == [4]
    assert {keys[f"{PREFIX}{role}_token_id"] for role in ("eos", "eot", "eom")} == {2, 8, 9}


def test_more_stop_tokens_than_llama_cpp_can_be_told(tmp_path):
    stops = [2, *range(10, 16)]
    with pytest.warns(UserWarning, match=r"no key left for the stop tokens \[10\]"):
        assert settings_of(saved(tmp_path, eos_token_id=stops)) == {"eos_token_id": stops}


def test_a_stop_token_gives_the_tokenizer_no_role(tmp_path):
    model = tiny_model("llama", eos_token_id=None)
    model.generation_config.eos_token_id = 9
    pw.save(model, tmp_path / "x.gguf", tokenizer=tokenizer(eos_token=None))
    assert read_gguf(tmp_path / "x.gguf")[0][PREFIX + "eos_token_id"] == 9
    assert pw.load_tokenizer(tmp_path / "x.gguf").eos_token is None


def test_new_settings_leave_nothing_of_the_old(tmp_path):
    file = saved(tmp_path, do_sample=True, temperature=0.5, suppress_tokens=[4], eos_token_id=[2, 7, 8, 9])
    model = pw.from_pretrained(file)
    keys = with_generation_config(model.gguf_keys, GenerationConfig(eos_token_id=[2, 6], max_length=9), model.config)
    gone = {"general.sampling.temp", *(PREFIX + key for key in ("suppress_tokens", "eom_token_id", "fim_pad_token_id"))}
    assert model.gguf_keys.keys() - keys.keys() == gone and keys[PREFIX + "eot_token_id"] == 6
    assert json.loads(keys[OURS])["values"]["max_length"] == 9


def test_later_edits_to_the_keys_of_llama_cpp_win(tmp_path):
    file = saved(tmp_path, do_sample=True, temperature=0.123456789012, eos_token_id=2, max_length=9)
    got = settings_of(edited(file, {PREFIX + "eos_token_id": 8, "general.sampling.temp": 0.7}))
    assert got == {"do_sample": True, "temperature": 0.7, "eos_token_id": [8, IM_END], "max_length": 9}


@pytest.mark.parametrize("values", [{"validate": 1}, {"__class__": 1}, {"max_new_tokens": -1}, {"suppress_tokens": 1}])
def test_a_bad_key_of_ours_is_refused(values, tmp_path):
    file = saved(tmp_path)
    stored = json.loads(read_gguf(file)[0][OURS]) | {"values": values}
    with pytest.raises(pw.PackweightError, match="generation settings cannot be read"):
        pw.from_pretrained(edited(file, {OURS: json.dumps(stored)}))


def test_the_sampling_keys_of_other_converters_apply_only_when_sampling(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    keys = {"general.sampling.temp": 0.6, "general.sampling.top_k": 3, "general.sampling.min_p": 0.05}
    plain = pw.from_pretrained(file := saved(tmp_path))
    model = pw.from_pretrained(edited(file, keys, foreign=True))

    def sample(model, **options):
        torch.manual_seed(0)
        return model.generate(IDS, max_new_tokens=8, min_new_tokens=8, eos_token_id=2, **options).tolist()

    assert sample(model) == sample(plain) == sample(model, **Sampling().arguments())
    wanted = sample(plain, do_sample=True, temperature=0.6, top_k=3, min_p=0.05)
    assert sample(model, do_sample=True) == wanted != sample(plain, do_sample=True)
    model.generation_config.max_new_tokens = 5
    model.generation_config.save_pretrained(tmp_path / "settings")
    pw.save(model, tmp_path / "folder")
    assert pw.from_pretrained(tmp_path / "folder").generation_config.temperature == 0.6
    assert "generation flags" not in caplog.text


def test_suppressed_tokens_are_never_generated(tmp_path):
    first = int(pw.from_pretrained(file := saved(tmp_path)).generate(IDS, max_new_tokens=1)[0, -1])
    model = pw.from_pretrained(edited(file, {PREFIX + "suppress_tokens": [first, 10**6]}, foreign=True))
    assert model.generation_config.suppress_tokens == [first] != model.generate(IDS, max_new_tokens=1)[0, -1:].tolist()


# Tokens after "a", "b" and the end-of-sequence token; further keys; and those of the tokens that llama.cpp stops at.
STOPS = [
    (
        "<|eot_id|> <end_of_utterance> </s> <|end|> [EOS] <|user|>",
        {},
        "<|eot_id|> <end_of_utterance> </s> <|end|> [EOS]",
    ),
    ("<|fim_pad|> <|repo_name|> <|file_sep|> <|fim_prefix|>", {}, "<|fim_pad|> <|repo_name|> <|file_sep|>"),
    ("<|fim_pad|> x y", {"fim_pad_token_id": 4, "eom_token_id": 5}, "x y"),
    ("<|return|> <|call|> <|end|>", {}, "<|return|> <|call|>"),
    ("<|calls|> <|flush|> <|end|>", {}, "<|calls|> <|flush|>"),
    ("<|return|> <|end|>", {}, "<|return|> <|end|>"),
    ("<turn|> <|tool_response> </s>", {}, "<turn|> <|tool_response>"),
]


def vocabulary(texts, more):
    keys = {"model": "llama", "tokens": ["a", "b", "<stop>", *texts.split()]} | more
    return {PREFIX + key: value for key, value in keys.items()}


@pytest.mark.parametrize(("texts", "more", "stops"), STOPS)
def test_the_stop_tokens_of_other_converters(texts, more, stops):
    keys = vocabulary(texts, more)
    assert [keys[PREFIX + "tokens"][number] for number in sorted(stop_tokens(keys, 96))] == ["<stop>", *stops.split()]


def stops_in_llama_cpp(file):
    llama_cpp = pytest.importorskip("llama_cpp")
    options = llama_cpp.llama_model_default_params()
    options.vocab_only = True
    model = llama_cpp._internals.LlamaModel(path_model=str(file), params=options, verbose=False)
    return [number for number in range(model.n_vocab()) if llama_cpp.llama_vocab_is_eog(model.vocab, number)]


@pytest.mark.peers
@pytest.mark.parametrize(("texts", "more", "stops"), STOPS)
def test_llama_cpp_stops_where_we_do(texts, more, stops, tmp_path):
    keys = {"general.architecture": "llama"} | vocabulary(texts, more)
    with Output(tmp_path / "x.gguf") as output:
        GGUFWriter(output, keys, ()).write(())
    assert stops_in_llama_cpp(tmp_path / "x.gguf") == sorted(stop_tokens(keys, 96))


@pytest.mark.peers
def test_llama_cpp_stops_where_the_source_does(tmp_path):
    stops = [2, IM_END, *range(10, 15)]
    assert stops_in_llama_cpp(saved(tmp_path, eos_token_id=stops, suppress_tokens=[4])) == stops
