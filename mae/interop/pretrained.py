"""`mae.load`: an encoder together with the preprocessing that it was trained with."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.func import functional_call

from mae.config.schema import Config, DataConfig
from mae.data.decode import opened
from mae.data.folder import Folder
from mae.data.photos import pixels_of
from mae.data.raster import ArrayRaster, Box, Raster, Undecodable
from mae.data.sources import find
from mae.data.transforms import evaluation_view
from mae.errors import UserError, require
from mae.models.backbone import Backbone
from mae.models.objectives import MaskedAutoencoder, Patches
from mae.models.patches import patchify
from mae.models.position import resampled


class Pretrained(Backbone):
    """Maps images to features. Images are [batch, bands, height, width], of any multiple of the patch size.

    Values are as the training files stored them; an 8-bit model also takes floats from 0 to 1. NaN is nodata. Bands are
    all those of the training files, in their order, or else just the model's own.
    """

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.config = config

    def forward(self, images: Tensor) -> Tensor:
        """[batch, width]."""
        return self.features(images)

    def tokens(self, images: Tensor, valid: Tensor | None = None) -> Tensor:
        values, valid = _as_stored(images, valid, self.config.data, self.config.data.bands or ())
        require(
            not any(side % self.patch_size for side in images.shape[2:]),
            f"An image's sides must be in steps of {self.patch_size}, not {list(images.shape[2:])}.",
        )
        standard = ((values - self.bands.inputs(self.bands.mean)) / self.bands.inputs(self.bands.std)).where(valid, 0)
        grid = images.shape[2] // self.patch_size, images.shape[3] // self.patch_size
        table = resampled(self.encoder.pos_embed, self.grid, grid)
        return functional_call(self.encoder, {"pos_embed": table}, patchify(standard.to(table.dtype), self.patch_size))

    def preprocess(self, image: str | Path | Image.Image | np.ndarray) -> Tensor:
        """A file, a Pillow image or an array [height, width, bands] → its evaluation crop, bands first."""
        data = self.config.data
        data = replace(data, masked=True, bands=tuple(range(1, (data.file_bands or 0) + 1)), target_bands=None)
        try:
            if isinstance(image, str | Path):
                with opened(Folder(find(str(image)).images).files(0, 0), data.file_bands) as raster:
                    return _cropped(raster, data)
            pixels = pixels_of(image.copy()) if isinstance(image, Image.Image) else image
            return _cropped(ArrayRaster(pixels, is_photograph=True), data)
        except Undecodable as reason:
            raise UserError(f"This image does not fit these weights: {reason}.") from None


class PretrainedAutoencoder(MaskedAutoencoder):
    """Takes the images that `Pretrained` does, at the size that it was loaded for."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.config = config

    def patches(self, images: Tensor, valid: Tensor | None = None) -> Patches:
        data = self.config.data
        values, valid = _as_stored(images, valid, data, data.carried_bands)
        require(images.shape[2:] == data.image_size, f"Images must be {data.image_size}, or load with data.image_size.")
        return super().patches(values, None if valid.all() else valid)


def _cropped(raster: Raster, data: DataConfig) -> Tensor:
    if data.dtype == "uint8" and not raster.is_photograph and raster.read(Box(0, 0, 1, 1)).pixels.dtype != np.uint8:
        raise Undecodable("it holds measurements, and they were trained on 8-bit values")
    pixels, valid = evaluation_view(raster, None, data)
    if valid is None and pixels.dtype == torch.uint8:
        return pixels
    pixels = pixels.float() / data.unit
    return pixels if valid is None else pixels.where(valid, torch.nan)


def _as_stored(
    images: Tensor, valid: Tensor | None, data: DataConfig, bands: Sequence[int | str]
) -> tuple[Tensor, Tensor]:
    """A caller's images as the values of `bands`, and where those are valid."""
    require(images.ndim == 4, f"Images must be [batch, bands, height, width], not {list(images.shape)}.")
    values = images.float() if valid is None else images.float().where(valid, torch.nan)
    if values.shape[1] == data.file_bands:
        values = values[:, [int(band) - 1 for band in bands]]
    require(values.shape[1] == len(bands), f"These weights take {len(bands)} bands, not {values.shape[1]}.")
    if data.dtype == "uint8" and images.dtype != torch.uint8:
        values = values * (255 if images.is_floating_point() else 1)
        require(not ((values > 258) | (values < -3)).any(), "Give 8-bit images as uint8, or as floats from 0 to 1.")
    return values, values.isfinite() & (values != (torch.nan if data.nodata is None else data.nodata))
