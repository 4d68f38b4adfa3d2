"""The loss curve as a picture, for runs watched without W&B."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

_CURVES: dict[str, dict[str, Any]] = {
    "train/loss": {"color": "#4477aa", "linewidth": 1},
    "val/loss": {"color": "#ee6677", "marker": "o", "markersize": 4},
    "val/baseline_loss": {"color": "#888888", "linestyle": "--", "marker": "_"},
}


def draw_curves(rows: Sequence[Mapping[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(7, 4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for name, style in _CURVES.items():
        if points := [(row["step"], row[name]) for row in rows if row.get(name) is not None]:
            axes.plot(*zip(*points, strict=True), label=name, **style)
    axes.set(xlabel="step", ylabel="loss", ylim=(0, None))
    axes.grid(alpha=0.3)
    if axes.lines:
        axes.legend(frameon=False)
    figure.savefig(path)
