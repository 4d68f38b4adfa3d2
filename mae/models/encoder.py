"""The vision transformer that pretraining is for."""

import torch
from torch import Tensor, nn

from mae.config.schema import Config, Pool
from mae.models.position import position_table
from mae.models.transformer import Blocks, init_linear, learned_token


class Encoder(nn.Module):
    """A ViT over any subset of an image's patches."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        model = config.model
        # A linear layer where ViTs have a convolution, so that hidden patches are never embedded.
        self.patch_embed = nn.Linear(model.patch_size**2 * len(config.data.bands or ()), model.width)
        self.pos_embed = position_table(config, model.width)
        self.cls_token = learned_token(model.width) if model.class_token else None
        self.prefix = int(model.class_token)
        self.blocks = Blocks(model.width, model.depth, model.heads, config, model.drop_path)
        self.norm = nn.LayerNorm(model.width, model.norm_eps)
        self.apply(init_linear)

    def forward(
        self,
        patches: Tensor,
        positions: Tensor | None = None,
        *,
        blanks: tuple[Tensor, Tensor] | None = None,
        each_layer: bool = False,
    ) -> Tensor:
        """Patches [batch, count, values] at positions [batch, count], by default all → [batch, prefix + count, width].

        `blanks` is a token, and further positions at which it stands in. With `each_layer`, the tokens before the first
        block and after each are stacked, [depth + 1, batch, …], with the usual result last.
        """
        parts = [self.patch_embed(patches) + (self.pos_embed if positions is None else self.pos_embed[positions])]
        if self.cls_token is not None:
            parts.insert(0, self.cls_token.expand(len(patches), -1, -1))
        if blanks is not None:
            parts.append(blanks[0] + self.pos_embed[blanks[1]])
        tokens = torch.cat(parts, dim=1)
        if not each_layer:
            return self.norm(self.blocks(tokens))
        *earlier, last = tokens, *self.blocks.each_output(tokens)
        return torch.stack([*earlier, self.norm(last)])

    def pooled(self, tokens: Tensor, pool: Pool) -> Tensor:
        return tokens[:, 0] if pool == "cls" else tokens[:, self.prefix :].mean(dim=1)

    def flops(self, patches: int, blanks: int = 0) -> int:
        embedding = 2 * patches * self.patch_embed.in_features * self.blocks.width
        return embedding + self.blocks.flops(self.prefix + patches + blanks)
