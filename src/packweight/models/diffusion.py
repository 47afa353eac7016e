"""Renames a checkpoint from the original authors' names to those of a diffusers model, with diffusers' converters."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

# The converters of Flux and Chroma cut `linear1` at the published model's width, whatever the config says.
_FIXED_WIDTH_CLASSES = ("FluxTransformer2DModel", "ChromaTransformer2DModel")
_PUBLISHED_LINEAR1_ROWS = 7 * 3072
_LINEAR1_PIECES = ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp")


def renamed_for_diffusers(module: Any, state: dict[str, Tensor], failures: list[str]) -> Iterator[dict[str, Tensor]]:
    """Each reading of `state` under diffusers' names; none for other modules. `failures` collects why one failed."""
    classes = [cls.__name__ for cls in type(module).__mro__ if cls.__module__.startswith("diffusers.")]
    if "ModelMixin" not in classes:
        return
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    family = next((name for name in classes if name in SINGLE_FILE_LOADABLE_CLASSES), None)
    if family is None:
        return
    convert = SINGLE_FILE_LOADABLE_CLASSES[family]["checkpoint_mapping_fn"]
    for prefix in ("", "model.diffusion_model."):  # the converters of UNets need it
        try:
            stand_ins, pieces = _cut_linear1(module, state) if family in _FIXED_WIDTH_CLASSES else ({}, {})
            original = {prefix + name: tensor for name, tensor in (state | stand_ins).items()}
            renamed = convert(checkpoint=original, config=dict(module.config)) | pieces
        except (LookupError, RuntimeError, ValueError) as error:
            failures.append(f"Reading it under the original authors' names failed with {error!r:.200}")
            continue
        if family in _FIXED_WIDTH_CLASSES:  # these take out what they use and drop the rest, which should be reported
            renamed |= original
        if renamed:
            yield renamed


def _cut_linear1(module: nn.Module, state: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Empty stand-ins of the size that the converter expects, and the real pieces under their final names."""
    stand_ins: dict[str, Tensor] = {}
    pieces: dict[str, Tensor] = {}
    for index, block in enumerate(module.get_submodule("single_transformer_blocks").children()):
        sizes = [len(block.get_parameter(f"{piece}.weight")) for piece in _LINEAR1_PIECES]
        for kind in ("weight", "bias"):
            fused = f"single_blocks.{index}.linear1.{kind}"
            if state[fused].shape[:1] != (sum(sizes),):
                raise ValueError(f"{fused} has shape {list(state[fused].shape)}, not {sum(sizes)} rows")
            stand_ins[fused] = torch.empty(_PUBLISHED_LINEAR1_ROWS, device="meta")
            names = [f"single_transformer_blocks.{index}.{piece}.{kind}" for piece in _LINEAR1_PIECES]
            pieces.update(zip(names, state[fused].split(sizes), strict=True))
    return stand_ins, pieces
