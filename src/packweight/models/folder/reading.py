"""A folder's tensors as the parameters of its model. What is stored packed stays packed."""

import functools
import json
import re
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from transformers import PretrainedConfig

from packweight.checkpoints.folder import FolderCheckpoint
from packweight.checkpoints.folder.padding import crop
from packweight.errors import PackweightError
from packweight.formats import bnb
from packweight.formats.layout import ceil_div
from packweight.models.chatglm import weights as chatglm
from packweight.models.folder.config import read_config
from packweight.models.folder.names import Skeleton, Spelling
from packweight.models.parameters import same_values
from packweight.tensor import PackedTensor

# Buffers that older versions saved and that models now compute.
_OBSOLETE = re.compile(r".*(rotary(_pos)?_emb\.inv_freq|\.(attn|attention)\.(masked_)?bias|\.position_ids)")


def read_model(
    checkpoint: FolderCheckpoint, given: PretrainedConfig | None = None
) -> tuple[PretrainedConfig, Iterator[tuple[str, Tensor]]]:
    """The config, and the parameters in the model's order, each read when its turn comes. Tied copies are left out."""
    if given is not None:
        checkpoint.metadata = checkpoint.metadata | json.loads(given.to_json_string(use_diff=False))
    config = read_config(checkpoint)
    reader = _Reader(checkpoint, Skeleton(config))
    if reader.must_untie():
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    return config, reader.parameters()


