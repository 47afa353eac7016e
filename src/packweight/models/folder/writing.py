"""The parameters of a model as the tensors of a folder, in the layout of their format's ecosystem."""

import copy
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PretrainedConfig
from transformers.quantizers.quantizers_utils import should_convert_module

from packweight import upstream
from packweight.checkpoints.folder.base import Scheme
from packweight.checkpoints.folder.chatglm import ChatGlm
from packweight.checkpoints.folder.output import FolderOutput
from packweight.checkpoints.folder.own import OwnScheme
from packweight.checkpoints.folder.scheme import SCHEME_OF_FORMAT, SCHEMES
from packweight.checkpoints.folder.writing import FolderWriter, Storage, plain_floats
from packweight.errors import PackweightError
from packweight.models.chatglm import weights as chatglm
from packweight.models.chatglm.config import from_glm
from packweight.models.configs import model_class
from packweight.models.folder.limits import unreplaced_layers
from packweight.models.folder.names import Pieces, Skeleton
from packweight.models.placer import stays_float32
from packweight.tensor import PackedTensor


class ModelWriter:
    """A FolderWriter that takes a model's own parameter names, one tensor at a time and tied copies left out.

    `format` is that of the packed weights, or None if there are none. It decides the names of dense tensors too.
    """

    def __init__(
        self,
        output: FolderOutput,
        config: PretrainedConfig,
        format: str | None,
        generation_config: GenerationConfig | None = None,
        storage: Storage = Storage(),  # noqa: B008 (it is frozen)
    ) -> None:
        config = copy.deepcopy(config)
        config.architectures = [model_class(config).__name__]
        self._skeleton, self._generation_config = Skeleton(config), generation_config
        self._scheme = SCHEMES[SCHEME_OF_FORMAT[format]] if format in SCHEME_OF_FORMAT else Scheme
        self._scheme, self._reopens = OwnScheme if storage.own_layout else self._scheme, storage.reopens
        self._is_extended = storage.extended
        self._stored = self._skeleton.rules.write(self._skeleton.shapes)
        self._chatglm = from_glm(config.to_dict()) if self._scheme is ChatGlm else None
        self._attention: dict[str, dict[int, Tensor]] = {}
        names, layer = self._skeleton.shapes, self._stored_layer
        splits = (split for name in names for split in self._skeleton.ways_to_split(name)[:1])
        pieces = [*names, *(piece for split in splits for piece in split.names)]
        settings = self._chatglm or json.loads(config.to_json_string())
        self._writer = writer = FolderWriter(output, pieces, settings, storage)
        self.header_room = writer.header_room
        writer.biased = {layer(name) for name in names if name.endswith(".bias")}
        is_limited = format and self._scheme.runs_in_transformers
        self._unreplaced = unreplaced_layers(self._skeleton.model, str(format)) if is_limited else set()
        # Each layer's weight as the runtime's model names it, with the one that is stored for it.
        self._matrices = {copy: source for copy, source in self._skeleton.tied.items() if copy.endswith(".weight")}
        self._packed_stacks: list[str] = []

    def add(self, name: str, tensor: Tensor) -> None:
        dtype, tensor = self._runtime_dtype(name, tensor), plain_floats(tensor.detach())
        if not isinstance(tensor, PackedTensor):
            tensor = self._scheme.write_dense(tensor, dtype)
        if self._chatglm:
            self._add_chatglm(name, tensor, self._chatglm)
            return
        obstacle = self._obstacle(name, tensor) if isinstance(tensor, PackedTensor) else None
        if obstacle and self._skeleton.is_stack(name) and not self._is_extended:  # dense experts have other names
            self._writer.note_obstacle(self._stored_name(name), obstacle)
            tensor, obstacle = tensor.dequantize(), None
        for piece, value in self._pieces(name, tensor):
            self._writer.add(self._stored_name(piece), value, obstacle)
            if value.dim() == 2 and piece.endswith(".weight"):
                self._matrices[piece] = piece
        is_packed_stack = isinstance(tensor, PackedTensor) and self._skeleton.is_stack(name)
        if is_packed_stack and self._scheme.runs_in_transformers and not self._scheme.packs_experts:
            self._packed_stacks.append(name)
            # Under names that it knows, transformers fails by itself. Under others, it would run on random experts.
            self._writer.is_ours_alone |= self._reopens or (piece != name and self._known_split(name) is None)

    def _runtime_dtype(self, name: str, tensor: Tensor) -> torch.dtype:
        """The tensor's own, unless transformers would widen it, or it was computed for want of a stored one."""
        model, stated = self._skeleton.model, self._skeleton.config.dtype
        if tensor.is_floating_point() and stays_float32(model, name, stated):
            return torch.float32
        return stated if stated and name in upstream.never_saved(model) else tensor.dtype

    def _stored_name(self, name: str) -> str:
        stored = self._stored.get(name, name)
        return self._skeleton.with_llama_names(stored) if self._scheme.llama_names else stored

    def _stored_layer(self, name: str) -> str:
        return self._stored_name(name).rpartition(".")[0]

    def _obstacle(self, name: str, weight: PackedTensor) -> str | None:
        skeleton, conv1d = self._skeleton, self._skeleton.is_conv1d(name)
        if self._scheme.holds_any_tensor:
            return None
        if weight.transposed != conv1d and not skeleton.is_stack(name):
            raise PackweightError(
                f"cannot save tensor {name!r} in {self._writer.path}: it is packed along its outputs, not its inputs; "
                "quantize the model with `pw.quantize_model`"
            )
        if name.removesuffix(".weight") in self._unreplaced:
            return "transformers cannot run it packed"
        if self._scheme.packs_experts and skeleton.is_stack(name) and not skeleton.becomes_linear_layers(name):
            if self._known_split(name) is None:
                return "transformers does not load these experts one by one"
            if any(part.layout.zero_points for part in weight.parts):
                return "transformers loads no experts with zero points"
        classes = {cls.__name__ for cls in type(skeleton.module(name)).__mro__}
        allowed = self._scheme.packed_layers
        if allowed and classes.isdisjoint(allowed) and not skeleton.is_stack(name):
            return "it is not an nn.Linear"
        return None

    def _pieces(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        split = self._split(name, tensor)
        if split is None:
            yield name, tensor
            return
        self._stored |= self._skeleton.rules.write(split.names)
        conv1d = self._skeleton.is_conv1d(name)
        rows = tensor.mT if conv1d or split.transposed else tensor
        for index, group in enumerate(split.groups):
            matrix = rows[index] if split.stacked else rows
            sizes = self._skeleton.split_sizes(len(matrix), len(group))
            for piece, value in zip(group, matrix.split(sizes), strict=True):
                yield piece, value.mT if conv1d else value

    def _split(self, name: str, tensor: Tensor) -> Pieces | None:
        """How the parameter is stored as single matrices, if it is."""
        skeleton, scheme = self._skeleton, self._scheme
        ways = skeleton.ways_to_split(name)
        if scheme.holds_any_tensor and isinstance(tensor, PackedTensor):
            return None
        if not skeleton.is_stack(name):
            return ways[0] if ways and name.split(".")[-2] in scheme.split_layers else None
        known = self._known_split(name)
        if not isinstance(tensor, PackedTensor):
            if scheme.runs_in_transformers and skeleton.becomes_linear_layers(name):
                return ways[0]
            return None if scheme.packs_experts else known  # transformers would take single experts for packed ones
        if tensor.transposed != ways[0].transposed:  # packed along the parameter's own last dimension
            return None
        if ways[0].transposed or scheme.packed_layers:
            return known or ways[0]
        # Blocks that cross rows cannot be cut into experts, and gate and up of two formats cannot share a tensor.
        if tensor.parts[0].layout.columns != tensor.shape[-1]:
            return None
        return known or (ways[0] if "+" in tensor.format else None)

    def _known_split(self, name: str) -> Pieces | None:
        """The single experts of which transformers itself makes this stack."""
        ways = self._skeleton.ways_to_split(name)
        return next((way for way in ways if self._skeleton.rules.stacks(name, way.names)), None)

    def _dense_layers(self) -> list[str]:
        """As patterns for transformers, which would take a plain name for the start or the end of a longer one too."""
        packed, dense = [], []
        for name, source in self._matrices.items():
            if self._stored_layer(source) in self._writer.packed:
                packed.append(name.removesuffix(".weight"))
            elif not isinstance(self._skeleton.module(name), nn.Embedding):
                dense.append(name.removesuffix(".weight"))
        return [
            layer if all(should_convert_module(other, [layer]) for other in packed) else f"^{re.escape(layer)}$"
            for layer in dense
        ]

    def _add_chatglm(self, name: str, tensor: Tensor, config: dict[str, Any]) -> None:
        stored, third = chatglm.stored_name(name)
        if third is not None:
            found = self._attention.setdefault(stored, {})
            found[third] = tensor
            if len(found) < 3:
                return
            if len({isinstance(piece, PackedTensor) for piece in found.values()}) > 1:
                raise PackweightError(
                    f"cannot save tensor {stored!r} in {self._writer.path}: ChatGLM joins q_proj, k_proj and v_proj, "
                    "so quantize all three or none"
                )
            tensor = chatglm.join_attention([found[index] for index in range(3)], config)
            del self._attention[stored]
        self._writer.add(stored, tensor)

    def finish(self) -> None:
        for stored in self._attention:
            raise PackweightError(f"cannot save tensor {stored!r}: one of q_proj, k_proj and v_proj was not given")
        self._writer.dense_layers = self._dense_layers()
        if self._packed_stacks and not (self._reopens or self._is_extended):
            warnings.warn(
                f"transformers has no 4-bit form of experts such as {self._packed_stacks[0]}, so it cannot run "
                f'{self._writer.path}. packweight can; for transformers, quantize with skip="experts"',
                stacklevel=2,
            )
        if self._chatglm:
            self._writer.add(chatglm.FREQUENCIES, chatglm.frequencies(self._chatglm))
        if self._generation_config is not None:
            self._writer.write_json("generation_config.json", json.loads(self._generation_config.to_json_string()))
        self._writer.finish()
