"""A folder's tensors as the parameters of its model. What is stored packed stays packed."""

import functools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel

from packweight import upstream
from packweight.checkpoints.folder import FolderCheckpoint
from packweight.checkpoints.folder.padding import crop
from packweight.errors import PackweightError
from packweight.formats.layout import ceil_div
from packweight.models.chatglm import weights as chatglm
from packweight.models.computed import computed_tensors
from packweight.models.folder.config import read_config
from packweight.models.folder.conversions import Conversion
from packweight.models.folder.names import Pieces, Skeleton
from packweight.models.folder.stacking import join_projections, stack_experts
from packweight.models.folder.unused import leave_out
from packweight.models.parameters import same_values
from packweight.tensor import PackedTensor

# Published folders lack these, on which no output depends: wav2vec 2's mask for training, and TrOCR's unused pooler.
_IDLE = re.compile(r"(\w+\.)?masked_spec_embed|encoder\.pooler\.dense\.(weight|bias)")


def read_model(
    checkpoint: FolderCheckpoint, given: PretrainedConfig | None = None
) -> tuple[PretrainedConfig, Iterator[tuple[str, Tensor]]]:
    """The config, and the parameters in the model's order, each read when its turn comes. Tied copies are left out."""
    checkpoint.refuse_adapter()
    settings = checkpoint.metadata if given is None else json.loads(given.to_json_string(use_diff=False))
    if isinstance(checkpoint.metadata.get("text_config"), dict) and "text_config" not in settings:
        return _read_language_model(checkpoint, settings)
    config = read_config(checkpoint, settings)
    reader = _Reader(checkpoint, Skeleton(config))
    # sentence-transformers saves a base model, at times with a config that still names the head it was trained with.
    if (checkpoint.folder / "modules.json").exists() and reader.lacks_head():
        config.architectures = [type(reader.skeleton.model.base_model).__name__]
        reader = _Reader(checkpoint, Skeleton(config))
    return config, reader.parameters(reader.drop_copies(config))


def _read_language_model(checkpoint: FolderCheckpoint, settings: dict[str, Any]) -> tuple[PretrainedConfig, Any]:
    """Only the whole multimodal model knows how its tensors are stored, so they are read as its own and renamed."""
    config = read_config(checkpoint, settings)
    whole = Skeleton(read_config(checkpoint, checkpoint.metadata | {"text_config": settings}))
    part = Skeleton(config)
    children = ((name, child) for name, child in part.model.named_children() if isinstance(child, PreTrainedModel))
    base_name, base = next(children, ("", part.model))
    inner = (name for name, module in whole.modules.items() if type(module) is type(base))
    if (start := next(inner, None)) is None:
        raise PackweightError(
            f"{checkpoint.path} holds a {type(whole.model).__name__}, which has no {config.model_type} model in it; "
            "give its own config, or that config's text_config"
        )
    prefix = f"{base_name}." if base_name else ""
    names = {name: f"{start}.{name.removeprefix(prefix)}" for name in part.shapes if name.startswith(prefix)}
    heads = [name for name in whole.shapes if name not in names.values()]
    names |= {
        name: head for name in part.shapes.keys() - names.keys() for head in heads if f".{head}".endswith(f".{name}")
    }
    reader = _Reader(checkpoint, whole)
    reader.narrow_to(part, names)
    return config, reader.parameters(reader.drop_copies(config))


def parameter_readers(
    checkpoint: FolderCheckpoint, model: Any
) -> tuple[dict[str, tuple[Callable[[], Tensor], int]], list[str]]:
    """For another loader's empty model: how to read each parameter but tied copies, with its stored bytes, and the
    names of the tensors that have no place."""
    reader = _Reader(checkpoint, Skeleton(model.config, model))
    sources, ties = reader.sources, reader.wanted.tied
    readers = {
        name: (source.read, sum(checkpoint.tensors[stored].nbytes for stored in source.stored))
        for name, source in sources.items()
        if name not in ties or source is not sources.get(ties[name])
    }
    return readers, list(reader.unused.values())


class _Source(NamedTuple):
    stored: list[str]  # the tensors that a parameter is made of
    read: Callable[[], Tensor]


