"""Even out a patch's variance, which nearly all lies in its mean and its slopes."""

import torch
from torch import Tensor

# Typical of photographs. They only set the size of updates along each axis, so other imagery is learned all the same.
_PIXEL_CORRELATION, _BAND_CORRELATION = 0.95, 0.9


class PatchWhitening:
    """A symmetric map on [..., patch values]. At strength 1 it would leave such patches uncorrelated."""

    def __init__(self, patch_size: int, bands: int, strength: float, device: torch.device) -> None:
        places = torch.cartesian_prod(*[torch.arange(patch_size, dtype=torch.float64)] * 2)
        between_pixels = _PIXEL_CORRELATION ** torch.cdist(places, places)
        between_bands = torch.full((bands, bands), _BAND_CORRELATION, dtype=torch.float64).fill_diagonal_(1)
        # Kept as two factors: their Kronecker product would grow with the square of the bands.
        self._pixels, self._bands = (_whitener(each, strength).to(device) for each in (between_pixels, between_bands))

    def __call__(self, patches: Tensor) -> Tensor:
        return (self._pixels @ patches.unflatten(-1, (-1, len(self._bands))) @ self._bands).flatten(-2)


def _whitener(correlation: Tensor, strength: float) -> Tensor:
    variances, axes = torch.linalg.eigh(correlation)
    gains = variances ** (-strength / 2)
    gains *= (variances * gains.square()).mean().rsqrt()  # the total variance stays, so the finest detail gains most
    return ((axes * gains) @ axes.T).float()
