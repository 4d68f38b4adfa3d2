"""Time to quality: whole commands, ours and the peer's, from the shards as they are to weights on the disk."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import numpy as np
import webdataset
from matplotlib.figure import Figure
from PIL import Image

from benchmarks.harness import DEVICE, ON_GPU, Bench, logged, table
from mae.config.loader import load_config
from mae.engine.precision import best_precision
from mae.interop.weights import IMAGENET_MEAN, IMAGENET_STD

_WORKERS = f"data.workers={8 if ON_GPU else 0}"  # on a CPU, each side has one core
_COMMON = [f"train.precision={best_precision(DEVICE)}", "train.compile=false", "wandb.mode=disabled", _WORKERS]
_STATISTICS = [f"data.mean={list(IMAGENET_MEAN)}", f"data.std={list(IMAGENET_STD)}"]  # the target depends on them
_PEER = "benchmarks.peer cifar100 objective.norm_pix=true optim.base_lr=8e-3 optim.cooldown=0.6"
_OURS = "mae pretrain cifar100-fast data.holdout=0 run.log_every=10"
_FINETUNE = """mae finetune finetune data.fraction=0.1 data.crop_scale=[0.6,1] data.eval_crop=1 train.batch_size=64
    train.epochs=4 optim.base_lr=8e-3 finetune.mixup=0 finetune.cutmix=0 finetune.rand_augment=null"""


class Side(NamedTuple):
    name: str
    command: str
    steps: int


class Outcome(NamedTuple):
    folder: Path
    seconds: float
    loss: float


_SIDES = Side("peer", _PEER, 7500), Side("short", _OURS, 340), Side("long", _OURS, 600)


def quality(bench: Bench, sides: Sequence[Side] = _SIDES) -> None:
    runs = {side: [_pretrained(bench, side, seed) for seed in range(bench.seeds)] for side in sides}
    seconds = {side: mean(run.seconds for run in runs[side]) for side in sides}
    rows = [
        (
            f"{side.name}, {side.steps:,} steps",
            ", ".join(f"{run.loss:.4f}" for run in runs[side]),
            ", ".join(f"{run.seconds:.0f}" for run in runs[side]),
            seconds[sides[0]] / seconds[side],
        )
        for side in sides
    ]
    table("For each seed", ["", "Held-out loss", "Seconds for the whole command", "Sooner"], rows)
    _plot(runs, bench.scratch / "time-to-quality.png")


def accuracy(bench: Bench, sides: Sequence[Side] = _SIDES) -> None:
    """What the encoders of `quality` are worth."""

    def cell(side: Side, top1: Callable[[Bench, Path], float]) -> str:
        scores = [100 * top1(bench, _pretrained(bench, side, seed).folder) for seed in range(bench.seeds)]
        return f"{mean(scores):.1f} ({', '.join(f'{score:.1f}' for score in scores)})"

    rows = [(side.name, cell(side, _linear_top1), cell(side, _finetuned_top1)) for side in sides]
    table("Top-1 in percent: the mean, and each seed", ["", "Linear", "Fine-tuned"], rows)


def elsewhere(bench: Bench) -> None:
    """The same settings on work that they were not chosen on, for one seed and about a third of the steps."""
    deeper = replace(bench, scratch=bench.scratch / "deeper", overrides=["model.depth=4", *bench.overrides])
    photos = replace(bench, scratch=bench.scratch / "photos", labelled=_tiles_of_photos(bench))
    for name, other in {"An encoder of four blocks": deeper, "Tiles of photographs": photos}.items():
        print(f"\n{name}")
        quality(replace(other, seeds=1), [Side("peer", _PEER, 2500), Side("short", _OURS, 100)])


def _tiles_of_photos(bench: Bench) -> Path:
    """40,000 tiles from four fifths of the photographs, and 5,000 from the others."""
    folder, random = bench.scratch / "tiles", np.random.default_rng(0)
    if not folder.exists():
        folder.mkdir(parents=True)
        photos = [Image.open(path).convert("RGB") for path in sorted(bench.jpegs().iterdir())]
        held_out = len(photos) // 5
        for name, sources in {
            "test-0": photos[:held_out],
            **{f"train-{n}": photos[held_out:] for n in range(8)},
        }.items():
            with webdataset.TarWriter(str(folder / f"{name}.tar"), mtime=0) as tar:
                for number in range(5000):
                    photo = sources[random.integers(len(sources))]
                    side = int(random.uniform(0.3, 0.9) * min(photo.size))
                    left, top = (int(random.integers(length - side)) for length in photo.size)
                    tile = photo.resize((64, 64), Image.Resampling.BICUBIC, (left, top, left + side, top + side))
                    tar.write({"__key__": str(number), "jpg": tile})
    return folder


def _pretrained(bench: Bench, side: Side, seed: int) -> Outcome:
    folder = bench.scratch / f"{side.name}-{seed}"
    seconds, scores = folder / "seconds", folder / "scores.json"
    if not seconds.exists():
        shutil.rmtree(folder, ignore_errors=True)
        settings = [*_COMMON, *_STATISTICS, f"train.seed={seed}", f"run.dir={folder}", "run.eval_every=0"]
        # With empty caches, so that unpacking and indexing count.
        settings += [f"data.train={bench.labelled}/train-*", f"data.cache_dir={folder}/cache", *bench.overrides]
        start = time.perf_counter()
        _python(*side.command.split(), f"train.steps={side.steps}", *settings, MAE_CACHE=f"{folder}/cache")
        seconds.write_text(str(time.perf_counter() - start))
        shutil.rmtree(folder / "cache", ignore_errors=True)
    if not scores.exists():
        scores.write_text(_python("mae", "evaluate", folder, f"{bench.labelled}/test-*", "data.eval_crop=1", "--json"))
    return Outcome(folder, float(seconds.read_text()), json.loads(scores.read_text())["val/loss"])


def _linear_top1(bench: Bench, weights: Path) -> float:
    """scikit-learn's, on the first two shards."""
    score = weights / "linear-top1"
    if not score.exists():
        train = "::".join(map(str, sorted(bench.labelled.glob("train-*"))[:2]))
        score.write_text(_python("benchmarks.probe_check", weights, train, f"{bench.labelled}/test-*").split()[-1])
    return float(score.read_text())


