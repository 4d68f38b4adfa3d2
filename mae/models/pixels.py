"""Between stored pixel values and the model's."""

import torch
from torch import Tensor, nn

from mae.config.schema import DataConfig


class Normalize(nn.Module):
    """Standardises each band on the device, so that images can travel there as integers."""

    mean: Tensor
    std: Tensor

    def __init__(self, config: DataConfig) -> None:
        super().__init__()
        unit = 255 if config.dtype == "uint8" else 1
        self.register_buffer("mean", unit * torch.tensor(config.mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", unit * torch.tensor(config.std).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images.float() - self.mean) / self.std

    def undo(self, images: Tensor) -> Tensor:
        return images * self.std + self.mean


def patch_moments(patches: Tensor) -> tuple[Tensor, Tensor]:
    """Each patch's own mean and standard deviation, [batch, patches, 1]; the latter is never zero."""
    return patches.mean(dim=-1, keepdim=True), (patches.var(dim=-1, keepdim=True) + 1e-6).sqrt()
