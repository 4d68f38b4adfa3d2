"""Crop, resize, flip and turn, at the data's own depth. Every random choice arrives as a number in [0, 1)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mae.config.schema import DataConfig
from mae.data.bands import are_other_bands, canonical
from mae.data.raster import Box, Pixels, Raster, Tile, Undecodable

Corner = tuple[int, int]

_CROP_ATTEMPTS = 10
_MAX_STRETCH = 4 / 3
_LUMA = np.array([0.299, 0.587, 0.114], dtype=np.float32)
DRAWS = 4 + 2 * _CROP_ATTEMPTS  # flip, turn, top, left, then an area and a shape for each attempt


class View(NamedTuple):
    """What the model is shown of one sample: each [bands, height, width]."""

    pixels: Tensor
    valid: Tensor | None


def training_view(raster: Raster, corner: Corner | None, config: DataConfig, draws: Sequence[float]) -> View:
    flip_draw, turn_draw, *box_draws = draws
    if is_windowed(raster, config):
        box = _random_window(raster, corner, config, box_draws)
    else:
        box = random_box(raster.whole, config, box_draws)
    view = _view(raster, box, config)
    turns = int(4 * turn_draw) if config.turns else 0
    if config.image_size[0] != config.image_size[1]:
        turns -= turns % 2  # only a square keeps its shape in a quarter turn

    def oriented(image: Tensor) -> Tensor:
        image = image.flip(2) if config.flip and flip_draw < 0.5 else image
        return image.rot90(turns, (1, 2)) if turns else image

    return View(oriented(view.pixels), None if view.valid is None else oriented(view.valid))


def evaluation_view(raster: Raster, corner: Corner | None, config: DataConfig) -> View:
    height, width = config.image_size
    if is_windowed(raster, config):
        top, left = corner or ((raster.height - height) // 2, (raster.width - width) // 2)
        return _view(raster, Box(top, left, height, width), config)
    return _view(raster, central_box(raster.whole, width / height, config.eval_crop), config)


def is_windowed(raster: Raster, config: DataConfig) -> bool:
    """Whether crops are taken at the image's own resolution. One that is too small for that is resized."""
    return bool(config.windows) and raster.height >= config.image_size[0] and raster.width >= config.image_size[1]


def random_box(image: Box, config: DataConfig, draws: Sequence[float]) -> Box:
    """The usual random resized crop, with shapes spread around that of the output."""
    least, greatest = config.crop_scale
    aspect = config.image_size[1] / config.image_size[0]
    for area_draw, shape_draw in zip(draws[2::2], draws[3::2], strict=True):
        area = image.height * image.width * (least + (greatest - least) * area_draw)
        shape = aspect * _MAX_STRETCH ** (2 * shape_draw - 1)
        height, width = round(math.sqrt(area / shape)), round(math.sqrt(area * shape))
        if 0 < height <= image.height and 0 < width <= image.width:
            return _placed(image, height, width, draws)
    return central_box(image, min(max(image.width / image.height, aspect / _MAX_STRETCH), aspect * _MAX_STRETCH), 1)


def central_box(image: Box, aspect: float, share: float) -> Box:
    fitted = share * min(image.height, image.width / aspect)
    height, width = max(1, round(fitted)), max(1, round(fitted * aspect))
    return Box((image.height - height) // 2, (image.width - width) // 2, height, width)


def conform(tile: Tile, band_names: Sequence[str] | None, config: DataConfig) -> Tile:
    """Give one file's values the bands and the type of the whole set, with zeros in place of nodata."""
    pixels, valid = tile
    bands, stored = pixels.shape[2], pixels.dtype.name
    if valid is not None:
        if not config.masked:
            raise Undecodable("it has nodata, unlike the images first seen; data.masked=true would allow it")
        pixels = np.where(valid, pixels, 0)

    order = list(range(bands))
    if (bands, config.file_bands) == (1, 3):
        order = [0, 0, 0]
    elif (bands, config.file_bands) == (3, 1):
        pixels, order = (pixels @ _LUMA)[..., None], [0]
    elif bands != config.file_bands:
        raise Undecodable(f"it has {bands} bands where the set has {config.file_bands}")
    elif band_names and config.band_names and band_names != config.band_names:
        own, expected = list(map(canonical, band_names)), list(map(canonical, config.band_names))
        if are_other_bands(own, expected):
            raise Undecodable(f"its bands are {', '.join(band_names)} where the set has {', '.join(config.band_names)}")
        order = [own.index(name) for name in expected] if set(own) == set(expected) else order
    order = [order[band - 1] for band in config.carried_bands]
    if order != list(range(pixels.shape[2])) or bands != pixels.shape[2]:
        pixels, valid = pixels[..., order], None if valid is None else valid[..., order]
    return Tile(_converted(pixels, stored, str(config.dtype)), valid)


def resize(tile: Tile, size: tuple[int, int]) -> View:
    """Antialiased bicubic, as Pillow's. Nodata takes no part: each value is a weighted mean of valid ones alone."""

    def resized(array: Pixels, dtype: torch.dtype) -> Tensor:
        image = torch.from_numpy(array)[None].permute(0, 3, 1, 2).to(dtype)
        return (image if image.shape[2:] == size else F.interpolate(image, size, mode="bicubic", antialias=True))[0]

    pixels, valid = tile
    if valid is None and pixels.dtype == np.uint8:
        return View(resized(pixels, torch.uint8), None)
    values, is_valid = resized(pixels, torch.float32), None
    if valid is not None:
        coverage = resized(valid, torch.float32)
        is_valid = coverage > 0.5
        values = (values / coverage).where(is_valid, 0)
    if pixels.dtype.kind != "f":
        values = values.round().clamp(np.iinfo(pixels.dtype).min, np.iinfo(pixels.dtype).max)
    return View(values, is_valid)


def _view(raster: Raster, box: Box, config: DataConfig) -> View:
    return resize(conform(raster.read(box, config.nodata), raster.band_names, config), config.image_size)


def _random_window(raster: Raster, corner: Corner | None, config: DataConfig, draws: Sequence[float]) -> Box:
    """Within half a window of `corner`; anywhere, if there is none."""
    height, width = config.image_size
    if corner is None:
        return _placed(raster.whole, height, width, draws)
    top = min(max(corner[0] + int(draws[0] * height) - height // 2, 0), raster.height - height)
    left = min(max(corner[1] + int(draws[1] * width) - width // 2, 0), raster.width - width)
    return Box(top, left, height, width)


def _placed(image: Box, height: int, width: int, draws: Sequence[float]) -> Box:
    return Box(int(draws[0] * (image.height - height + 1)), int(draws[1] * (image.width - width + 1)), height, width)


def _converted(pixels: Pixels, stored: str, wanted: str) -> Pixels:
    if {stored, wanted} == {"uint8", "uint16"}:  # images of both depths: white stays white
        pixels = pixels * (np.iinfo(wanted).max / np.iinfo(stored).max)
    elif not (wanted == "float32" or np.can_cast(stored, wanted)):
        with np.errstate(invalid="ignore"):
            if (pixels.astype(wanted) != pixels).any():
                raise Undecodable(
                    f"its {stored} values do not fit the set's {wanted}; data.dtype=float32 would hold them"
                )
    if pixels.dtype.kind == "f" and wanted != "float32":
        pixels = np.rint(pixels)
    return pixels.astype(wanted, copy=False)