class _Reader:
    def __init__(self, checkpoint: FolderCheckpoint, skeleton: Skeleton) -> None:
        self.checkpoint, self.skeleton = checkpoint, skeleton
        self.names, conversions = skeleton.model_names(checkpoint.tensors)
        self.stored = {name: stored for stored, name in self.names.items()}
        self.conversions = {name: each for each in conversions for name in self._targets(each)}
        find = self._find_chatglm if chatglm.holds_chatglm(checkpoint.metadata, checkpoint.tensors) else self._find
        # By the names that are yielded, which are those of `self.model`.
        self.sources = {
            name: _Source(found.stored, functools.partial(self._read, name, found))
            for name in skeleton.shapes
            if (found := find(name))
        }
        used = {stored for source in self.sources.values() for stored in source.stored}
        unused = (stored for stored in self.names if stored not in used and not checkpoint.is_filler(stored))
        self.unused = {stored: self.names[stored] for stored in unused}
        self.wanted = skeleton
        self._fill_ties()

    def lacks_head(self) -> bool:
        model = self.skeleton.model
        heads = self.skeleton.shapes.keys() - {
            f"{model.base_model_prefix}.{key}" for key in model.base_model.state_dict()
        }
        return model.base_model is not model and heads.isdisjoint(self.stored) and bool(heads - self.sources.keys())

    def narrow_to(self, part: Skeleton, names: dict[str, str]) -> None:
        """From now on yields the parameters of `part`, for each of which `names` has the whole model's name."""
        self.sources = {name: self.sources[whole] for name, whole in names.items() if whole in self.sources}
        self.wanted = part
        self._fill_ties()

    def drop_copies(self, config: PretrainedConfig) -> list[str]:
        """The names to yield. Unties the config if a copy differs from its source, as EXL2's head does."""
        tied, sources = self.wanted.tied, self.sources
        distinct = [copy for copy, of in tied.items() if copy in sources and not self._same(sources[copy], sources[of])]
        if distinct:
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
            tied = Skeleton(config).tied
        return [name for name in self.wanted.shapes if name not in tied or name in distinct]

    def parameters(self, names: list[str]) -> Iterator[tuple[str, Tensor]]:
        """What is missing is left for the caller to report."""
        leave_out(self.checkpoint.path, self.skeleton.model, self.unused)
        model = self.wanted.model
        optional = [*upstream.ignored_if_missing(model), *upstream.never_saved(model)]
        optional.append(r"\.num_batches_tracked$")
        absent = [name for name in names if name not in self.sources and any(re.search(p, name) for p in optional)]
        for name in names:
            if name in self.sources:
                yield name, self.sources[name].read()
                self._release(self.sources[name])
            elif _IDLE.fullmatch(name) and name not in absent:
                yield name, torch.zeros(self.wanted.shapes[name], device="cpu")
        yield from computed_tensors(model, absent).items()

    def _fill_ties(self) -> None:
        """A tied parameter may be stored under any one of its names."""
        # A head that is stored beside another copy may well differ from it, so it is the last choice.
        pairs = sorted(self.wanted.tied.items(), key=lambda pair: "head" in pair[0])
        for name, other in [*(pair[::-1] for pair in pairs), *pairs]:
            if other in self.sources:
                self.sources.setdefault(name, self.sources[other])

    def _release(self, source: _Source) -> None:
        for stored in source.stored:
            self.checkpoint.release(stored)

    def _same(self, one: _Source, other: _Source) -> bool:
        first, second = (self.checkpoint.tensors[source.stored[0]] for source in (one, other))
        same = one is other or (first == second and same_values(one.read(), other.read()))
        self._release(one)
        return same

    def _targets(self, conversion: Conversion) -> list[str]:
        if len(conversion.converter.target_patterns) == 1:
            return [conversion.target]
        shapes = {stored: self.checkpoint.tensors[stored].shape for stored in conversion.inputs}
        try:
            return list(conversion.run(self.skeleton.model, lambda stored: torch.empty(shapes[stored], device="meta")))
        except PackweightError as error:
            raise PackweightError(f"{self.checkpoint.path}: {error}") from error

    def _find(self, name: str) -> _Source | None:
        conversion = self.conversions.get(name)
        if conversion is None and name in self.stored:
            return _Source([self.stored[name]], functools.partial(self._read_whole, name))
        # Our own stacking also copes with padding, and with experts whose scales are laid out differently.
        if (conversion is None or conversion.stacks_experts) and (found := self._find_pieces(name)):
            return found
        if conversion is None:
            return None
        return _Source(list(conversion.inputs), lambda: conversion.run(self.skeleton.model, self.checkpoint.read)[name])

    def _find_pieces(self, name: str) -> _Source | None:
        for pieces in self.skeleton.ways_to_split(name):
            missing = [piece for piece in pieces.names if piece not in self.stored]
            if not missing:
                stored = [self.stored[piece] for piece in pieces.names]
                return _Source(stored, functools.partial(self._read_pieces, name, pieces))
            if len(missing) < len(pieces.names) and not any(piece in self.skeleton.shapes for piece in pieces.names):
                raise PackweightError(
                    f"{self.checkpoint.path} lacks {missing[0]!r}, a piece of {name!r}; "
                    "the checkpoint is incomplete, so fetch it again"
                )
        return None

    def _find_chatglm(self, name: str) -> _Source | None:
        stored, third = chatglm.stored_name(name)

        def read() -> Tensor:
            tensor = self.checkpoint.read(stored)
            return tensor if third is None else chatglm.split_attention(tensor, third, self.checkpoint.metadata)

        return _Source([stored], read) if stored in self.checkpoint.tensors else None

    def _read(self, name: str, source: _Source) -> Tensor:
        stored, shape = source.stored[0], self.skeleton.shapes[name]
        try:
            tensor = source.read()
            return tensor if tensor.shape == shape else self._unpadded(stored, tensor, shape)
        except PackweightError as error:
            if repr(stored) in str(error):
                raise
            raise PackweightError(f"{self.checkpoint.path}: tensor {stored!r}: {error}") from error

    def _read_whole(self, name: str) -> Tensor:
        tensor = self.checkpoint.read(self.stored[name])
        return (
            tensor.mT if self.checkpoint.is_out_by_in(self.stored[name]) and self.skeleton.is_conv1d(name) else tensor
        )

    def _read_pieces(self, name: str, split: Pieces) -> Tensor:
        conv1d, is_stack = self.skeleton.is_conv1d(name), self.skeleton.is_stack(name)
        shape = self.skeleton.shapes[name][1:] if is_stack else self.skeleton.shapes[name]
        rows, *inputs = shape[::-1] if conv1d or split.transposed else shape

        def matrix(piece: str, size: int) -> Tensor:
            stored = self.stored[piece]
            tensor = self.checkpoint.read(stored)
            # Each piece is padded on its own, so the padding of the first would end up in the middle.
            if self.checkpoint.padding(stored.rpartition(".")[0] + ".weight") != (1, 1) and tensor.dim() == len(shape):
                tensor = self._unpadded(stored, tensor, (size, *inputs))
            return tensor.t() if conv1d and not isinstance(tensor, PackedTensor) else tensor

        # Each projection is stacked first, as gate and up may differ in layout.
        projections = list(zip(*split.groups, strict=True))
        pieces = [
            stack_experts([matrix(piece, size) for piece in names]) if split.stacked else matrix(names[0], size)
            for names, size in zip(projections, self.skeleton.split_sizes(rows, len(projections)), strict=True)
        ]
        joined = join_projections(pieces, dim=1 if is_stack else 0)
        return joined.mT if conv1d or split.transposed else joined

    def _unpadded(self, stored: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        """A tensor in the shape that the model gives it, if that differs only by what its format adds."""
        if isinstance(tensor, PackedTensor):
            if tensor.transposed:
                return self._unpadded(stored, tensor.mT, (*shape[:-2], shape[-1], shape[-2])).mT
            if tensor.dim() == len(shape) > 1 and tensor.shape[:-2] == shape[:-2] and len(tensor.parts) == 1:
                sizes = zip(shape[-2:], self.checkpoint.padding(stored), tensor.shape[-2:], strict=True)
                if all(got in (size, ceil_div(size, multiple) * multiple) for size, multiple, got in sizes):
                    return crop(tensor, shape)
        elif tensor.dim() == 2 and tensor.shape[1:] == shape and len(tensor) and (tensor == tensor[0]).all():
            return tensor[0].clone()  # EXL2 repeats a norm for each head
        elif tensor.dim() == len(shape) == 1:
            multiple, _ = self.checkpoint.padding(stored.removesuffix("bias") + "weight")
            if len(tensor) == ceil_div(shape[0], multiple) * multiple:
                return tensor[: shape[0]]
        raise PackweightError(
            f"its shape is {list(tensor.shape)}, but config.json gives it {list(shape)}; they are not of one model"
        )
