"""Images and embeddings."""

import base64
import functools
import io

import openai
import pytest
import torch
from support import DATA
from tiny_vision import QUESTION, inputs_of, picture

import packweight as pw


def question(url):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    return {"model": "tiny", "messages": [{"role": "user", "content": parts}], "temperature": 0, "max_tokens": 6}


def inline(image):
    image.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


@pytest.mark.parametrize(("family", "fused"), [("qwen3_vl", True), ("qwen3_vl", False), ("gemma3", True)])
def test_an_image_is_answered_as_by_generate(family, fused, serve, tmp_path):
    path = DATA / "gguf/vision" / f"{family}.gguf"
    model, processor = pw.from_pretrained(path, mmproj=True), pw.load_processor(path, mmproj=True)
    with pw.fused_step(fused):
        create = serve(model, processor.tokenizer, processor).client.chat.completions.create
        for image in (picture(family), picture(family, 1)):
            inputs = inputs_of(processor, image)
            expected = model.generate(**inputs, max_new_tokens=6, output_logits=True, return_dict_in_generate=True)
            scores = torch.cat(expected.logits).log_softmax(1).amax(1)
            (choice,) = create(**question(inline(image)), logprobs=True).choices
            assert [each.logprob for each in choice.logprobs.content] == pytest.approx(scores.tolist(), abs=1e-3)
    image.save(file := tmp_path / "there.png")
    for url in (str(file), file.as_uri(), "http://127.0.0.1:1/a.png", "data:image/png;base64,AAAA"):
        with pytest.raises(openai.BadRequestError, match="no picture" if "data:" in url else "inline"):
            create(**question(url))


def test_embeddings_are_those_of_embed(serve):
    path, texts = DATA / "gguf/embedders/bert.gguf", ["a b", "c", "b a c"] * 7
    served = serve(model := pw.from_pretrained(path), tokenizer := pw.load_tokenizer(path))
    create, ids = functools.partial(served.client.embeddings.create, model="tiny"), tokenizer(texts).input_ids
    for fields in ({"input": texts}, {"input": ids, "encoding_format": "float"}):
        answer = create(**fields)
        torch.testing.assert_close(torch.tensor([each.embedding for each in answer.data]), model.embed(texts))
        assert answer.usage.prompt_tokens == sum(map(len, ids))
    for fields in ({"input": "a " * 9999}, {"input": ""}, {"input": [10**6]}, {"input": "a", "dimensions": 3}):
        with pytest.raises(openai.BadRequestError):
            create(**fields)
    with pytest.raises(openai.BadRequestError, match="generates no text"):
        served.client.chat.completions.create(**question(""))
