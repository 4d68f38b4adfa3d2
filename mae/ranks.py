"""The processes of a job, talking host to host, so that no exchange waits for a device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from mae.errors import RunError

Value = TypeVar("Value")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    group: Any = None  # a gloo process group; None for a lone process

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.group is not None:
            dist.all_gather_object(values, value, self.group)
        return values

    def each(self, work: Callable[[], Value]) -> list[Value]:
        """Gather what `work` returns on every rank. If it is refused on one, it is refused on all."""
        try:
            outcome: Any = work()
        except (RunError, OSError) as error:
            outcome = error
        outcomes = self.gather(outcome)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def from_first(self, work: Callable[[], Value]) -> Value:
        """Do `work` on the first rank alone, and share the outcome."""
        return self.each(work if self.is_first else lambda: None)[0]  # type: ignore[return-value]

    def highest(self, *values: int) -> list[int]:
        """The maximum of each value over the ranks: cheap enough for every step."""
        if self.group is None:
            return list(values)
        votes = torch.tensor(values, dtype=torch.int64)
        dist.all_reduce(votes, dist.ReduceOp.MAX, self.group)
        return votes.tolist()
