"""Crop, resize and flip, on integers. Every random choice arrives as a number in [0, 1)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mae.config.schema import DataConfig
from mae.data.decode import Pixels, Undecodable

_CROP_ATTEMPTS = 10
_MAX_STRETCH = 4 / 3
_LUMA = np.array([0.299, 0.587, 0.114], dtype=np.float32)
DRAWS = 3 + 2 * _CROP_ATTEMPTS  # flip, top, left, then an area and a shape for each attempt


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int


def training_view(pixels: Pixels, config: DataConfig, draws: Sequence[float]) -> Tensor:
    """A random resized crop, perhaps mirrored: [bands, height, width]."""
    view = _view(pixels, random_box(pixels.shape[0], pixels.shape[1], config, draws[1:]), config)
    return view.flip(2) if config.flip and draws[0] < 0.5 else view


def evaluation_view(pixels: Pixels, config: DataConfig) -> Tensor:
    aspect = config.image_size[1] / config.image_size[0]
    return _view(pixels, central_box(pixels.shape[0], pixels.shape[1], aspect, config.eval_crop), config)


def random_box(height: int, width: int, config: DataConfig, draws: Sequence[float]) -> Box:
    """The usual random resized crop, with shapes spread around that of the output."""
    least, greatest = config.crop_scale
    aspect = config.image_size[1] / config.image_size[0]
    for area_draw, shape_draw in zip(draws[2::2], draws[3::2], strict=True):
        area = height * width * (least + (greatest - least) * area_draw)
        shape = aspect * _MAX_STRETCH ** (2 * shape_draw - 1)
        box_height, box_width = round(math.sqrt(area / shape)), round(math.sqrt(area * shape))
        if 0 < box_height <= height and 0 < box_width <= width:
            top, left = int(draws[0] * (height - box_height + 1)), int(draws[1] * (width - box_width + 1))
            return Box(top, left, box_height, box_width)
    return central_box(height, width, min(max(width / height, aspect / _MAX_STRETCH), aspect * _MAX_STRETCH), 1)


def central_box(height: int, width: int, aspect: float, share: float) -> Box:
    fitted = share * min(height, width / aspect)
    box_height, box_width = max(1, round(fitted)), max(1, round(fitted * aspect))
    return Box((height - box_height) // 2, (width - box_width) // 2, box_height, box_width)


def conform(pixels: Pixels, config: DataConfig) -> Pixels:
    """Give one file's pixels the bands and the type of the whole set."""
    bands, stored, wanted = pixels.shape[2], pixels.dtype.name, str(config.dtype)
    if (bands, config.file_bands) == (1, 3):
        pixels = pixels.repeat(3, axis=2)
    elif (bands, config.file_bands) == (3, 1):
        pixels = (pixels @ _LUMA)[..., None]
    elif bands != config.file_bands:
        raise Undecodable(f"it has {bands} bands where the set has {config.file_bands}")
    if config.bands and config.bands != tuple(range(1, pixels.shape[2] + 1)):
        pixels = pixels[..., np.subtract(config.bands, 1)]
    if {stored, wanted} == {"uint8", "uint16"}:  # photographs of both depths: white stays white
        pixels = pixels * (np.iinfo(wanted).max / np.iinfo(stored).max)
    if wanted not in (pixels.dtype.name, "float32"):
        pixels = np.rint(pixels).clip(np.iinfo(wanted).min, np.iinfo(wanted).max)
    return pixels.astype(wanted, copy=False)


def resize(pixels: Pixels, size: tuple[int, int]) -> Tensor:
    """Antialiased bicubic, as Pillow's: [height, width, bands] → [bands, *size]. 8-bit images never leave integers."""
    image = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
    if image.dtype != torch.uint8:
        image = image.float()
    return F.interpolate(image, size, mode="bicubic", antialias=True)[0]


def _view(pixels: Pixels, box: Box, config: DataConfig) -> Tensor:
    crop = conform(pixels[box.top : box.top + box.height, box.left : box.left + box.width], config)
    view = resize(crop, config.image_size)
    if config.dtype in ("uint16", "int16"):
        view.round_().clamp_(np.iinfo(config.dtype).min, np.iinfo(config.dtype).max)
    return view
