"""Which width and group size each input gets: from an explicit recipe, or from a budget of bits."""

import itertools
import math
from collections.abc import Sequence
from numbers import Real

import torch.nn.functional as F
from torch import Tensor

from packweight.errors import PackweightError
from packweight.formats.blocks import UINT_WIDTHS
from packweight.formats.exl2.groups import Group, layout_of

# A width, the share of the inputs that get it, and their group size; widest first.
Recipe = Sequence[tuple[int, float, int]]

MIN_BITS, MAX_BITS = 2.0, 8.5
GROUP_SIZES: tuple[int, ...] = (32, 64, 128)
# The squared error that each width leaves in Gaussian weights, in groups of 32.
_ERRORS = {2: 0.14, 3: 0.033, 4: 0.0083, 5: 0.0021, 6: 0.00054, 8: 0.000034}
# How larger groups multiply it.
_SIZE_PENALTIES = {32: 1.0, 64: 1.17, 128: 1.3}


def groups_of_recipe(recipe: Recipe, columns: int) -> list[Group]:
    """As ExLlamaV2 does it: each share is rounded up to whole groups, and the last width takes what is left."""
    _check_recipe(recipe)
    groups, left = [], columns
    for position, (bits, share, size) in enumerate(recipe):
        wanted = left if position == len(recipe) - 1 else min(columns * share, left)
        for _ in range(math.ceil(wanted / size)):
            groups.append(Group(bits, min(size, left)))
            left -= groups[-1].size
    if groups[-1].size % 32 and groups[-1].bits != 2:
        raise PackweightError(f"{columns} inputs are not a multiple of 32, so the recipe must end with 2-bit groups")
    return groups


def _check_recipe(recipe: Recipe) -> None:
    try:
        widths = [bits for bits, _, _ in recipe]
        valid = (
            all(type(bits) is type(size) is int and bits in UINT_WIDTHS for bits, _, size in recipe)
            and all(share >= 0 and size > 0 and size % (16 if bits == 2 else 32) == 0 for bits, share, size in recipe)
            and widths == sorted(widths, reverse=True)
            and math.isclose(sum(share for _, share, _ in recipe), 1, abs_tol=1e-3)
        )
    except (TypeError, ValueError):
        valid = False
    if not valid:
        raise PackweightError(
            f"{recipe!r} is not an exl2 recipe; write [(bits, share, group_size), ...] with falling widths among "
            f"{UINT_WIDTHS}, shares that add up to 1 and group sizes that are multiples of 32"
        )


def groups_within(bits: float, importance: Tensor, outputs: int, sizes: Sequence[int] = GROUP_SIZES) -> list[Group]:
    """The groups with the least expected error in `bits` a weight, or the smallest ones if nothing fits.

    `importance` is what an error costs in each stored column. Scales and the permutation count towards `bits`.
    """
    if not isinstance(bits, Real) or not MIN_BITS <= bits <= MAX_BITS:
        raise PackweightError(f"exl2 takes bits from {MIN_BITS} to {MAX_BITS}, not {bits!r}")
    plans = [_allocate(bits, importance.double(), outputs, size) for size in sizes]
    return min(plans, key=lambda plan: plan[:2])[2]


def _allocate(bits: float, importance: Tensor, outputs: int, size: int) -> tuple[float, float, list[Group]]:
    """The bits over budget, the expected error, and the groups."""
    columns = len(importance)
    whole = columns - columns % 32  # half a block can only have 2 bits
    sizes = [min(size, whole - start) for start in range(0, whole, size)]
    tail = [Group(2, columns - whole)] * (whole < columns)
    smallest = layout_of([Group(2, count) for count in sizes] + tail, columns)
    spare = bits * columns - 8 * smallest.row_bytes - 32 * smallest.shared_words / outputs
    excess = max(-spare, 0)

    # Files want the widest groups first, which the order of the columns nearly gives.
    costs = F.pad(importance[:whole], (0, -whole % size)).view(-1, size).sum(dim=1).tolist()
    ranked = sorted((cost / count for cost, count in zip(costs, sizes, strict=True)), reverse=True)
    upgrades = [
        (cost * (_ERRORS[narrow] - _ERRORS[wide]) / (wide - narrow), -narrow, -index, wide)
        for index, cost in enumerate(ranked)
        for wide, narrow in itertools.pairwise(UINT_WIDTHS)
    ]
    widths = [2] * len(sizes)
    for _, minus_narrow, minus_index, wide in sorted(upgrades, reverse=True):
        index, price = -minus_index, (wide + minus_narrow) * sizes[-minus_index]
        if widths[index] == -minus_narrow and price <= spare and (index == 0 or widths[index - 1] >= wide):
            widths[index], spare = wide, spare - price
    error = _SIZE_PENALTIES[size] * sum(cost * _ERRORS[width] for cost, width in zip(costs, widths, strict=True))
    return excess, error, [*map(Group, widths, sizes), *tail]
