"""Loss against time, for `quality`."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.harness import logged
from benchmarks.trials import Outcome, Side
from mae.config.loader import load_config

_COLOURS = "dimgray", "tab:orange", "tab:blue"


def plot(runs: dict[Side, list[Outcome]], path: Path) -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for (side, outcomes), colour in zip(runs.items(), _COLOURS, strict=True):
        for folder, seconds, loss in outcomes:
            # Rows are equally many images apart. All time outside the steps is drawn before the first.
            spans = 1 / np.array(logged(folder, "perf/images_per_s"))
            steps = logged(folder, "step")
            ends = spans.cumsum() * steps[0] * _batch_size(folder)
            axes.plot(ends + seconds - ends[-1], logged(folder, "train/loss"), color=colour, linewidth=0.8, alpha=0.7)
            axes.plot(seconds, loss, "o", color=colour, markeredgecolor="black", zorder=3)
        axes.plot([], [], color=colour, label=side.label)
    axes.set(xlabel="Seconds, start-up included", ylabel="Training loss (lines), held-out loss (dots)", xlim=(0, None))
    axes.set_ylim(None, 0.7)
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def _batch_size(folder: Path) -> int:
    saved = folder / "config.yaml"
    return load_config(str(saved) if saved.exists() else "cifar100").train.batch_size
