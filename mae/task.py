"""What the trainer needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor, nn

Metrics = dict[str, Tensor]
Whiteners = dict[Tensor, Callable[[Tensor], Tensor]]


class Scored(Protocol):
    @property
    def metrics(self) -> Metrics:
        """Each [batch], `loss` among them. One named `weight`, from 0 to 1, says how much each sample counts."""


class Task(nn.Module, ABC):
    """A module whose forward takes a batch's inputs by name, and gives something `Scored`."""

    @abstractmethod
    def flops_per_image(self) -> int:
        """Operations in the matrix products of one training step."""

    @abstractmethod
    def whiteners(self, strength: float) -> Whiteners:
        """For each matrix whose inputs are known to be correlated, a symmetric map that makes them less so."""

    def parameter_groups(self, weight_decay: float) -> list[dict[str, Any]]:
        """For the optimizer. A group's `lr_scale`, if it has one, multiplies the learning rate."""
        return decay_groups(self, weight_decay)


def total_loss(metrics: Metrics) -> Tensor:
    """What training lowers. An `extra_loss` is logged apart, so that `loss` compares across recipes."""
    return metrics["loss"] + metrics.get("extra_loss", 0)


def decay_groups(module: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Biases and norms do not decay."""
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return [
        {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": weight_decay},
        {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
