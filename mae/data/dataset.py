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
    labelled: Integers | None = None  # [samples]: a row of the store and its class. `starts` then point into this.

    @classmethod
    def of(cls, store: Folder | Scenes | Shards) -> "Dataset":
        return cls(store, np.zeros_like(store.counts), store.counts)

    def __len__(self) -> int:
        return int(self.counts.sum())

    def read(self, shard: int, row: int, use: Callable[[Raster, Corner | None], Result]) -> Result:
        """What `use` makes of a sample's image, and of its place there if it is a window. Raises `Undecodable`."""
        row = self._row(shard, row)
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
        return self.store.key(shard, self._row(shard, row))

    def name(self, shard: int, row: int) -> str:
        return self.store.name(shard, self._row(shard, row))

    def label(self, shard: int, row: int) -> int | None:
        return None if self.labelled is None else int(self.labelled[self.starts[shard] + row, 1])

    def with_labels(self, codes: Integers) -> "Dataset":
        """The samples that have a label. `codes` has an entry for each sample of the store, negative for none."""
        shards, rows = self.locate(np.arange(len(self)))
        rows += self.starts[shards]
        codes = codes[(self.store.counts.cumsum() - self.store.counts)[shards] + rows]
        counts = np.bincount(shards[codes >= 0], minlength=len(self.counts))
        return Dataset(self.store, counts.cumsum() - counts, counts, np.column_stack([rows, codes])[codes >= 0])

    def at_most(self, count: int) -> "Dataset":
        return self if count >= len(self) else self.split(count)[1]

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
        rest = kept
        if isinstance(self.store, Scenes) and self.labelled is None:
            rest = np.array([max(0, self.store.clear_of(int(self.starts[0] + kept[0])) - self.starts[0])])
        return replace(self, counts=rest), replace(self, starts=self.starts + kept, counts=taken)

    def _row(self, shard: int, row: int) -> int:
        place = int(self.starts[shard]) + row
        return place if self.labelled is None else int(self.labelled[place, 0])


def open_dataset(source: Source, config: DataConfig, ranks: Ranks) -> Dataset:
    if source.images:
        return Dataset.of(ranks.from_first(lambda: Folder(source.images, group_bands=config.group_bands)))
    return Dataset.of(Shards(source.shards, ShardCache(config.cache_dir, config.cache_gb), ranks))


def windowed(dataset: Dataset, config: DataConfig, ranks: Ranks) -> Dataset:
    """A folder's scenes as windows. In a shard, a scene stays one sample."""
    if config.windows and isinstance(dataset.store, Folder):
        return Dataset.of(Scenes(dataset.store, config, ranks))
    return dataset
