"""A folder of scenes as a set of windows: each scene has as many samples as its valid area holds windows."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from mae.config.schema import DataConfig
from mae.console import with_progress
from mae.data.decode import File, opened
from mae.data.folder import Folder
from mae.data.hashing import Integers
from mae.data.index import index_folder
from mae.data.raster import Raster, Undecodable
from mae.data.transforms import Corner, is_windowed
from mae.data.workers import in_chunks
from mae.errors import UserError, require
from mae.files import digest, replacing
from mae.ranks import Ranks

_PROBES = 4  # along each side of a window, to estimate how much of it is valid
_PROBED_VALUES = 50_000_000
_WHOLE = -1  # in place of a corner, for an image that is smaller than a window


class Scenes:
    """Each image looks like a shard, whose rows are its windows from top to bottom."""

    def __init__(self, folder: Folder, config: DataConfig, ranks: Ranks) -> None:
        self.folder, self.fingerprint, self._height = folder, folder.fingerprint, config.image_size[0]
        name = digest(folder.fingerprint, config.image_size, config.nodata, config.file_bands)
        path = index_folder() / f"{name}.windows.npy"
        windows = ranks.from_first(lambda: np.load(path) if path.exists() else None)  # [windows]: image, top, left
        if windows is None:
            windows = _index(folder, config, ranks)
            with replacing(path) as scratch:
                np.save(scratch, windows)
        require(len(windows), f"The scenes in {folder.root} hold nothing but nodata.")
        self.counts: Integers = np.bincount(windows[:, 0], minlength=folder.counts[0])
        self._corners, self._starts = windows[:, 1:], self.counts.cumsum() - self.counts

    def files(self, scene: int, row: int) -> list[File]:
        return self.folder.files(0, scene)

    def key(self, scene: int, row: int) -> str:
        corner = self.corner(scene, row)
        return self.folder.key(0, scene) + (f"@{corner[0]},{corner[1]}" if corner else "")

    def name(self, scene: int, row: int) -> str:
        return self.folder.name(0, scene)

    def corner(self, scene: int, row: int) -> Corner | None:
        top, left = self._corners[self._starts[scene] + row].tolist()
        return None if top == _WHOLE else (top, left)

    def clear_of(self, scene: int, row: int) -> int:
        """How many of a scene's training windows cannot overlap its windows from `row` on."""
        tops = self._corners[self._starts[scene] :][: row + 1, 0]
        return int(np.count_nonzero(tops + 1.5 * self._height <= tops[row]))

    def prefetch(self, shards: Sequence[int]) -> None:
        """Files are read where they are."""


def _index(folder: Folder, config: DataConfig, ranks: Ranks) -> Integers:
    mine = range(ranks.rank, int(folder.counts[0]), ranks.size)

    def index_mine() -> Integers:
        tables = with_progress(in_chunks(partial(_windows_of, folder, config), mine), "Indexing scenes", len(mine))
        return np.concatenate([np.empty((0, 3), np.int64), *tables])

    windows = np.concatenate(ranks.each(index_mine))
    return windows[windows[:, 0].argsort(kind="stable")]


def _windows_of(folder: Folder, config: DataConfig, row: int) -> Integers:
    corners = np.array([[_WHOLE, _WHOLE]])
    try:
        with opened(folder.files(0, row), config.file_bands) as raster:
            if raster.bands != config.file_bands and {raster.bands, config.file_bands} != {1, 3}:
                raise UserError(
                    f"The images differ in their number of bands: {folder.name(0, row)} has {raster.bands}, "
                    f"and others have {config.file_bands}. Train on one kind at a time."
                )
            if is_windowed(raster, config):
                corners = _corners(raster, config)
    except Undecodable:
        pass  # it keeps one sample, so that the run names and counts it
    return np.column_stack([np.full(len(corners), row), corners])


def _corners(raster: Raster, config: DataConfig) -> Integers:
    """Cover the scene with a grid of windows, then pick evenly along the running total of their valid area."""
    height, width = config.image_size
    rows, columns = math.ceil(raster.height / height), math.ceil(raster.width / width)
    shares = np.ones((rows, columns))
    if raster.may_have_gaps or config.nodata is not None:
        probes = max(1, min(_PROBES, math.isqrt(_PROBED_VALUES // (rows * columns * raster.bands))))
        valid = raster.overview(rows * probes, columns * probes, config.nodata).valid
        if valid is not None:
            shares = valid.any(axis=2).reshape(rows, probes, columns, probes).mean(axis=(1, 3))
    count = round(shares.mean() * raster.height * raster.width / (height * width)) or int(shares.any())
    cells = shares.cumsum().searchsorted((np.arange(count) + 0.5) * shares.sum() / max(count, 1))
    tops = np.linspace(0, raster.height - height, rows).astype(np.int64)
    lefts = np.linspace(0, raster.width - width, columns).astype(np.int64)
    return np.column_stack([tops[cells // columns], lefts[cells % columns]])
