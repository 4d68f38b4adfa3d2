"""What every training job does around its task: start, find the data and the checkpoint, train, and report."""

import math
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch

from mae.config.keys import with_settings
from mae.config.resume import inherit_settled
from mae.config.schema import Config
from mae.console import say
from mae.data.loader import TrainingLoader
from mae.data.prepare import Data, find_sources, prepare_data, with_labels
from mae.engine.checkpoint import newest_intact
from mae.engine.failures import explaining_failures
from mae.engine.progress import headline_metrics
from mae.engine.run_folder import RunFolder, saved_config
from mae.engine.runtime import Runtime, start_runtime
from mae.engine.strategy import Replicated, Strategy
from mae.engine.trainer import Job, Trainer
from mae.engine.zero import Zero
from mae.interop.opening import open_weights
from mae.recipes import classify, pretrain
from mae.recipes.initial import load_initial
from mae.task import Task

_ASSEMBLE = {"pretrain": pretrain.assemble, "probe": classify.assemble_probes, "finetune": classify.assemble_classifier}


def train(config: Config) -> None:
    with (
        start_runtime(config.run.stall_minutes) as runtime,
        explaining_failures(runtime.split(config.train).micro_size),
    ):
        _run(config, runtime)  # a function of its own, so that the model is gone before the ranks part


def _run(config: Config, runtime: Runtime) -> None:
    ranks, folder = runtime.ranks, RunFolder(str(config.run.dir))
    sources = ranks.from_first(lambda: find_sources(config.data))
    with ExitStack() as lock:
        ranks.from_first(lambda: lock.enter_context(folder.locked()))
        checkpoint = ranks.from_first(lambda: newest_intact(folder.checkpoints))
        if checkpoint:
            config = inherit_settled(config, saved_config(checkpoint))
        weights = open_weights(config.model.init) if config.model.init and not checkpoint else None
        data = prepare_data(sources, config.data, ranks, weights.config.data if weights else None)
        if config.task != "pretrain":
            data = with_labels(data, ranks)
        config = _resolve(config, data, runtime)
        ranks.from_first(lambda: folder.require_continues(config, data.fingerprint, checkpoint))
        if checkpoint and checkpoint.state.step == config.train.steps and ranks.from_first(folder.finished.exists):
            say(f"This run is already finished, at step {checkpoint.state.step:,}. To start another, set run.dir.")
            _report(folder)
            return

        torch.manual_seed(config.train.seed)
        task, evaluate = _ASSEMBLE[config.task](
            config, data, runtime, partial(load_initial, config, checkpoint, weights)
        )
        _announce(config, data, task)
        del weights
        loader = TrainingLoader(data.train, config, runtime.split(config.train), runtime.device)
        job = Job(loader.batches, evaluate, data.fingerprint)
        trainer = Trainer(config, _strategy(task, config, runtime), job, checkpoint)
        if stop := trainer.run():
            say(f"Saved and stopped at step {trainer.step:,}: {stop}. The same command resumes the run.")
        else:
            say(f"Finished {trainer.step:,} steps.")
            _report(folder)


def _resolve(config: Config, data: Data, runtime: Runtime) -> Config:
    train = config.train
    steps = train.steps or max(1, math.ceil(round(train.epochs * len(data.train) / train.batch_size, 6)))
    settled = {"train.steps": steps, "train.precision": runtime.precision(train.precision)}
    return with_settings(replace(config, data=data.config), settled)


def _announce(config: Config, data: Data, task: Task) -> None:
    (height, width), parameters = config.data.image_size, sum(parameter.numel() for parameter in task.parameters())
    say(
        f"{len(data.train):,} samples at {height}×{width}×{len(config.data.bands or ())} {config.data.dtype}; "
        f"{parameters / 1e6:.3g}M parameters; {config.train.steps:,} steps of {config.train.batch_size}."
    )
    if config.train.batch_size > len(data.train):
        say("The data is smaller than one batch. A lower train.batch_size would learn more from the same work.")


def _strategy(task: Task, config: Config, runtime: Runtime) -> Strategy:
    strategy = (Zero if runtime.uses_deepspeed else Replicated)(task, config, runtime)
    split = runtime.split(config.train)
    say(
        f"{strategy.name}: {split.world_size} × {runtime.device.type}, micro-batch {split.micro_size}, "
        f"accumulation {split.accumulation}, {config.train.precision}{', compiled' if strategy.is_compiled else ''}."
    )
    return strategy


def _report(folder: RunFolder) -> None:
    last = (folder.rows() or [{}])[-1] if folder.metrics.exists() else {}
    say(f"Run folder: {folder.path}")
    for picture in [*sorted(folder.pictures.glob("reconstruction-*.png"))[-1:], *folder.pictures.glob("loss.png")]:
        say(f"Picture: {picture}")
    if any("top1" in name for name in last):
        say(headline_metrics(last))
    if last.get("val/loss") is not None and last.get("val/baseline_loss") is not None:
        say(f"Held-out loss {last['val/loss']:.4f}; the trivial baseline scores {last['val/baseline_loss']:.4f}.")
