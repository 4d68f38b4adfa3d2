"""Position tables, [patches, width]: fixed 2-D sine-cosine ones, or learned."""

import torch
from timm.layers import build_sincos2d_pos_embed, resample_abs_pos_embed_nhwc
from torch import Tensor, nn

from mae.config.schema import Config


def position_table(config: Config, width: int) -> Tensor:
    """As a module's attribute, a parameter or a buffer."""
    if config.model.positions == "learned":
        return nn.Parameter(0.02 * torch.randn(config.patch_count, width))
    # The column's half comes before the row's, as in the paper's weights.
    return nn.Buffer(
        build_sincos2d_pos_embed(list(config.grid), width, interleave_sin_cos=True).roll(width // 2, dims=1)
    )


def resampled(table: Tensor, grid: tuple[int, int], new_grid: tuple[int, int]) -> Tensor:
    """The same table, if the grid is the same."""
    return resample_abs_pos_embed_nhwc(table.view(1, *grid, -1), list(new_grid)).flatten(0, 2)
