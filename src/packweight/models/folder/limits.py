"""The weights that a format's own runtime cannot load packed."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

from torch import nn

from packweight.checkpoints.folder.scheme import SCHEME_OF_FORMAT, SCHEMES


def kept_dense(model: Any, format: str) -> set[str]:
    """Parameter names. `model` is any module, and may be on the meta device."""
    if format not in SCHEME_OF_FORMAT or not SCHEMES[SCHEME_OF_FORMAT[format]].runs_in_transformers:
        return set()
    layers = unreplaced_layers(model)
    # Falcon has no plain linear layer at all. It can still be packed in memory, and saving then says what it costs.
    if all(name in layers or name == "lm_head" for name in linear_layers(model)):
        layers = set()
    names = (name for name, _ in model.named_parameters(remove_duplicate=False))
    return {name for name in names if name.rpartition(".")[0].removesuffix(".base_layer") in layers}


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: each for name, each in modules if isinstance(each, nn.Linear) or type(each).__name__ == "Conv1D"}


def unreplaced_layers(model: Any) -> set[str]:
    """The linear layers that transformers does not replace with bitsandbytes', or cannot run once it has."""
    layers, listed = linear_layers(model), list(getattr(model, "_keep_in_fp32_modules", None) or ())
    if not hasattr(model, "all_tied_weights_keys"):
        return {name for name in layers if any(f".{module}." in f".{name}." for module in listed)}
    from transformers.quantizers.quantizers_utils import should_convert_module

    # Bloom can cut its weights as they were cut in training.
    off = ("self.training",) if getattr(model.config, "slow_but_exact", False) else ("self.training", "slow_but_exact")
    read = {
        f"{path}.{child}".removeprefix(".")
        for path, module in model.named_modules(remove_duplicate=False)
        for cls in type(module).__mro__
        if cls.__module__.startswith("transformers.models.")
        for child in _children_read_directly(cls, off)
    }
    subclassed = {
        name for name, layer in layers.items() if isinstance(layer, nn.Linear) and type(layer) is not nn.Linear
    }
    return subclassed | read | {name for name in layers if not should_convert_module(name, listed)}


@functools.cache
def _children_read_directly(cls: type, off: tuple[str, ...]) -> set[str]:
    """Each X of a `self.X.weight` in the class's code, which under bitsandbytes is a column of bytes.

    No model declares these. Casting an input to that weight's dtype even gives wrong results without an error.
    """
    found: set[str] = set()
    for name, method in vars(cls).items():
        if inspect.isfunction(method) and "init" not in name and "resize" not in name:
            try:
                tree = ast.parse(textwrap.dedent(inspect.getsource(method)))
            except (OSError, SyntaxError):  # installed without its source
                continue
            found |= {path.removeprefix("self.") for path in _weights_read(tree, off) if path.startswith("self.")}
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