class _Reader:
    def __init__(self, checkpoint: FolderCheckpoint, skeleton: Skeleton) -> None:
        self.checkpoint, self.skeleton = checkpoint, skeleton
        # For each parameter, the stored tensors that it takes and how to read it.
        self.sources: dict[str, tuple[list[str], Callable[[], Tensor]]] = {}
        self.stored = {skeleton.model_name(name): name for name in checkpoint.tensors}
        find = self._find_chatglm if chatglm.holds_chatglm(checkpoint.metadata, checkpoint.tensors) else self._find
        for name in skeleton.shapes:
            find(name)

    def must_untie(self) -> bool:
        """Drops tied copies and returns False, unless one differs from its source, as EXL2's head does."""
        sources = self.sources
        for copy, source in self.skeleton.tied.items():
            if copy in sources and source not in sources:
                sources[source] = sources[copy]
        copies = {copy: source for copy, source in self.skeleton.tied.items() if copy in sources}
        distinct = [copy for copy, source in copies.items() if not self._same(copy, source)]
        for copy, source in self.skeleton.tied.items():
            if distinct and source in sources:  # untying unties all of them
                sources.setdefault(copy, sources[source])
            elif copy in sources:
                sources[source] = (sources[source][0] + sources.pop(copy)[0], sources[source][1])
        return bool(distinct)

    def parameters(self) -> Iterator[tuple[str, Tensor]]:
        used = {stored for names, _ in self.sources.values() for stored in names}
        for name in self.skeleton.shapes:
            if name in self.sources:
                yield name, self._read(name)
                for stored in self.sources[name][0]:
                    self.checkpoint.release(stored)
        for name, stored in self.stored.items():  # transformers converts these itself, or reports them
            if stored not in used and not _OBSOLETE.fullmatch(stored):
                yield name, self.checkpoint.read(stored)

    def _same(self, copy: str, source: str) -> bool:
        if self.sources[copy] is self.sources[source]:
            return True
        first, second = (self.checkpoint.tensors[self.sources[name][0][0]] for name in (copy, source))
        return first == second and same_values(self._read(copy), self._read(source))

    def _find(self, name: str) -> None:
        if name in self.stored:
            self.sources[name] = [self.stored[name]], functools.partial(self._read_whole, name)
            return
        for spelling in self.skeleton.spellings(name):
            missing = [piece for piece in spelling.names if piece not in self.stored]
            if not missing:
                names = [self.stored[piece] for piece in spelling.names]
                self.sources[name] = names, functools.partial(self._read_pieces, name, spelling)
                return
            if len(missing) < len(spelling.names):
                raise PackweightError(
                    f"{self.checkpoint.path} lacks {missing[0]!r}, a piece of {name!r}; "
                    "the checkpoint is incomplete, so fetch it again"
                )

    def _find_chatglm(self, name: str) -> None:
        stored, third = chatglm.stored_name(name)
        if stored not in self.checkpoint.tensors:
            return

        def read() -> Tensor:
            tensor = self.checkpoint.read(stored)
            return tensor if third is None else chatglm.split_attention(tensor, third, self.checkpoint.metadata)

        self.sources[name] = [stored], read

    def _read(self, name: str) -> Tensor:
        (stored, *_), read = self.sources[name]
        try:
            tensor, shape = read(), self.skeleton.shapes[name]
            if tensor.shape != shape:
                tensor = self._unpadded(stored, tensor, shape)
        except PackweightError as error:
            if repr(stored) in str(error):
                raise
            raise PackweightError(f"{self.checkpoint.path}: tensor {stored!r}: {error}") from error
        return tensor

    def _read_whole(self, name: str) -> Tensor:
        tensor = self.checkpoint.read(self.stored[name])
        return tensor.mT if isinstance(tensor, PackedTensor) and self.skeleton.is_conv1d(name) else tensor

    def _read_pieces(self, name: str, spelling: Spelling) -> Tensor:
        conv1d, is_stack = self.skeleton.is_conv1d(name), self.skeleton.is_stack(name)
        shape = self.skeleton.shapes[name][1:] if is_stack else self.skeleton.shapes[name]
        rows, *inputs = shape[::-1] if conv1d or spelling.transposed else shape

        def matrix(piece: str, size: int) -> Tensor:
            stored = self.stored[piece]
            tensor = self.checkpoint.read(stored)
            # Each piece is padded on its own, so the padding of the first would end up in the middle.
            if self.checkpoint.padding(stored.rpartition(".")[0] + ".weight") != (1, 1) and tensor.dim() == len(shape):
                tensor = self._unpadded(stored, tensor, (size, *inputs))
            return tensor.t() if conv1d and not isinstance(tensor, PackedTensor) else tensor

        # Each projection is stacked first, as gate and up may differ in layout.
        projections = list(zip(*spelling.groups, strict=True))
        pieces = [
            _stack([matrix(piece, size) for piece in names]) if spelling.stacked else matrix(names[0], size)
            for names, size in zip(projections, self.skeleton.split_sizes(rows, len(projections)), strict=True)
        ]
        joined = _join(pieces, dim=1 if is_stack else 0)
        return joined.mT if conv1d or spelling.transposed else joined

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


def _stack(experts: list[Tensor]) -> Tensor:
    if len(shapes := {tuple(expert.shape) for expert in experts}) > 1:
        raise PackweightError(f"it and the other experts differ in shape: {sorted(shapes)}")
    matrices = [each.parts[0] for each in experts if isinstance(each, PackedTensor) and each.format in bnb.TABLES]
    if len(matrices) == len(experts):
        shape = experts[0].shape
        alike = all(matrix.layout == matrices[0].layout and matrix.shape == shape for matrix in matrices)
        if not alike and (stack := bnb.stack(matrices, shape)):
            return PackedTensor([stack], (len(experts), *shape), experts[0].dtype)
    return torch.stack(experts)


def _join(pieces: list[Tensor], dim: int) -> Tensor:
    shapes = [tuple(piece.shape) for piece in pieces]
    if len({(len(shape), shape[:dim], shape[dim + 1 :]) for shape in shapes}) > 1 or len(shapes[0]) <= dim:
        raise PackweightError(f"it cannot be joined with its neighbours, as their shapes are {shapes}")
    return torch.cat(pieces, dim) if len(pieces) > 1 else pieces[0]
