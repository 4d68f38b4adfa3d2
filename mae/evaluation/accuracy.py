"""Classifiers that need no training loop, on frozen features."""

import re

import torch
import torch.nn.functional as F
from torch import Tensor

Labelled = tuple[Tensor, Tensor]  # features [samples, width], and classes [samples]

_TEMPERATURE = 0.07
_RIDGE = 1e-2
_SIMILARITIES = 2**26  # held at once


@torch.autocast("cpu", enabled=False)
def knn_top1(bank: Labelled, queries: Labelled, neighbours: int) -> float:
    """A vote of the nearest by cosine, each weighted by its nearness."""
    known, unknown = map(F.normalize, _standardized(bank[0], queries[0]))
    guesses = []
    for part in unknown.split(max(1, _SIMILARITIES // len(known))):
        nearness, nearest = (part @ known.T).topk(min(neighbours, len(known)))
        votes = torch.zeros(len(part), int(bank[1].max()) + 1).scatter_add(
            1, bank[1][nearest], (nearness / _TEMPERATURE).exp()
        )
        guesses.append(votes.argmax(dim=1))
    return (torch.cat(guesses) == queries[1]).double().mean().item()


def ridge_top1(train: Labelled, test: Labelled) -> float:
    """A linear probe in closed form: ridge regression onto the classes."""
    known, unknown = (features.double() for features in _standardized(train[0], test[0]))
    targets = F.one_hot(train[1]).double()
    gram = known.T @ known + _RIDGE * len(known) * torch.eye(known.shape[1])
    scores = unknown @ torch.linalg.solve(gram, known.T @ targets) + targets.mean(dim=0)
    return (scores.argmax(dim=1) == test[1]).double().mean().item()


def best_heads(metrics: dict[str, float]) -> dict[str, float]:
    """Add the scores of the best linear probe as `val/top1` and `val/top5`, and the best attentive probe's."""
    best: dict[str, float] = {}
    for kind, prefix in (("linear", "val/"), ("attentive", "val/attentive_")):
        heads = [name.removesuffix("top1") for name in metrics if re.fullmatch(rf"val/{kind}_x.*/top1", name)]
        if head := max(heads, key=lambda head: metrics[f"{head}top1"], default=None):
            best |= {f"{prefix}{score}": metrics[f"{head}{score}"] for score in ("top1", "top5")}
    return best | metrics


def _standardized(known: Tensor, unknown: Tensor) -> tuple[Tensor, Tensor]:
    """By the known features' statistics: a masked autoencoder's features share a large common part."""
    mean, std = known.mean(dim=0), known.std(dim=0, correction=0) + 1e-6
    return (known - mean) / std, (unknown - mean) / std
