"""What encoder and decoder share: a stack of timm's ViT blocks, and the paper's initialisation."""

from functools import partial

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn

layer_norm = partial(nn.LayerNorm, eps=1e-6)


class Blocks(nn.ModuleList):
    def __init__(self, width: int, depth: int, heads: int) -> None:
        super().__init__(Block(width, heads, qkv_bias=True, norm_layer=layer_norm) for _ in range(depth))
        self.width = width

    def forward(self, tokens: Tensor) -> Tensor:
        for block in self:
            tokens = block(tokens)
        return tokens

    def flops(self, tokens: int) -> int:
        """Forward operations for one sequence: the linear layers, then attention's two products."""
        return len(self) * (24 * tokens * self.width**2 + 4 * tokens**2 * self.width)


def learned_token(width: int) -> nn.Parameter:
    return nn.Parameter(0.02 * torch.randn(1, 1, width))


def init_linear(module: nn.Module) -> None:
    if isinstance(module, nn.Linear):
        nn.init.xavier_uniform_(module.weight)
        nn.init.zeros_(module.bias)
