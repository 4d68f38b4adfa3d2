"""A data set: some rows of each shard of a store."""

from dataclasses import dataclass, replace

import numpy as np

from mae.config.schema import DataConfig
from mae.data.cache import ShardCache
from mae.data.folder import Folder
from mae.data.hashing import Integers
from mae.data.shards import Shards
from mae.data.sources import Source
from mae.ranks import Ranks

_HOLDOUT_SHARDS = 8  # few, since a remote shard must be fetched whole for any of its samples


@dataclass(frozen=True)
class Dataset:
    store: Folder | Shards
    starts: Integers  # [shards] the first row that belongs to this set
    counts: Integers  # [shards]

    def __len__(self) -> int:
        return int(self.counts.sum())

    def read(self, shard: int, row: int) -> bytes:
        return self.store.read(shard, int(self.starts[shard]) + row)

    def name(self, shard: int, row: int) -> str:
        return self.store.name(shard, int(self.starts[shard]) + row)

    def locate(self, numbers: Integers) -> tuple[Integers, Integers]:
        """The shard and row of each sample, counted through the shards in their stored order."""
        ends = self.counts.cumsum()
        shards = ends.searchsorted(numbers, side="right")
        return shards, numbers - (ends - self.counts)[shards]

    def split(self, held_out: int) -> tuple["Dataset", "Dataset"]:
        """The rest, and `held_out` samples from the ends of a few shards spread through the set."""
        stride = -(-len(self.counts) // _HOLDOUT_SHARDS)
        while self.counts[::stride].sum() < min(2 * held_out, len(self)):
            stride //= 2
        offered = np.where(np.arange(len(self.counts)) % stride == 0, self.counts, 0)
        taken = np.diff(offered.cumsum() * held_out // offered.sum(), prepend=0)
        kept = self.counts - taken
        return replace(self, counts=kept), replace(self, starts=self.starts + kept, counts=taken)


def open_dataset(source: Source, config: DataConfig, ranks: Ranks) -> Dataset:
    store: Folder | Shards
    if source.images:
        store = ranks.from_first(lambda: Folder(source.images))
    else:
        store = Shards(source.shards, ShardCache(config.cache_dir, config.cache_gb), ranks)
    return Dataset(store, np.zeros_like(store.counts), store.counts)
