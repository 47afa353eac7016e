"""The plot of KL against size."""

from pathlib import Path
from typing import Any

from packweight.checkpoints.paths import same_file, user_path
from packweight.errors import PackweightError

_SUFFIXES = (".svg", ".png", ".pdf")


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
    for row in rows:
        point = row["bytes"] / 1e6, row["kl"]
        axes.errorbar(*point, yerr=row["kl_stderr"], fmt="o", capsize=3)
        label = Path(row["source"]).name.removesuffix(".gguf")
        axes.annotate(label, point, xytext=(6, 4), textcoords="offset points", fontsize=8, parse_math=False)
    if all(row["kl"] > 0 for row in rows):
        axes.set_yscale("log")
    axes.set(xlabel="size (MB)", ylabel="KL from the reference (nats per token)")
    axes.margins(0.25, 0.1)
    axes.grid(which="both", alpha=0.25)
    figure.savefig(path, dpi=150)
