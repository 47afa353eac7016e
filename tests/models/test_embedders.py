"""Sentence embeddings against sentence-transformers' own, from folders and from llama.cpp's files and ours."""

import copy
import json
import pickle
import warnings

import pytest
import torch
from gguf_files import contents, read_gguf, write_gguf
from gguf_settings import IDS, changes_of, outputs, random_model
from llama_cpp_server import LlamaCpp
from llama_cpp_vocabulary import ids_in_llama_cpp
from safetensors.torch import load_file
from support import DATA, relative_error
from tiny_embedders import ENCODERS, OTHER_POOLINGS, PROMPTS, TEXTS, embedder_folder, write_modules
from tiny_models import tiny_model
from torch.nn import functional

import packweight as pw
from packweight.quantizer.convert import quantize_checkpoint

FILES = DATA / "gguf" / "embedders"
EXPECTED = load_file(FILES / "expected.safetensors")
WRITTEN = {"bert": "bert", "distilbert": "bert", "modernbert": "modern-bert", "gemma": "gemma-embedding"}

pytestmark = [pytest.mark.usefixtures("exact"), pytest.mark.filterwarnings("ignore:llama.cpp's form of a Roberta")]


def error_of(source, name, **options):
    return relative_error(pw.from_pretrained(source).embed(TEXTS, **options), EXPECTED[name])


def edited(folder, name, changes):
    keys, tensors = read_gguf(FILES / f"{name}.gguf")
    keys = {key: value for key, value in (keys | changes).items() if value is not None}
    return write_gguf(folder / "edited.gguf", keys, tensors)


@pytest.mark.parametrize("name", ENCODERS)
def test_the_converters_file_embeds_and_is_saved_as_it_was(name, tmp_path):
    model = pw.from_pretrained(FILES / f"{name}.gguf")
    assert relative_error(model.embed(TEXTS), EXPECTED[name]) < 1e-5
    assert getattr(model, "pooler", None) is None
    pw.save(model, tmp_path / "x.gguf")
    assert contents(tmp_path / "x.gguf") == contents(FILES / f"{name}.gguf")
    assert error_of(quantize_checkpoint(FILES / f"{name}.gguf", tmp_path / "folder", "f32"), name) < 1e-5


@pytest.mark.parametrize("name", ENCODERS)
def test_a_folder_and_our_file_of_it_embed(name, tmp_path):
    assert error_of(folder := embedder_folder(tmp_path / "source", name), name) < 1e-5
    assert error_of(file := quantize_checkpoint(folder, tmp_path / "x.gguf", "f32"), name) < 1e-5
    assert pw.read_metadata(file)["metadata"]["general.architecture"] == WRITTEN.get(name, name)
    assert error_of(quantize_checkpoint(file, tmp_path / "q8.gguf", "q8_0"), name) < 0.02


@pytest.mark.parametrize("name", OTHER_POOLINGS)
def test_llama_cpp_gets_no_pooling_that_it_would_compute_differently(name, tmp_path):
    folder = write_modules(embedder_folder(tmp_path / "source", "bert"), **OTHER_POOLINGS[name])
    with pytest.warns(UserWarning, match="only the states of tokens"):
        file = quantize_checkpoint(folder, tmp_path / "x.gguf", "f32")
    assert "bert.pooling_type" not in pw.read_metadata(file)["metadata"]
    pw.save(pw.from_pretrained(file), again := tmp_path / "again.gguf")
    assert error_of(folder, name) < 1e-5 and error_of(again, name) < 1e-5 and contents(again) == contents(file)


def test_prompts_the_length_and_a_lack_of_normalization_are_kept(tmp_path):
    folder = embedder_folder(tmp_path / "source", "bert")
    write_modules(folder, "mean", normalize=False, encoder={"max_seq_length": 12}, whole=PROMPTS)
    file = quantize_checkpoint(folder, tmp_path / "x.gguf", "f32")
    assert error_of(file, "document") < 1e-5 and error_of(file, "query", prompt_name="query") < 1e-5
    model = pw.from_pretrained(file)
    with pytest.raises(pw.PackweightError, match="embeds 1 to 12"):
        model.embed(TEXTS, truncate=False)
    with pytest.raises(pw.PackweightError, match="no prompt 'title'; it has query, document"):
        model.embed(TEXTS, prompt_name="title")
    keys, tensors = read_gguf(file)  # an edit to llama.cpp's key wins
    assert error_of(write_gguf(tmp_path / "y.gguf", keys | {"bert.pooling_type": 2}, tensors), "query") > 0.1


