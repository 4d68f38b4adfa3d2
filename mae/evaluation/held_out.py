"""One pass over a data set, counting each sample once on any number of ranks."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from mae.batch import Batch
from mae.config.schema import Pool
from mae.console import say
from mae.data.loader import EvaluationLoader
from mae.errors import require
from mae.models.backbone import Backbone
from mae.ranks import Ranks

Pause = Callable[[], None]  # called before each batch; it may raise, to give the pass up


class HeldOut:
    def __init__(self, loader: EvaluationLoader, ranks: Ranks) -> None:
        self.loader, self.ranks = loader, ranks
        self._reported: set[str] = set()

    def measure(self, task: Backbone, pause: Pause = lambda: None) -> dict[str, float]:
        """The mean of each of the task's metrics, as `val/NAME`."""
        sums = [batch.summed(task(**batch.inputs).metrics) for batch in self.batches(pause)]
        own = torch.stack([torch.stack(list(part.values())) for part in sums]).cpu().double().sum(dim=0)
        totals = dict(
            zip(
                sums[0],
                torch.tensor(self.ranks.gather(own.tolist()), dtype=torch.float64).sum(dim=0).tolist(),
                strict=True,
            )
        )
        weight = totals.pop("weight")
        require(weight, "None of the held-out samples has anything to score.")
        return {f"val/{name}": total / weight for name, total in totals.items()}

    def features(self, model: Backbone, pause: Pause, pool: Pool) -> tuple[Tensor, Tensor]:
        """Every sample's features and label, on every rank."""
        parts = []
        for batch in self.batches(pause):
            features = model.encoder.pooled(model.tokens(batch.inputs["images"], batch.inputs.get("valid")), pool)
            parts.append(
                [values[batch.weights > 0].cpu().numpy() for values in (features.float(), batch.inputs["labels"])]
            )
        features, labels = zip(*itertools.chain(*self.ranks.gather(parts)), strict=True)
        return torch.from_numpy(np.concatenate(features)), torch.from_numpy(np.concatenate(labels))

    def batches(self, pause: Pause = lambda: None) -> Iterator[Batch]:
        """This rank's, on the device. Unreadable samples have no weight, and are named at the end."""
        unreadable: set[str] = set()
        with closing(self.loader.batches()) as batches:
            for batch in batches:
                pause()
                unreadable.update(batch.unreadable)
                yield batch
        for line in sorted(set().union(*self.ranks.gather(unreadable)) - self._reported):
            say(f"Left out unreadable sample {line}")
            self._reported.add(line)
