"""A task's metrics over a whole data set, counting each sample once on any number of ranks."""

from collections.abc import Callable
from contextlib import closing

import torch
from torch import Tensor, nn

from mae.console import say
from mae.data.loader import EvaluationLoader
from mae.errors import require
from mae.ranks import Ranks


class HeldOut:
    def __init__(self, loader: EvaluationLoader, ranks: Ranks) -> None:
        self.loader, self.ranks = loader, ranks
        self._reported: set[str] = set()

    def measure(self, task: nn.Module, should_stop: Callable[[], bool] = lambda: False) -> dict[str, float] | None:
        """The mean of each metric, as `val/NAME`; None if told to stop first."""
        sums: list[Tensor] = []
        unreadable: set[str] = set()
        with closing(self.loader.batches()) as batches:
            for batch in batches:
                if should_stop():
                    return None
                batch = batch.to(self.loader.device)
                metrics = batch.summed(task(**batch.inputs))
                sums.append(torch.stack(list(metrics.values())))
                unreadable.update(batch.unreadable)

        shares = self.ranks.gather((torch.stack(sums).cpu().double().sum(dim=0).tolist(), unreadable))
        for line in sorted(set().union(*(lines for _, lines in shares)) - self._reported):
            say(f"Left out unreadable held-out sample {line}")
            self._reported.add(line)
        totals = dict(zip(metrics, map(sum, zip(*(share for share, _ in shares), strict=True)), strict=True))
        weight = totals.pop("weight")
        require(weight, "None of the held-out samples has anything to score. Check data.val.")
        return {f"val/{name}": total / weight for name, total in totals.items()}
