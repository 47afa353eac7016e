"""What another library's loader asks of us for each parameter of its empty model: its size, and then its value."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from packweight.checkpoints.folder import FolderCheckpoint
from packweight.errors import PackweightError
from packweight.integrations.config import PackweightConfig
from packweight.models.origin import origin_of
from packweight.models.placer import assign, find_places, misfit, value_for
from packweight.quantizer.budget import fit_budget
from packweight.quantizer.encoding import encoded
from packweight.quantizer.on_load import plan_for
from packweight.quantizer.progress import silent
from packweight.quantizer.recipes import parse_recipe

# How to read a parameter, and its stored bytes.
Stored = dict[str, tuple[Callable[[], Tensor], int]]


def open_files(files: list[Any]) -> FolderCheckpoint:
    return FolderCheckpoint(Path(files[0]).parent, [Path(file) for file in files])


class Supplier:
    """`sizes` has the bytes of each parameter whose value comes from `value`."""

    def __init__(self, model: nn.Module, sizes: dict[str, int]) -> None:
        self.sizes, self._places = sizes, find_places(model)

    def value(self, name: str, loaded: Tensor, reports_shapes: bool = False) -> Tensor:
        """`loaded` is what the loader has read under that name, in the dtype and on the device that it wants."""
        place, tensor = self._places[name], self._tensor(name, loaded)
        if (
            reports_shapes and tensor.shape != place.tensor.shape
        ):  # the loader may be told to start such a weight afresh
            del self.sizes[name]
            return loaded.new_empty(tensor.shape)
        if problem := misfit(name, tensor, place):
            raise PackweightError(f"{problem}, which the config asks for")
        dtype = loaded.dtype if place.tensor.is_floating_point() else place.tensor.dtype
        return value_for(place, tensor, dtype, loaded.device)

    def check_shapes(self, model: nn.Module) -> None:
        """With a quantizer, transformers 5.17 takes a tensor of any shape."""
        for name, place in find_places(model).items():
            if name in self._places and (problem := misfit(name, place.tensor, self._places[name])):
                raise PackweightError(f"{problem}, which the config asks for")

    def _tensor(self, name: str, loaded: Tensor) -> Tensor:
        raise NotImplementedError


class Reading(Supplier):
    """From a folder that is packed already."""

    def __init__(self, model: nn.Module, stored: Stored) -> None:
        super().__init__(model, {name: size for name, (_, size) in stored.items()})
        self._stored = stored

    def _tensor(self, name: str, loaded: Tensor) -> Tensor:
        return self._stored[name][0]()


class Quantizing(Supplier):
    """`stored` is called only for a budget, which has to see every weight before it chooses for any."""

    def __init__(self, model: Any, config: PackweightConfig, stored: Callable[[], Stored]) -> None:
        if config.format is None:
            raise PackweightError('this checkpoint is not packed, so name a format, as in PackweightConfig("q4_k_m")')
        # The loader ties weights only at its end, and a tied head has a role of its own.
        ties = getattr(model, "all_tied_weights_keys", {})
        assign(model, {copy: model.get_parameter_or_buffer(source) for copy, source in ties.items()})
        plan = plan_for(model, parse_recipe(config.format, config.bits), config.skip, config.options)
        if plan.recipe.is_budget:
            readers = {name: read for name, (read, _) in stored().items()}

            def tensors() -> Iterator[tuple[str, Tensor]]:
                return ((name, read()) for name, read in readers.items() if plan.weight(name))

            absent = [
                name for name, weight in plan.inventory.weights.items() if readers.keys().isdisjoint(weight.names)
            ]
            with torch.device("cpu"):
                plan = fit_budget(plan.without(absent), tensors, None, silent)
        self._plan, weights = plan, plan.inventory.weights
        sizes = {name: format.nbytes(weights[name].shape, options) for name, (format, options) in plan.choices.items()}
        super().__init__(model, {each: size for name, size in sizes.items() for each in weights[name].names})
        origin_of(model).quantized = not plan.recipe.format.lossless

    def _tensor(self, name: str, loaded: Tensor) -> Tensor:
        if loaded.shape != self._places[name].tensor.shape:
            return loaded
        ((_, packed),) = encoded([(name, loaded)], self._plan)
        return packed
