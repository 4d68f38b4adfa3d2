"""Reconstructions to look at: a row for each image, a column for each stage."""

from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from mae.config.schema import DataConfig
from mae.evaluation.drawing import band_note, grid, to_rgb
from mae.models.masking import Mask
from mae.models.objectives import MaskedAutoencoder
from mae.models.patches import unpatchify

_TITLES = ("original", "visible patches", "reconstruction", "hidden filled in")


class Panels(NamedTuple):
    """Each [batch, bands, height, width], in stored units, with NaN for what is hidden or nodata."""

    original: Tensor  # the target bands, as are the last two
    visible: Tensor  # the input bands
    reconstruction: Tensor
    filled: Tensor


def reconstruct(model: MaskedAutoencoder, images: Tensor, seeds: Tensor, valid: Tensor | None = None) -> Panels:
    mask = model.mask(seeds)
    return panels(model, images, valid, model.predict_all(model.patches(images, valid).inputs, mask).float(), mask)


def panels(model: MaskedAutoencoder, images: Tensor, valid: Tensor | None, prediction: Tensor, mask: Mask) -> Panels:
    """`prediction` is [batch, patches, values], in raster order."""
    pixels = images.float() if valid is None else images.float().where(valid, torch.nan)
    inputs, original = model.bands.inputs(pixels), model.bands.targets(pixels)
    reconstruction = model.to_pixels(prediction, model.patches(images, valid))
    is_hidden = unpatchify(
        mask.is_hidden()[..., None].expand(-1, -1, model.patch_size**2), model.patch_size, model.grid
    )
    filled = reconstruction.where(is_hidden & ~original.isnan(), original)
    return Panels(original, inputs.masked_fill(is_hidden, torch.nan), reconstruction, filled)


def caption(model: MaskedAutoencoder, subject: str) -> str:
    hidden = 1 - model.visible_count / (model.grid[0] * model.grid[1])
    text = f"{subject}, {hidden:.0%} of patches hidden. Only those are trained on, so the others come out rough."
    if model.norm_pix:
        text += " Each patch borrows its mean and contrast from the original, which flatters the model."
    return text


def draw(panels: Panels, text: str, config: DataConfig) -> Image.Image:
    inputs = config.bands or ()
    targets = config.predicted_bands
    columns = [to_rgb(panel, inputs if panel is panels.visible else targets, config) for panel in panels]
    return grid(columns, _TITLES, text + band_note(targets, config))
