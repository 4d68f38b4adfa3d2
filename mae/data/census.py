"""Read every sample of a data set once, and count what is there."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from mae.config.schema import DataConfig
from mae.console import with_progress
from mae.data.dataset import Dataset
from mae.data.raster import Box, Pixels, Raster, Tile, Undecodable
from mae.data.transforms import Corner, conform
from mae.data.workers import in_workers

_BLOCK_VALUES = 2**24  # a scene is read in blocks of about this many
_LONGEST_CHUNK = 256


@dataclass
class Census:
    unreadable: list[dict[str, str]] = field(default_factory=list)
    sizes: Counter[tuple[int, int]] = field(default_factory=Counter)
    band_counts: Counter[int] = field(default_factory=Counter)
    types: Counter[str] = field(default_factory=Counter)
    values: int = 0
    gaps: int = 0
    low: Pixels | float = math.inf  # for each band
    high: Pixels | float = -math.inf

    def add(self, other: "Census") -> None:
        self.unreadable += other.unreadable
        for name in ("sizes", "band_counts", "types"):
            getattr(self, name).update(getattr(other, name))
        self.values, self.gaps = self.values + other.values, self.gaps + other.gaps
        self.low, self.high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)


def take_census(dataset: Dataset, config: DataConfig) -> Census:
    """Ranges need the set's bands and type. Where `config` has none, they are left out."""
    size = min(_LONGEST_CHUNK, len(dataset) // 16 + 1)
    chunks = [range(start, min(start + size, len(dataset))) for start in range(0, len(dataset), size)]
    total = Census()
    for part in with_progress(in_workers(partial(_count_chunk, dataset, config), chunks), "Reading", len(chunks)):
        total.add(part)
    return total


def _count_chunk(dataset: Dataset, config: DataConfig, numbers: range) -> Census:
    total = Census()
    for shard, row in zip(*(part.tolist() for part in dataset.locate(np.array(numbers))), strict=True):
        try:
            total.add(dataset.read(shard, row, config, partial(_count_image, config)))
        except Undecodable as reason:
            total.unreadable.append({"name": dataset.name(shard, row), "reason": str(reason)})
    return total


def _count_image(config: DataConfig, raster: Raster, _corner: Corner | None) -> Census:
    census = Census(sizes=Counter([(raster.height, raster.width)]), band_counts=Counter([raster.bands]))
    side = max(raster.height, raster.width) if raster.is_photograph else math.isqrt(_BLOCK_VALUES // raster.bands)
    for top, left in itertools.product(range(0, raster.height, side), range(0, raster.width, side)):
        tile = raster.read(
            Box(top, left, min(side, raster.height - top), min(side, raster.width - left)), config.nodata
        )
        census.types = Counter([tile.pixels.dtype.name])
        census.values += tile.pixels.size
        census.gaps += 0 if tile.valid is None else tile.valid.size - int(np.count_nonzero(tile.valid))
        if config.file_bands:
            low, high = _range(conform(tile, raster.band_names, config))
            census.low, census.high = np.minimum(census.low, low), np.maximum(census.high, high)
    if census.gaps == census.values:
        raise Undecodable("it holds nothing but nodata")
    return census


def _range(tile: Tile) -> tuple[Pixels, Pixels]:
    pixels, valid = tile
    if valid is None:
        return pixels.min(axis=0).min(axis=0), pixels.max(axis=0).max(axis=0)  # far quicker than both axes at once
    return np.where(valid, pixels, np.inf).min(axis=0).min(axis=0), np.where(valid, pixels, -np.inf).max(axis=0).max(
        axis=0
    )
