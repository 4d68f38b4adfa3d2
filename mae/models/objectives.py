"""Masked image modelling: hide most patches of each image, and predict their pixels from the rest."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mae.config.schema import Config
from mae.models.backbone import Backbone
from mae.models.decoders import CrossAttentionDecoder, LinearDecoder, SelfAttentionDecoder
from mae.models.losses import band_losses
from mae.models.masking import Mask, block_noise, random_mask
from mae.models.patches import patchify, take, unpatchify
from mae.models.pixels import patch_moments
from mae.models.summary import SummaryHead
from mae.task import Metrics, total_loss

Decoder = SelfAttentionDecoder | CrossAttentionDecoder | LinearDecoder
_DECODERS: dict[str, type[Decoder]] = {
    "mae": SelfAttentionDecoder,
    "crossmae": CrossAttentionDecoder,
    "simmim": LinearDecoder,
}


class Patches(NamedTuple):
    """Each [batch, patches, values], standardised."""

    inputs: Tensor
    targets: Tensor
    valid: Tensor | None  # of the targets


class Output(NamedTuple):
    loss: Tensor
    latent: Tensor  # [batch, tokens, width]: the class token, then `mask.visible`, then for SimMIM `mask.hidden`
    reconstruction: Tensor  # [batch, predicted, values], for the first patches of `mask.hidden`
    mask: Mask
    metrics: Metrics


class MaskedAutoencoder(Backbone):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        objective = config.objective
        self.visible_count, self.predicted_count = config.visible_patches, config.predicted_patches
        self.block_side, self.norm_pix, self.error = config.block_side, objective.norm_pix, objective.error
        self.decoder = _DECODERS[objective.name](config, self.patch_size**2 * self.bands.target_count)
        if objective.decoder.zero_head:
            torch.nn.init.zeros_(self.decoder.head.weight)
        self.summary_weight = objective.summary
        self.summary = SummaryHead(config.model.width, self.bands.target_count) if objective.summary else None

    def forward(self, images: Tensor, seeds: Tensor | None = None, valid: Tensor | None = None) -> Output:
        """Each of `seeds`, [batch], decides one image's mask. Without them, masks are drawn afresh."""
        if seeds is None:
            seeds = torch.randint(2**62, (len(images),), device=images.device)
        patches, mask = self.patches(images, valid), self.mask(seeds)
        scored = Mask(mask.visible, mask.hidden[:, : self.predicted_count]) if self.training else mask
        latent, prediction = self.predict(patches.inputs, scored)
        metrics = self.score(prediction, patches, scored)
        if self.summary and self.training:
            losses = self.summary.losses(self.encoder.pooled(latent, self.pool), *self.whole_targets(patches))
            metrics["extra_loss"] = self.summary_weight * losses
        weights = metrics.get("weight", torch.ones_like(metrics["loss"]))
        loss = (total_loss(metrics) * weights).sum() / weights.sum().clamp(min=1e-12)
        return Output(loss, latent, prediction, mask, metrics)

    def patches(self, images: Tensor, valid: Tensor | None = None) -> Patches:
        standard = self.bands(images, valid)
        inputs = patchify(self.bands.inputs(standard), self.patch_size)
        targets = inputs if self.bands.are_the_same else patchify(self.bands.targets(standard), self.patch_size)
        return Patches(inputs, targets, None if valid is None else patchify(self.bands.targets(valid), self.patch_size))

    def mask(self, seeds: Tensor) -> Mask:
        return random_mask(block_noise(seeds, self.grid, self.block_side), self.visible_count)

    def predict(self, patches: Tensor, mask: Mask, *, with_visible: bool = False) -> tuple[Tensor, Tensor]:
        """The encoder's tokens and the prediction. Hidden patches go no further than this line."""
        return self.decoder(self.encoder, take(patches, mask.visible), mask, with_visible)

    def score(self, prediction: Tensor, patches: Patches, mask: Mask) -> Metrics:
        target, valid = self.target(patches, mask.hidden)
        losses = band_losses(prediction, target, valid, self.bands.target_count, self.error)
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
            metrics["baseline_loss"] = band_losses(guess[:, None], target, valid, 1, self.error)[:, 0]
        return metrics

    def target(self, patches: Patches, positions: Tensor) -> tuple[Tensor, Tensor | None]:
        """What is to be predicted at some positions, and which of those values count."""
        target = take(patches.targets, positions)
        valid = None if patches.valid is None else take(patches.valid, positions)
        if self.norm_pix:
            mean, std = patch_moments(target, valid)
            target = (target - mean) / std
        return target, valid

    def whole_targets(self, patches: Patches) -> tuple[Tensor, Tensor | None]:
        """The standardised target bands as images, and where they are valid."""
        as_image = partial(unpatchify, patch_size=self.patch_size, grid=self.grid)
        return as_image(patches.targets), None if patches.valid is None else as_image(patches.valid)

    def predict_all(self, patches: Tensor, mask: Mask) -> Tensor:
        """A prediction for every patch, in raster order. For pictures: the loss needs no such thing."""
        return take(self.predict(patches, mask, with_visible=True)[1], torch.cat(mask, dim=1).argsort(dim=1))

    def to_pixels(self, prediction: Tensor, patches: Patches) -> Tensor:
        """Draw a prediction for every patch. With normalised targets, it borrows the true `patches`' moments."""
        if self.norm_pix:
            mean, std = patch_moments(patches.targets, patches.valid)
            prediction = prediction * std + mean
        return self.bands.to_stored(unpatchify(prediction, self.patch_size, self.grid))

    def flops_per_image(self) -> int:
        forward = self.decoder.flops(self.encoder, self.visible_count, self.predicted_count)
        forward += 2 * self.summary.in_features * self.summary.out_features if self.summary else 0
        return 3 * forward  # backward costs double
