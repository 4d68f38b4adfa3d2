"""What the loader hands to the trainer."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Batch(NamedTuple):
    inputs: dict[str, Tensor]  # the task's keyword arguments, each [batch, ...]
    weights: Tensor  # [batch]: 1 for a sample that counts, 0 for one that only keeps the shape static
    unreadable: tuple[str, ...] = ()  # a name and a reason for each sample that could not be decoded

    def to(self, device: torch.device) -> "Batch":
        inputs = {name: tensor.to(device, non_blocking=True) for name, tensor in self.inputs.items()}
        return Batch(inputs, self.weights.to(device, non_blocking=True), self.unreadable)

    def summed(self, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
        """Weighted sums of a task's per-sample metrics, and of the `weight`s, which the task may scale."""
        weights = self.weights * metrics["weight"] if "weight" in metrics else self.weights
        names = [name for name in metrics if name != "weight"]
        values = torch.stack([metrics[name] for name in names]).where(weights > 0, 0)
        return dict(zip(names, (values * weights).sum(dim=1), strict=True)) | {"weight": weights.sum()}


@dataclass(frozen=True)
class BatchSplit:
    """How a global batch divides among ranks and micro-batches. Any sizes work: what does not divide is padded."""

    batch_size: int
    micro_limit: int
    rank: int = 0
    world_size: int = 1

    @property
    def accumulation(self) -> int:
        return math.ceil(self.batch_size / (self.world_size * self.micro_limit))

    @property
    def micro_size(self) -> int:
        return math.ceil(self.batch_size / (self.world_size * self.accumulation))

    @property
    def slots(self) -> range:
        """This rank's block of the global batch."""
        start, stop = (rank * self.batch_size // self.world_size for rank in (self.rank, self.rank + 1))
        return range(start, stop)

    def micro_slots(self, micro_step: int) -> tuple[np.ndarray, np.ndarray]:
        """One micro-batch's slots, and which of them count. Padding repeats the block's last slot."""
        slots = self.slots.start + micro_step * self.micro_size + np.arange(self.micro_size)
        return slots.clip(max=max(0, self.slots.stop - 1)), slots < self.slots.stop
