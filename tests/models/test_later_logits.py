import itertools

import pytest
import torch
from tiny_models import tiny_model

from packweight.models.continuation import later_logits

BAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_chunk_size": 8, "attn_layer_indices": [1]}


# Bamba does not count its positions on from the cache, and RWKV gives its state another name.
@pytest.mark.parametrize(("model_type", "changes"), [("llama", {}), ("gpt2", {}), ("bamba", BAMBA), ("rwkv", {})])
@torch.no_grad()
def test_a_text_in_pieces_gets_the_logits_of_the_whole(model_type, changes):
    model, ids = tiny_model(model_type, num_hidden_layers=2, **changes), torch.randint(3, 96, (2, 15))
    pieces, cache = [], None
    for done, stop in itertools.pairwise([0, 5, 6, 7, 15]):
        logits, cache = later_logits(model, ids[:, :stop], done, cache)
        pieces.append(logits)
    torch.testing.assert_close(torch.cat(pieces, dim=1), model(ids, use_cache=False).logits, atol=1e-4, rtol=1e-4)
