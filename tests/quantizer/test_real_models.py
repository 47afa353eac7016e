"""Published models that are no causal language models, quantized in place."""

import wave

import pytest
import torch
import transformers
from support import DATA, relative_error
from tiny_models import packed_formats
from transformers import AutoProcessor, AutoTokenizer

import packweight as pw


def transcribe(model, repository):
    """The recording is synthetic: `flite -voice slt -t "The house is big."`."""
    with wave.open(str(DATA / "speech.wav")) as file:
        audio = torch.frombuffer(bytearray(file.readframes(file.getnframes())), dtype=torch.int16) / 2**15
    processor = AutoProcessor.from_pretrained(repository)
    features = processor(audio.numpy(), sampling_rate=16000, return_tensors="pt").input_features
    return processor.batch_decode(model.generate(features, language="en", max_new_tokens=8), skip_special_tokens=True)


def answer(model, repository):
    tokenizer = AutoTokenizer.from_pretrained(repository)
    prompts = ["Translate to German: The house is big.", "What is the opposite of hot?"]
    ids = model.generate(**tokenizer(prompts, return_tensors="pt", padding=True), max_new_tokens=8)
    return tokenizer.batch_decode(ids, skip_special_tokens=True)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("architecture", "repository", "run"),
    [("Whisper", "openai/whisper-tiny", transcribe), ("T5", "google/flan-t5-small", answer)],
)
def test_real_models_keep_their_text_at_q8_0_and_when_saved(architecture, repository, run, tmp_path):
    model = getattr(transformers, f"{architecture}ForConditionalGeneration").from_pretrained(repository)
    expected = run(model, repository)
    pw.quantize_model(model, "q8_0")
    assert len(packed_formats(model)) > 50
    assert "big" in expected[0] or "Haus" in expected[0]
    assert run(model, repository) == expected
    model.save_pretrained(tmp_path)
    opened = type(model).from_pretrained(tmp_path)
    assert packed_formats(opened) == packed_formats(model)
    assert run(opened, repository) == expected


@pytest.mark.hub
def test_a_sentence_embedder_is_saved_and_opened(tmp_path):
    embedder = pytest.importorskip("sentence_transformers").SentenceTransformer
    name, sentences = "sentence-transformers/all-MiniLM-L6-v2", ["The house is big.", "Weights stay packed."]
    model = embedder(name, model_kwargs={"quantization_config": pw.PackweightConfig("q8_0")})
    vectors = model.encode(sentences, convert_to_tensor=True)
    assert relative_error(vectors, embedder(name).encode(sentences, convert_to_tensor=True)) < 0.03
    model.save(str(tmp_path))
    opened = embedder(str(tmp_path))
    assert packed_formats(opened) == packed_formats(model) != {}
    assert torch.equal(opened.encode(sentences, convert_to_tensor=True), vectors)
