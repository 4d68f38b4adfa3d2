"""A mask for each image, made on the device from that image's seed."""

from typing import NamedTuple

import torch
from torch import Tensor

_LOW_BITS = 0xFFFFFFFF


class Mask(NamedTuple):
    visible: Tensor  # [batch, visible] patch numbers
    hidden: Tensor  # [batch, hidden]

    def is_hidden(self) -> Tensor:
        """[batch, patches], in raster order."""
        return torch.cat(self, dim=1).argsort(dim=1) >= self.visible.shape[1]


def random_mask(noise: Tensor, visible_count: int) -> Mask:
    """Keep each image's lowest-noise patches: one argsort for the whole batch."""
    order = noise.argsort(dim=1)  # [batch, patches]
    return Mask(visible=order[:, :visible_count], hidden=order[:, visible_count:])


def mask_noise(seeds: Tensor, patch_count: int) -> Tensor:
    """[batch] → [batch, patches]. Integer arithmetic, so every device draws the same mask from a seed."""
    patch = torch.arange(patch_count, device=seeds.device)
    low, high = seeds[:, None] & _LOW_BITS, (seeds[:, None] >> 32) & _LOW_BITS
    return _scramble(_scramble(_scramble(patch) ^ low) ^ high)


def block_noise(seeds: Tensor, grid: tuple[int, int], side: int) -> Tensor:
    """Noise that keeps each square block of `side` × `side` patches together in the order."""
    rows, columns = grid
    noise = mask_noise(seeds, rows * columns // side**2)
    if side == 1:
        return noise
    patch = torch.arange(rows * columns, device=seeds.device)
    return noise[:, patch // columns // side * (columns // side) + patch % columns // side] * len(patch) + patch


def _scramble(values: Tensor) -> Tensor:
    """A bijection on 32 bits, so an image's noise has no ties. Products stay below 2^63."""
    for _ in range(2):
        values = ((values ^ (values >> 16)) * 0x45D9F3B) & _LOW_BITS
    return values ^ (values >> 16)
