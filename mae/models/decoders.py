"""From the encoder's tokens to pixels."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mae.config.schema import DecoderConfig
from mae.models.masking import Mask
from mae.models.position import sincos_table
from mae.models.transformer import Blocks, init_linear, layer_norm, learned_token


class SelfAttentionDecoder(nn.Module):
    """The paper's decoder. Attention is blind to order, so tokens get their positions and are never unshuffled."""

    pos_embed: Tensor

    def __init__(self, config: DecoderConfig, grid: tuple[int, int], latent_width: int, patch_values: int) -> None:
        super().__init__()
        self.embed = nn.Linear(latent_width, config.width)
        self.register_buffer("pos_embed", sincos_table(grid, config.width))
        self.mask_token = learned_token(config.width)
        self.blocks = Blocks(config.width, config.depth, config.heads)
        self.norm = layer_norm(config.width)
        self.head = nn.Linear(config.width, patch_values)
        self.apply(init_linear)

    def forward(self, latent: Tensor, mask: Mask, *, with_visible: bool = False) -> Tensor:
        """Predict the hidden patches, [batch, hidden, values]; `with_visible` puts the visible ones before them."""
        known = self.embed(latent) + F.pad(self.pos_embed[mask.visible], (0, 0, 1, 0))  # the class token has no place
        unknown = self.mask_token + self.pos_embed[mask.hidden]
        tokens = torch.cat([known, unknown], dim=1)  # [batch, 1 + visible + hidden, width]
        return self.head(self.norm(self.blocks(tokens, first=1 if with_visible else known.shape[1])))

    def flops(self, visible: int, hidden: int) -> int:
        projected = (1 + visible) * self.embed.in_features + hidden * self.head.out_features
        return 2 * projected * self.blocks.width + self.blocks.flops(1 + visible + hidden, first=1 + visible)
