"""The weights that a format's own runtime cannot load packed."""

import ast
import copy
import functools
import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from packweight import upstream
from packweight.checkpoints.folder.scheme import SCHEME_OF_FORMAT, SCHEMES
from packweight.models.placer import find_places, tied_names


def kept_dense(model: Any, format: str) -> set[str]:
    """Parameter names. `model` is any module, and may be on the meta device."""
    if format not in SCHEME_OF_FORMAT or not SCHEMES[SCHEME_OF_FORMAT[format]].runs_in_transformers:
        return set()
    layers = unreplaced_layers(model, format)
    # Falcon's blocks have no plain linear layer. It can still be packed in memory, and saving says what that costs.
    in_blocks = {name for name in _linear_layers(model) if re.search(r"\.\d+\.", name)}
    layers -= in_blocks if in_blocks <= layers else set()
    names = (name for name, _ in model.named_parameters(remove_duplicate=False))
    return {name for name in names if name.rpartition(".")[0].removesuffix(".base_layer") in layers}


def unreplaced_layers(model: Any, format: str) -> set[str]:
    """The linear layers that transformers does not replace with quantized ones, or cannot run once it has."""
    layers, listed = _linear_layers(model), list(upstream.kept_in_float32(model))
    if not hasattr(model, "all_tied_weights_keys"):
        return {name for name in layers if any(f".{module}." in f".{name}." for module in listed)}
    from transformers.quantizers.quantizers_utils import should_convert_module

    found = {
        name
        for name, layer in layers.items()
        if (isinstance(layer, nn.Linear) and type(layer) is not nn.Linear)
        or not should_convert_module(name, listed)
        or "weight" in name  # transformers finds a layer's scales by the first "weight" in their names
    }
    found |= {name for name in _read_directly(model, layers) if name in layers}
    if format in SCHEMES[SCHEME_OF_FORMAT[format]].weightless:
        found |= _read_while_loading(model) & layers.keys()
    for group in tied_names(model, find_places(model)):
        tied = {name.removesuffix(".weight") for name in group}
        if tied & found or tied - layers.keys():
            found |= tied & layers.keys()
    return found


def _linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: each for name, each in modules if isinstance(each, nn.Linear) or type(each).__name__ == "Conv1D"}


def _read_while_loading(model: Any) -> set[str]:
    """The linear layers whose `weight` the model's own initialisation needs. Loading runs that, whatever is stored."""
    if not type(model).__module__.startswith("transformers."):  # nothing tells how to build another one
        return set()
    with torch.device("meta"):
        empty = type(model)(copy.deepcopy(model.config))
    hidden = {layer: (name, layer.weight) for name, layer in empty.named_modules() if type(layer) is nn.Linear}
    for layer in hidden:
        del layer.weight
    found: set[str] = set()
    while True:
        try:
            with torch.device("meta"):
                empty.initialize_weights()
            return found
        except AttributeError as error:
            owner: Any = error.obj
            if error.name != "weight" or owner not in hidden:
                raise
            name, owner.weight = hidden.pop(owner)
            found.add(name)


def _read_directly(model: Any, layers: Iterable[str]) -> Iterator[str]:
    """The modules whose `weight` the model's code uses, which under bitsandbytes is a column of bytes.

    No model declares these, and casting an input to such a weight's dtype gives wrong results without an error.
    """
    # Bloom can cut its weights as they were cut in training.
    off = ("self.training",) if getattr(model.config, "slow_but_exact", False) else ("self.training", "slow_but_exact")
    for path, module in model.named_modules(remove_duplicate=False):
        classes = [cls for cls in type(module).__mro__ if cls.__module__.startswith("transformers.models.")]
        for owner in (owner for cls in classes for owner in _owners_of_weights(cls, off)):
            variable, _, child = owner.partition(".")
            if variable == "self":
                yield f"{path}.{child}".removeprefix(".")
            elif "." in child:  # as in a loop over blocks
                yield from (name for name in layers if name.startswith(path) and name.endswith(f".{child}"))


@functools.cache
def _owners_of_weights(cls: type, off: tuple[str, ...]) -> set[str]:
    """Each X of an `X.weight` in the methods of a class."""
    found: set[str] = set()
    for name, method in vars(cls).items():
        if inspect.isfunction(method) and "init" not in name and "resize" not in name:
            try:
                tree = ast.parse(textwrap.dedent(inspect.getsource(method)))
            except (OSError, SyntaxError):  # installed without its source
                continue
            found.update(_weights_read(tree, off))
    return found


def _weights_read(node: ast.AST, off: tuple[str, ...]) -> Iterator[str]:
    """Not in branches that need one of the flags `off`."""
    if isinstance(node, ast.Attribute) and node.attr in ("weight", "device"):
        if node.attr == "weight":
            yield ast.unparse(node.value)
        return
    children: list[Any] = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.If) and any(
        term.endswith(off) and " " not in term for term in ast.unparse(node.test).split(" and ")
    ):
        children = node.orelse
    for child in children:
        yield from _weights_read(child, off)