def test_one_text_no_text_and_copies_of_the_model():
    model = pw.from_pretrained(FILES / "bert.gguf")
    assert model.embed([]).shape == (0, 32)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert relative_error(each.embed(TEXTS[1]), EXPECTED["bert"][1]) < 1e-5
    assert relative_error(model.embed(TEXTS * 60), EXPECTED["bert"].repeat(60, 1)) < 1e-5  # several batches
    with pytest.raises(pw.PackweightError, match="list of texts"):
        model.embed([[1, 2]])


def test_berts_own_pooler_is_kept_and_none_is_made_up(tmp_path):
    source, ids = pw.from_pretrained(embedder_folder(tmp_path / "source", "bert")), torch.arange(8)[None]
    pw.save(source, tmp_path / "x.gguf")
    assert torch.equal(pw.from_pretrained(tmp_path / "x.gguf")(ids).pooler_output, source(ids).pooler_output)
    assert pw.from_pretrained(FILES / "bert.gguf", config=source.config)(ids).pooler_output is None


def test_a_decoder_embeds_by_its_last_token(tmp_path):
    folder = embedder_folder(tmp_path / "source", "roberta")
    (model := tiny_model("qwen3", vocab_size=104)).save_pretrained(folder)
    tokenizer = pw.load_tokenizer(write_modules(folder, "lasttoken"))
    states = [model.model(torch.tensor([tokenizer.encode(text)])).last_hidden_state[0, -1] for text in TEXTS[:3]]
    file = quantize_checkpoint(folder, tmp_path / "x.gguf", "f16")
    assert pw.read_metadata(file)["metadata"]["qwen3.pooling_type"] == 3
    assert relative_error(pw.from_pretrained(file).embed(TEXTS[:3]), functional.normalize(torch.stack(states))) < 2e-3


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("modules.json", lambda modules: [modules[0] | {"type": "custom.Transformer"}, *modules[1:]], "custom.Trans"),
        ("modules.json", lambda modules: 7, "cannot be read"),
        ("1_Pooling/config.json", lambda settings: {"pooling_mode": "median"}, "median"),
        ("2_Dense/config.json", lambda settings: settings | {"use_residual": True}, "use_residual"),
        ("2_Dense/config.json", lambda settings: settings | {"activation_function": "os.Tanh"}, "os.Tanh"),
        ("sentence_bert_config.json", lambda settings: {"query_length": 4}, "query_length"),
    ],
)
def test_modules_that_are_not_followed_are_refused(file, change, message, tmp_path):
    folder = write_modules(embedder_folder(tmp_path, "bert"), "mean", [(8, "Tanh")])
    (folder / file).write_text(json.dumps(change(json.loads((folder / file).read_text()))))
    with pytest.raises(pw.PackweightError, match=message):
        pw.from_pretrained(folder).embed("a")


def test_a_file_that_is_no_embedder_says_so(tmp_path):
    with pytest.raises(pw.PackweightError, match="neither a pooling_type"):
        pw.from_pretrained(edited(tmp_path, "bert", {"bert.pooling_type": None})).embed("a")
    keys, tensors = read_gguf(FILES / "bert.gguf")
    tensors["cls.output.weight"] = torch.zeros(1, 32).numpy()
    with pytest.raises(pw.PackweightError, match="reranker"):
        pw.from_pretrained(write_gguf(tmp_path / "x.gguf", keys, tensors))


def test_our_key_brings_only_the_files_of_modules(tmp_path):
    values = {"modules.json": "[]", "../outside.json": "{}", "tokenizer.json": "{}"}
    key = json.dumps({"version": 1, "keys": {"pooling_type": 1}, "values": values})
    model = pw.from_pretrained(edited(tmp_path, "bert", {"packweight.sentence_transformers": key}))
    pw.save(model, tmp_path / "folder")
    assert not (tmp_path / "outside.json").exists() and pw.load_tokenizer(tmp_path / "folder").encode("a") == [1, 5, 2]


def test_gemma_without_bidirectional_attention_is_no_embedding_gemma(tmp_path):
    folder = embedder_folder(tmp_path / "source", "gemma", use_bidirectional_attention=False)
    with pytest.warns(UserWarning, match="keeps the model's own names"):
        file = quantize_checkpoint(folder, tmp_path / "x.gguf", "f32")
    assert relative_error(pw.from_pretrained(file).embed(TEXTS), pw.from_pretrained(folder).embed(TEXTS)) < 1e-5


def in_llama_cpp(file, texts):
    pytest.importorskip("llama_cpp")
    with LlamaCpp() as llama_cpp:
        vectors = [llama_cpp.outputs(file, ids, pooled=True) for ids in ids_in_llama_cpp(file, texts)]
        assert not any(vector is None for vector in vectors), llama_cpp.complaint(file)
    return functional.normalize(torch.cat(list(map(torch.tensor, vectors))))


