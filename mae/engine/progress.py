"""Progress for whoever is watching: a bar in a terminal, an occasional line in a log file."""

import time
from collections.abc import Mapping
from datetime import timedelta

from rich import progress

from mae.console import console, is_first_rank, say

_LINE_SECONDS = 10


class Progress:
    def __init__(self, step: int, steps: int, batch_size: int) -> None:
        self.steps, self.batch_size = steps, batch_size
        self._last_line = -float("inf")
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=24),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=console,
            refresh_per_second=2,
            disable=not (console.is_terminal and is_first_rank()),
        )
        self._task = self._bar.add_task("", total=steps, completed=step)

    def __enter__(self) -> "Progress":
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def advance(self) -> None:
        self._bar.advance(self._task)

    def show(self, step: int, row: Mapping[str, float]) -> None:
        rate = row["perf/images_per_s"]
        left = timedelta(seconds=round((self.steps - step) * self.batch_size / rate))
        status = (
            f"loss {row.get('train/loss', float('nan')):.4f}  {rate:,.{0 if rate >= 100 else 1}f} images/s  {left} left"
        )
        self._bar.update(self._task, description=status)
        if self._bar.disable and (step == self.steps or time.monotonic() - self._last_line >= _LINE_SECONDS):
            self._last_line = time.monotonic()
            say(f"step {step}/{self.steps}  {status}")


def headline_metrics(row: Mapping[str, float]) -> str:
    """The held-out metrics, without those of single bands and heads."""
    names = [name for name in row if name.startswith("val/") and name.count("/") == 1 and row[name] is not None]
    return "  ".join(f"{name} {row[name]:.4f}" for name in names)
