"""The masked autoencoder (He et al., arXiv 2111.06377)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mae.config.schema import Config
from mae.models.decoders import SelfAttentionDecoder
from mae.models.encoder import Encoder
from mae.models.losses import band_losses
from mae.models.masking import Mask, mask_noise, random_mask
from mae.models.patches import patchify, take, unpatchify
from mae.models.pixels import Bands, patch_moments


class Patches(NamedTuple):
    """Each [batch, patches, values], standardised."""

    inputs: Tensor
    targets: Tensor
    valid: Tensor | None  # of the targets


class MaskedAutoencoder(nn.Module):
    """Hides most patches of each image and predicts their pixels from the rest.

    Images are [batch, bands, height, width], as stored; `valid` is false at their nodata. `seeds` is [batch], and each
    decides one image's mask.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.grid, self.patch_size = config.grid, config.model.patch_size
        self.visible_count, self.norm_pix = config.visible_patches, config.objective.norm_pix
        self.bands = Bands(config.data)
        self.encoder = Encoder(config.model, self.grid, self.bands.input_count)
        self.decoder = SelfAttentionDecoder(
            config.objective.decoder, self.grid, config.model.width, self.patch_size**2 * self.bands.target_count
        )
        self.encoder.blocks.recomputes = self.decoder.blocks.recomputes = config.train.activation_checkpointing

    def forward(self, images: Tensor, seeds: Tensor, valid: Tensor | None = None) -> dict[str, Tensor]:
        """Each image's metrics, [batch]."""
        patches, mask = self.patches(images, valid), self.mask(seeds)
        return self.score(self.predict(patches.inputs, mask), patches, mask)

    def patches(self, images: Tensor, valid: Tensor | None = None) -> Patches:
        standard = self.bands(images, valid)
        inputs = patchify(self.bands.inputs(standard), self.patch_size)
        targets = inputs if self.bands.are_the_same else patchify(self.bands.targets(standard), self.patch_size)
        return Patches(inputs, targets, None if valid is None else patchify(self.bands.targets(valid), self.patch_size))

    def mask(self, seeds: Tensor) -> Mask:
        return random_mask(mask_noise(seeds, math.prod(self.grid)), self.visible_count)

    def predict(self, patches: Tensor, mask: Mask, *, with_visible: bool = False) -> Tensor:
        latent = self.encoder(take(patches, mask.visible), mask.visible)  # [batch, 1 + visible, width]
        return self.decoder(latent, mask, with_visible=with_visible)  # [batch, hidden, values]

    def score(self, prediction: Tensor, patches: Patches, mask: Mask) -> dict[str, Tensor]:
        target, valid = self.target(patches, mask.hidden)
        losses = band_losses(prediction, target, valid, self.bands.target_count, "squared")
        metrics = {"loss": losses.mean(dim=1)}
        if valid is not None:  # an image counts for as much as it has to score
            metrics["weight"] = valid.float().mean(dim=(1, 2))
            names = [f"band_loss/{name}" for name in self.bands.target_names]
            metrics |= dict(zip(names, losses.detach().unbind(dim=1), strict=True))
        if not self.training:
            seen, is_seen = self.target(patches, mask.visible)
            guess = (
                seen.mean(dim=1) if is_seen is None else (seen * is_seen).sum(dim=1) / is_seen.sum(dim=1).clamp(min=1)
            )
            metrics["baseline_loss"] = band_losses(guess[:, None], target, valid, 1, "squared")[:, 0]
        return metrics

    def target(self, patches: Patches, positions: Tensor) -> tuple[Tensor, Tensor | None]:
        """What is to be predicted at some positions, and which of those values count."""
        target = take(patches.targets, positions)
        valid = None if patches.valid is None else take(patches.valid, positions)
        if self.norm_pix:
            mean, std = patch_moments(target, valid)
            target = (target - mean) / std
        return target, valid

    def predict_all(self, patches: Tensor, mask: Mask) -> Tensor:
        """A prediction for every patch, in raster order. For pictures: the loss needs no such thing."""
        return take(self.predict(patches, mask, with_visible=True), torch.cat(mask, dim=1).argsort(dim=1))

    def to_pixels(self, prediction: Tensor, patches: Patches) -> Tensor:
        """Draw a prediction for every patch. With normalised targets, it borrows the true `patches`' moments."""
        if self.norm_pix:
            mean, std = patch_moments(patches.targets, patches.valid)
            prediction = prediction * std + mean
        return self.bands.to_stored(unpatchify(prediction, self.patch_size, self.grid))

    def flops_per_image(self) -> int:
        """Operations in the matrix products of one training step: the backward pass costs twice the forward."""
        hidden_count = math.prod(self.grid) - self.visible_count
        return 3 * (self.encoder.flops(self.visible_count) + self.decoder.flops(self.visible_count, hidden_count))
