"""Any bands at any depth, as a captioned grid of RGB pictures."""

import textwrap
from collections.abc import Sequence

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from mae.config.schema import DataConfig

_CELL, _NARROWEST, _GAP, _LINE, _FONT_SIZE = 168, 110, 6, 18, 13  # pixels
_GREY = 0.5
_SHEET_COLUMNS = 6


def shown_bands(bands: Sequence[int | str], config: DataConfig) -> list[int | str]:
    """Which of `bands` stand for red, green and blue."""
    wanted = config.display_bands if config.display_bands and set(config.display_bands) <= set(bands) else bands
    return list(wanted[:3]) if len(wanted) >= 3 else [wanted[0]] * 3


def to_rgb(images: Tensor, bands: Sequence[int | str], config: DataConfig) -> Tensor:
    """[batch, bands, height, width] → 8-bit [batch, height, width, 3], with NaN as grey.

    Images deeper than 8 bits are stretched by the set's statistics, so that all pictures share one scale.
    """
    shown = shown_bands(bands, config)
    images = images.cpu().float()[:, [list(bands).index(band) for band in shown]]
    if config.dtype == "uint8":
        images = images / 255
    else:
        places = [config.carried_bands.index(int(band)) for band in shown]
        mean, std = (torch.tensor(values)[places, None, None] for values in (config.mean, config.std))
        images = 0.4 + (images - mean) / (5 * std)
    return (images.nan_to_num(_GREY).clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).contiguous()


def band_note(bands: Sequence[int | str], config: DataConfig) -> str:
    """What a caption must say about the colours."""
    if not config.masked and config.file_bands in (1, 3):
        return ""
    names = dict.fromkeys(config.band_name(band) for band in shown_bands(bands, config))
    return f" Bands shown: {', '.join(names)}. Nodata is grey."


def grid(columns: Sequence[Tensor], titles: Sequence[str], caption: str) -> Image.Image:
    """Each column is [rows, height, width, 3]."""
    rows, height, width, _ = columns[0].shape
    zoom = max(1, round(_CELL / width))
    step_x, step_y = max(width * zoom, _NARROWEST) + _GAP, height * zoom + _GAP
    lines = textwrap.wrap(caption, len(columns) * step_x * 2 // (_FONT_SIZE + 1))
    top = _GAP + _LINE * bool(titles)
    bottom = top + rows * step_y

    sheet = Image.new("RGB", (_GAP + len(columns) * step_x, bottom + len(lines) * _LINE + _GAP), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(_FONT_SIZE)
    for number, title in enumerate(titles):
        pen.text((_GAP + number * step_x, _GAP), title, "black", font)
    for number, column in enumerate(columns):
        for row, pixels in enumerate(column):
            cell = Image.fromarray(pixels.numpy()).resize((width * zoom, height * zoom), Image.Resampling.NEAREST)
            sheet.paste(cell, (_GAP + number * step_x, top + row * step_y))
    for number, line in enumerate(lines):
        pen.text((_GAP, bottom + number * _LINE), line, "black", font)
    return sheet


def contact_sheet(images: Tensor, valid: Tensor | None, config: DataConfig) -> Image.Image:
    images = images.float() if valid is None else images.float().where(valid, torch.nan)
    cells = to_rgb(images, config.carried_bands, config)
    return grid(
        cells.chunk(_SHEET_COLUMNS), [], "Samples as training sees them." + band_note(config.carried_bands, config)
    )
