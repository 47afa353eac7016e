"""A checkpoint as the parameters of a transformers model, checked as they stream by."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from packweight.checkpoints.base import Checkpoint
from packweight.errors import PackweightError
from packweight.models.assemble import build_skeleton, is_disposable
from packweight.models.pretrained import StoredModel, open_model
from packweight.quantizer.streaming import blaming, dense
from packweight.tensor import PackedTensor


def checked_model(checkpoint: Checkpoint) -> StoredModel:
    """Its tensors are finite and make the whole model, so that nothing is written that would not load."""
    model = open_model(checkpoint.path)
    skeleton = build_skeleton(model.config)
    places = skeleton.state_dict()
    ties = skeleton.all_tied_weights_keys

    def tensors() -> Iterator[tuple[str, Tensor]]:
        missing = dict.fromkeys(name for name in places if name not in ties)
        for name, tensor in model.tensors:
            with blaming(checkpoint, name):
                if name not in places:
                    if is_disposable(skeleton, name):
                        continue
                    raise PackweightError(f"a {type(skeleton).__name__} has no such parameter; check config.json")
                if tensor.numel() != places[name].numel():
                    raise PackweightError(f"its shape is {list(tensor.shape)}, not {list(places[name].shape)}")
                if not isinstance(tensor, PackedTensor):
                    dense(tensor)
            missing.pop(name, None)
            yield name, tensor if tensor.shape == places[name].shape else tensor.reshape(places[name].shape)
        if missing:
            raise PackweightError(
                f"{checkpoint.path} lacks {len(missing)} tensors of a {type(skeleton).__name__}, such as "
                f"{next(iter(missing))!r}; fetch it again. Nothing was written"
            )

    return replace(model, tensors=tensors())
