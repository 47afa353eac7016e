"""The multiple-choice knapsack, solved exactly."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

_BISECTIONS = 100


class Solution(NamedTuple):
    choices: list[int]
    price: float  # the loss that one more unit of capacity would save


def cheapest(sizes: ArrayLike, losses: ArrayLike, price: float) -> int:
    """An item's best option where size has this price."""
    return int(np.lexsort((np.asarray(sizes), np.add(losses, np.multiply(sizes, price))))[0])


def solve(sizes: Sequence[Sequence[int]], losses: Sequence[Sequence[float]], capacity: int) -> Solution:
    """One option of each item, with the least total loss in `capacity`, which the smallest options must fit.

    Items are added one by one to the partial solutions that no other beats in both size and loss. A price for size
    gives a lower bound, by which nearly all of these can be dropped.
    """
    item_sizes = [np.asarray(options, np.int64) for options in sizes]
    item_losses = [np.asarray(options, np.float64) for options in losses]
    price, feasible = _price(item_sizes, item_losses, capacity)
    priced = [loss + price * size for size, loss in zip(item_sizes, item_losses, strict=True)]
    known = sum(loss[choice] for loss, choice in zip(item_losses, feasible, strict=True))
    # What the items not yet added must at least bring.
    priced_left, size_left = sum(each.min() for each in priced), sum(size.min() for size in item_sizes)
    limit = (known + price * capacity) * (1 + 1e-9)

    total_sizes, total_losses, steps = np.zeros(1, np.int64), np.zeros(1), []
    for size, loss, each in zip(item_sizes, item_losses, priced, strict=True):
        priced_left, size_left = priced_left - each.min(), size_left - size.min()
        total_sizes, total_losses = np.add.outer(total_sizes, size).ravel(), np.add.outer(total_losses, loss).ravel()
        promising = total_losses + price * total_sizes + priced_left <= limit
        kept = np.flatnonzero(promising & (total_sizes + size_left <= capacity))
        kept = kept[np.lexsort((total_losses[kept], total_sizes[kept]))]
        kept = kept[np.diff(np.minimum.accumulate(total_losses[kept]), prepend=np.inf) < 0]
        total_sizes, total_losses = total_sizes[kept], total_losses[kept]
        steps.append(kept)

    choices, state = [], len(total_sizes) - 1
    for kept, size in zip(reversed(steps), reversed(item_sizes), strict=True):
        state, choice = divmod(int(kept[state]), len(size))
        choices.append(choice)
    return Solution(choices[::-1], price)


def _price(sizes: list[NDArray[np.int64]], losses: list[NDArray[np.float64]], capacity: int) -> tuple[float, list[int]]:
    """The lowest price of a unit of size at which every item's cheapest option fits, and a good solution."""

    def all_at(price: float) -> list[int]:
        return [cheapest(size, loss, price) for size, loss in zip(sizes, losses, strict=True)]

    def room(choices: list[int]) -> int:
        return capacity - sum(int(size[choice]) for size, choice in zip(sizes, choices, strict=True))

    low, high = 0.0, 2 * max((float(loss.max()) for loss in losses), default=0.0)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (low, middle) if room(all_at(middle)) >= 0 else (middle, high)
    choices = all_at(high)
    while True:  # the room that is left goes to whatever gains most from it, which tightens the bound
        spare = room(choices)
        gains = [
            np.where(size - size[choice] <= spare, loss[choice] - loss, 0)
            for size, loss, choice in zip(sizes, losses, choices, strict=True)
        ]
        best = max(range(len(gains)), key=lambda item: gains[item].max(), default=None)
        if best is None or gains[best].max() <= 0:
            return high, choices
        choices[best] = int(gains[best].argmax())
