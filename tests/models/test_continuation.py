import pytest
import torch
from transformers import MistralConfig, MistralForCausalLM

from packweight.models.continuation import Continuation


@pytest.mark.parametrize(("window", "reused"), [(None, [0, 12, 5, 0]), (4, [0, 12, 0, 0])])
def test_the_cache_serves_the_tokens_that_agree_and_changes_no_result(window, reused):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = MistralConfig(vocab_size=64, num_hidden_layers=2, sliding_window=window, initializer_range=0.3, **sizes)
    model, settings = MistralForCausalLM(config).eval(), {"max_new_tokens": 3, "eos_token_id": 64, "pad_token_id": 0}
    continuation, found = Continuation(model), []

    def ask(ids):
        new = continuation.generate(ids, **settings)
        assert torch.equal(torch.cat([ids, new], dim=1), model.generate(ids, **settings))
        found.append(continuation.reused)
        return new

    start = torch.arange(10, 20)[None]
    ask(torch.cat([start, ask(start), start], dim=1))
    ask(torch.cat([start[:, :5], start], dim=1))
    ask(start + 1)
    assert found == reused
