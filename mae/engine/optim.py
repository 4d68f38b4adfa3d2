"""The optimizer, and its learning rate as a function of the step."""

import math

import torch
from torch import Tensor, nn

from mae.config.schema import Config, OptimConfig


def build_optimizer(task: nn.Module, config: OptimConfig) -> torch.optim.Optimizer:
    trained = [parameter for parameter in task.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, betas=config.betas, fused=True)


def learning_rate(step: int, config: Config) -> float:
    """The rate of the update that follows `step` finished ones: a linear climb, then half a cosine."""
    steps = config.train.steps or 0
    peak = config.optim.base_lr * config.train.batch_size / 256
    warmup = int(config.optim.warmup * steps)
    if step < warmup:
        return peak * (step + 1) / warmup
    return peak * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2


class LossScale:
    """fp16's loss scale, on torch's schedule. `GradScaler` cannot serve: under ZeRO it never sees the gradients."""

    _GROWTH_STEPS = 2000

    def __init__(self, device: torch.device) -> None:
        self.state = torch.tensor([2.0**16, 0.0], device=device)
        self.value, self._steady_steps = self.state

    def update(self, is_finite: Tensor) -> None:
        self._steady_steps.add_(1).mul_(is_finite)
        grows = self._steady_steps == self._GROWTH_STEPS
        self.value.mul_(torch.where(is_finite, 1.0 + grows, 0.5)).clamp_(min=1)
        self._steady_steps.mul_(~grows)
