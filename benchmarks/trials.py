"""Whole commands, timed from the shards as they are to weights on the disk, and what those weights score.

Each result is kept in the bench's folder, and is not measured twice.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import DEVICE, ON_GPU, Bench, logged
from mae.engine.precision import best_precision
from mae.interop.weights import IMAGENET_MEAN, IMAGENET_STD

_WORKERS = f"data.workers={8 if ON_GPU else 0}"  # on a CPU, each side has one core
_COMMON = [f"train.precision={best_precision(DEVICE)}", "train.compile=false", "wandb.mode=disabled", _WORKERS]
_STATISTICS = [f"data.mean={list(IMAGENET_MEAN)}", f"data.std={list(IMAGENET_STD)}"]  # the target depends on them
_PROBE = """mae probe probe model.pool=mean data.crop_scale=[1,1] data.flip=false data.eval_crop=1 train.batch_size=256
    train.epochs=3 optim.base_lr=1 probe.rates=[10] run.eval_every=0"""
_FINETUNE = """mae finetune finetune data.fraction=0.1 data.crop_scale=[0.6,1] data.eval_crop=1 train.batch_size=64
    train.epochs=4 optim.base_lr=8e-3 finetune.mixup=0 finetune.cutmix=0 finetune.rand_augment=null"""


class Side(NamedTuple):
    name: str
    command: str
    steps: int
    title: str = "mae, cifar100-fast"

    @property
    def label(self) -> str:
        return f"{self.title}, {self.steps:,} steps"


class Outcome(NamedTuple):
    folder: Path
    seconds: float
    loss: float


def pretrained(bench: Bench, side: Side, seed: int) -> Outcome:
    folder = bench.scratch / f"{side.name}-{side.steps}-{seed}"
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


def linear_top1(bench: Bench, weights: Path) -> float:
    """scikit-learn's, on the first two shards."""
    score = weights / "linear-top1"
    if not score.exists():
        train = "::".join(map(str, sorted(bench.labelled.glob("train-*"))[:2]))
        score.write_text(_python("benchmarks.probe_check", weights, train, f"{bench.labelled}/test-*").split()[-1])
    return float(score.read_text())


def probed(bench: Bench, weights: Path, metric: str) -> float:
    """`mae probe`'s, on every label."""
    return logged(_classified(bench, weights, _PROBE, "probed"), metric)[-1]


def finetuned_top1(bench: Bench, weights: Path) -> float:
    return logged(_classified(bench, weights, _FINETUNE, "finetuned"), "val/top1")[-1]


def _classified(bench: Bench, weights: Path, command: str, suffix: str) -> Path:
    folder = weights.with_name(f"{weights.name}-{suffix}")
    if not (folder / "FINISHED").exists():
        data = f"data.train={bench.labelled}/train-*", f"data.val={bench.labelled}/test-*"
        _python(*command.split(), *_COMMON, *data, f"model.init={weights}", f"run.dir={folder}")
    return folder


def _python(*arguments: object, **variables: str) -> str:
    threads = {} if ON_GPU else {"OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.check_output(command, env=os.environ | threads | variables, text=True)
