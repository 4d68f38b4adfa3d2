"""Reconstruction errors, counted only where there is something to reconstruct."""

import torch
from torch import Tensor

from mae.config.schema import Error


def masked_loss(prediction: Tensor, target: Tensor, mask: Tensor, error: Error = "squared") -> Tensor:
    """The mean error where `mask` is true: over patches if it is [batch, patches], else over whatever it broadcasts to.

    An empty mask gives zero, and still a gradient.
    """
    mask = mask.bool()[(..., *[None] * (prediction.ndim - mask.ndim))].expand_as(prediction)
    return _errors(prediction, target, mask, error).sum() / mask.sum().clamp(min=1)


def band_losses(prediction: Tensor, target: Tensor, valid: Tensor | None, bands: int, error: Error) -> Tensor:
    """[batch, patches, values] → [batch, bands], whose mean over bands is each image's mean error."""
    sums = _errors(prediction, target, valid, error).unflatten(2, (-1, bands)).sum(dim=(1, 2))
    count = target[0].numel() if valid is None else valid.sum(dim=(1, 2)).clamp(min=1)[:, None]
    return sums * bands / count


def _errors(prediction: Tensor, target: Tensor, valid: Tensor | None, error: Error) -> Tensor:
    difference = prediction.float() - target  # fp32, whatever the precision
    if valid is not None:
        difference = torch.where(valid, difference, 0)
    return difference.square() if error == "squared" else difference.abs()
