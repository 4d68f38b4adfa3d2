"""Read from a sample of the data whatever the settings leave open: bands, pixel type, mean and deviation."""

import math
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mae.config.schema import DataConfig
from mae.data.dataset import Dataset
from mae.data.decode import Pixels, Undecodable, decode
from mae.data.hashing import Purpose, hashed, permute
from mae.data.transforms import conform
from mae.data.workers import in_workers
from mae.errors import UserError, require

_SURVEYED_SAMPLES = 512
_PIXELS_PER_SIDE = 32


class _Glimpse(NamedTuple):
    sample: tuple[int, int]
    pixels: Pixels  # an even grid of the image's own pixels


def describe_pixels(dataset: Dataset, config: DataConfig) -> DataConfig:
    if None in (config.file_bands, config.dtype, config.mean, config.std):
        glimpses = _survey(dataset)
        file_bands = config.file_bands or _band_count(dataset, glimpses)
        config = _with_bands(replace(config, file_bands=file_bands, dtype=config.dtype or _pixel_type(glimpses)))
        mean, std = _moments(glimpses, config)
        config = replace(config, mean=config.mean or mean, std=config.std or std)
    config = _with_bands(config)
    for name, values in (("data.mean", config.mean or ()), ("data.std", config.std or ())):
        bands = len(config.bands or ())
        require(len(values) == bands, f"{name} has {len(values)} values for {bands} bands. Give one a band, or none.")
        require(
            config.dtype != "uint8" or max(values) <= 1,
            f"{name}={list(values)} is too large: 8-bit images are on a scale of 0 to 1. Divide it by 255.",
        )
    return config


def _with_bands(config: DataConfig) -> DataConfig:
    held = config.file_bands or 0
    bands = config.bands or tuple(range(1, held + 1))
    require(max(bands) <= held, f"data.bands asks for band {max(bands)}, but the images have {held}.")
    return replace(config, bands=bands)


def _survey(dataset: Dataset) -> list[_Glimpse]:
    pool = dataset.split(min(len(dataset), 8 * _SURVEYED_SAMPLES))[1]  # within a few shards
    count = min(len(pool), _SURVEYED_SAMPLES)
    numbers = np.sort(permute(np.arange(count), np.full(count, len(pool)), hashed(Purpose.SURVEY).repeat(count)))
    shards, rows = pool.locate(numbers)
    rows += pool.starts[shards] - dataset.starts[shards]
    samples = list(zip(shards.tolist(), rows.tolist(), strict=True))
    outcomes = list(in_workers(partial(_glimpse, dataset), samples))
    glimpses = [outcome for outcome in outcomes if isinstance(outcome, _Glimpse)]
    if not glimpses:
        raise UserError(f"None of {count} images could be read, such as {dataset.name(*samples[0])}: {outcomes[0]}.")
    return glimpses


def _glimpse(dataset: Dataset, sample: tuple[int, int]) -> _Glimpse | str:
    try:
        pixels = decode(dataset.read(*sample))
    except Undecodable as reason:
        return str(reason)
    down, across = (math.ceil(side / _PIXELS_PER_SIDE) for side in pixels.shape[:2])
    return _Glimpse(sample, pixels[(down - 1) // 2 :: down, (across - 1) // 2 :: across].copy())


def _band_count(dataset: Dataset, glimpses: list[_Glimpse]) -> int:
    examples = {glimpse.pixels.shape[2]: glimpse.sample for glimpse in glimpses}
    if len(examples) > 1 and set(examples) != {1, 3}:  # grey photographs belong with colour ones
        found = ", ".join(f"{dataset.name(*sample)} has {bands}" for bands, sample in sorted(examples.items()))
        raise UserError(f"The images differ in their number of bands: {found}. Train on one kind at a time.")
    return max(examples)


def _pixel_type(glimpses: list[_Glimpse]) -> Any:
    types = Counter(glimpse.pixels.dtype.name for glimpse in glimpses)
    if set(types) <= {"uint8", "uint16"} or set(types) == {"int16"}:
        return types.most_common(1)[0][0]
    return "float32"


def _moments(glimpses: list[_Glimpse], config: DataConfig) -> tuple[tuple[float, ...], tuple[float, ...]]:
    try:
        conformed = [conform(glimpse.pixels, config) for glimpse in glimpses]
    except Undecodable as reason:
        raise UserError(f"data.file_bands does not fit an image: {reason}. Leave it unset.") from None
    values = np.concatenate([pixels.reshape(-1, pixels.shape[2]) for pixels in conformed])
    means, stds = [], []
    for band in values.T:
        finite = band[np.isfinite(band)].astype(np.float64) / (255 if config.dtype == "uint8" else 1)
        means.append(_rounded(finite.mean()) if finite.size else 0.0)
        stds.append(_rounded(finite.std()) if finite.size and np.ptp(finite) else 1.0)  # a constant band becomes zeros
    return tuple(means), tuple(stds)


def _rounded(value: float) -> float:
    return float(f"{value:.7g}")
