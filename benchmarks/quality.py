"""Time to quality: whole commands, ours and the peer's, from the shards as they are to weights on the disk."""

import json
import os
import shutil
import subprocess
import sys
import time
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
_SIDES = {
    "peer": ["benchmarks.peer", "cifar100", "objective.norm_pix=true", "train.steps=7500", "optim.base_lr=8e-3"],
    "mae": ["mae", "pretrain", "cifar100-fast", "train.steps=600", "data.holdout=0", "run.log_every=10"],
}
_DOWNSTREAM = {
    "probe": "data.fraction=0.25 data.crop_scale=[1,1] data.flip=false train.batch_size=128 train.epochs=3"
    " optim.base_lr=1 model.pool=mean",
    "finetune": "data.fraction=0.1 data.crop_scale=[0.6,1] train.batch_size=64 train.epochs=6 optim.base_lr=8e-3"
    " finetune.mixup=0 finetune.cutmix=0 finetune.rand_augment=null",
}


class Outcome(NamedTuple):
    folder: Path
    seconds: float
    loss: float


def quality(bench: Bench) -> None:
    runs = {side: [_pretrained(bench, side, seed) for seed in range(bench.seeds)] for side in _SIDES}
    columns = [[getattr(run, name) for run in runs[side]] for name in ("loss", "seconds") for side in _SIDES]
    rows = [*zip(range(bench.seeds), *columns, strict=True), ("Mean", *map(mean, columns))]
    table(
        "Held-out loss, and the time of the whole command",
        ["Seed", "Peer, loss", "mae, loss", "Peer, s", "mae, s", "Sooner"],
        [(seed, f"{peer:.4f}", f"{ours:.4f}", slow, fast, slow / fast) for seed, peer, ours, slow, fast in rows],
    )
    _plot(runs, bench.scratch / "time-to-quality.png")


def accuracy(bench: Bench) -> None:
    """What the encoders of `quality` are worth."""
    rows = [
        (seed, *(_top1(bench, task, _pretrained(bench, side, seed).folder) for task in _DOWNSTREAM for side in _SIDES))
        for seed in range(bench.seeds)
    ]
    header = ["Seed", *(f"{side}, {task}" for task in _DOWNSTREAM for side in _SIDES)]
    table("Top-1, percent", header, [*rows, ("Mean", *map(mean, list(zip(*rows, strict=True))[1:]))])


def elsewhere(bench: Bench) -> None:
    """The same settings, for one seed, on work that they were not chosen on."""
    deeper = replace(bench, scratch=bench.scratch / "deeper", overrides=["model.depth=4", *bench.overrides])
    photos = replace(bench, scratch=bench.scratch / "photos", labelled=_tiles_of_photos(bench))
    for name, other in {"An encoder of four blocks": deeper, "Tiles of photographs": photos}.items():
        print(f"\n{name}")
        quality(replace(other, seeds=1))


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


def _pretrained(bench: Bench, side: str, seed: int) -> Outcome:
    folder = bench.scratch / f"{side}-{seed}"
    seconds, scores = folder / "seconds", folder / "scores.json"
    if not seconds.exists():
        shutil.rmtree(folder, ignore_errors=True)
        settings = [*_COMMON, *_STATISTICS, f"train.seed={seed}", f"run.dir={folder}", "run.eval_every=0"]
        # With empty caches, so that unpacking and indexing count.
        settings += [f"data.train={bench.labelled}/train-*", f"data.cache_dir={folder}/cache", *bench.overrides]
        start = time.perf_counter()
        _python(*_SIDES[side], *settings, MAE_CACHE=f"{folder}/cache")
        seconds.write_text(str(time.perf_counter() - start))
        shutil.rmtree(folder / "cache", ignore_errors=True)
    if not scores.exists():
        scores.write_text(_python("mae", "evaluate", folder, f"{bench.labelled}/test-*", "data.eval_crop=1", "--json"))
    return Outcome(folder, float(seconds.read_text()), json.loads(scores.read_text())["val/loss"])


def _top1(bench: Bench, task: str, weights: Path) -> float:
    folder = weights.with_name(f"{weights.name}-{task}")
    data = [f"data.train={bench.labelled}/train-*", f"data.val={bench.labelled}/test-*", "data.eval_crop=1"]
    settings = [*_COMMON, *_STATISTICS, *data, *_DOWNSTREAM[task].split(), "run.eval_every=0", "probe.knn_samples=100"]
    _python("mae", task, task, f"model.init={weights}", f"run.dir={folder}", *settings)
    return 100 * logged(folder, "val/top1")[-1]


def _python(*arguments: object, **variables: str) -> str:
    threads = {} if ON_GPU else {"OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.check_output(command, env=os.environ | threads | variables, text=True)


def _plot(runs: dict[str, list[Outcome]], path: Path) -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for (side, outcomes), colour in zip(runs.items(), ("tab:gray", "tab:blue"), strict=True):
        for folder, seconds, loss in outcomes:
            # Rows are equally many images apart. All time outside the steps is drawn before the first.
            spans = 1 / np.array(logged(folder, "perf/images_per_s"))
            steps = logged(folder, "step")
            ends = spans.cumsum() * steps[0] * _batch_size(folder)
            axes.plot(ends + seconds - ends[-1], logged(folder, "train/loss"), color=colour, linewidth=0.8, alpha=0.7)
            axes.plot(seconds, loss, "o", color=colour, markeredgecolor="black", zorder=3)
        axes.plot([], [], color=colour, label={"peer": "Hugging Face ViTMAE", "mae": "mae, cifar100-fast"}[side])
    axes.set(xlabel="Seconds, start-up included", ylabel="Training loss (lines), held-out loss (dots)", xlim=(0, None))
    axes.set_ylim(None, 0.7)
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def _batch_size(folder: Path) -> int:
    saved = folder / "config.yaml"
    return load_config(str(saved) if saved.exists() else "cifar100").train.batch_size
