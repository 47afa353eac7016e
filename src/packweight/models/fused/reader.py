"""Reads the smallest stock modules, and peft's adapters around them, into the engine's terms."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from packweight.architectures.families import FAMILIES
from packweight.engine.checks import require
from packweight.engine.decoder import Activation, Gating, Linear, LowRank, Norm, Projection
from packweight.tensor import PackedTensor
from packweight.tensor.low_rank import expert_update
from packweight.tensor.parts import joined_shape

_ACTIVATIONS: dict[str, Activation] = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}
_LORA_CLASSES = {("peft.tuners.lora.layer", "Linear"), ("peft.tuners.lora.layer", "ParamWrapper")}
_TORCH_CLASSES = (nn.Linear, nn.Conv1d, nn.ModuleList, nn.SiLU, nn.Dropout)


def is_lora(module: nn.Module) -> bool:
    kind = vars(type(module)).get("stock_class", type(module))  # around a packed weight, it is a subclass of ours
    return (kind.__module__, kind.__name__) in _LORA_CLASSES


def base_of(module: Any) -> Any:
    return module.get_base_layer() if is_lora(module) else module


def child(owner: nn.Module, *names: str | None) -> Any:
    """The first of these attributes that the module has, or None."""
    return next((found for name in names if name and (found := getattr(owner, name, None)) is not None), None)


def check_modules(module: Any, path: str, home: str) -> None:
    """Requires that a module and all below it are torch's, or those of the model's own file `home`."""
    kind = type(module)
    require("forward" not in vars(module), f"{path} has had its forward method replaced")
    if is_lora(module):
        return check_modules(module.base_layer, path, home)
    known = kind.__module__ in (home, "transformers.activations") or kind in _TORCH_CLASSES
    require(known, f"{path} is a {kind.__module__}.{kind.__name__}")
    require(not module.training or kind is nn.ModuleList, "the model is in training mode")
    for name, each in module.named_children():
        check_modules(each, f"{path}.{name}", home)
    return None


class Reader:
    """Notes which parameters it has taken, so that none is silently left out."""

    def __init__(self, config: Any) -> None:
        self.config, self.family = config, FAMILIES[config.model_type]
        self.taken: set[int] = set()
        self.found_packed = False

    def vector(self, module: nn.Module, name: str) -> Any:
        tensor = getattr(module, name, None)
        self.taken.add(id(tensor))
        return None if tensor is None else tensor.detach()

    def ignore(self, module: nn.Module | None) -> None:
        self.taken.update(map(id, module.parameters() if module is not None else ()))

    def norm(self, module: Any, size: int = 0) -> Norm:
        """`size` is that of a norm without a weight."""
        name = type(module).__name__
        require(name.endswith(("RMSNorm", "RMSNormGated")), f"{name} is no RMSNorm")
        weight = self.vector(module, "weight") if getattr(module, "with_scale", True) else None
        size = getattr(module, "group_size", size if weight is None else len(weight))
        epsilon = module.eps if hasattr(module, "eps") else module.variance_epsilon
        return Norm(weight, size, epsilon, self.family.norm_offset if name.endswith("RMSNorm") else 0)

    def optional_norm(self, owner: nn.Module, *names: str | None, size: int = 0) -> Norm | None:
        module = child(owner, *names)
        return None if module is None else self.norm(module, size)

    def gating(self, module: nn.Module) -> Gating:
        function = child(module, "act_fn", "activation_fn", "activation")
        name = "SiLU" if function in (None, nn.functional.silu) else type(function).__name__  # LFM2 has no module
        require(name in _ACTIVATIONS, f"the activation is {name}")
        return Gating(_ACTIVATIONS[name])

    def linear(self, module: Any, name: str = "weight", bias: str = "bias") -> Linear:
        base, terms = module, []
        while is_lora(base):
            terms += self._low_rank(base) if getattr(base, "parameter_name", "weight") == name else []
            base = base.base_layer
        weight: Any = getattr(base, name, None)
        require(isinstance(weight, Tensor) and weight.dim() > 1, f"{type(base).__name__} has no {name}")
        self.taken.add(id(weight))
        transposed = getattr(base, "is_transposed", False)
        if transposed:
            terms = [LowRank(term.up.mT, term.down.mT, term.scale) for term in terms]
        layer = Linear(bias=self.vector(base, bias), low_rank=tuple(terms))
        if not isinstance(weight, PackedTensor):
            return replace(layer, dense=weight.detach().mT if transposed else weight.detach())
        shape = weight.mT.shape if weight.transposed else weight.shape
        fits = weight.transposed == transposed and joined_shape(weight.parts) == shape
        require(fits, "a weight's blocks cross its rows")
        self.found_packed = True
        # Copies, so that the watch sees the originals go when the weight is replaced.
        return replace(layer, packed=tuple(map(replace, weight.parts)))

    def _low_rank(self, lora: Any) -> list[LowRank]:
        """The terms of the active adapters, in the orientation of the stored weight."""
        for adapters in (lora.lora_A, lora.lora_B, lora.lora_magnitude_vector):
            self.ignore(adapters)
        require(not (lora.disable_adapters and lora.merged), "a disabled adapter is still merged")
        if lora.disable_adapters or lora.merged:
            return []
        terms = []
        for adapter in filter(lora.lora_A.__contains__, lora.active_adapters):
            down, up, dropout = lora.lora_A[adapter], lora.lora_B[adapter], lora.lora_dropout[adapter]
            plain = all(type(each) is nn.Linear and each.bias is None for each in (down, up))
            plain &= adapter not in lora.lora_variant and not any("forward" in vars(each) for each in (down, up))
            require(plain, f"the adapter {adapter!r} is not a plain LoRA")
            require(not (dropout.training and getattr(dropout, "p", 0)), "the model is in training mode")
            a, b, scale = down.weight.detach(), up.weight.detach(), float(lora.scaling[adapter])
            if hasattr(lora, "parameter_name") and getattr(base_of(lora), lora.parameter_name).dim() == 3:
                b, a, _ = expert_update(lora, a, b, scale)
            terms.append(LowRank(a, b, scale))
        return terms

    def projection(self, owner: nn.Module, *names: str, order: tuple[int, ...] = ()) -> Projection:
        """Of the layers with these names that the owner has."""
        modules = (getattr(owner, name, None) for name in names)
        return Projection(tuple(self.linear(module) for module in modules if module is not None), order)

    def optional_projection(self, owner: nn.Module, name: str) -> Projection | None:
        return None if child(owner, name) is None else self.projection(owner, name)


def regrouped(sizes: tuple[int, ...], groups: int, start: int = 0) -> list[list[int]]:
    """Where each of several parts lies, in outputs that have a piece of each part for one group after another."""
    starts = [start + sum(sizes[:part]) for part in range(len(sizes))]
    return [
        [first + group * sum(sizes) + at for group in range(groups) for at in range(size)]
        for first, size in zip(starts, sizes, strict=True)
    ]
