import gc
import weakref

import pytest
import torch
from tiny_models import logits, tiny_model

import packweight as pw
from packweight.models.device_map import plan_devices


def held_bytes(model):
    return sum(tensor.nbytes for tensor in [*model.parameters(), *model.buffers()])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("device_map") / "model"
    model = tiny_model("llama", num_hidden_layers=8, hidden_size=128, intermediate_size=256)
    pw.save(pw.quantize_model(model, "nf4"), path)
    return path


@pytest.mark.parametrize("device_map", ["auto", "sequential", "cpu", torch.device("cpu"), {"": "cpu"}])
def test_a_model_that_fits_only_when_packed_loads(path, device_map):
    expected = pw.from_pretrained(path)
    limit = {"max_memory": {"cpu": held_bytes(expected)}} if device_map in ("auto", "sequential") else {}
    assert torch.equal(logits(pw.from_pretrained(path, device_map=device_map, **limit)), logits(expected))


def test_layers_are_dealt_to_devices_by_their_packed_size(path):
    model = pw.from_pretrained(path)
    weights, size = list(model.parameters()), held_bytes(model)
    assert set(plan_devices(model, "sequential", {0: int(1.2 * size), "cpu": "1GB"}).values()) == {0}
    places = plan_devices(model, "sequential", {0: size // 2, 1: size // 4, "cpu": size})
    held = dict.fromkeys(places.values(), 0)
    for name, weight in model.named_parameters():
        held[next(place for key, place in places.items() if f"{name}.".startswith(f"{key}."))] += weight.nbytes
    assert size / 4 < held[0] <= size / 2
    assert 0 < held[1] <= size / 4
    assert set(plan_devices(model, "auto", {0: "1GB", 1: "1GB"}).values()) == {0, 1}
    assert all(before is after for before, after in zip(weights, model.parameters(), strict=True))


def test_layers_that_a_map_leaves_on_the_cpu_are_streamed_packed(path):
    # The meta device stands in for a GPU.
    places = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "meta")
    model = pw.from_pretrained(path, device_map=places | {"model.layers": "cpu"})
    layer = model.model.layers[3].mlp.up_proj
    kept = layer._hf_hook.weights_map["weight"]
    assert (kept.format, kept.device.type) == ("nf4", "cpu")
    assert torch.equal(kept.dequantize(), pw.load(path)["model.layers.3.mlp.up_proj.weight"].dequantize())
    assert layer(torch.ones(2, 128)).shape == (2, 256)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_map": "auto", "max_memory": {"cpu": "100KB"}}, "where it allows 100,000"),
        ({"device_map": "auto", "max_memory": {"cpu": "plenty"}}, "max_memory is a dict"),
        ({"device_map": {"model": "cpu"}}, "lm_head|Name each"),
        ({"device_map": {"": "disk"}}, 'not offloaded to "disk"'),
        ({"device_map": "evenly"}, "'evenly' cannot be used"),
        ({"device_map": "auto", "tp_plan": "auto"}, "without device and tp_plan"),
        ({"max_memory": {"cpu": "1GB"}}, "give that too"),
        ({"tp_plan": "auto"}, "torchrun"),
        ({"tp_plan": {"lm_head": "diagonal"}}, "colwise, "),
        ({"tp_plan": "auto", "device_mesh": 2}, "DeviceMesh"),
    ],
)
def test_bad_placements_say_why(path, options, message):
    with pytest.raises(pw.PackweightError, match=message):
        pw.from_pretrained(path, **options)


@pytest.mark.parametrize("way", ["from_pretrained", "quantize_model", "load_into"])
def test_the_footprint_is_real_and_keeps_nothing_alive(path, way):
    dense = pw.dequantize_model(pw.from_pretrained(path))
    full_size, dense = dense.get_memory_footprint(), type(dense)(dense.config)
    assert full_size == dense.get_memory_footprint()
    model = {
        "from_pretrained": lambda dense: pw.from_pretrained(path),
        "quantize_model": lambda dense: pw.quantize_model(dense, "nf4"),
        "load_into": lambda dense: pw.load_into(dense, path),
    }[way](dense)
    assert model.get_memory_footprint() == held_bytes(model) < full_size / 4
    assert model.model.get_memory_footprint() == held_bytes(model.model)
    gc.disable()
    try:
        layer = weakref.ref(model.model.layers[0])
        del model, dense
        assert layer() is None
    finally:
        gc.enable()
