"""Keeps one rank's share of each weight while a model loads, and then makes DTensors of the shares."""

import atexit
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from transformers.pytorch_utils import Conv1D

from packweight.errors import PackweightError
from packweight.models.parallel.layers import Style, as_dtensor, make_split
from packweight.models.parallel.plan import GATHERED, WAY_OUT, Plan, is_linear, resolve, tied_layers
from packweight.tensor import PackedTensor
from packweight.tensor.shares import share_edges, share_obstacle, share_of

# A packed layer that no plan names is split if each rank gets this many rows. That leaves out gates.
_FEWEST_ROWS = 16


def find_mesh(mesh: Any, device: torch.device) -> DeviceMesh:
    """The given mesh, or else all ranks. It starts the process group if the program has not."""
    if mesh is not None:
        if not isinstance(mesh, DeviceMesh) or (mesh.ndim > 1 and "tp" not in (mesh.mesh_dim_names or ())):
            raise PackweightError(f'device_mesh is a DeviceMesh of one dimension, or with one named "tp", not {mesh!r}')
        return mesh if mesh.ndim == 1 else mesh["tp"]
    if not dist.is_initialized():
        if "RANK" not in os.environ:
            raise PackweightError("tp_plan needs one process for each device: `torchrun --nproc-per-node N program.py`")
        dist.init_process_group(dist.get_default_backend_for_device(device))
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    if device.type != "cpu" and "LOCAL_RANK" in os.environ:
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    return init_device_mesh(device.type, (dist.get_world_size(),))


class Splitter:
    def __init__(self, plan: Plan, mesh: DeviceMesh, model: Any) -> None:
        self.mesh, self.model, self.automatic = mesh, model, isinstance(plan, str)
        self.styles = resolve(model, plan, mesh.size())
        self.tied = {name for group in tied_layers(model) for name in group}
        self.shapes = {name: weight.shape for name, weight in model.named_parameters(remove_duplicate=False)}

    def share(self, name: str, tensor: Tensor) -> Tensor:
        """Biases wait for `finish`: a layer's style may depend on its weight, which may come later."""
        if tensor.dim() < 2 or name not in self.shapes:
            return tensor
        owner = name.rpartition(".")[0]
        if self.automatic and isinstance(tensor, PackedTensor) and owner not in self.tied:
            self._adapt(name, tensor)
        if self.automatic and isinstance(tensor, PackedTensor) and not self._can_cut(name, tensor):
            tensor = tensor.dequantize()  # its blocks run on from one row to the next
        return self._cut(name, tensor)

    def finish(self) -> None:
        self.model.requires_grad_(False)  # a weight that stays whole would get only this rank's term of its gradient
        made: dict[int, tuple[Tensor, nn.Parameter]] = {}
        for owner, style in self.styles.items():
            module = self.model.get_submodule(owner)
            shapes = {key: self.shapes[f"{owner}.{key}"] for key, _ in module.named_parameters(recurse=False)}
            for key, shape in shapes.items():
                weight, dim = getattr(module, key), self._dim(f"{owner}.{key}")
                if dim is not None and id(weight) not in made:
                    share = weight if weight.dim() > 1 else self._cut(f"{owner}.{key}", weight)
                    made[id(weight)] = weight, nn.Parameter(as_dtensor(share, self.mesh, dim, shape[dim]), False)
                if dim is not None:
                    setattr(module, key, made[id(weight)][1])
            sizes = tuple(max(shapes.values(), key=len))
            make_split(module, style, self.mesh, sizes[::-1] if isinstance(module, Conv1D) else sizes)

    def _adapt(self, name: str, weight: PackedTensor) -> None:
        """Only the weight tells which splits its format allows."""
        owner = name.rpartition(".")[0]
        style, module = self.styles.get(owner), self.model.get_submodule(owner)
        # A share of EXL2's inputs takes well over its share of the bytes.
        is_ordered = any(part.layout.ordered for part in weight.parts)
        if style is None:
            outputs = weight.shape[isinstance(module, Conv1D)]
            if is_linear(module) and outputs >= _FEWEST_ROWS * self.mesh.size():
                self.styles[owner] = GATHERED
                if not self._can_cut(name, weight):
                    del self.styles[owner]
        elif style.by == "inputs" and (is_ordered or not self._can_cut(name, weight)):
            self.styles[owner] = Style("outputs", shared_input=style.shared_input)

    def _can_cut(self, name: str, weight: PackedTensor) -> bool:
        dim = self._dim(name)
        return dim is None or not share_obstacle(weight, dim, share_edges(weight.shape[dim], self.mesh.size()))

    def _dim(self, name: str) -> int | None:
        owner, _, key = name.rpartition(".")
        style = self.styles.get(owner)
        if style is None or (style.by != "experts" and key not in ("weight", "bias")):
            return None
        if style.by == "inputs":
            return 1 if key == "weight" else None
        return int(key == "weight" and isinstance(self.model.get_submodule(owner), Conv1D))

    def _cut(self, name: str, tensor: Tensor) -> Tensor:
        dim = self._dim(name)
        if dim is None:
            return tensor
        try:
            # A view would keep the whole weight in memory.
            share = share_of(tensor, dim, self.mesh.get_local_rank(), self.mesh.size())
            return share.clone(memory_format=torch.contiguous_format)
        except PackweightError as error:
            by_inputs = self.styles[name.rpartition(".")[0]].by == "inputs"
            raise PackweightError(f"{name}: {error}" + (f"; {WAY_OUT}" if by_inputs else "")) from error
