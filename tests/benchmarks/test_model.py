import pytest
from gguf_files import CONVERTED
from tiny_models import tiny_model
from transformers import Mamba2Config, Mamba2ForCausalLM

import packweight as pw
from packweight.benchmarks.model import bytes_per_step
from packweight.benchmarks.workload import Workload


def step_bytes(model, depth=0, batch=1):
    return bytes_per_step(model, Workload(prompt_tokens=0, new_tokens=0, depth=depth, batch=batch))


def test_a_step_reads_the_chosen_experts_and_the_cache_but_not_the_embedding():
    model = tiny_model("mixtral")
    sizes = {name: weight.nbytes for name, weight in model.named_parameters() if "embed" not in name}
    weights = sum(size / 2 if "experts" in name else size for name, size in sizes.items())
    assert step_bytes(model) == weights
    assert step_bytes(model, depth=10) == weights + 10 * 2 * 64 * 2


@pytest.mark.parametrize("name", ["gemma4", "gemma4_experts"])
def test_layers_may_differ_in_size(name):
    model = pw.from_pretrained(CONVERTED / f"{name}.gguf")
    layers = [model.config.per_layer_config[layer] for layer in range(model.config.num_hidden_layers)]
    each_token = sum(2 * layer.num_key_value_heads * layer.head_dim * 2 for layer in layers)
    assert step_bytes(model, depth=1) - step_bytes(model) == pytest.approx(each_token)
    assert (step_bytes(model, batch=2) > step_bytes(model)) == name.endswith("experts")


def test_a_model_without_attention_has_no_cache():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_heads": 4, "head_dim": 16, "n_groups": 1}
    model = Mamba2ForCausalLM(Mamba2Config(vocab_size=64, **sizes))
    assert step_bytes(model, depth=10) == step_bytes(model) > 0
