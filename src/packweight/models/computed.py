"""The tensors that a transformers model computes from its config, such as RoPE's frequencies."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from packweight import upstream
from packweight.errors import PackweightError
from packweight.models.placer import assign

# No stored tensor backs the size of a computed one, so a config could ask for any.
MAX_COMPUTED_BYTES = 1 << 28


def computed_tensors(skeleton: Any, names: Collection[str]) -> dict[str, Tensor]:
    """Those of `names` that transformers' own initialisation sets, and always to the same values, on the CPU.

    The skeleton's other tensors are on the meta device, where initialising them costs nothing.
    """
    empty = {name: skeleton.get_parameter_or_buffer(name) for name in names}
    for name, tensor in empty.items():
        if tensor.nbytes > MAX_COMPUTED_BYTES:
            raise PackweightError(
                f"the config asks for {tensor.nbytes:,} bytes for {name}, and the limit is {MAX_COMPUTED_BYTES:,}; "
                "repair it, or ask for a shorter context with max_position_embeddings="
            )
    # What is left unset keeps its filling, and what is drawn at random changes, so both differ between two runs.
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        first, second = (_initialised(skeleton, empty, filling) for filling in (0, 1))
    assign(skeleton, empty)
    return {name: first[name] for name in names if first[name].allclose(second[name], 0, 0, equal_nan=True)}


@torch.no_grad()
def initial_tensors(skeleton: Any, names: Collection[str]) -> dict[str, Tensor]:
    """As training would start from them."""
    return _initialised(skeleton, {name: skeleton.get_parameter_or_buffer(name) for name in names}, 0)


def _initialised(skeleton: Any, empty: dict[str, Tensor], filling: int) -> dict[str, Tensor]:
    for name, tensor in empty.items():
        start = torch.full(tensor.shape, filling, dtype=tensor.dtype, device="cpu") if tensor.is_meta else tensor
        assign(skeleton, {name: nn.Parameter(start, False) if isinstance(tensor, nn.Parameter) else start})
    # A module may fill the buffers of those inside it.
    paths = {".".join(name.split(".")[:depth]) for name in empty for depth in range(name.count(".") + 1)}
    _initialise(skeleton, skeleton, "", paths)
    return {name: skeleton.get_parameter_or_buffer(name).detach() for name in empty}


def _initialise(model: Any, module: nn.Module, path: str, paths: set[str]) -> None:
    """In transformers' order: children first, each by the innermost model around it."""
    if path in paths:
        model = module if hasattr(module, "initialize_weights") else model
        for name, child in upstream.children_of(module).items():
            if child is not None:
                _initialise(model, child, f"{path}.{name}".removeprefix("."), paths)
        upstream.init_weights(model, module)
