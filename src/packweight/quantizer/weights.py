"""Which of a model's parameters are matrices that could be packed, and which layers share each."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from packweight.errors import PackweightError
from packweight.models.experts import STACK_NAMES, is_experts
from packweight.tensor import PackedTensor

Patterns = str | re.Pattern[str] | Collection[str | re.Pattern[str]] | None


class Slot(NamedTuple):
    """A place that holds a parameter. A tied parameter has several."""

    name: str
    module: nn.Module
    attribute: str


@dataclass(frozen=True)
class Weight:
    """A parameter seen as [..., out, in]. It does not hold the value, so replacing that frees it."""

    slots: list[Slot]
    kind: str  # linear, experts, convolution, embedding or head
    transposed: bool = False

    @property
    def name(self) -> str:
        return self.slots[0].name

    @property
    def module(self) -> nn.Module:
        return self.slots[0].module

    @property
    def attribute(self) -> str:
        return self.slots[0].attribute

    @property
    def parameter(self) -> Tensor:
        return getattr(self.module, self.attribute)

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.parameter.shape
        if self.kind == "convolution":
            return shape[0], math.prod(shape[1:])
        return (*shape[:-2], shape[-1], shape[-2]) if self.transposed else tuple(shape)

    def matrix(self) -> Tensor:
        value = self.parameter.detach()
        return self.as_matrix(value.dequantize() if isinstance(value, PackedTensor) else value)

    def as_matrix(self, value: Tensor) -> Tensor:
        return value.mT if self.transposed else value.reshape(self.shape)

    def as_parameter(self, packed: PackedTensor) -> PackedTensor:
        return PackedTensor(packed.parts, self.parameter.shape, packed.dtype, transposed=self.transposed)

    def assign(self, packed: PackedTensor) -> None:
        """Replace the parameter with the packed form of `matrix()`."""
        assign(self.slots, self.as_parameter(packed), requires_grad=False)


def by_slot(weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """A checkpoint may hold a tied weight under any of its names."""
    return {slot.name: weight for weight in weights.values() for slot in weight.slots}


def assign(slots: list[Slot], value: Tensor, requires_grad: bool) -> None:
    parameter = nn.Parameter(value, requires_grad)
    for slot in slots:
        setattr(slot.module, slot.attribute, parameter)


def parameter_slots(model: nn.Module) -> list[list[Slot]]:
    """The slots of each distinct parameter, in the model's order."""
    if not isinstance(model, nn.Module):
        raise PackweightError(
            f"expected a torch.nn.Module, not {type(model).__name__}; "
            "of a pipeline, pass one component, and for one tensor use pw.quantize or its .dequantize()"
        )
    slots: dict[int, list[Slot]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if hasattr(parameter, "device_mesh"):
            raise PackweightError(f"{name} is split among ranks; quantize or dequantize the model before splitting it")
        path, _, attribute = name.rpartition(".")
        slots.setdefault(id(parameter), []).append(Slot(name, model.get_submodule(path), attribute))
    return list(slots.values())


def find_weights(model: nn.Module, skip: Patterns = None) -> dict[str, Weight]:
    """Every matrix but routers, position tables, adapters and what `skip` matches. A tied head goes by its own name."""
    groups = parameter_slots(model)
    skipped = _matching_names([slot.name for slots in groups for slot in slots], skip)
    dense_modules = {inner for outer in _dense_modules(model) for inner in outer.modules()}
    embedding, head = _embedding_and_head(model)
    weights = {}
    for slots in groups:
        if any(slot.name in skipped or slot.module in dense_modules for slot in slots):
            continue
        slots = sorted(slots, key=lambda slot: not isinstance(slot.module, nn.Linear))
        if weight := _classify(slots, embedding, head):
            weights[weight.name] = weight
    return weights


def unknown_stacks(model: nn.Module, skip: Patterns = None) -> list[str]:
    """Dense stacks of experts whose block has a forward pass of its own, which may not work with a packed stack."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    skipped = _matching_names(list(parameters), skip)
    return [
        name
        for name, value in parameters.items()
        if value.dim() == 3 and "expert" in name and name not in skipped and not isinstance(value, PackedTensor)
        if not is_experts(model.get_submodule(name.rpartition(".")[0]))
    ]


def _classify(slots: list[Slot], embedding: nn.Module | None, head: nn.Module | None) -> Weight | None:
    _, module, attribute = slots[0]
    if is_experts(module) and attribute in STACK_NAMES:
        return Weight(slots, "experts", bool(module.is_transposed))
    if attribute != "weight":
        return None
    tables = [slot.module for slot in slots if isinstance(slot.module, nn.Embedding)]
    if any(table.max_norm is not None for table in tables):  # such a lookup writes to its table
        return None
    if isinstance(module, nn.Linear):
        return Weight(slots, "head" if tables or module is head else "linear")
    if tables:
        return Weight(slots, "embedding") if embedding in tables else None
    if type(module).__name__ == "Conv1D":
        return Weight(slots, "linear", transposed=True)
    return Weight(slots, "convolution") if isinstance(module, nn.Conv2d) and module.groups == 1 else None


def _embedding_and_head(model: Any) -> tuple[nn.Module | None, nn.Module | None]:
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    embedding: Any = max(tables, key=lambda table: table.num_embeddings, default=None)
    heads = (module for name, module in model.named_modules() if name.rpartition(".")[2] == "lm_head")
    head = next(heads, None)
    if hasattr(model, "get_output_embeddings"):
        head = model.get_output_embeddings() or head
        try:
            embedding = model.get_input_embeddings()
        except NotImplementedError:
            embedding = None
    # An adapter's wrapper holds the layer itself.
    return getattr(embedding, "base_layer", embedding), getattr(head, "base_layer", head)


def _dense_modules(model: nn.Module) -> Iterator[nn.Module]:
    for parent in model.modules():
        children = dict(parent.named_children())
        for name, child in children.items():
            routes = name == "router" or ("experts" in children and name in ("gate", "shared_expert_gate"))
            adapts = name in getattr(type(parent), "adapter_layer_names", ())
            # nn.MultiheadAttention never calls this layer, but hands its weight to fused code.
            if routes or adapts or isinstance(child, NonDynamicallyQuantizableLinear):
                yield child


def _matching_names(names: list[str], patterns: Patterns) -> set[str]:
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
