"""The four numbers that describe a HIGGS layer, under the names that transformers gives them. Needs no torch."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from packweight.errors import PackweightError
from packweight.formats.layout import MAX_ROTATION, Layout

SMALLEST_SIZE = 64


class Settings(NamedTuple):
    bits: int = 4
    p: int = 2
    hadamard_size: int = 512
    group_size: int = 256

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._asdict().items())

    @classmethod
    def of(cls, layout: Layout) -> "Settings":
        held = 2 if layout.codes.startswith("pair") else 1
        return cls(int(layout.codes[-1]), layout.origin_fields().get("p", held), layout.rotation, layout.scale_step)

    @classmethod
    def parse(cls, entries: Mapping[str, Any], widths: Sequence[int]) -> "Settings":
        """From a config, in which absent keys have transformers' defaults."""
        settings = cls(**{name: entries[name] for name in cls._fields if name in entries})
        settings.check(widths)
        if settings.group_size > settings.hadamard_size:
            raise PackweightError(f"HIGGS groups cannot be larger than the rotation ({settings}); repair config.json")
        return settings

    def check(self, widths: Sequence[int]) -> None:
        sizes = [1 << power for power in range(SMALLEST_SIZE.bit_length() - 1, MAX_ROTATION.bit_length())]
        for name, value, allowed in zip(self._fields, self, (widths, (1, 2), sizes, sizes), strict=True):
            if type(value) is not int or value not in allowed:
                raise PackweightError(f"HIGGS has no {name}={value!r}; use one of {', '.join(map(str, allowed))}")

    def layout(self, columns: int, scales: str) -> Layout:
        family = "uint" if self.bits == 8 else "table" if self.p == 1 else "pair"
        name, codes = f"higgs{self.bits}", f"{family}{self.bits}"
        return Layout(name, codes, columns, scales, self.group_size, rounding=scales, rotation=self.hadamard_size)
