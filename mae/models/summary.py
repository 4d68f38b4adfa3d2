"""A second target, for the whole image: its coarse levels and edge directions, read off its one feature vector.

Hidden pixels are mostly predicted from their neighbours, so they do little to make an encoder describe the whole. The
edges are histograms of gradients, as MaskFeat's (arXiv 2112.09133) are for single patches.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mae.models.losses import band_losses
from mae.models.pixels import patch_moments

_CELLS, _CELL_SIDE = 4, 8  # along each side of the image, once it is shrunk
_DIRECTIONS = 8
_LEAST_COVERAGE = 0.25  # of valid values behind each pixel of a cell, for the cell to count


class SummaryHead(nn.Linear):
    def __init__(self, width: int, bands: int) -> None:
        super().__init__(width, (bands + _DIRECTIONS) * _CELLS**2)
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def losses(self, features: Tensor, images: Tensor, valid: Tensor | None) -> Tensor:
        """[batch, width] and standardised images, zero at their nodata → [batch]."""
        target, counts = summarise(images, valid)
        return band_losses(self(features)[:, None], target, counts, 1, "squared")[:, 0]


def summarise(images: Tensor, valid: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """[batch, 1, values]: each band's level in each cell, then each direction's strength. And which of them count."""
    small, counts, edge_counts = _shrunk(images), None, None
    grey = small.mean(dim=1, keepdim=True)
    if valid is not None:  # means of the valid values alone, so that the rim of a gap is no edge
        coverage = _shrunk(valid.float())
        grey = grey / coverage.mean(dim=1, keepdim=True).clamp(min=1e-6)
        small, is_gap = small / coverage.clamp(min=1e-6), coverage < _LEAST_COVERAGE
        edge_counts = (_by_cell(is_gap.all(dim=1, keepdim=True).float()) == 0).repeat(1, 1, _DIRECTIONS)
        counts = torch.cat([_by_cell(is_gap.float()) == 0, edge_counts], dim=2)
    levels, edges = _by_cell(small), _by_cell(_edges(grey))
    edges = edges if edge_counts is None else edges * edge_counts
    mean, std = patch_moments(edges, edge_counts)  # so that contrast and resolution do not set the loss's scale
    return torch.cat([levels, (edges - mean) / std], dim=2), counts


def _edges(grey: Tensor) -> Tensor:
    """[batch, 1, side + 1, side + 1] → [batch, directions, side, side]. The root keeps strong edges from ruling."""
    first, second = grey[..., 1:, 1:] - grey[..., :-1, :-1], grey[..., 1:, :-1] - grey[..., :-1, 1:]  # the diagonals
    strength = (first.square() + second.square() + 1e-4).sqrt()
    angles = torch.arange(_DIRECTIONS, device=grey.device)[:, None, None] * (2 * torch.pi / _DIRECTIONS)
    agreement = (first * angles.cos() + second * angles.sin()) / strength
    return agreement.relu().square().square() * strength.sqrt()


def _shrunk(images: Tensor) -> Tensor:
    return F.interpolate(images, _CELLS * _CELL_SIDE + 1, mode="bilinear", antialias=True)


def _by_cell(maps: Tensor) -> Tensor:
    """Cells of the shrunk image overlap by the pixel that their differences share."""
    return F.avg_pool2d(maps, maps.shape[2] - (_CELLS - 1) * _CELL_SIDE, _CELL_SIDE).flatten(1)[:, None]
