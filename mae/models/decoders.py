"""From visible patches to hidden pixels: the three objectives differ only here.

Each decoder drives the encoder, and gives its tokens and a prediction [batch, hidden, values]; `with_visible` puts
predictions for the visible patches first. Attention is blind to order, so tokens are never unshuffled.
"""

import torch
import torch.nn.functional as F
from timm.layers import Mlp
from torch import Tensor, nn

from mae.config.schema import Config
from mae.models.encoder import Encoder
from mae.models.masking import Mask
from mae.models.position import neighbour_distances, position_table
from mae.models.transformer import Blocks, init_linear, learned_token, run_block


class SelfAttentionDecoder(nn.Module):
    """MAE (arXiv 2111.06377): a small ViT over the encoder's tokens and a mask token for each hidden patch."""

    def __init__(self, config: Config, patch_values: int) -> None:
        super().__init__()
        decoder = config.objective.decoder
        self.embed = nn.Linear(config.model.width, decoder.width)
        self.pos_embed = position_table(config, decoder.width)
        self.mask_token = learned_token(decoder.width)
        self.blocks = Blocks(decoder.width, decoder.depth, decoder.heads, config)
        self.norm = nn.LayerNorm(decoder.width, config.model.norm_eps)
        self.head = nn.Linear(decoder.width, patch_values)
        self.apply(init_linear)

    def forward(self, encoder: Encoder, patches: Tensor, mask: Mask, with_visible: bool) -> tuple[Tensor, Tensor]:
        latent = encoder(patches, mask.visible)
        known = self.embed(latent) + F.pad(self.pos_embed[mask.visible], (0, 0, encoder.prefix, 0))
        unknown = self.mask_token + self.pos_embed[mask.hidden]
        tokens = torch.cat([known, unknown], dim=1)  # [batch, prefix + visible + hidden, width]
        tokens = self.blocks(tokens, first=encoder.prefix if with_visible else known.shape[1])
        return latent, self.head(self.norm(tokens))

    def flops(self, encoder: Encoder, visible: int, hidden: int) -> int:
        known = encoder.prefix + visible
        projections = 2 * self.blocks.width * (known * self.embed.in_features + hidden * self.head.out_features)
        return encoder.flops(visible) + projections + self.blocks.flops(known + hidden, first=known)


class CrossAttentionDecoder(nn.Module):
    """CrossMAE (arXiv 2401.14391): mask tokens attend only to the encoder, each block to its own mix of layers."""

    def __init__(self, config: Config, patch_values: int) -> None:
        super().__init__()
        decoder, layers = config.objective.decoder, config.model.depth + 1
        self.pos_embed = position_table(config, decoder.width)
        self.mask_token = learned_token(decoder.width)
        self.mix = nn.Parameter(torch.randn(decoder.depth, layers) / layers**0.5)
        self.blocks = nn.ModuleList(_CrossBlock(config) for _ in range(decoder.depth))
        self.norm = nn.LayerNorm(decoder.width, config.model.norm_eps)
        self.head = nn.Linear(decoder.width, patch_values)
        self.recomputes = config.train.activation_checkpointing
        self.locality, self.heads, self.columns = decoder.locality, decoder.heads, config.grid[1]
        self.apply(init_linear)

    def forward(self, encoder: Encoder, patches: Tensor, mask: Mask, with_visible: bool) -> tuple[Tensor, Tensor]:
        layers = encoder(patches, mask.visible, each_layer=True)
        contexts = torch.tensordot(self.mix, layers, dims=1)  # [blocks, batch, known, encoder width]
        wanted = torch.cat(mask, dim=1) if with_visible else mask.hidden
        tokens, bias = self.mask_token + self.pos_embed[wanted], None
        if self.locality:  # else much of a short run goes on learning where to look
            distances = neighbour_distances(wanted, mask.visible, self.columns, self.heads)
            bias = -self.locality * F.pad(distances, (encoder.prefix, 0), value=1)
        for block, context in zip(self.blocks, contexts.unbind(), strict=True):
            tokens = run_block(block, self.recomputes, tokens, context, bias)
        return layers[-1], self.head(self.norm(tokens))

    def flops(self, encoder: Encoder, visible: int, hidden: int) -> int:
        known, width = encoder.prefix + visible, self.head.in_features
        contexts = 2 * known * encoder.blocks.width * (len(encoder.blocks) + 1 + 2 * width)
        block = contexts + 20 * hidden * width**2 + 4 * hidden * known * width
        return encoder.flops(visible) + len(self.blocks) * block + 2 * hidden * width * self.head.out_features


class _CrossBlock(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, eps, self.heads = config.objective.decoder.width, config.model.norm_eps, config.objective.decoder.heads
        self.norm1, self.norm2 = nn.LayerNorm(width, eps), nn.LayerNorm(width, eps)
        self.context_norm = nn.LayerNorm(config.model.width, eps)
        self.q, self.kv = nn.Linear(width, width), nn.Linear(config.model.width, 2 * width)
        self.proj = nn.Linear(width, width)
        self.mlp = Mlp(width, 4 * width, drop=config.model.dropout)

    def forward(self, tokens: Tensor, context: Tensor, bias: Tensor | None) -> Tensor:
        query = self.q(self.norm1(tokens)).unflatten(2, (self.heads, -1)).transpose(1, 2)
        pairs = self.kv(self.context_norm(context)).unflatten(2, (2, self.heads, -1))
        key, value = pairs.permute(2, 0, 3, 1, 4).unbind()  # each [batch, heads, known, width / heads]
        tokens = tokens + self.proj(F.scaled_dot_product_attention(query, key, value, bias).transpose(1, 2).flatten(2))
        return tokens + self.mlp(self.norm2(tokens))


class LinearDecoder(nn.Module):
    """SimMIM (arXiv 2111.09886): mask tokens pass through the encoder itself, and one layer reads the pixels off."""

    def __init__(self, config: Config, patch_values: int) -> None:
        super().__init__()
        self.mask_token = learned_token(config.model.width)
        self.head = nn.Linear(config.model.width, patch_values)
        self.apply(init_linear)

    def forward(self, encoder: Encoder, patches: Tensor, mask: Mask, with_visible: bool) -> tuple[Tensor, Tensor]:
        latent = encoder(patches, mask.visible, blanks=(self.mask_token, mask.hidden))
        return latent, self.head(latent[:, encoder.prefix + (0 if with_visible else patches.shape[1]) :])

    def flops(self, encoder: Encoder, visible: int, hidden: int) -> int:
        return encoder.flops(visible, hidden) + 2 * hidden * self.head.in_features * self.head.out_features
