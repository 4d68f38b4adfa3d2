"""The vision transformer that pretraining is for."""

import torch
from torch import Tensor, nn

from mae.config.schema import ModelConfig
from mae.models.position import sincos_table
from mae.models.transformer import Blocks, init_linear, layer_norm, learned_token


class Encoder(nn.Module):
    """A ViT over any subset of an image's patches."""

    pos_embed: Tensor

    def __init__(self, config: ModelConfig, grid: tuple[int, int], bands: int) -> None:
        super().__init__()
        # A linear layer where ViTs have a convolution, so that hidden patches are never embedded.
        self.patch_embed = nn.Linear(config.patch_size**2 * bands, config.width)
        self.register_buffer("pos_embed", sincos_table(grid, config.width))
        self.cls_token = learned_token(config.width)
        self.blocks = Blocks(config.width, config.depth, config.heads)
        self.norm = layer_norm(config.width)
        self.apply(init_linear)

    def forward(self, patches: Tensor, positions: Tensor) -> Tensor:
        """Patches [batch, count, values] at positions [batch, count] → [batch, 1 + count, width], class token first."""
        tokens = self.patch_embed(patches) + self.pos_embed[positions]
        tokens = torch.cat([self.cls_token.expand(len(tokens), -1, -1), tokens], dim=1)
        return self.norm(self.blocks(tokens))

    def flops(self, patches: int) -> int:
        return 2 * patches * self.patch_embed.in_features * self.blocks.width + self.blocks.flops(1 + patches)
