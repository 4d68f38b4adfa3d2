"""What every model here begins with: the bands' statistics, and an encoder."""

from torch import Tensor

from mae.config.schema import Config
from mae.models.encoder import Encoder
from mae.models.patches import patchify
from mae.models.pixels import Bands
from mae.models.whitening import PatchWhitening
from mae.task import Task, Whiteners


class Backbone(Task):
    """Images are [batch, bands, height, width], as stored; `valid` is false at their nodata."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.grid, self.patch_count, self.patch_size = config.grid, config.patch_count, config.model.patch_size
        self.pool = config.pool
        self.bands = Bands(config.data)
        self.encoder = Encoder(config)

    def tokens(self, images: Tensor, valid: Tensor | None = None) -> Tensor:
        """[batch, prefix + patches, width]: the class token if there is one, then every patch in raster order."""
        return self.encoder(patchify(self.bands.inputs(self.bands(images, valid)), self.patch_size))

    def features(self, images: Tensor, valid: Tensor | None = None) -> Tensor:
        return self.encoder.pooled(self.tokens(images, valid), self.pool)

    def whiteners(self, strength: float) -> Whiteners:
        weight = self.encoder.patch_embed.weight
        return {weight: PatchWhitening(self.patch_size, self.bands.input_count, strength, weight.device)}

    def flops_per_image(self) -> int:
        return self.encoder.flops(self.patch_count)
