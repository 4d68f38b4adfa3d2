"""Each band's mean and deviation, with nodata and wild values left out."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from mae.config.schema import DataConfig
from mae.data.dataset import Dataset
from mae.data.raster import Pixels, Undecodable
from mae.data.survey import survey
from mae.data.transforms import conform
from mae.errors import require

_TAIL = 0.001
_FENCE = 10  # a value this many spans beyond the bulk is a fault, not a bright cloud


def with_statistics(dataset: Dataset, config: DataConfig) -> DataConfig:
    if config.mean is None or config.std is None:
        mean, std = _measure(dataset, config)
        config = replace(config, mean=config.mean or mean, std=config.std or std)
    check_statistics(config)
    return config


def check_statistics(config: DataConfig) -> None:
    for name, values in (("data.mean", config.mean or ()), ("data.std", config.std or ())):
        bands = len(config.carried_bands)
        require(len(values) == bands, f"{name} has {len(values)} values for {bands} bands. Give one a band, or none.")
        require(
            config.dtype != "uint8" or max(values) <= 1,
            f"{name}={list(values)} is too large: 8-bit images are on a scale of 0 to 1. Divide it by 255.",
        )


def _measure(dataset: Dataset, config: DataConfig) -> tuple[tuple[float, ...], tuple[float, ...]]:
    bands: list[list[Pixels]] = [[] for _ in config.carried_bands]
    for glimpse in survey(dataset, config):
        with suppress(Undecodable):  # training will name it
            pixels, valid = conform(glimpse.tile, glimpse.band_names, config)
            for band, parts in enumerate(bands):
                parts.append(pixels[..., band].ravel() if valid is None else pixels[..., band][valid[..., band]])
    require(bands[0], f"No image has the data.file_bands={config.file_bands} and data.dtype={config.dtype} given.")
    require(any(part.size for parts in bands for part in parts), "The images hold nothing but nodata.")
    means, stds = zip(
        *(_moments(np.concatenate(parts).astype(np.float64) / config.unit) for parts in bands), strict=True
    )
    return means, stds


def _moments(values: Pixels) -> tuple[float, float]:
    if not values.size:
        return 0.0, 1.0
    low, high = np.quantile(values, [_TAIL, 1 - _TAIL])
    if high > low:
        values = values[(values >= low - _FENCE * (high - low)) & (values <= high + _FENCE * (high - low))]
    std = values.std() if np.ptp(values) else 1  # a constant band becomes zeros
    return float(f"{values.mean():.7g}"), float(f"{std:.7g}")
