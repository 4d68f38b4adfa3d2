"""The trainer beside a bare loop on the same model and loader. Small steps, where overhead shows most."""

import shutil

import torch

from benchmarks.harness import DEVICE, ON_GPU, ROUNDS, Bench, Speed, contest, logged, speed_of, table, training_loader
from mae.config.keys import with_settings
from mae.config.schema import Config
from mae.engine.optim import build_optimizer
from mae.engine.precision import autocast
from mae.models.objectives import MaskedAutoencoder
from mae.recipes.session import train

_STEPS = 300 if ON_GPU else 10


def overhead(bench: Bench) -> None:
    config = bench.config("cifar100", f"data.train={bench.photo_shards()}")
    trainer, bare = (speed.images_per_s for speed in contest((_trainer, config), (_bare_loop, config), turns=4))
    table("cifar100's model", ["Trainer, images/s", "Bare loop, images/s", "Ratio"], [(trainer, bare, trainer / bare)])


def _trainer(config: Config) -> Speed:
    folder = str(config.run.dir)
    shutil.rmtree(folder, ignore_errors=True)
    train(with_settings(config, {"train.steps": (1 + ROUNDS) * _STEPS, "run.log_every": _STEPS}))
    return Speed(max(logged(folder, "perf/images_per_s")[1:]), logged(folder, "perf/memory_gb")[-1])


def _bare_loop(config: Config) -> Speed:
    loader, config = training_loader(config)
    model, batches = MaskedAutoencoder(config).to(DEVICE), loader.batches(0, 10**6)
    optimizer = build_optimizer(model, config)
    forward = torch.compile(model) if config.train.compile else model

    def step() -> None:
        with autocast(DEVICE, config.train.precision):
            loss = forward(**next(batches).inputs).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return speed_of(step, _STEPS, config)