def _finetuned_top1(bench: Bench, weights: Path) -> float:
    folder = weights.with_name(f"{weights.name}-finetuned")
    if not (folder / "FINISHED").exists():
        data = f"data.train={bench.labelled}/train-*", f"data.val={bench.labelled}/test-*"
        _python(*_FINETUNE.split(), *_COMMON, *data, f"model.init={weights}", f"run.dir={folder}")
    return logged(folder, "val/top1")[-1]


def _python(*arguments: object, **variables: str) -> str:
    threads = {} if ON_GPU else {"OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.check_output(command, env=os.environ | threads | variables, text=True)


def _plot(runs: dict[Side, list[Outcome]], path: Path) -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for (side, outcomes), colour in zip(runs.items(), ("tab:gray", "tab:orange", "tab:blue"), strict=False):
        for folder, seconds, loss in outcomes:
            # Rows are equally many images apart. All time outside the steps is drawn before the first.
            spans = 1 / np.array(logged(folder, "perf/images_per_s"))
            steps = logged(folder, "step")
            ends = spans.cumsum() * steps[0] * _batch_size(folder)
            axes.plot(ends + seconds - ends[-1], logged(folder, "train/loss"), color=colour, linewidth=0.8, alpha=0.7)
            axes.plot(seconds, loss, "o", color=colour, markeredgecolor="black", zorder=3)
        name = "Hugging Face ViTMAE" if side.name == "peer" else "mae, cifar100-fast"
        axes.plot([], [], color=colour, label=f"{name}, {side.steps:,} steps")
    axes.set(xlabel="Seconds, start-up included", ylabel="Training loss (lines), held-out loss (dots)", xlim=(0, None))
    axes.set_ylim(None, 0.7)
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def _batch_size(folder: Path) -> int:
    saved = folder / "config.yaml"
    return load_config(str(saved) if saved.exists() else "cifar100").train.batch_size
