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
                metrics = task(**batch.inputs)
                values = torch.stack([batch.weights, *metrics.values()])  # [1 + metrics, batch]
                sums.append(values.where(batch.weights > 0, 0).sum(dim=1))
                unreadable.update(batch.unreadable)

        shares = self.ranks.gather((torch.stack(sums).cpu().double().sum(dim=0).tolist(), unreadable))
        for line in sorted(set().union(*(lines for _, lines in shares)) - self._reported):
            say(f"Left out unreadable held-out sample {line}")
            self._reported.add(line)
        count, *totals = map(sum, zip(*(share for share, _ in shares), strict=True))
        require(count, "None of the held-out samples can be read. Check data.val.")
        return {f"val/{name}": total / count for name, total in zip(metrics, totals, strict=True)}
