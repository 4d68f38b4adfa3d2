"""Between stored pixel values and the model's."""

import torch
from torch import Tensor, nn

from mae.config.schema import DataConfig


class Bands(nn.Module):
    """Standardises each band on the device, so that images can travel there as integers, and tells inputs from targets.

    Images are [batch, bands, height, width]: the input bands, then any other target bands.
    """

    mean: Tensor
    std: Tensor
    _target_places: Tensor

    def __init__(self, config: DataConfig) -> None:
        super().__init__()
        self.register_buffer("mean", config.unit * torch.tensor(config.mean).view(1, -1, 1, 1), persistent=False)
        self.register_buffer("std", config.unit * torch.tensor(config.std).view(1, -1, 1, 1), persistent=False)
        inputs, targets = config.bands or (), config.predicted_bands
        self.input_count, self.target_count = len(inputs), len(targets)
        self.target_names = [config.band_name(band) for band in targets]
        self.are_the_same = targets == inputs
        places = torch.tensor([config.carried_bands.index(int(band)) for band in targets])
        self.register_buffer("_target_places", places, persistent=False)

    def forward(self, images: Tensor, valid: Tensor | None = None) -> Tensor:
        """Nodata becomes zero, the mean."""
        standard = (images.float() - self.mean) / self.std
        return standard if valid is None else standard.where(valid, 0)

    def inputs(self, images: Tensor) -> Tensor:
        return images[:, : self.input_count]

    def targets(self, images: Tensor) -> Tensor:
        return images if self.are_the_same else images[:, self._target_places]

    def to_stored(self, targets: Tensor) -> Tensor:
        return targets * self.targets(self.std) + self.targets(self.mean)


def patch_moments(patches: Tensor, valid: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each patch's own mean and standard deviation, [batch, patches, 1]; the latter is never zero."""
    if valid is None:
        mean, variance = patches.mean(dim=-1, keepdim=True), patches.var(dim=-1, keepdim=True)
    else:
        count = valid.sum(dim=-1, keepdim=True)
        mean = patches.sum(dim=-1, keepdim=True) / count.clamp(min=1)
        variance = ((patches - mean) * valid).square().sum(dim=-1, keepdim=True) / (count - 1).clamp(min=1)
    return mean, (variance + 1e-6).sqrt()
