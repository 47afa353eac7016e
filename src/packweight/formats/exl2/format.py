"""EXL2 as a format, which takes any size from about 2 to 8.5 bits."""

import itertools
import math
from collections.abc import Callable, Sequence

from torch import Tensor

from packweight.formats.exl2.encode import DEFAULT_BITS, encode, row_encoder
from packweight.formats.exl2.groups import Group, layout_of, recover_groups, unify
from packweight.formats.exl2.recipe import GROUP_SIZES, MAX_BITS, MIN_BITS
from packweight.formats.exl2.stored import MAX_INPUTS
from packweight.formats.format import Choice, Format, Options, Shape, layout_bytes
from packweight.formats.layout import ceil_div
from packweight.formats.matrix import PackedMatrix, stack_experts

_HEAD_BITS = 6.0
_STEP = 1 / 8
_GROUP = min(GROUP_SIZES)


class Exl2Format(Format):
    encoder = encode
    budget = "exl2"

    def row_encoder(self, weight: Tensor, options: Options) -> Callable[[Tensor], PackedMatrix]:
        return row_encoder(weight, self.name, **options)

    def encode_like(self, weight: Tensor, old: PackedMatrix) -> PackedMatrix:
        if weight.dim() == 3:
            return stack_experts(
                unify([self.encode_like(each, old.expert(index)) for index, each in enumerate(weight)])
            )
        recipe = []
        for bits, run in itertools.groupby(recover_groups(old)[0], key=lambda group: group.bits):
            sizes = [group.size for group in run]
            # A recipe's shares are rounded up to whole groups, so each errs a little on the low side.
            recipe.append((bits, sum(sizes) / old.layout.columns * (1 - 1e-9), sizes[0]))
        return self.encode(weight, recipe=recipe)

    def unify(self, experts: Sequence[PackedMatrix]) -> list[PackedMatrix] | None:
        return unify(experts)

    def fits(self, columns: int) -> bool:
        return columns % 16 == 0 and columns <= MAX_INPUTS

    def nbytes(self, shape: Shape, options: Options) -> int:
        least = _least_bits(shape)
        return round((least if least > MAX_BITS else options.get("bits", DEFAULT_BITS)) * math.prod(shape) / 8)

    def head_options(self, options: Options) -> Options | None:
        return {key: value for key, value in options.items() if key != "recipe"} | {"bits": _HEAD_BITS}

    def candidates(self, shape: Shape, options: Options) -> list[Choice]:
        # A row grows by one bit in one group at a time, so budgets between those sizes would go to waste.
        least, step = _least_bits(shape), _GROUP * math.ceil(_STEP * shape[-1] / _GROUP) / shape[-1]
        budgets = (least + step * index for index in range(-int(_STEP / step), int(MAX_BITS / step)))
        sizes = [budget + 1e-9 for budget in budgets if MIN_BITS <= budget < MAX_BITS] or [MAX_BITS]
        return [Choice(self, {**options, "bits": bits}) for bits in sizes]

    def extrapolated_losses(
        self, choices: Sequence[Choice], bits: float, rows: int, sampled_rows: int, measure: Callable[[Choice], float]
    ) -> list[float] | None:
        # Widths mix freely, so each further bit quarters the error. A sample's own tables would distort its size.
        tables = 32 / sampled_rows - 32 / rows
        typical = min(max(bits, 3.0) + tables, MAX_BITS)
        loss = measure(Choice(self, {"bits": typical}))
        return [loss * 4 ** (typical - tables - choice.options["bits"]) for choice in choices]


def _least_bits(shape: Shape) -> float:
    layout = layout_of([Group(2, _GROUP)] * ceil_div(shape[-1], _GROUP), shape[-1])
    return 8 * layout_bytes(layout, shape) / math.prod(shape)
