"""An image that can be read a window at a time, whatever its format."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[Any]  # [height, width, bands]

MAX_PIXELS, MAX_VALUES = 150_000_000, 1_000_000_000  # in one read; a scene that is read by windows has no limit
_FLOAT_FILL = 1e38  # the ends of float32's range are fill values, declared or not


class Undecodable(Exception):
    """A file holds no usable image. The message says why."""


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)


class Tile(NamedTuple):
    pixels: Pixels
    valid: NDArray[np.bool_] | None = None  # the same shape, false at nodata; None if there is none


class Raster(ABC):
    height: int
    width: int
    bands: int
    band_names: tuple[str, ...] | None = None
    is_photograph = True  # else measurements, which have a ground resolution and may have gaps
    nodata: float | None = None  # the file's own tag
    may_have_gaps = False  # by its own type or tags

    @property
    def whole(self) -> Box:
        return Box(0, 0, self.height, self.width)

    def read(self, box: Box, nodata: float | None = None) -> Tile:
        """`nodata` marks gaps beside those that the file declares."""
        require_readable(box.height, box.width, self.bands)
        return mark_gaps(self._read(box), nodata)

    def overview(self, height: int, width: int, nodata: float | None = None) -> Tile:
        """The image in small, to see where it is valid."""
        return picked(self.read(self.whole, nodata), centres(self.height, height), centres(self.width, width))

    def hides_a_band(self, box: Box) -> bool:
        """Whether what is taken for alpha looks like measurements there."""
        return False

    def close(self) -> None:  # noqa: B027
        """Release the file, if one is open."""

    @abstractmethod
    def _read(self, box: Box) -> Tile: ...


class ArrayRaster(Raster):
    """An array in memory, or mapped from a file."""

    def __init__(self, array: Pixels, *, is_photograph: bool) -> None:
        self.array = array[..., None] if array.ndim == 2 else array
        self.height, self.width, self.bands = self.array.shape
        self.may_have_gaps = array.dtype.kind == "f"
        self.is_photograph = is_photograph and not self.may_have_gaps

    def overview(self, height: int, width: int, nodata: float | None = None) -> Tile:
        return mark_gaps(picked(Tile(self.array), centres(self.height, height), centres(self.width, width)), nodata)

    def _read(self, box: Box) -> Tile:
        return Tile(np.require(self.array[box.slices], requirements="W"))


class BandStack(Raster):
    """One file for each band. Coarser bands repeat their values over the finest grid, so none is invented."""

    is_photograph = False

    def __init__(self, members: list[Raster], names: tuple[str, ...]) -> None:
        if any(member.bands != 1 for member in members):
            raise Undecodable("files named as bands hold several each; if they are tiles, set data.group_bands=false")
        self.members, self.band_names, self.bands = members, names, len(members)
        self.height, self.width = max((member.height, member.width) for member in members)
        self.may_have_gaps = any(member.may_have_gaps for member in members)

    def overview(self, height: int, width: int, nodata: float | None = None) -> Tile:
        return joined([member.overview(height, width, nodata) for member in self.members], axis=2)

    def _read(self, box: Box) -> Tile:
        tiles = []
        for member in self.members:
            rows = centres(member.height, self.height)[box.slices[0]]
            columns = centres(member.width, self.width)[box.slices[1]]
            top, left = int(rows[0]), int(columns[0])
            tile = member.read(Box(top, left, int(rows[-1]) - top + 1, int(columns[-1]) - left + 1))
            tiles.append(picked(tile, rows - top, columns - left))
        return joined(tiles, axis=2)


def require_readable(height: int, width: int, bands: int) -> None:
    if height * width > MAX_PIXELS or height * width * bands > MAX_VALUES:
        raise Undecodable(
            f"{height}×{width}×{bands} is past the limit of {MAX_PIXELS:,} pixels or {MAX_VALUES:,} values"
        )


def mark_gaps(tile: Tile, nodata: float | None) -> Tile:
    pixels, valid = tile
    tests = [] if valid is None else [valid]
    if pixels.dtype.kind == "f":
        tests.append(np.abs(pixels) < np.float32(_FLOAT_FILL))  # false for NaN too
    if nodata is not None:
        tests.append(pixels != nodata)
    valid = np.logical_and.reduce(tests) if tests else None
    return Tile(pixels, None if valid is None or valid.all() else valid)


def centres(length: int, count: int) -> NDArray[np.int64]:
    """The pixel at the middle of each of `count` equal parts."""
    return (2 * np.arange(count) + 1) * length // (2 * count)


def picked(tile: Tile, rows: NDArray[np.int64], columns: NDArray[np.int64]) -> Tile:
    grid = np.ix_(rows, columns)
    return Tile(np.asarray(tile.pixels[grid]), None if tile.valid is None else tile.valid[grid])


def joined(tiles: list[Tile], axis: int) -> Tile:
    valid = [np.ones(pixels.shape, bool) if valid is None else valid for pixels, valid in tiles]
    return mark_gaps(Tile(np.concatenate([tile.pixels for tile in tiles], axis), np.concatenate(valid, axis)), None)
