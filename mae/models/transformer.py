"""What encoder and decoder share: a stack of timm's ViT blocks, and the paper's initialisation."""

from collections.abc import Callable
from functools import partial

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

layer_norm = partial(nn.LayerNorm, eps=1e-6)


class _Block(Block):
    def forward(self, tokens: Tensor, first: int = 0) -> Tensor:
        """timm's block, except that tokens before `first` leave once they have been attended to."""
        tokens = (tokens + self.drop_path1(self.attn(self.norm1(tokens))))[:, first:]
        return tokens + self.drop_path2(self.mlp(self.norm2(tokens)))


class Blocks(nn.ModuleList):
    def __init__(self, width: int, depth: int, heads: int) -> None:
        super().__init__(_Block(width, heads, qkv_bias=True, norm_layer=layer_norm) for _ in range(depth))
        self.width = width
        self.recomputes = False

    def forward(self, tokens: Tensor, first: int = 0) -> Tensor:
        """[batch, tokens, width] → the tokens from `first` on."""
        for depth, block in enumerate(self, 1):
            run: Callable[..., Tensor] = block
            if self.recomputes and self.training:
                # ZeRO-3 releases a block's weights in between, which the check of shapes takes for a change.
                run = partial(checkpoint, block, use_reentrant=False, determinism_check="none")
            tokens = run(tokens, first if depth == len(self) else 0)
        return tokens

    def flops(self, tokens: int, first: int = 0) -> int:
        """Forward operations for one sequence: the linear layers, then attention's two products."""
        return len(self) * (24 * tokens * self.width**2 + 4 * tokens**2 * self.width) - 16 * first * self.width**2


def learned_token(width: int) -> nn.Parameter:
    return nn.Parameter(0.02 * torch.randn(1, 1, width))


def init_linear(module: nn.Module) -> None:
    if isinstance(module, nn.Linear):
        nn.init.xavier_uniform_(module.weight)
        nn.init.zeros_(module.bias)
