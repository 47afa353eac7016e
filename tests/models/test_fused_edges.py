"""Less usual calls and changes to a model, which the fused step serves as the modules do, or leaves to them."""

import copy
from dataclasses import replace

import pytest
import torch
from support import DATA, relative_error
from tiny_models import IDS, tiny_model
from transformers import DynamicCache

import packweight as pw
from packweight.formats.synthetic import random_matrix

pytestmark = [
    pytest.mark.usefixtures("no_gradients"),
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning"),
]

# With f32 weights only the float16 cache separates the two paths.
TOLERANCE = 2e-3


def used_model(family="llama", format="f32", **changes):
    model = pw.quantize_model(tiny_model(family, num_hidden_layers=2, **changes), format)
    model(IDS)
    assert pw.execution_path(model).startswith("fused")
    return model


def check_paths_agree(call, tolerance=TOLERANCE):
    got = call()
    with pw.fused_step(False):
        assert relative_error(got, call()) < tolerance


CHANGES = {
    "not causal": lambda model: setattr(model.config, "is_causal", False),
    "fewer layers in the config": lambda model: setattr(model.config, "num_hidden_layers", 1),
    "fewer layers in the list": lambda model: model.model.layers.pop(1),
    "a window": lambda model: setattr(model.config, "sliding_window", 3),
    "no final norm": lambda model: setattr(model.model, "norm", torch.nn.Identity()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model(change):
    model = used_model("mistral")
    before = model(IDS).logits
    CHANGES[change](model)
    assert relative_error(model(IDS).logits, before) > 0.02
    check_paths_agree(lambda: model(IDS).logits)


def test_a_config_may_ask_for_tuples():
    decoder = used_model().model
    decoder.config.return_dict = False
    assert type(decoder(IDS)) is tuple


def test_bytes_that_move_to_shared_memory_are_followed():
    """Sending a model to another process moves its storages, in place."""
    model = used_model(format="nf4")
    expected = model(IDS).logits
    for part in (part for weight in model.parameters() for part in getattr(weight, "parts", ())):
        sizes = [tensor.share_memory_().nbytes for tensor in (part.rows, part.shared)]
        reused = [torch.full((size,), 255, dtype=torch.uint8) for size in sizes * 4]
    assert reused and torch.equal(model(IDS).logits, expected)


def test_spare_columns_are_left_to_the_modules():
    model, whole = used_model(), random_matrix("exl2", (96, 128))
    share = replace(whole, layout=replace(whole.layout, columns=64, spare_columns=64))
    model.model.layers[0].mlp.up_proj.weight = torch.nn.Parameter(pw.PackedTensor([share]), requires_grad=False)
    assert pw.execution_path(model).startswith("modules")


def test_shallow_copies_of_a_cache_grow_apart():
    model = used_model()

    def continue_twice():
        cache = model(IDS[:, :4]).past_key_values
        branch = copy.copy(cache)
        branch.layers = [copy.copy(layer) for layer in cache.layers]
        model(IDS[:, 4:6], past_key_values=cache)
        model(IDS[:, 6:8], past_key_values=branch)
        return model(IDS[:, 8:], past_key_values=cache).logits

    check_paths_agree(continue_twice)


CACHE_EDITS = {
    "crop": lambda cache: cache.crop(-2),
    "reorder": lambda cache: cache.reorder_cache(torch.tensor([1, 1])),
    "repeat and select": lambda cache: (cache.batch_repeat_interleave(2), cache.batch_select_indices([3, 0])),
    "write": lambda cache: cache.layers[1].values.mul_(3),
    "assign": lambda cache: setattr(cache.layers[1], "values", torch.ones(2, 2, 9, 32)),
}


@pytest.mark.parametrize("edit", CACHE_EDITS)
@pytest.mark.parametrize("window", [None, 12])
def test_an_edited_cache(edit, window):
    model = used_model("mistral", sliding_window=window)

    def edit_and_continue():
        cache = model(IDS).past_key_values
        CACHE_EDITS[edit](cache)
        return model(IDS, past_key_values=cache).logits

    check_paths_agree(edit_and_continue)


def test_a_sliding_cache_is_empty_after_a_reset():
    model = used_model("mistral", sliding_window=12)
    first = model(IDS)
    first.past_key_values.reset()
    assert torch.equal(model(IDS, past_key_values=first.past_key_values).logits, first.logits)


@pytest.mark.parametrize("mask", [[1] * 6 + [0] * 3, [1, 0, 0, 1, 1, 0, 1, 1, 1]], ids=["right", "holes"])
def test_embeddings_with_padding_in_and_out_of_inference_mode(mask):
    model, embeddings = used_model("mistral", sliding_window=4), torch.randn(9, 2, 64).transpose(0, 1)
    mask = torch.tensor([mask, [1] * 9])

    def in_two_pieces():
        with torch.inference_mode():
            cache = model(inputs_embeds=embeddings[:, :4], attention_mask=mask[:, :4], past_key_values=DynamicCache())
        rest = model(inputs_embeds=embeddings[:, 4:], attention_mask=mask, past_key_values=cache.past_key_values)
        return rest.logits[mask[:, 4:].bool()]

    check_paths_agree(in_two_pieces)


@pytest.mark.parametrize("window", [None, 4])
def test_generation_with_an_assistant(window):
    model, assistant = (used_model("mistral", sliding_window=window) for _ in range(2))
    options = {"max_new_tokens": 8, "min_new_tokens": 8}
    with pw.fused_step(False):
        expected = model.generate(IDS[:1], **options)
    assert torch.equal(model.generate(IDS[:1], assistant_model=assistant, max_new_tokens=8), expected)


def test_a_whole_model_compiles_and_exports():
    model = pw.from_pretrained(DATA / "bnb4/models/llama_nf4_nested")
    model(IDS)
    with pw.fused_step(False):
        expected = model(IDS).logits
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    exported = torch.export.export(model, (IDS,), {"use_cache": False}).module()
    for traced in (compiled, exported):
        assert relative_error(traced(IDS, use_cache=False).logits, expected) < 1e-5


@pytest.mark.parametrize("scale", [3e5, 1e-7])
def test_values_beyond_the_range_of_float16(scale):
    model = tiny_model("llama", num_hidden_layers=2)
    attention = model.model.layers[0].self_attn
    for grown, shrunk in ((attention.v_proj, attention.o_proj), (attention.k_proj, attention.q_proj)):
        grown.weight.mul_(scale)
        shrunk.weight.div_(scale)
    pw.quantize_model(model, "f32")

    def through_both_kinds_of_cache():
        cache = copy.deepcopy(model(IDS[:, :5]).past_key_values)
        return model(IDS[:, 5:], past_key_values=cache).logits

    check_paths_agree(through_both_kinds_of_cache)


def test_a_shallow_copy_of_a_decoder_runs_its_own_layers():
    decoder = used_model().model
    before, twin = decoder(IDS).last_hidden_state, copy.copy(decoder)
    twin._modules = {**twin._modules, "layers": twin.layers[:]}
    twin.layers[1] = copy.deepcopy(twin.layers[1])
    twin.layers[1].input_layernorm.weight.mul_(3)
    assert torch.equal(decoder(IDS).last_hidden_state, before)
    del decoder
    assert pw.execution_path(twin).startswith("fused")
    assert relative_error(twin(IDS).last_hidden_state, before) > 0.02


def test_a_layer_that_is_held_apart_from_its_cache_follows_it():
    model = used_model()
    cache = model(IDS).past_key_values
    layer = cache.layers[0]
    model(IDS, past_key_values=cache)
    layer.crop(-1)
    assert (layer.get_seq_length(), cache.layers[1].keys.shape[2]) == (17, 18)


def test_layer_types_that_the_family_ignores():
    model = used_model(sliding_window=3, layer_types=["sliding_attention"] * 2)
    check_paths_agree(lambda: model(IDS, use_cache=False).logits)


def test_modules_that_have_been_renamed_are_left_to_transformers():
    model = pw.quantize_model(tiny_model("llama"), "q8_0")
    model.model.final_norm = model.model._modules.pop("norm")
    assert pw.execution_path(model).startswith("modules (its modules are not as the engine knows them")