@pytest.mark.peers
@pytest.mark.parametrize("name", WRITTEN)
def test_llama_cpp_embeds_with_our_file(name, tmp_path):
    with warnings.catch_warnings(action="error", category=UserWarning):
        file = quantize_checkpoint(embedder_folder(tmp_path / "source", name), tmp_path / "x.gguf", "f32")
    # llama.cpp's GELU is a table of float16 values.
    assert relative_error(in_llama_cpp(file, TEXTS[:3]), EXPECTED[name][:3]) < 3e-3


@pytest.mark.peers
def test_each_changed_field_of_embedding_gemma_is_followed_by_llama_cpp_or_refused(tmp_path):
    pytest.importorskip("llama_cpp")
    file, compared = tmp_path / "x.gguf", 0
    with LlamaCpp() as llama_cpp:
        for change in changes_of("gemma3_text"):
            try:
                model = random_model("gemma3_text", **change | {"use_bidirectional_attention": True}).model
                expected = outputs(model)
                with warnings.catch_warnings(record=True, action="always") as warned:
                    pw.save(model, file)
            except Exception:  # by transformers, or by us
                continue
            assert relative_error(outputs(pw.from_pretrained(file)), expected) < 1e-4, change
            if not any("only packweight reads" in str(warning.message) for warning in warned):
                ids = IDS[:, : pw.read_metadata(file)["metadata"]["gemma-embedding.context_length"]]
                theirs, compared = llama_cpp.outputs(file, ids[0].tolist()), compared + 1
                assert theirs is not None, (change, llama_cpp.complaint(file))
                assert relative_error(torch.tensor(theirs), outputs(model, ids)) < 3e-3, change
    assert compared > 30


@pytest.mark.hub
@pytest.mark.peers
@pytest.mark.parametrize("name", ["all-MiniLM-L6-v2", "paraphrase-multilingual-MiniLM-L12-v2"])
def test_a_published_embedder_in_llama_cpp(name, tmp_path):
    name, texts = f"sentence-transformers/{name}", [*TEXTS, "Caf\u00e9 na\u00efve, \u4e2d\u6587: it's 3.14!"]
    expected = (
        pytest.importorskip("sentence_transformers").SentenceTransformer(name).encode(texts, convert_to_tensor=True)
    )
    assert relative_error(pw.from_pretrained(name).embed(texts), expected) < 1e-5
    file = quantize_checkpoint(name, tmp_path / "x.gguf", "f16")
    assert relative_error(pw.from_pretrained(file).embed(texts), expected) < 3e-3
    assert relative_error(in_llama_cpp(file, texts), functional.normalize(expected)) < 5e-3


@pytest.mark.hub
def test_sentence_transformers_opens_a_folder_made_from_a_file(tmp_path):
    folder = quantize_checkpoint(FILES / "gemma.gguf", tmp_path / "folder", "f32")
    model = pytest.importorskip("sentence_transformers").SentenceTransformer(str(folder))
    assert relative_error(model.encode(TEXTS, convert_to_tensor=True), EXPECTED["gemma"]) < 1e-5


def test_a_model_in_training_embeds_without_dropout_and_stays_in_training(tmp_path):
    model = pw.from_pretrained(embedder_folder(tmp_path, "bert")).train()
    model.pooler.eval()
    assert relative_error(model.embed(TEXTS), EXPECTED["bert"]) < 1e-5
    assert model.training and model.embeddings.dropout.training and not model.pooler.training


def test_roberta_cuts_texts_at_its_positions_if_the_tokenizer_has_no_limit(tmp_path):
    file = embedder_folder(tmp_path, "roberta") / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"model_max_length": 10**30}))
    assert error_of(tmp_path, "roberta") < 1e-5


def test_what_is_no_text_is_refused():
    model = pw.from_pretrained(FILES / "bert.gguf")
    for texts in (None, 5, {"title": "text"}, "\udc80"):
        with pytest.raises(pw.PackweightError, match=r"list of texts|surrogate"):
            model.embed(texts)


@pytest.mark.filterwarnings("error::UserWarning")
def test_quantized_dense_layers_are_saved_as_they_were(tmp_path):
    file = quantize_checkpoint(FILES / "gemma.gguf", tmp_path / "x.gguf", "q8_0")
    pw.save(pw.from_pretrained(file), tmp_path / "y.gguf")
    assert contents(tmp_path / "y.gguf") == contents(file)
