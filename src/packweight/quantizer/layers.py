"""What a module's own layers say about its parameters: which are matrices, of what kind, and which are tied."""

import re
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from packweight.errors import PackweightError
from packweight.models.experts import STACK_NAMES, is_experts, takes_every_token
from packweight.models.grouped import GroupedLinear
from packweight.tensor import PackedTensor

Patterns = str | re.Pattern[str] | Collection[str | re.Pattern[str]] | None


def owner(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def tied_groups(model: nn.Module) -> list[list[str]]:
    """The names of each distinct parameter, in the model's order."""
    if not isinstance(model, nn.Module):
        raise PackweightError(
            f"expected a torch.nn.Module, not {type(model).__name__}; "
            "of a pipeline, pass one component, and for one tensor use pw.quantize or its .dequantize()"
        )
    groups: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if hasattr(parameter, "device_mesh"):
            raise PackweightError(f"{name} is split among ranks; quantize or dequantize the model before splitting it")
        groups.setdefault(id(parameter), []).append(name)
    return list(groups.values())


def matrix_kinds(model: nn.Module) -> Iterator[tuple[list[str], str]]:
    """The names and the kind of every matrix but routers and adapters. A tied head's own name comes first."""
    groups = tied_groups(model)
    dense = {inner for outer in _dense_modules(model) for inner in outer.modules()}
    embedding, head, classifier = _ends(model)
    for names in groups:
        names = sorted(names, key=lambda name: not isinstance(owner(model, name)[0], nn.Linear))
        modules, attribute = [owner(model, name)[0] for name in names], owner(model, names[0])[1]
        module, tables = modules[0], [module for module in modules if isinstance(module, nn.Embedding)]
        if dense.intersection(modules) or any(table.max_norm is not None for table in tables):
            continue  # a lookup with max_norm writes to its table
        has_stacks = is_experts(module) or takes_every_token(module)
        if (has_stacks and attribute in STACK_NAMES) or isinstance(module, GroupedLinear):
            yield names, "experts"
        elif attribute != "weight":
            continue
        elif isinstance(module, nn.Linear):
            yield names, "head" if tables or module is head else "classifier" if module is classifier else "linear"
        elif tables:
            yield names, "embedding" if embedding in tables else "table"
        elif is_transposed(module):
            yield names, "linear"
        elif isinstance(module, nn.Conv2d) and module.groups == 1:
            yield names, "convolution"


def is_transposed(module: nn.Module) -> bool:
    """Whether it holds its weights as [..., in, out]."""
    if is_experts(module):
        return bool(module.is_transposed)
    return takes_every_token(module) or type(module).__name__ == "Conv1D"


def inner_model(model: nn.Module) -> tuple[str, Any]:
    """The outermost transformers model in `model`, which may be wrapped, and the start of its parameters' names."""
    found = ((name, module) for name, module in model.named_modules() if hasattr(type(module), "base_model_prefix"))
    name, inner = next(found, ("", None))
    return name and f"{name}.", inner


def unknown_stacks(model: nn.Module, skipped: Collection[str]) -> list[str]:
    """Dense stacks of experts whose block has a forward pass of its own, which may not work with a packed stack."""
    return [
        name
        for name, value in model.named_parameters(remove_duplicate=False)
        if value.dim() == 3 and "expert" in name and name not in skipped and not isinstance(value, PackedTensor)
        if not is_experts(module := owner(model, name)[0]) and not isinstance(module, GroupedLinear)
    ]


def _ends(model: Any) -> list[nn.Module | None]:
    """The token embedding, the head that predicts tokens, and the last layer of any other task's head."""
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    embedding: Any = max(tables, key=lambda table: table.num_embeddings, default=None)
    heads = (module for name, module in model.named_modules() if name.rpartition(".")[2] == "lm_head")
    head, classifier = next(heads, None), None
    if hasattr(model, "get_output_embeddings"):
        head = model.get_output_embeddings() or head
        try:
            embedding = model.get_input_embeddings()
        except NotImplementedError:
            embedding = None
    if head is None and (inner := inner_model(model)[1]) is not None:
        others = {*inner.base_model.modules(), *(each for outer in _dense_modules(inner) for each in outer.modules())}
        linears = [module for module in inner.modules() if isinstance(module, nn.Linear) and module not in others]
        classifier = linears[-1] if linears else None
    # An adapter's wrapper holds the layer itself.
    return [getattr(module, "base_layer", module) for module in (embedding, head, classifier)]


def _dense_modules(model: nn.Module) -> Iterator[nn.Module]:
    for parent in model.modules():
        children = dict(parent.named_children())
        for name, child in children.items():
            routes = name == "router" or ("experts" in children and name in ("gate", "shared_expert_gate"))
            adapts = name in getattr(type(parent), "adapter_layer_names", ())
            # nn.MultiheadAttention never calls this layer, but hands its weight to fused code.
            if routes or adapts or isinstance(child, NonDynamicallyQuantizableLinear):
                yield child


def matching_names(model: nn.Module, patterns: Patterns) -> set[str]:
    names = [name for group in tied_groups(model) for name in group]
    if patterns and not isinstance(patterns, Iterable | re.Pattern):
        raise PackweightError(f"skip takes a pattern of names or a list of them, not {patterns!r:.80}")
    matched = set()
    for pattern in [patterns] if isinstance(patterns, str | re.Pattern) else patterns or ():
        if isinstance(pattern, re.Pattern):
            found = {name for name in names if pattern.search(name)}
        else:
            found = {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not found:
            raise PackweightError(
                f"skip pattern {pattern!r} matches no parameter. A pattern is whole parts of a name with wildcards, "
                f"such as 'layers.0' or '*_proj', or a compiled regular expression; the names are like {names[:3]}"
            )
        matched |= found
    return matched
