"""The masked autoencoder (He et al., arXiv 2111.06377)."""

import math

import torch
from torch import Tensor, nn

from mae.config.schema import Config
from mae.models.decoders import SelfAttentionDecoder
from mae.models.encoder import Encoder
from mae.models.masking import Mask, mask_noise, random_mask
from mae.models.patches import patchify, take, unpatchify
from mae.models.pixels import Normalize, patch_moments


class MaskedAutoencoder(nn.Module):
    """Hides most patches of each image and predicts their pixels from the rest.

    Images are [batch, bands, height, width], as stored. `seeds` is [batch]; each decides one image's mask.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.grid, self.patch_size = config.grid, config.model.patch_size
        self.visible_count, self.norm_pix = config.visible_patches, config.objective.norm_pix
        self.normalize = Normalize(config.data)
        bands = len(self.normalize.mean)
        self.encoder = Encoder(config.model, self.grid, bands)
        self.decoder = SelfAttentionDecoder(
            config.objective.decoder, self.grid, config.model.width, self.patch_size**2 * bands
        )
        self.encoder.blocks.recomputes = self.decoder.blocks.recomputes = config.train.activation_checkpointing

    def forward(self, images: Tensor, seeds: Tensor) -> dict[str, Tensor]:
        """Each image's `loss`, and in evaluation the `baseline_loss` of predicting the visible patches' mean."""
        patches, mask = self.patches(images), self.mask(seeds)
        target = self.target(take(patches, mask.hidden))
        metrics = {"loss": squared_error(self.predict(patches, mask), target)}
        if not self.training:
            guess = self.target(take(patches, mask.visible)).mean(dim=1, keepdim=True)
            metrics["baseline_loss"] = squared_error(guess, target)
        return metrics

    def patches(self, images: Tensor) -> Tensor:
        return patchify(self.normalize(images), self.patch_size)  # [batch, patches, values]

    def mask(self, seeds: Tensor) -> Mask:
        return random_mask(mask_noise(seeds, math.prod(self.grid)), self.visible_count)

    def predict(self, patches: Tensor, mask: Mask, *, with_visible: bool = False) -> Tensor:
        latent = self.encoder(take(patches, mask.visible), mask.visible)  # [batch, 1 + visible, width]
        return self.decoder(latent, mask, with_visible=with_visible)  # [batch, hidden, values]

    def target(self, patches: Tensor) -> Tensor:
        if not self.norm_pix:
            return patches
        mean, std = patch_moments(patches)
        return (patches - mean) / std

    def predict_all(self, patches: Tensor, mask: Mask) -> Tensor:
        """A prediction for every patch, in raster order. For pictures: the loss needs no such thing."""
        return take(self.predict(patches, mask, with_visible=True), torch.cat(mask, dim=1).argsort(dim=1))

    def to_pixels(self, prediction: Tensor, patches: Tensor) -> Tensor:
        """Draw a prediction for every patch. With normalised targets, it borrows the true `patches`' moments."""
        if self.norm_pix:
            mean, std = patch_moments(patches)
            prediction = prediction * std + mean
        return self.normalize.undo(unpatchify(prediction, self.patch_size, self.grid))

    def flops_per_image(self) -> int:
        """Operations in the matrix products of one training step: the backward pass costs twice the forward."""
        hidden_count = math.prod(self.grid) - self.visible_count
        return 3 * (self.encoder.flops(self.visible_count) + self.decoder.flops(self.visible_count, hidden_count))


def squared_error(prediction: Tensor, target: Tensor) -> Tensor:
    """[batch, patches, values] → [batch], in fp32 whatever the precision."""
    return (prediction.float() - target).square().mean(dim=(1, 2))
