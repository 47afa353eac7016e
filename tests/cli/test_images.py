"""Pictures on the command line."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from support import DATA
from tiny_vision import QUESTION, inputs_of, picture, save_folder, stock_processor, tiny_vision_model

from packweight.chat.images import open_image
from packweight.models.continuation import Continuation

FILES = DATA / "gguf" / "vision"


@pytest.fixture
def answers(monkeypatch):
    """For each answer: its prompt, its tokens, and how many of the prompt's were cached."""
    calls, generate = [], Continuation.generate

    def noting(self, ids, *arguments, **options):
        new = generate(self, ids, *arguments, **options)
        calls.append((ids, new[0].tolist(), self.reused))
        return new

    monkeypatch.setattr(Continuation, "generate", noting)
    return calls


def saved(folder, *images):
    for number, image in enumerate(images):
        image.save(folder / f"{number}.png")
    return [folder / f"{number}.png" for number in range(len(images))]


def continuation(model, inputs, count):
    return model.generate(**inputs, max_new_tokens=count)[0, inputs["input_ids"].shape[1] :].tolist()


@pytest.mark.parametrize(("family", "container"), [("idefics3", "gguf"), ("gemma3", "gguf"), ("qwen3_5", "folder")])
def test_generate_answers_as_the_source_model(family, container, run, answers, tmp_path):
    images = picture(family), picture(family, 1)
    model, (first, second) = save_folder(family, tmp_path / "folder"), saved(tmp_path, *images)
    source = FILES / f"{family}.gguf" if container == "gguf" else tmp_path / "folder"
    result = run("generate", source, "--image", first, "--image", second, "-p", QUESTION, "-n", 6)
    assert result.status == 0 and ("fused" in result.err and "mmproj-" in result.err) == (container == "gguf")
    inputs = inputs_of(stock_processor(family), *images)
    assert torch.equal(answers[0][0], inputs["input_ids"]) and answers[0][1] == continuation(model, inputs, 6)


@pytest.mark.parametrize("family", ["idefics3", "gemma3"])
def test_a_question_that_spells_an_image_token_stays_text(family, run, answers, tmp_path):
    (file,), token = saved(tmp_path, picture(family)), str(stock_processor(family).image_token)
    for question in ("a", f"a {token} </s>"):
        assert run("generate", FILES / f"{family}.gguf", "--image", file, "-p", question, "-n", 1).status == 0
    special = torch.tensor(list(stock_processor(family).tokenizer.added_tokens_decoder))
    assert torch.equal(*(ids[torch.isin(ids, special)] for ids, _, _ in answers))


def test_a_raw_prompt_gets_its_image_first(run, answers, tmp_path):
    (file,) = saved(tmp_path, picture("idefics3"))
    assert run("generate", FILES / "idefics3.gguf", "--image", file, "--raw", "-p", "A", "-n", 1).status == 0
    assert answers[0][0].tolist() == stock_processor("idefics3")([picture("idefics3")], "<image>A").input_ids


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_chat_keeps_its_pictures_and_their_cache(family, run, answers, tmp_path):
    images = picture(family), picture(family, 1)
    (first, second), model, processor = saved(tmp_path, *images), tiny_vision_model(family), stock_processor(family)
    lines = f"a\nb\n/image {second}\nc\n/clear\n/image {second}\na\n/clear\nd\ne\n"
    assert run("chat", FILES / f"{family}.gguf", "--image", first, "-n", 4, stdin=lines.encode()).status == 0
    shown = [images[:1], images[:1], images, images[1:], (), ()]
    assert [bool(reused) for _, _, reused in answers] == [False, True, False, False, False, True]
    for (ids, new, _), pictures in zip(answers, shown, strict=True):
        inputs = dict(inputs_of(processor, *pictures)) | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        inputs |= {name: (ids == model.config.image_token_id).long() for name in inputs if "token_type" in name}
        assert new == continuation(model, inputs, 4)


def test_quantize_writes_the_tower_and_eval_takes_it(run, tmp_path):
    save_folder("idefics3", tmp_path / "source")
    assert "mmproj-x.gguf" in run("quantize", tmp_path / "source", tmp_path / "x.gguf", "--format", "q8_0").err
    (tmp_path / "text.txt").write_text("It was the best of times. " * 4)
    options = "--text", tmp_path / "text.txt", "--reference", tmp_path / "source"
    assert run("eval", tmp_path / "x.gguf", "--mmproj", tmp_path / "mmproj-x.gguf", *options).status == 0


def test_what_cannot_be_answered(refusal, tiny, tmp_path):
    (file,), text = saved(tmp_path, picture("gemma3")), shutil.copy(FILES / "gemma3.gguf", tmp_path)
    (tmp_path / "cut.png").write_bytes(file.read_bytes()[:200])
    (tmp_path / "page.eps").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n")
    for source, image, prompt, message in (
        (text, file, "a", "has no mmproj file"),
        (tiny.path, file, "a", "takes no images"),
        (text, tmp_path / "none.png", "a", "No such file"),
        (text, tmp_path, "a", "cannot read the picture"),
        (text, tmp_path / "cut.png", "a", "truncated"),
        (text, tmp_path / "page.eps", "a", "no picture"),
        (text, text, "a", "no picture"),
    ):
        assert message in refusal("generate", source, "--image", image, "-p", prompt)
    assert "--image or --mmproj" in refusal("chat", text, stdin=f"/image {file}\n".encode())


def pixels(image, path, **options):
    image.save(path, **options)
    return np.asarray(open_image(path.read_bytes())).tolist()


def test_pictures_are_read_as_a_viewer_shows_them(tmp_path):
    red, white, black = [255, 0, 0], [255] * 3, [0] * 3
    wide, turned = Image.fromarray(np.array([[red, black]], np.uint8)), Image.Exif()
    turned[0x0112] = 6  # shown turned clockwise
    assert pixels(wide, tmp_path / "a.png", exif=turned) == [[red], [black]]
    clear = Image.fromarray(np.array([[[*red, 255], [*black, 0], [*black, 128]]], np.uint8))
    assert pixels(clear, tmp_path / "b.png") == [[red, white, [127] * 3]]
    palette = Image.new("P", (2, 1))
    palette.putpalette(red + black)
    palette.putpixel((1, 0), 1)
    assert pixels(palette, tmp_path / "c.gif", transparency=1) == [[red, white]]
    assert pixels(Image.fromarray(np.array([[0, 257 * 100]], np.uint16)), tmp_path / "d.png") == [[black, [100] * 3]]
    assert pixels(Image.new("CMYK", (1, 1), (0, 255, 255, 0)), tmp_path / "e.tiff") == [[red]]


@pytest.mark.hub
def test_smolvlm_describes_a_picture_from_our_files(run, tmp_path):
    image = Image.new("RGB", (512, 128), "white")
    ImageDraw.Draw(image).ellipse((200, 8, 312, 120), fill="red")
    (file,) = saved(tmp_path, image)
    assert run("quantize", "HuggingFaceTB/SmolVLM-256M-Instruct", tmp_path / "x.gguf", "--format", "q8_0").status == 0
    answer = run("generate", tmp_path / "x.gguf", "--image", file, "-p", "What colour is the circle?", "-n", 12).out
    assert "red" in answer.lower()
