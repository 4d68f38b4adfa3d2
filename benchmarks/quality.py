"""Time to quality, beside the peer: the loss, the accuracy, what each change gains, and whether it carries over."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean

from benchmarks.harness import Bench, table
from benchmarks.plotting import plot
from benchmarks.tiles import tiles_of_photos
from benchmarks.trials import Side, finetuned_top1, linear_top1, pretrained, probed

_VITMAE = "benchmarks.peer cifar100 objective.norm_pix=true optim.cooldown=0.6"
_PEERS = {
    rate: Side(f"peer-at-{rate}", f"{_VITMAE} optim.base_lr={rate * 256 / 32}", 7500, "ViTMAE")
    for rate in (2.5e-4, 5e-4, 1e-3)
}
_PEER = _PEERS[5e-4]  # the best of `rates`
_SHORT = Side("short", "mae pretrain cifar100-fast data.holdout=0 run.log_every=10", 200)
_SIDES = _PEER, _SHORT, _SHORT._replace(steps=400)
_ACCURACIES: dict[str, Callable[[Bench, Path], float]] = {
    "Linear, 10,000 labels": linear_top1,
    "Linear": partial(probed, metric="val/top1"),
    "Attentive": partial(probed, metric="val/attentive_top1"),
    "k-NN": partial(probed, metric="val/knn_top1"),
    "Fine-tuned": finetuned_top1,
}
_UNDONE = {
    "muon-or-whitening": "optim.name=adamw optim.whitening=0 optim.base_lr=6e-3",
    "whitening": "optim.whitening=0",
    "summary": "objective.summary=0",
    "locality": "objective.decoder.locality=0",
    "crossmae-or-locality": "objective.name=mae objective.decoder.locality=0",
    "partial-prediction": "objective.predict_ratio=null",
    "zero-head": "objective.decoder.zero_head=false",
    "temperature": "model.position_temperature=10000",
    "decay": "optim.weight_decay=0.05",
    "cooldown": "optim.cooldown=null",
}


def quality(bench: Bench) -> None:
    runs = {side: [pretrained(bench, side, seed) for seed in range(bench.seeds)] for side in _SIDES}
    seconds = {side: mean(run.seconds for run in runs[side]) for side in _SIDES}
    rows = [
        (
            side.label,
            ", ".join(f"{run.loss:.4f}" for run in runs[side]),
            ", ".join(f"{run.seconds:.0f}" for run in runs[side]),
            seconds[_PEER] / seconds[side],
        )
        for side in _SIDES
    ]
    table("For each seed", ["", "Held-out loss", "Seconds for the whole command", "Sooner"], rows)
    plot(runs, bench.scratch / "time-to-quality.png")


def accuracy(bench: Bench) -> None:
    """What the encoders of `quality` are worth."""

    def cell(side: Side, top1: Callable[[Bench, Path], float]) -> str:
        scores = [100 * top1(bench, pretrained(bench, side, seed).folder) for seed in range(bench.seeds)]
        return f"{mean(scores):.1f} ({', '.join(f'{score:.1f}' for score in scores)})"

    rows = [(side.label, *(cell(side, top1) for top1 in _ACCURACIES.values())) for side in _SIDES]
    table("Top-1 in percent: the mean, and each seed", ["", *_ACCURACIES], rows)


def rates(bench: Bench) -> None:
    _one_seed_each("The peer at each learning rate", bench, list(_PEERS.values()))


def gains(bench: Bench) -> None:
    """The short run with each change undone, and with it any that depends on it."""
    sides = [Side(f"no-{name}", f"{_SHORT.command} {undoing}", _SHORT.steps) for name, undoing in _UNDONE.items()]
    _one_seed_each("Each change undone", bench, [_SHORT, *sides])


def elsewhere(bench: Bench) -> None:
    """The same settings on work that they were not chosen on."""
    deeper = replace(bench, scratch=bench.scratch / "deeper", overrides=["model.depth=4", *bench.overrides])
    photos = replace(bench, scratch=bench.scratch / "photos", labelled=tiles_of_photos(bench))
    # A shorter run of the peer does best at a higher rate.
    sides = [side._replace(steps=side.steps // 3) for side in (_PEERS[1e-3], _SHORT)]
    _one_seed_each("An encoder of four blocks", deeper, sides)
    _one_seed_each("Tiles of photographs", photos, sides, has_labels=False)


def _one_seed_each(title: str, bench: Bench, sides: list[Side], *, has_labels: bool = True) -> None:
    rows = []
    for side in sides:
        folder, seconds, loss = pretrained(bench, side, seed=0)
        rows.append((side.name, f"{loss:.4f}", seconds, 100 * linear_top1(bench, folder) if has_labels else ""))
    table(title, ["", "Held-out loss", "Seconds", "Linear top-1"], rows)
