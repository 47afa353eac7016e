"""The plot of KL against size."""

import itertools
from pathlib import Path
from typing import Any

from packweight.checkpoints.paths import same_file, user_path
from packweight.errors import PackweightError

_SUFFIXES = (".svg", ".png", ".pdf")
_MARKER_PIXELS, _GAP_POINTS = 5, 7


def check_plot(path: Path, text: Path) -> None:
    """Fails before the evaluation if the plot could not be drawn after it."""
    if path.suffix.lower() not in _SUFFIXES:
        raise PackweightError(f"cannot draw {path}: its name should end in one of {', '.join(_SUFFIXES)}")
    if same_file(path, user_path(text)):
        raise PackweightError(f"drawing {path} would replace the text, an input; give another name")
    if not path.parent.is_dir():
        raise PackweightError(f"cannot draw {path}: the folder {path.parent} does not exist")
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise PackweightError("--plot needs matplotlib: pip install matplotlib") from error


def plot_divergence(rows: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    labels = []
    for row in rows:
        point = row["bytes"] / 1e6, row["kl"]
        colour = axes.errorbar(*point, yerr=row["kl_stderr"], fmt="o", capsize=3)[0].get_color()
        name, style = Path(row["source"]).name.removesuffix(".gguf"), {"fontsize": 8, "va": "center", "color": colour}
        labels.append(axes.annotate(name, point, (0, 0), textcoords="offset points", parse_math=False, **style))
    if all(row["kl"] > 0 for row in rows):
        axes.set_yscale("log")
    axes.set(xlabel="size (MB)", ylabel="KL from the reference (nats per token)")
    axes.margins(0.25, 0.1)
    axes.grid(which="both", alpha=0.25)
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    _spread(labels, axes)
    figure.savefig(path, dpi=150)


def _spread(labels: list[Any], axes: Any) -> None:
    """Gives each label the nearest place within the axes that covers no point and no other label."""
    from matplotlib.transforms import Bbox

    taken = [Bbox([axes.transData.transform(label.xy)] * 2).padded(_MARKER_PIXELS) for label in labels]
    for label in labels:
        # The first place comes again at the end, for a label that fits nowhere.
        for height, side in [
            *itertools.product(sorted(range(-2 * len(labels), 2 * len(labels)), key=abs), (1, -1)),
            (0, 1),
        ]:
            label.set(position=(_GAP_POINTS * side, _GAP_POINTS * height), ha="left" if side > 0 else "right")
            box = label.get_window_extent()
            if axes.bbox.x0 <= box.x0 and box.x1 <= axes.bbox.x1 and not box.count_overlaps(taken):
                break
        taken.append(label.get_window_extent())
