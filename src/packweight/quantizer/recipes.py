"""What `--format`, `--bits` and `--size` ask of a model: one format, one of GGUF's mixes, or a mix within a budget."""

import math
from dataclasses import dataclass, replace
from typing import Any

from packweight.errors import PackweightError
from packweight.formats.exl2.recipe import MAX_BITS, MIN_BITS
from packweight.formats.format import Format
from packweight.formats.registry import FORMATS, format_name
from packweight.quantizer.mixes import MIXES

# For each mix that fits a budget: the fixed recipe that it starts from, and takes its embedding and head from, below
# each number of bits.
_STARTS = {
    "gguf": {3.1: "q2_k", 4.2: "q3_k_m", 5.2: "q4_k_m", 6.2: "q5_k_m", 7.5: "q6_k", math.inf: "q8_0"},
    "higgs": {3: "higgs2", 4: "higgs3", math.inf: "higgs4"},
}


@dataclass(frozen=True)
class Recipe:
    name: str
    fixed: str  # the mix or the format that it is, or that its budget starts from
    bits: float | None = None
    size: int | None = None  # of the whole output, in bytes

    @property
    def has_limit(self) -> bool:
        return self.bits is not None or self.size is not None

    def for_values(self, count: int) -> "Recipe":
        """A size says which mix to start from only once the model is known."""
        if self.size is None or not self.is_budget:
            return self
        return replace(self, fixed=_start(self.name, 8 * self.size / max(count, 1)))

    @property
    def format(self) -> Format:
        """The format of most weights."""
        return FORMATS[MIXES[self.fixed].base if self.fixed in MIXES else self.fixed]

    @property
    def is_budget(self) -> bool:
        return self.name in _STARTS


def parse_recipe(format: str, bits: Any = None, size: int | None = None) -> Recipe:
    name = format_name(format, (*MIXES, *_STARTS))
    if name in FORMATS:
        FORMATS[name].check_writable()
    if bits is not None and size is not None:
        raise PackweightError("give --bits or --size, not both")
    fixed = _start(name, 4.5) if name in _STARTS else name
    if bits is None and size is None:
        if name in _STARTS:
            raise PackweightError(
                f"{name} is a mix that fits a budget, so it needs bits, such as 4.5; {fixed} does not"
            )
        return Recipe(name, name)
    budgets = list(dict.fromkeys(each.budget for each in FORMATS.values() if each.budget))
    if name not in budgets:
        option = "--bits" if size is None else "--size"
        raise PackweightError(f"{name} has a fixed size and takes no {option}; {', '.join(budgets)} do")
    if size is not None:
        return Recipe(name, fixed, size=size)
    if not (isinstance(bits, int | float) and MIN_BITS <= bits <= MAX_BITS):
        raise PackweightError(f"{name} takes bits from {MIN_BITS} to {MAX_BITS}, not {bits!r}")
    return Recipe(name, _start(name, bits) if name in _STARTS else name, bits)


def _start(name: str, bits: float) -> str:
    return next(fixed for limit, fixed in _STARTS[name].items() if bits < limit)
