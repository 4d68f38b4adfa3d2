"""Where patches are: tables, [patches, width], of fixed 2-D sines and cosines or learned; and distances."""

import torch
from timm.layers import build_sincos2d_pos_embed, resample_abs_pos_embed_nhwc
from torch import Tensor, nn

from mae.config.schema import Config


def position_table(config: Config, width: int) -> Tensor:
    """As a module's attribute, a parameter or a buffer."""
    if config.model.positions == "learned":
        return nn.Parameter(0.02 * torch.randn(config.patch_count, width))
    table = build_sincos2d_pos_embed(
        list(config.grid), width, config.model.position_temperature, interleave_sin_cos=True
    )
    return nn.Buffer(table.roll(width // 2, dims=1))  # the column's half first, as in the paper's weights


def resampled(table: Tensor, grid: tuple[int, int], new_grid: tuple[int, int]) -> Tensor:
    """The same table, if the grid is the same."""
    return resample_abs_pos_embed_nhwc(table.view(1, *grid, -1), list(new_grid)).flatten(0, 2)


def neighbour_distances(queries: Tensor, keys: Tensor, columns: int, heads: int) -> Tensor:
    """Patch numbers → [batch, heads, queries, keys]: how far each key is from a point one patch away from each query.

    The heads' points lie evenly around the query.
    """
    angles = torch.arange(heads, device=keys.device)[:, None, None] * (2 * torch.pi / heads)
    queries, keys = queries[:, None, :, None], keys[:, None, None]
    down, across = keys // columns - queries // columns, keys % columns - queries % columns
    return torch.hypot(down - angles.sin(), across - angles.cos())
