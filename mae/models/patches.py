"""Images as sequences of patches, in raster order."""

from torch import Tensor


def patchify(images: Tensor, patch_size: int) -> Tensor:
    """[batch, bands, height, width] → [batch, patches, patch_size² × bands], bands varying fastest."""
    tiles = images.unflatten(3, (-1, patch_size)).unflatten(2, (-1, patch_size))  # [batch, bands, rows, y, columns, x]
    return tiles.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)


def unpatchify(patches: Tensor, patch_size: int, grid: tuple[int, int]) -> Tensor:
    """The inverse of `patchify`."""
    tiles = patches.unflatten(2, (patch_size, patch_size, -1)).unflatten(1, grid)  # [batch, rows, columns, y, x, bands]
    return tiles.permute(0, 5, 1, 3, 2, 4).flatten(4).flatten(2, 3)


def take(tokens: Tensor, indices: Tensor) -> Tensor:
    """[batch, tokens, width] at [batch, count] → [batch, count, width]."""
    return tokens.gather(1, indices.unsqueeze(-1).expand(-1, -1, tokens.shape[-1]))
