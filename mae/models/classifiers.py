"""An encoder with heads that classify: frozen under probes, or fine-tuned whole."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from timm.optim import param_groups_layer_decay
from torch import Tensor, nn

from mae.config.schema import Config
from mae.models.backbone import Backbone
from mae.task import Metrics, decay_groups

_WHITENING_FLOOR = 1e-3  # of variance, below which a direction is not magnified further


class Classified(NamedTuple):
    logits: Tensor  # [batch, classes], or for probes [heads, batch, classes]
    metrics: Metrics


class Classifier(Backbone):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.layer_decay, self.smoothing = config.finetune.layer_decay, config.finetune.smoothing
        self.head = _linear_head(config, std=2e-5)

    def forward(self, images: Tensor, labels: Tensor, valid: Tensor | None = None, **_: Tensor) -> Classified:
        """`labels` are class numbers, or in training their mixtures, [batch, classes]."""
        logits = self.head(self.features(images, valid)).float()
        loss = F.cross_entropy(logits, labels, reduction="none", label_smoothing=self.smoothing * self.training)
        return Classified(logits, {"loss": loss} if self.training else {"loss": loss} | _accuracies(logits, labels))

    def parameter_groups(self, weight_decay: float) -> list[dict[str, Any]]:
        undecayed = ("encoder.pos_embed", "encoder.cls_token")
        return param_groups_layer_decay(self, weight_decay, undecayed, layer_decay=self.layer_decay)

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        """How timm's layer decay finds each parameter's depth. What matches nothing is last, with the head."""
        return {"stem": r"^encoder\.(?:cls_token|pos_embed|patch_embed)", "blocks": r"^encoder\.blocks\.(\d+)"}

    def flops_per_image(self) -> int:
        return 3 * self.encoder.flops(self.patch_count)


class Probes(Backbone):
    """Linear and attentive heads, one of each for every learning rate, on one pass of a frozen encoder."""

    whitening: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.encoder.requires_grad_(False).eval()
        self.rates = config.probe.rates
        self.register_buffer("whitening", torch.eye(config.model.width))
        self.standardize = nn.BatchNorm1d(config.model.width, affine=False, eps=1e-6)
        self.linear = nn.ModuleList(_linear_head(config, std=0.01) for _ in self.rates)
        self.attentive = nn.ModuleList(_AttentiveHead(config) for _ in self.rates)

    def whiten(self, features: Tensor) -> None:
        """Decorrelate the linear heads' input, given a sample of it. They stay linear, and need far fewer steps."""
        std = features.double().std(dim=0, correction=0) + 1e-6
        values, vectors = torch.linalg.eigh(torch.cov((features / std).T, correction=0))
        self.whitening.copy_((vectors * (values.clamp(min=0) + _WHITENING_FLOOR).rsqrt()) @ vectors.T / std[:, None])

    def train(self, mode: bool = True) -> "Probes":
        super().train(mode)
        self.encoder.eval()
        return self

    def forward(self, images: Tensor, labels: Tensor, valid: Tensor | None = None, **_: Tensor) -> Classified:
        tokens = self.tokens(images, valid)
        with torch.autocast(tokens.device.type, enabled=False):  # it magnifies small differences, and so rounding
            features = self.standardize(self.encoder.pooled(tokens.float(), self.pool) @ self.whitening)
        logits = {f"linear_x{rate:g}": head(features) for rate, head in zip(self.rates, self.linear, strict=True)}
        logits |= {f"attentive_x{rate:g}": head(tokens) for rate, head in zip(self.rates, self.attentive, strict=True)}
        stacked = torch.stack(list(logits.values())).float()
        losses = F.cross_entropy(stacked.permute(1, 2, 0), labels[:, None].expand(-1, len(logits)), reduction="none")
        metrics = {"loss": losses.mean(dim=1)}
        if not self.training:
            for head, scores in logits.items():
                metrics |= {f"{head}/{name}": value for name, value in _accuracies(scores, labels).items()}
        return Classified(stacked, metrics)

    def parameter_groups(self, weight_decay: float) -> list[dict[str, Any]]:
        return [
            group | {"lr_scale": rate}
            for rate, *heads in zip(self.rates, self.linear, self.attentive, strict=True)
            for group in decay_groups(nn.ModuleList(heads), weight_decay)
        ]


class _AttentiveHead(nn.Module):
    """Cross-attention from one learned query. The keys' projection folds into the query, and the values' commutes with
    pooling, so no token is ever projected."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        width, self.heads = config.model.width, config.model.heads
        self.score = nn.Linear(width, self.heads, bias=False)
        self.value = nn.Parameter(torch.randn(self.heads, width, width // self.heads) / width**0.5)
        self.standardize = nn.BatchNorm1d(width, affine=False, eps=1e-6)
        self.head = _linear_head(config, std=0.01)

    def forward(self, tokens: Tensor) -> Tensor:
        pooled = self.score(tokens).softmax(dim=1).transpose(1, 2) @ tokens  # [batch, heads, width]
        return self.head(self.standardize(torch.einsum("bhw,hwv->bhv", pooled, self.value).flatten(1)))


def _linear_head(config: Config, std: float) -> nn.Linear:
    head = nn.Linear(config.model.width, len(config.data.classes or ()))
    nn.init.normal_(head.weight, std=std)
    nn.init.zeros_(head.bias)
    return head


def _accuracies(logits: Tensor, labels: Tensor) -> Metrics:
    is_right = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
    return {"top1": is_right[:, 0].float(), "top5": is_right.any(dim=1).float()}
