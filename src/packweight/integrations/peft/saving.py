"""What is saved with an adapter of a packed model."""

from typing import Any

from torch import Tensor

from packweight.models.origin import origin_of, vocabulary_size
from packweight.models.parameters import is_packed_share
from packweight.tensor import PackedTensor


def saving_options(model: Any, state: dict[str, Tensor] | None, save_embedding_layers: bool | str) -> dict[str, Any]:
    """For peft's `get_peft_model_state_dict`.

    With an adapter on the embedding or the head, peft saves their base weights too, but packed ones change only by
    resizing. To find that out, it would look for a GGUF file's name on the Hub.
    """
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    state = model.state_dict() if state is None else state
    if hasattr(base, "get_input_embeddings") and hasattr(base, "config"):
        origin, size = origin_of(base), vocabulary_size(base.config)
        if origin.vocabulary_size not in (None, size):
            save_embedding_layers = bool(save_embedding_layers)
            tables = (name for name, each in state.items() if isinstance(each, PackedTensor) and len(each) == size)
            state = state | {name: state[name].dequantize() for name in tables if save_embedding_layers}
        elif save_embedding_layers == "auto" and (path := origin.path) and (path.suffix == ".gguf" or path.is_file()):
            save_embedding_layers = False
    dense = {name: tensor for name, tensor in state.items() if not is_packed_share(tensor)}
    return {"state_dict": dense, "save_embedding_layers": save_embedding_layers}
