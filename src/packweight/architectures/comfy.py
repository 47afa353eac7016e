"""ComfyUI's conventions for GGUF files of diffusion models, which hold a checkpoint's own names and no config."""

import math
import re
from collections.abc import Collection, Sequence

PREFIX = "model.diffusion_model."
BLOCK_VALUES = 256

# Parts of tensor names, in the authors' layout or in diffusers'. The first family that has all of one set is taken.
_FAMILIES = (
    ("hyvid", "txt_in.individual_token_refiner.", "double_blocks."),
    ("hyvid", "context_embedder.token_refiner."),
    ("qwen_image", "transformer_blocks.0.img_mlp."),
    ("hidream", "double_stream_blocks.0.block.ff_i."),
    ("aura", "double_layers.0.modX."),
    ("aura", "joint_transformer_blocks.0.ff_context."),
    ("flux", "double_blocks.0.img_attn."),
    ("flux", "x_embedder.weight", "transformer_blocks.0.attn.norm_added_k."),
    ("sd3", "joint_blocks.0.x_block."),
    ("sd3", "pos_embed.proj.", "transformer_blocks.0.attn.add_q_proj."),
    ("cosmos", "blocks.0.adaln_modulation_cross_attn."),
    ("ltxv", "patchify_proj.", "adaln_single."),
    ("ltxv", "proj_in.", "caption_projection.", "transformer_blocks.0.scale_shift_table"),
    ("wan", "head.modulation"),
    ("wan", "patch_embedding.", "condition_embedder.text_embedder."),
    ("lumina2", "context_refiner.0."),
    ("sdxl", "label_emb.0.0."),
    ("sdxl", "down_blocks.", "add_embedding."),
    ("sd1", "input_blocks."),
    ("sd1", "down_blocks.", "time_embedding."),
)
_UNETS = ("sd1", "sdxl")
_SMALL_VALUES = 1024
_PRECISE = re.compile(r"pos_embedder|\.ff_i\.gate\.weight$")
_IN_A_BLOCK = re.compile(r"(blocks|layers|refiner)\.\d+\.")


def stored_names(names: Collection[str]) -> dict[str, str]:
    """Of a checkpoint that also has a VAE and text encoders, only the diffusion model is kept, without its prefix."""
    prefixed = {name: name.removeprefix(PREFIX) for name in names if name.startswith(PREFIX)}
    return prefixed or {name: name for name in names}


def family(names: Collection[str]) -> str | None:
    """The value of `general.architecture`, if the names are those of a known family."""
    for found, *starts in _FAMILIES:
        if all(any(name.startswith(start) for name in names) for start in starts):
            return found
    return None


def keys(family: str | None) -> dict[str, str]:
    return {"general.architecture": family} if family else {}


def needs_float32(name: str, shape: Sequence[int]) -> bool:
    # ComfyUI hands any other type on as bytes, which only its own layers decode, so a bare parameter cannot have one.
    is_bare = not name.endswith(("weight", "bias"))
    return is_bare or not 2 <= len(shape) <= 4 or math.prod(shape) <= _SMALL_VALUES or bool(_PRECISE.search(name))


def matrix_shape(family: str | None, name: str, shape: Sequence[int]) -> tuple[int, ...] | None:
    """The shape in which a tensor is quantized, or None if it is not."""
    if needs_float32(name, shape) or not name.endswith("weight") or name.endswith("norm.weight"):
        return None
    # The few layers before and after the blocks are small, and every value passes through them.
    if family and not (_IN_A_BLOCK.search(name) or (family in _UNETS and re.match("mid(dle)?_block", name))):
        return None
    if family in _UNETS and shape[-1] % BLOCK_VALUES and math.prod(shape) % BLOCK_VALUES == 0:
        return math.prod(shape) // BLOCK_VALUES, BLOCK_VALUES
    return tuple(shape) if len(shape) == 2 else None
