"""Look at a sample of the files, and fill in what the settings leave open about their kind."""

import itertools
import math
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mae.config.schema import DataConfig
from mae.console import say
from mae.data.bands import are_other_bands, band_numbers, true_colour
from mae.data.dataset import Dataset
from mae.data.hashing import Purpose, hashed, permute
from mae.data.raster import Box, Raster, Tile, Undecodable, centres, joined, picked
from mae.data.transforms import Corner
from mae.data.workers import in_chunks
from mae.errors import UserError, require

_SURVEYED_SAMPLES = 512
_PIXELS, _VALUES = 2**19, 2**24  # at most, over all glimpses
_LARGEST_READ = 512  # pixels a side, of a scene
_INHERITED = ("file_bands", "band_names", "bands", "nodata", "windows")
_USUAL_FILLS = (-9999, -32768)


class Glimpse(NamedTuple):
    name: str
    tile: Tile  # an even grid of the sample's own values
    band_names: tuple[str, ...] | None
    is_photograph: bool
    hides_a_band: bool
    nodata: float | None


def describe_files(dataset: Dataset, config: DataConfig, trained: DataConfig | None = None) -> DataConfig:
    """Files of the kind that some weights were `trained` on are read and normalised as those were."""
    if None in (config.file_bands, config.dtype, config.masked, config.windows):
        found = _facts(dataset, config)
        if trained and is_same_kind(replace(config, **found), trained):
            found |= {key: getattr(trained, key) for key in _INHERITED if getattr(trained, key) is not None}
            found["masked"] |= found["nodata"] is not None
        config = replace(config, **{key: value for key, value in found.items() if getattr(config, key) is None})
    config = with_band_numbers(config)
    if trained and is_same_kind(config, trained) and set(config.carried_bands) <= set(trained.carried_bands):
        places = list(map(trained.carried_bands.index, config.carried_bands))
        mean, std = (tuple((values or ())[place] for place in places) for values in (trained.mean, trained.std))
        config = replace(config, mean=config.mean or mean, std=config.std or std)
    return config


def is_same_kind(found: DataConfig, trained: DataConfig) -> bool:
    is_grey_for_colour = (found.file_bands, trained.file_bands, found.windows) == (1, 3, False)
    has_the_bands = found.file_bands == trained.file_bands and not are_other_bands(found.band_names, trained.band_names)
    return found.dtype == trained.dtype and (has_the_bands or is_grey_for_colour)


def _facts(dataset: Dataset, config: DataConfig) -> dict[str, Any]:
    glimpses = survey(dataset, config)
    if not config.file_bands and 2 * sum(glimpse.hides_a_band for glimpse in glimpses) > len(glimpses):
        say("The band that these files call alpha holds measurements, so it is kept.")
        return _facts(dataset, replace(config, file_bands=glimpses[0].tile.pixels.shape[2] + 1))
    nodata = _fill_value(glimpses) if config.nodata is None else config.nodata
    count = config.file_bands or _band_count(glimpses)
    names = Counter(glimpse.band_names for glimpse in glimpses if glimpse.tile.pixels.shape[2] == count)
    return {
        "file_bands": count,
        "band_names": max(names, key=names.__getitem__, default=None),
        "dtype": _pixel_type(glimpses),
        "nodata": nodata,
        "masked": nodata is not None or not all(glimpse.is_photograph for glimpse in glimpses),
        "windows": 2 * sum(glimpse.is_photograph for glimpse in glimpses) < len(glimpses),
    }


def with_band_numbers(config: DataConfig) -> DataConfig:
    count, names = config.file_bands or 0, config.band_names
    require(len(names or range(count)) == count, f"data.band_names has {len(names or ())} names for {count} bands.")
    require(config.masked or config.nodata is None, "data.nodata needs data.masked=true.")
    bands = band_numbers("data.bands", config.bands or range(1, count + 1), count, names)
    targets = config.target_bands and band_numbers("data.target_bands", config.target_bands, count, names)
    config = replace(config, bands=bands, target_bands=targets)
    if not config.display_bands:
        return replace(config, display_bands=true_colour(count, names))
    return replace(config, display_bands=band_numbers("data.display_bands", config.display_bands, count, names))


