"""The training loop: the only one, for every task and strategy."""

import hashlib
import itertools
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import NamedTuple

import torch
from PIL.Image import Image

from mae.batch import Batch
from mae.config.keys import public_settings
from mae.config.schema import Config
from mae.console import say
from mae.engine.checkpoint import Checkpoint, RunState
from mae.engine.optim import learning_rate
from mae.engine.performance import Speedometer
from mae.engine.precision import DTYPES
from mae.engine.progress import Progress, headline_metrics
from mae.engine.run_folder import RunFolder
from mae.engine.saving import CheckpointWriter
from mae.engine.stopping import Interrupted, Stop, Stopper
from mae.engine.strategy import Strategy
from mae.engine.tally import Tally, Totals
from mae.engine.tracking import Tracker
from mae.task import Metrics


class Report(NamedTuple):
    metrics: dict[str, float]
    pictures: dict[str, Image]


Evaluate = Callable[[int, Callable[[], None]], Report]  # at a step; between batches, it calls what may interrupt it


class Job(NamedTuple):
    """What a recipe gives the trainer, beside the task in its strategy."""

    batches: Callable[[int, int], Generator[Batch, None, None]]  # this rank's between two steps, on the device
    evaluate: Evaluate
    data_fingerprint: str


class Trainer:
    def __init__(self, config: Config, strategy: Strategy, job: Job, checkpoint: Checkpoint | None) -> None:
        self.config, self.strategy, self.job, self.checkpoint = config, strategy, job, checkpoint
        self.ranks, self.device = strategy.runtime.ranks, strategy.runtime.device
        self.accumulation = strategy.runtime.split(config.train).accumulation
        self.steps = config.train.steps or 0
        self.step = self._logged_step = self._saved_step = checkpoint.state.step if checkpoint else 0

        self.folder = RunFolder(str(config.run.dir))
        self.tally = Tally(config, self.ranks, Totals(**checkpoint.state.tally) if checkpoint else Totals())
        self.stopper = Stopper(config, self.folder.stop, self.ranks)
        self.writer = CheckpointWriter(self.folder.checkpoints, config.checkpoint)
        self.progress = Progress(self.step, self.steps, config.train.batch_size)
        flops = strategy.task.flops_per_image() * config.train.batch_size / self.ranks.size
        self.speedometer = Speedometer(self.device, DTYPES[config.train.precision], config.train.batch_size, flops)
        self.tracker: Tracker | None = None  # on the first rank

    def run(self) -> Stop:
        """Train to the last step or until asked to stop. Either way, the last step taken is saved."""
        with ExitStack() as cleanup:
            batches = self._start(cleanup)
            # A step's checkpoint comes before its evaluation. This one is never cut short, so every start gains ground.
            is_evaluated = self._evaluate_if_due(pause=self.stopper.watchdog.feed)
            while self.step < self.steps and not self.stopper.reason:
                self._train_step(batches)
                self.stopper.poll()
                if self._is_due(self.config.run.log_every):
                    self._log()
                if self._is_due(self.config.checkpoint.every_steps) or self.stopper.save_is_due:
                    self._save(is_routine=self.step < self.steps)
                is_evaluated = self._evaluate_if_due(pause=self.stopper.interrupt_if_asked)
                self.writer.check()
            self._save(is_routine=False)
            self.ranks.from_first(self.writer.wait)
            self.stopper.watchdog.stand_down()  # W&B may upload for a long time yet
            return self._conclude(is_finished=self.step == self.steps and is_evaluated)

    def _start(self, cleanup: ExitStack) -> Iterator[Batch]:
        cleanup.enter_context(self.stopper.watchdog)
        torch.use_deterministic_algorithms(self.config.train.deterministic)
        batches = cleanup.enter_context(closing(self.job.batches(self.step, self.steps)))
        first = list(itertools.islice(batches, 1))
        for batch in first:
            self.strategy.start(batch, self.checkpoint.tensors("optimizer") if self.checkpoint else {})
        if self.checkpoint:
            say(f"Resuming from step {self.step:,} of {self.steps:,}.")

        cleanup.enter_context(self.stopper.catching_signals())
        wandb_id = self.ranks.from_first(lambda: self.folder.begin(self.config, self.checkpoint))
        if self.ranks.is_first:
            self.tracker = cleanup.enter_context(Tracker(self.config, self.folder, wandb_id))
        cleanup.callback(self.writer.wait)  # a failing run still completes the save that it began
        cleanup.enter_context(self.progress)
        self.speedometer.restart()
        return itertools.chain(first, batches)

    def _train_step(self, batches: Iterator[Batch]) -> None:
        _reseed(self.device, self.config.train.seed, self.step, self.ranks.rank)
        sums: Metrics = {}
        unreadable: list[str] = []
        for micro_step in range(1, self.accumulation + 1):
            batch = self.speedometer.wait_for(batches)
            metrics = self.strategy.accumulate(batch, is_last=micro_step == self.accumulation)
            sums = {name: sums[name] + value for name, value in metrics.items()} if sums else metrics
            unreadable += batch.unreadable
        grad_norm = self.strategy.update(learning_rate(self.step, self.config))
        self.tally.add(sums, grad_norm, unreadable)
        self.step += 1
        self.progress.advance()

    def _is_due(self, every: int | None) -> bool:
        return self.step == self.steps or bool(every and self.step and self.step % every == 0)

    def _log(self) -> None:
        self.tally.settle(self.step)
        row = self.tally.row() | {"train/lr": learning_rate(self.step - 1, self.config)}
        row |= self.speedometer.row(self.step - self._logged_step)
        self._logged_step = self.step
        self.progress.show(self.step, row)
        if self.tracker:
            self.tracker.log(self.step, row)

    def _save(self, *, is_routine: bool) -> None:
        self.tally.settle(self.step)
        # While steps are being skipped, routine saves would only push out the last good checkpoint.
        if self.step == self._saved_step or (is_routine and self.tally.totals.skipped_in_a_row):
            return
        tensors = {"model": self.strategy.weights(), "optimizer": self.strategy.optimizer_state()}
        if self.tracker:
            state = RunState(
                step=self.step,
                settings=public_settings(self.config),
                data_fingerprint=self.job.data_fingerprint,
                wandb_id=self.tracker.wandb_id,
                metrics_bytes=self.tracker.flush(),
                tally=asdict(self.tally.totals),
            )
            self.writer.save(state, tensors)
        else:
            for _ in itertools.chain(*tensors.values()):  # lend this rank's share of each tensor
                pass
        self._saved_step = self.step
        self.stopper.saved()

    def _evaluate_if_due(self, pause: Callable[[], None]) -> bool:
        if self.stopper.reason or not self._is_due(self.config.run.eval_every):
            return False
        self.tally.settle(self.step)  # the device finishes training before the clock stops
        with self.speedometer.paused():
            try:
                with self.strategy.evaluating():
                    report = self.job.evaluate(self.step, pause)
            except Interrupted:
                return False
            if self.tracker:
                self.tracker.log(self.step, *report)
                self.tracker.draw_curves()
        if self.step < self.steps and (headline := headline_metrics(report.metrics)):
            say(f"step {self.step}  {headline}")
        return True

    def _conclude(self, *, is_finished: bool) -> Stop:
        if self.tracker:
            self.tracker.flush()
            self.stopper.acknowledge(is_finished=is_finished)
            if is_finished:
                self.folder.finished.touch()
        return Stop.NONE if is_finished else self.stopper.reason


def _reseed(device: torch.device, *keys: int) -> None:
    """Stochastic layers draw from a function of the step, so no generator's state is ever saved."""
    seed = int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=7).digest())
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
