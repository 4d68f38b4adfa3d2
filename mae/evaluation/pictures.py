"""Reconstructions to look at: a row for each image, a column for each stage."""

import textwrap
from typing import NamedTuple

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from mae.models.masking import Mask
from mae.models.objectives import MaskedAutoencoder
from mae.models.patches import unpatchify

_TITLES = ("original", "visible patches", "reconstruction", "hidden filled in")
_CELL, _GAP, _LINE, _FONT_SIZE = 168, 6, 18, 13  # pixels
_GREY = 0.5


class Panels(NamedTuple):
    """Each [batch, bands, height, width], in stored units. Hidden pixels of `visible` are NaN."""

    original: Tensor
    visible: Tensor
    reconstruction: Tensor
    filled: Tensor


def reconstruct(model: MaskedAutoencoder, images: Tensor, seeds: Tensor) -> Panels:
    patches, mask = model.patches(images), model.mask(seeds)
    return panels(model, images, model.predict_all(patches, mask).float(), mask)


def panels(model: MaskedAutoencoder, images: Tensor, prediction: Tensor, mask: Mask) -> Panels:
    """`prediction` is [batch, patches, values], in raster order."""
    original, patches = images.float(), model.patches(images)
    reconstruction = model.to_pixels(prediction, patches)
    is_hidden = torch.zeros_like(patches[..., 0]).scatter(1, mask.hidden, 1.0)[..., None].expand_as(patches)
    is_hidden = unpatchify(is_hidden, model.patch_size, model.grid).bool()
    return Panels(
        original, original.masked_fill(is_hidden, torch.nan), reconstruction, reconstruction.where(is_hidden, original)
    )


def caption(model: MaskedAutoencoder, subject: str) -> str:
    hidden = 1 - model.visible_count / (model.grid[0] * model.grid[1])
    text = f"{subject}, {hidden:.0%} of patches hidden. Only those are trained on, so the others come out rough."
    if model.norm_pix:
        text += " Each patch borrows its mean and contrast from the original, which flatters the model."
    return text


def draw(panels: Panels, text: str, *, is_8_bit: bool) -> Image.Image:
    cells = _displayable(torch.stack(panels, dim=1).cpu(), is_8_bit)  # [rows, columns, height, width, 3]
    rows, columns, height, width, _ = cells.shape
    zoom = max(1, round(_CELL / width))
    step_x, step_y = max(width * zoom, 110) + _GAP, height * zoom + _GAP
    lines = textwrap.wrap(text, columns * step_x * 2 // (_FONT_SIZE + 1))
    bottom = _GAP + _LINE + rows * step_y

    sheet = Image.new("RGB", (_GAP + columns * step_x, bottom + len(lines) * _LINE + _GAP), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(_FONT_SIZE)
    for column, title in enumerate(_TITLES):
        pen.text((_GAP + column * step_x, _GAP), title, "black", font)
        for row in range(rows):
            cell = Image.fromarray(cells[row, column].numpy())
            cell = cell.resize((width * zoom, height * zoom), Image.Resampling.NEAREST)
            sheet.paste(cell, (_GAP + column * step_x, _GAP + _LINE + row * step_y))
    for number, line in enumerate(lines):
        pen.text((_GAP, bottom + number * _LINE), line, "black", font)
    return sheet


def _displayable(cells: Tensor, is_8_bit: bool) -> Tensor:
    """[rows, columns, bands, height, width] → 8-bit RGB. Deeper images are stretched to their originals' range."""
    cells = cells[:, :, [0, 1, 2] if cells.shape[2] >= 3 else [0, 0, 0]]
    if is_8_bit:
        cells = cells / 255
    else:
        low, high = cells[:, 0].flatten(1).nanquantile(torch.tensor([0.01, 0.99]), dim=1).view(2, -1, 1, 1, 1, 1)
        cells = (cells - low) / (high - low).clamp(min=1e-12)
    return (cells.nan_to_num(_GREY).clamp(0, 1) * 255).round().byte().permute(0, 1, 3, 4, 2).contiguous()
