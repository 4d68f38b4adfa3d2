"""The optimizer, and its learning rate as a function of the step."""

import math

import torch
from timm.optim import Lars

from mae.config.schema import Config
from mae.engine.muon import Muon
from mae.task import Task


def build_optimizer(task: Task, config: Config) -> torch.optim.Optimizer:
    optim = config.optim
    groups = task.parameter_groups(optim.weight_decay)
    if optim.name == "muon":
        matrices = {module.weight for module in task.modules() if isinstance(module, torch.nn.Linear)}
        dtype = torch.bfloat16 if config.train.precision == "bf16" else torch.float32
        return Muon(groups, matrices, task.whiteners(optim.whitening) if optim.whitening else {}, optim, dtype)
    if optim.name == "lars":  # as in the paper, matrices alone get a trust ratio
        return Lars(
            [group | {"always_adapt": group["params"][0].ndim > 1} for group in groups], momentum=optim.betas[0]
        )
    return torch.optim.AdamW(groups, betas=optim.betas, fused=True)


def learning_rate(step: int, config: Config) -> float:
    """The rate of the update that follows `step` finished ones: a linear climb, then a fall to zero."""
    steps = config.train.steps or 0
    peak = config.optim.base_lr * config.train.batch_size / 256
    warmup = int(config.optim.warmup * steps)
    if step < warmup:
        return peak * (step + 1) / warmup
    if config.optim.cooldown:
        return peak * min(1, (steps - step) / (config.optim.cooldown * steps))
    return peak * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