def survey(dataset: Dataset, config: DataConfig) -> list[Glimpse]:
    pool = dataset.at_most(8 * _SURVEYED_SAMPLES) if dataset.is_far else dataset
    count = min(len(pool), _SURVEYED_SAMPLES)
    numbers = np.sort(permute(np.arange(count), np.full(count, len(pool)), hashed(Purpose.SURVEY).repeat(count)))
    shards, rows = pool.locate(numbers)
    samples = list(zip(shards.tolist(), rows.tolist(), strict=True))
    outcomes = list(in_chunks(partial(_glimpse, pool, config, count), samples))
    glimpses = [outcome for outcome in outcomes if isinstance(outcome, Glimpse)]
    if not glimpses:
        raise UserError(f"None of {count} images could be read, such as {pool.name(*samples[0])}: {outcomes[0]}.")
    return glimpses


def _glimpse(dataset: Dataset, config: DataConfig, count: int, sample: tuple[int, int]) -> Glimpse | str:
    def look(raster: Raster, corner: Corner | None) -> Glimpse:
        side = math.isqrt(min(_PIXELS, _VALUES // raster.bands) // count)
        if corner or raster.is_photograph or raster.height * raster.width <= _LARGEST_READ**2:
            box = Box(*corner, *config.image_size) if corner else raster.whole
            tile = raster.read(box, config.nodata)
        else:
            tile, box = _mosaic(raster, config.nodata)
        tile = picked(tile, *(centres(length, min(length, side)) for length in tile.pixels.shape[:2]))
        return Glimpse(
            dataset.name(*sample),
            tile,
            raster.band_names,
            raster.is_photograph,
            raster.hides_a_band(box),
            raster.nodata,
        )

    try:
        return dataset.read(*sample, config, look)
    except Undecodable as reason:
        return str(reason)


def _mosaic(raster: Raster, nodata: float | None) -> tuple[Tile, Box]:
    """A large scene's corners, edges and middle side by side, and the middle's box. Fill values lie at the edges."""
    height, width = min(raster.height, _LARGEST_READ // 3), min(raster.width, _LARGEST_READ // 3)
    corners = itertools.product(*((0, room // 2, room) for room in (raster.height - height, raster.width - width)))
    boxes = [Box(top, left, height, width) for top, left in corners]
    return joined([raster.read(box, nodata) for box in boxes], axis=1), boxes[4]


def _band_count(glimpses: list[Glimpse]) -> int:
    examples = {glimpse.tile.pixels.shape[2]: glimpse for glimpse in glimpses}
    is_grey_among_colour = set(examples) == {1, 3} and examples[1].is_photograph
    if len(examples) > 1 and not is_grey_among_colour:
        found = ", ".join(f"{examples[bands].name} has {bands}" for bands in sorted(examples))
        raise UserError(f"The images differ in their number of bands: {found}. Train on one kind at a time.")
    return max(examples)


def _pixel_type(glimpses: list[Glimpse]) -> str:
    types = Counter(glimpse.tile.pixels.dtype.name for glimpse in glimpses)
    if set(types) <= {"uint8", "uint16"} or set(types) == {"int16"}:
        return types.most_common(1)[0][0]
    return "float32"


def _fill_value(glimpses: list[Glimpse]) -> float | None:
    """A customary fill value that is far more frequent than a measurement would be, else a tag that all files share."""
    values = [pixels.ravel() if valid is None else pixels[valid] for pixels, valid in (each.tile for each in glimpses)]
    for fill in _USUAL_FILLS:
        if any(part.size and np.count_nonzero(part == np.float32(fill)) > max(1, part.size / 100) for part in values):
            say(f"Taking {fill} for nodata. If it is not, set data.nodata to a value that is.")
            return float(fill)
    tag, *others = {glimpse.nodata for glimpse in glimpses}
    return tag if not others and tag is not None and math.isfinite(tag) else None
