"""Published models that are no causal language models, quantized in place."""

import wave

import pytest
import torch
import transformers
from support import DATA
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
def test_real_models_keep_their_text_at_q8_0(architecture, repository, run):
    model = getattr(transformers, f"{architecture}ForConditionalGeneration").from_pretrained(repository)
    expected = run(model, repository)
    pw.quantize_model(model, "q8_0")
    assert len(packed_formats(model)) > 50
    assert "big" in expected[0] or "Haus" in expected[0]
    assert run(model, repository) == expected
