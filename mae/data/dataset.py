"""A data set: some rows of each shard of a store."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from mae.config.schema import DataConfig
from mae.data.cache import ShardCache
from mae.data.decode import opened
from mae.data.folder import Folder
from mae.data.hashing import Integers
from mae.data.raster import Raster, Undecodable
from mae.data.remote import retrying
from mae.data.scenes import Scenes
from mae.data.shards import Shards
from mae.data.sources import Source
from mae.data.transforms import Corner
from mae.ranks import Ranks

Result = TypeVar("Result")

_HOLDOUT_SHARDS = 8  # few, since a remote shard must be fetched whole for any of its samples


@dataclass(frozen=True)
class Dataset:
    store: Folder | Scenes | Shards
    starts: Integers  # [shards] the first row that belongs to this set
    counts: Integers  # [shards]

    @classmethod
    def of(cls, store: Folder | Scenes | Shards) -> "Dataset":
        return cls(store, np.zeros_like(store.counts), store.counts)

    def __len__(self) -> int:
        return int(self.counts.sum())

    def read(self, shard: int, row: int, use: Callable[[Raster, Corner | None], Result]) -> Result:
        """What `use` makes of a sample's image, and of its place there if it is a window. Raises `Undecodable`."""
        row += int(self.starts[shard])
        files = self.store.files(shard, row)

        def attempt() -> Result:
            with opened(files) as raster:
                return use(raster, self.store.corner(row))

        try:
            return attempt()
        except (Undecodable, OSError):
            in_place = [file for file in files if file.data is None]
            if not in_place:
                raise
        # Readers report a failing disk as a damaged file. Replacing the sample for that would change the run.
        for file in in_place:
            retrying(partial(file.read, 1), file.name)
        return attempt()

    def key(self, shard: int, row: int) -> str:
        return self.store.key(shard, int(self.starts[shard]) + row)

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
        rest = np.array([self.store.clear_of(int(kept[0]))]) if isinstance(self.store, Scenes) else kept
        return replace(self, counts=rest), replace(self, starts=self.starts + kept, counts=taken)


def open_dataset(source: Source, config: DataConfig, ranks: Ranks) -> Dataset:
    if source.images:
        return Dataset.of(ranks.from_first(lambda: Folder(source.images, group_bands=config.group_bands)))
    return Dataset.of(Shards(source.shards, ShardCache(config.cache_dir, config.cache_gb), ranks))


def windowed(dataset: Dataset, config: DataConfig, ranks: Ranks) -> Dataset:
    """A folder's scenes as windows. In a shard, a scene stays one sample."""
    if config.windows and isinstance(dataset.store, Folder):
        return Dataset.of(Scenes(dataset.store, config, ranks))
    return dataset
