"""What `--format` and `--bits` ask of a whole model: one format, one of GGUF's mixes, or a mix that fits a budget."""

import math
from dataclasses import dataclass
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

    @property
    def format(self) -> Format:
        """The format of most weights."""
        return FORMATS[MIXES[self.fixed].base if self.fixed in MIXES else self.fixed]

    @property
    def is_budget(self) -> bool:
        return self.name in _STARTS


def parse_recipe(format: str, bits: Any = None) -> Recipe:
    name = format_name(format, (*MIXES, *_STARTS))
    if name in FORMATS:
        FORMATS[name].check_writable()
    if bits is None and name in _STARTS:
        fixed = _start(name, 4.5)
        raise PackweightError(f"{name} is a mix that fits a budget, so it needs bits, such as 4.5; {fixed} does not")
    if bits is None:
        return Recipe(name, name)
    budgets = list(dict.fromkeys(each.budget for each in FORMATS.values() if each.budget))
    if name not in budgets:
        raise PackweightError(f"{name} has a fixed size and takes no --bits; {', '.join(budgets)} do")
    if not (isinstance(bits, int | float) and MIN_BITS <= bits <= MAX_BITS):
        raise PackweightError(f"{name} takes bits from {MIN_BITS} to {MAX_BITS}, not {bits!r}")
    return Recipe(name, _start(name, bits) if name in _STARTS else name, bits)


def _start(name: str, bits: float) -> str:
    return next(fixed for limit, fixed in _STARTS[name].items() if bits < limit)
