"""`mae.load`: an encoder together with the preprocessing that it was trained with."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.func import functional_call

from mae.config.schema import Config
from mae.data.decode import opened
from mae.data.folder import Folder
from mae.data.raster import ArrayRaster, Raster, Undecodable
from mae.data.sources import find
from mae.data.transforms import evaluation_view
from mae.errors import UserError, require
from mae.models.backbone import Backbone
from mae.models.patches import patchify
from mae.models.position import resampled


class Pretrained(Backbone):
    """Maps images to features. Images are [batch, bands, height, width], of any multiple of the patch size.

    Values are as the training files stored them; an 8-bit model also takes floats from 0 to 1. NaN is nodata. Bands are
    the model's own, in its order, or all those of the training files.
    """

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.config = config

    def forward(self, images: Tensor) -> Tensor:
        """[batch, width]."""
        return self.features(images)

    def tokens(self, images: Tensor, valid: Tensor | None = None) -> Tensor:
        require(
            images.ndim == 4 and not any(side % self.patch_size for side in images.shape[2:]),
            f"Images must be [batch, bands, height, width], in steps of {self.patch_size}, not {list(images.shape)}.",
        )
        grid = images.shape[2] // self.patch_size, images.shape[3] // self.patch_size
        table = {"pos_embed": resampled(self.encoder.pos_embed, self.grid, grid)}
        return functional_call(self.encoder, table, patchify(self._standard(images, valid), self.patch_size))

    def preprocess(self, image: str | Path | Image.Image | np.ndarray) -> Tensor:
        """A file, a Pillow image or an array [height, width, bands] → its evaluation crop, bands first."""
        try:
            if isinstance(image, str | Path):
                with opened(Folder(find(str(image)).images).files(0, 0)) as raster:
                    return self._view(raster)
            if isinstance(image, Image.Image):
                image = np.array(
                    ImageOps.exif_transpose(image).convert("RGB" if self.config.data.dtype == "uint8" else None)
                )
            return self._view(ArrayRaster(image, is_photograph=True))
        except Undecodable as reason:
            raise UserError(f"This image does not fit these weights: {reason}.") from None

    def _view(self, raster: Raster) -> Tensor:
        data = replace(self.config.data, masked=True, target_bands=None)
        pixels, valid = evaluation_view(raster, None, data)
        if valid is None and pixels.dtype == torch.uint8:
            return pixels
        pixels = pixels.float() / (255 if data.dtype == "uint8" else 1)
        return pixels if valid is None else pixels.where(valid, torch.nan)

    def _standard(self, images: Tensor, valid: Tensor | None) -> Tensor:
        data, count = self.config.data, self.bands.input_count
        values = images.float() if valid is None else images.float().where(valid, torch.nan)
        if values.shape[1] != count:
            require(values.shape[1] == data.file_bands, f"These weights take {count} bands, not {values.shape[1]}.")
            values = values[:, [int(band) - 1 for band in data.bands or ()]]
        if data.dtype == "uint8" and images.is_floating_point():
            require(
                not ((values > 1.01) | (values < -0.01)).any(), "Give 8-bit images as uint8, or as floats from 0 to 1."
            )
            values = 255 * values
        is_gap = ~values.isfinite() | (values == (torch.nan if data.nodata is None else data.nodata))
        return ((values - self.bands.inputs(self.bands.mean)) / self.bands.inputs(self.bands.std)).masked_fill(
            is_gap, 0
        )
