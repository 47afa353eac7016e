"""The language model inside a vision-language model, on the engine."""

import pytest
import torch
from engine_models import ordinary
from model_type_changes import CHANGES
from model_types import IDS, tiny_model_of
from support import relative_error

import packweight as pw
from packweight.architectures.families import MULTIMODAL

pytestmark = [pytest.mark.usefixtures("no_gradients"), pytest.mark.filterwarnings("ignore")]

OPTIONS = {"max_new_tokens": 3, "min_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}


def packed(model_type):
    return pw.quantize_model(tiny_model_of("vision", model_type)[0], "f32")


def check_generate(model, choices, **inputs):
    got, expected = model.generate(**inputs, **OPTIONS), ordinary(model.generate, **inputs, **OPTIONS)
    assert relative_error(torch.stack(got.logits), torch.stack(expected.logits)) < 3e-3
    assert choices


@pytest.mark.parametrize("model_type", MULTIMODAL)
def test_padded_text(model_type, steps, choices):
    model, mask = packed(model_type), torch.tensor([[0] * 3 + [1] * 9, [1] * 12])
    inputs = {"input_ids": torch.cat([IDS, IDS + 1]), "attention_mask": mask}
    got, expected = model(**inputs).logits, ordinary(model, **inputs).logits
    assert steps and relative_error(got[mask.bool()], expected[mask.bool()]) < 3e-3
    check_generate(model, choices, **inputs)


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_vl", "qwen3_5", "glm4v"])
def test_an_image_with_positions_of_its_own(model_type, choices):
    model = packed(model_type)
    vision, image = model.config.vision_config, model.config.image_token_id
    ids = torch.cat([IDS[:, :3], torch.full((1, 8), image), IDS[:, 3:]], 1)
    pixels = torch.randn(32, 3 * vision.temporal_patch_size * vision.patch_size**2)
    inputs = {
        "pixel_values": pixels,
        "image_grid_thw": torch.tensor([[1, 4, 8]]),
        "mm_token_type_ids": (ids == image).int(),
    }
    check_generate(model, choices, input_ids=ids, **inputs)


def test_an_image_whose_tokens_see_each_other(monkeypatch, choices):
    monkeypatch.setitem(CHANGES, "gemma3", {"mm_tokens_per_image": 4})
    model = packed("gemma3")
    config = model.config
    ids = torch.cat([IDS[:, :3], torch.full((1, config.mm_tokens_per_image), config.image_token_id), IDS[:, 3:]], 1)
    pixels, kinds = torch.randn(1, 3, *[config.vision_config.image_size] * 2), (ids == config.image_token_id).long()
    check_generate(model, choices, input_ids=ids, pixel_values=pixels, token_type_ids=kinds)
