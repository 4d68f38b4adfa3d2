"""Training metrics between log steps. They stay on the device until a log step or a save needs them."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mae.config.schema import Config
from mae.console import say
from mae.errors import RunError, require
from mae.ranks import Ranks

_SAMPLES_BEFORE_JUDGING = 200


@dataclass
class Totals:
    """Saved with each checkpoint, so that a resumed run logs the rows that an unbroken one would."""

    sums: dict[str, float] = field(default_factory=dict)  # over the good steps since the last row
    good_steps: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    replaced: int = 0


class Tally:
    def __init__(self, config: Config, ranks: Ranks, totals: Totals) -> None:
        self.config, self.ranks, self.totals = config, ranks, totals
        self._names: list[str] = []
        self._steps: list[Tensor] = []
        self._unreadable: list[str] = []
        self._reported: set[str] = set()

    def add(self, sums: dict[str, Tensor], grad_norm: Tensor, unreadable: list[str]) -> None:
        """One step's metrics, summed over this rank's samples."""
        self._names = list(sums)
        self._steps.append(torch.stack([grad_norm, *sums.values()]))
        self._unreadable += unreadable

    def settle(self, step: int) -> None:
        """Fetch the steps up to `step` from the device and the other ranks. Raises if the run should not go on."""
        if not self._steps:
            return
        steps, unreadable = zip(*self.ranks.gather((torch.stack(self._steps).tolist(), self._unreadable)), strict=True)
        self._steps, self._unreadable = [], []
        self._count_unreadable([line for lines in unreadable for line in lines], step)
        for by_rank in zip(*steps, strict=True):
            norms, *columns = zip(*by_rank, strict=True)
            self._count_step(dict(zip(self._names, map(sum, columns), strict=True)) | {"grad_norm": norms[0]})

    def row(self) -> dict[str, float]:
        """Means since the last row, and counts since the start of the run."""
        totals = self.totals
        means = {"train/grad_norm": totals.sums.pop("grad_norm") / totals.good_steps} if totals.good_steps else {}
        if weight := totals.sums.pop("weight", 0):
            means = {f"train/{name}": total / weight for name, total in totals.sums.items()} | means
        totals.sums, totals.good_steps = {}, 0
        return means | {"train/skipped_steps": totals.skipped_steps, "data/replaced": totals.replaced}

    def _count_step(self, metrics: dict[str, float]) -> None:
        totals = self.totals
        if math.isfinite(metrics["grad_norm"]):
            totals.sums = {name: totals.sums.get(name, 0.0) + value for name, value in metrics.items()}
            totals.good_steps += 1
            totals.skipped_in_a_row = 0
            return
        totals.skipped_steps += 1
        totals.skipped_in_a_row += 1
        if totals.skipped_in_a_row >= self.config.optim.max_skipped:
            raise RunError(
                f"{totals.skipped_in_a_row} steps in a row were not finite. The last checkpoint is untouched.\n"
                "Look for extreme values in the data, or lower optim.base_lr."
            )

    def _count_unreadable(self, lines: list[str], step: int) -> None:
        for line in sorted(set(lines) - self._reported):
            say(f"Replaced unreadable sample {line}")
        self._reported.update(lines)
        self.totals.replaced += len(lines)
        drawn, limit = step * self.config.train.batch_size, self.config.data.max_unreadable
        require(
            self.totals.replaced <= limit * max(drawn, _SAMPLES_BEFORE_JUDGING),
            f"{self.totals.replaced:,} of {drawn:,} samples were unreadable, more than data.max_unreadable={limit}. "
            "Mend or remove the files named above.",
        )
