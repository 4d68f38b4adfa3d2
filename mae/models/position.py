"""Fixed 2-D sine-cosine positions."""

from timm.layers import build_sincos2d_pos_embed
from torch import Tensor


def sincos_table(grid: tuple[int, int], width: int) -> Tensor:
    """[patches, width]. The column's half comes before the row's, as in the paper's weights."""
    return build_sincos2d_pos_embed(list(grid), width, interleave_sin_cos=True).roll(width // 2, dims=1)
