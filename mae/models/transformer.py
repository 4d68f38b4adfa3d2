"""What encoder and decoders share: a stack of timm's ViT blocks, and the paper's initialisation."""

from collections.abc import Iterator
from functools import partial

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mae.config.schema import Config


class _Block(Block):
    def forward(self, tokens: Tensor, first: int = 0) -> Tensor:
        """timm's block, except that tokens before `first` leave once they have been attended to."""
        tokens = (tokens + self.drop_path1(self.attn(self.norm1(tokens))))[:, first:]
        return tokens + self.drop_path2(self.mlp(self.norm2(tokens)))


class Blocks(nn.ModuleList):
    def __init__(self, width: int, depth: int, heads: int, config: Config, drop_path: float = 0.0) -> None:
        dropout, norm = config.model.dropout, partial(nn.LayerNorm, eps=config.model.norm_eps)
        super().__init__(
            _Block(width, heads, qkv_bias=True, norm_layer=norm, proj_drop=dropout, drop_path=drop_path * share)
            for share in (number / max(1, depth - 1) for number in range(depth))
        )
        self.width, self.recomputes = width, config.train.activation_checkpointing

    def forward(self, tokens: Tensor, first: int = 0) -> Tensor:
        """[batch, tokens, width] → the tokens from `first` on."""
        for depth, block in enumerate(self, 1):
            tokens = run_block(block, self.recomputes, tokens, first if depth == len(self) else 0)
        return tokens

    def each_output(self, tokens: Tensor) -> Iterator[Tensor]:
        for block in self:
            tokens = run_block(block, self.recomputes, tokens)
            yield tokens

    def flops(self, tokens: int, first: int = 0) -> int:
        """Forward operations for one sequence: the linear layers, then attention's two products."""
        return len(self) * (24 * tokens * self.width**2 + 4 * tokens**2 * self.width) - 16 * first * self.width**2


def run_block(block: nn.Module, recomputes: bool, *inputs: Tensor | int | None) -> Tensor:
    if not (recomputes and block.training):
        return block(*inputs)
    # ZeRO-3 releases a block's weights in between, which the check of shapes takes for a change.
    return checkpoint(block, *inputs, use_reentrant=False, determinism_check="none")


def learned_token(width: int) -> nn.Parameter:
    return nn.Parameter(0.02 * torch.randn(1, 1, width))


def init_linear(module: nn.Module) -> None:
    if isinstance(module, nn.Linear):
        nn.init.xavier_uniform_(module.weight)
        nn.init.zeros_(module.bias)
