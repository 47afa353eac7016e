"""What `packweight quantize` says of its plan."""

from collections import Counter
from typing import TYPE_CHECKING

from packweight.cli.output import print_table, size

if TYPE_CHECKING:
    from packweight.quantizer.plan import Plan


def print_plan(plan: "Plan", nbytes: int) -> None:
    rows = []
    for name, choice in plan.choices.items():
        shape = plan.inventory.weights[name].shape
        own = choice.format.nbytes(shape, choice.options)
        rows.append((name, choice.format.name, str(list(shape)), size(own), f"{choice.bits(shape):.2f}"))
    rows.append(("all else", "", "", size(nbytes - plan.nbytes), ""))
    print_table(("weight", "format", "shape", "size", "bits"), rows, text_columns=3)
    print()
    if plan.block_bits:
        print(f"{plan.block_bits:.2f} bits per weight in the blocks' linear layers")
    print(f"The output would take about {size(nbytes)} ({nbytes:,} bytes). Nothing was written.", flush=True)


def print_fallbacks(plan: "Plan") -> None:
    weights = plan.inventory.weights
    layers = [name for name in plan.choices if not weights[name].is_end]
    if not (fallbacks := [name for name in layers if name in plan.fallbacks]):
        return
    lengths = " or ".join(map(str, sorted({weights[name].shape[-1] for name in fallbacks})))
    counts = Counter(plan.choices[name].format.name for name in fallbacks)
    types = ", ".join(f"{count} {name}" for name, count in counts.most_common())
    wanted = "the K and IQ types" if plan.recipe.is_budget else plan.recipe.name
    print(
        f"{len(fallbacks)} of {len(layers)} layers have rows of {lengths} values, which do not fit the blocks of "
        f"{wanted}, so they get fallback types: {types}",
        flush=True,
    )
