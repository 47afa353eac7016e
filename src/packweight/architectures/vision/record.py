"""What the table of towers can say about each of them. A tower's `Header` has the keys without their `clip.`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from packweight.architectures.header import Header
from packweight.architectures.record import Values, layer_number
from packweight.architectures.transforms import Transform
from packweight.errors import PackweightError

# A module or parameter of the model -> its GGUF name, or several whose rows it joins.
Names = dict[str, str | tuple[str, ...]]

PATCHES, POSITIONS = "v.patch_embd.weight", "v.position_embd.weight"
EPSILON, HEADS = "vision.attention.layer_norm_epsilon", "vision.attention.head_count"
SCALE_FACTOR = "vision.projector.scale_factor"


@dataclass(frozen=True)
class Tower:
    projector: str  # clip.projector_type
    text: str  # the general.architecture of the language model's file
    model_type: str  # of the whole model, in transformers
    names: Callable[[Any], Names]  # of the whole model's config
    # From the header and the language model's config: the whole config's arguments. "text_config" holds changes.
    read: Callable[[Header, Any], Values]
    write: Callable[[Any, Any], Values]  # the keys, from the whole config and the image processor
    # The arguments of the image processor, under "image_processor", and of the processor, from the header and config.
    preprocessing: Callable[[Header, Any], Values]
    processor: str
    image_processor: tuple[str, str]  # the package in transformers.models, and the class
    token_ids: Mapping[str, str]  # a config attribute -> its token. The first stands for the image's features
    marker: str  # what a prompt has in place of an image
    # The tokens that the processor writes around an image. It asks the tokenizer for those that end in "_token".
    tokens: Mapping[str, str]
    output: tuple[str, int]  # the tensor and the dimension that have the language model's width
    transforms: tuple[tuple[str, Transform], ...] = ()
    text_prefix: str = "model.language_model."
    text_type: str | None = None  # of the language model inside the whole, if that is another
    written_too: tuple[str, ...] = ()  # model types that compute the same
    optional_tokens: Mapping[str, str] = field(default_factory=dict)  # as `tokens`, for video and sound
    own_settings: tuple[str, ...] = ()  # of the vision config. They have no key, and llama.cpp no use for them

    def transforms_of(self, model_name: str) -> list[Transform]:
        return [transform for pattern, transform in self.transforms if re.search(pattern, model_name)]


def file_names(names: Names, model_name: str) -> tuple[str, ...]:
    """None for a tensor that is no part of the tower."""
    # Older versions of transformers have one more module around SigLIP.
    name = model_name.replace("vision_tower.vision_model.", "vision_tower.")
    module, dot, leaf = (name, "", "") if name in names else name.rpartition(".")
    stored = names.get(module, ())
    return tuple(each + dot + leaf for each in ((stored,) if isinstance(stored, str) else stored))


def blocks(path: str, count: int, names: Names) -> Names:
    def stored(layer: int, name: str | tuple[str, ...]) -> Any:
        return f"v.blk.{layer}.{name}" if isinstance(name, str) else tuple(stored(layer, each) for each in name)

    return {f"{path}.{layer}.{name}": stored(layer, each) for layer in range(count) for name, each in names.items()}


def shape_of(header: Header, name: str) -> tuple[int, ...]:
    if name not in header.shapes:
        raise PackweightError(f"the tensor {name} is missing")
    return header.shapes[name]


def sizes(header: Header) -> tuple[int, int, int, int]:
    """The layers, the width, the feed-forward width and the patch size. Early files state some of them wrongly."""
    layers = header.get("vision.block_count")
    stored = len({layer_number(name) for name in header.shapes if name.startswith("v.blk.")})
    if not 0 < layers <= stored:
        raise PackweightError(f"it declares {layers} layers and has tensors for {stored}")
    inner, width = shape_of(header, "v.blk.0.ffn_up.weight")
    if (heads := header.get(HEADS)) < 1 or width % heads:
        raise PackweightError(f"its width of {width} cannot be cut into {heads} heads")
    return layers, width, inner, shape_of(header, PATCHES)[-1]


def size_keys(layers: int, width: int, inner: int, patch: int, heads: int, image: int, epsilon: float) -> Values:
    return {
        "vision.image_size": image,
        "vision.patch_size": patch,
        "vision.embedding_length": width,
        "vision.feed_forward_length": inner,
        "vision.block_count": layers,
        HEADS: heads,
        EPSILON: float(epsilon),
    }


def require_activation(header: Header, key: str) -> None:
    """Without a key, llama.cpp takes a third one."""
    if not header.get(key, False):
        raise PackweightError(f"clip.{key} is not set, so its activation is not that of transformers' model")
