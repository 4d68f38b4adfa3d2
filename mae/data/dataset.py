"""A data set: some rows of each shard of a store."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TypeVar

import numpy as np

from mae.config.schema import DataConfig
from mae.data.cache import ShardCache
from mae.data.decode import opened
from mae.data.folder import Folder
from mae.data.hashing import Integers
from mae.data.raster import Raster, Undecodable
from mae.data.remote import is_remote, retrying
from mae.data.scenes import Scenes
from mae.data.shards import Shards
from mae.data.sources import Source
from mae.data.transforms import Corner
from mae.ranks import Ranks

Result = TypeVar("Result")
Store = Folder | Scenes | Shards

_FEW_SHARDS = 8
_HELD_OUT_SCENES = 32  # few, since each loses a margin around its held-out part


@dataclass(frozen=True)
class Dataset:
    store: Store
    starts: Integers  # [shards] the first place that belongs to this set
    counts: Integers  # [shards]
    is_far: bool = False  # whether a shard must be fetched whole for any of its samples
    is_scattered: bool = False  # whether a run of places is spread over its shard's rows, which may be sorted
    labelled: Integers | None = None  # [samples]: a row of the store and its class. `starts` then point into this.

    @classmethod
    def of(cls, store: Store, *, is_far: bool = False) -> "Dataset":
        return cls(store, np.zeros_like(store.counts), store.counts, is_far)

    def __len__(self) -> int:
        return int(self.counts.sum())

    def read(self, shard: int, row: int, config: DataConfig, use: Callable[[Raster, Corner | None], Result]) -> Result:
        """What `use` makes of a sample's image, and of its place there if it is a window. Raises `Undecodable`."""
        row = self._row(shard, row)
        files = self.store.files(shard, row)

        def attempt() -> Result:
            with opened(files, config.file_bands) as raster:
                return use(raster, self.store.corner(shard, row))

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

    def locate(self, numbers: Integers) -> tuple[Integers, Integers]:
        """The shard and row of each sample, counted through the shards in their stored order."""
        ends = self.counts.cumsum()
        shards = ends.searchsorted(numbers, side="right")
        return shards, numbers - (ends - self.counts)[shards]

    def with_labels(self, codes: Integers) -> "Dataset":
        """The samples that have a label. `codes` has an entry for each sample of the store, negative for none."""
        shards, places = self.locate(np.arange(len(self)))
        rows = np.fromiter(map(self._scattered()._row, shards.tolist(), places.tolist()), np.int64)
        codes = codes[(self.store.counts.cumsum() - self.store.counts)[shards] + rows]
        counts = np.bincount(shards[codes >= 0], minlength=len(self.counts))
        labelled = np.column_stack([rows, codes])[codes >= 0]
        return replace(self, starts=counts.cumsum() - counts, counts=counts, labelled=labelled)

    def at_most(self, count: int) -> "Dataset":
        """A fair part of the set, always the same."""
        return self if count >= len(self) else self._cut(count, _FEW_SHARDS if self.is_far else len(self.counts))[1]

    def split(self, held_out: int) -> tuple["Dataset", "Dataset"]:
        """The rest, and `held_out` samples."""
        if not isinstance(self.store, Scenes):
            return self._cut(held_out, _FEW_SHARDS if self.is_far else len(self.counts))
        rest, held = self._cut(held_out, _HELD_OUT_SCENES)
        counts = rest.counts.copy()
        for scene in np.flatnonzero(held.counts).tolist():
            counts[scene] = self.store.clear_of(scene, int(counts[scene]))
        return replace(rest, counts=counts), held

    def _cut(self, count: int, most_shards: int) -> tuple["Dataset", "Dataset"]:
        """Take the last places of evenly spaced shards."""
        stride = -(-len(self.counts) // most_shards)
        while self.counts[::stride].sum() < min(2 * count, len(self)):
            stride //= 2
        offered = np.where(np.arange(len(self.counts)) % stride == 0, self.counts, 0)
        taken = np.diff(offered.cumsum() * count // offered.sum(), prepend=0)
        whole, kept = self._scattered(), self.counts - taken
        return replace(whole, counts=kept), replace(whole, starts=self.starts + kept, counts=taken)

    def _scattered(self) -> "Dataset":
        """A folder is already in a random order, and a scene's held-out windows must lie together."""
        return replace(self, is_scattered=isinstance(self.store, Shards))

    def _row(self, shard: int, row: int) -> int:
        place = int(self.starts[shard]) + int(row)
        if self.labelled is not None:
            return int(self.labelled[place, 0])
        size = int(self.store.counts[shard])
        return place * _golden_step(size) % size if self.is_scattered else place


@cache
def _golden_step(size: int) -> int:
    """Steps of this length visit every row once, and any run of them is spread evenly."""
    return next(step for step in range(max(1, round(0.618034 * size)), size + 2) if math.gcd(step, size) == 1)


def open_dataset(source: Source, config: DataConfig, ranks: Ranks) -> Dataset:
    if source.images:
        return Dataset.of(ranks.from_first(lambda: Folder(source.images, group_bands=config.group_bands)))
    shards = Shards(source.shards, ShardCache(config.cache_dir, config.cache_gb), ranks)
    return Dataset.of(shards, is_far=is_remote(source.shards[0]))


def windowed(dataset: Dataset, config: DataConfig, ranks: Ranks) -> Dataset:
    """A folder's scenes as windows. In a shard, a scene stays one sample."""
    if config.windows and isinstance(dataset.store, Folder):
        return Dataset.of(Scenes(dataset.store, config, ranks))
    return dataset
