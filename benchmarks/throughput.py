"""Images a second and peak memory beside the peer: the step alone, input alone, and end to end."""

import shutil
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.harness import (
    DEVICE,
    ON_GPU,
    ROUNDS,
    Bench,
    Speed,
    contest,
    isolated,
    logged,
    prepared,
    seconds_of,
    speed_of,
    table,
)
from benchmarks.peer import peer_batches, peer_step
from mae.batch import BatchSplit
from mae.config.keys import with_settings
from mae.config.schema import Config
from mae.data.loader import TrainingLoader
from mae.data.workers import cores_per_rank
from mae.engine.memory import peak_memory_gb
from mae.engine.optim import build_optimizer
from mae.engine.precision import DTYPES
from mae.engine.runtime import Runtime, start_runtime
from mae.engine.strategy import Replicated
from mae.models.objectives import MaskedAutoencoder
from mae.recipes.session import train

_HEADER = ["", "mae, images/s", "Peer, images/s", "Ratio", "mae, GB", "Peer, GB", "Ratio"]


def throughput(bench: Bench) -> None:
    batch, steps = (256, 20) if ON_GPU else (4, 1)
    config = _with_batch(bench, "vit-b", batch)
    packed = with_settings(config, {"data.train": str(bench.photo_shards(max_side=500, quality=90))})
    peers = {"peer eager": False, "peer compiled": True} if ON_GPU else {"peer eager": False}
    workers = (cores_per_rank(), cores_per_rank() - 2) if ON_GPU else (0, 1)  # the peer gets the better of the two

    rows = [_row("Input alone, for each core", *contest((_our_input, config), (_peer_input, config)))]
    rows += [_row("The same, packed at 500 pixels", *contest((_our_input, packed), (_peer_input, packed)))]
    for peer, compiled in peers.items():
        rates = isolated(_steps_in_turn, config, steps, compiled)
        memories = isolated(_step_memory, config, None), isolated(_step_memory, config, compiled)
        rows.append(_row(f"Step alone, {peer}", *map(Speed, rates, memories)))
    runs = [(_peer_run, config, steps, compiled, count) for compiled in peers.values() for count in workers]
    ours, *theirs = contest((_our_run, config, steps), *runs)
    rows += [_row(f"End to end, {peer}", ours, max(theirs[2 * n : 2 * n + 2])) for n, peer in enumerate(peers)]
    table(f"vit-b from JPEG shards, batch {config.train.batch_size}, {config.train.precision}", _HEADER, rows)


def overhead(bench: Bench) -> None:
    """The trainer beside a bare loop on the same model and loader. Small steps, where overhead shows most."""
    config, steps = _with_batch(bench, "cifar100", 32), 300 if ON_GPU else 10
    trainer, bare = (
        speed.images_per_s for speed in contest((_our_run, config, steps), (_bare_run, config, steps), turns=4)
    )
    table("cifar100's model", ["Trainer, images/s", "Bare loop, images/s", "Ratio"], [(trainer, bare, trainer / bare)])


def _with_batch(bench: Bench, preset: str, batch: int) -> Config:
    sizes = f"train.batch_size={batch}", f"train.micro_batch_size={batch}"
    return bench.config(preset, f"data.train={bench.photo_shards()}", *sizes)


def _row(name: str, ours: Speed, theirs: Speed) -> list[object]:
    pairs = zip(ours, theirs, strict=True)
    return [name, *(cell for mine, peers in pairs for cell in (mine, peers, mine / peers))]


def _loader(config: Config) -> tuple[TrainingLoader, Config]:
    data, config = prepared(config)
    split = BatchSplit(config.train.batch_size, config.train.batch_size)
    return TrainingLoader(data.train, config, split, DEVICE), config


def _per_core(next_batch: Callable[[], object]) -> Speed:
    torch.set_num_threads(1)
    timings = [seconds_of(next_batch, 4, time.process_time) for _ in range(1 + ROUNDS)][1:]
    return Speed(4 * 64 / min(timings), peak_memory_gb(torch.device("cpu")))


def _our_input(config: Config) -> Speed:
    batches = _loader(with_settings(config, {"data.workers": 0, "train.batch_size": 64}))[0].batches(0, 10**6)
    return _per_core(lambda: next(batches))


def _peer_input(config: Config) -> Speed:
    batches = peer_batches(with_settings(config, {"train.batch_size": 64}), workers=0)
    return _per_core(lambda: next(batches))


def _step(config: Config, runtime: Runtime, compiled: bool | None) -> Callable[[], object]:
    """On one batch that is already on the device: the peer's, `compiled` or not, or with None our own."""
    if compiled is not None:
        images = next(peer_batches(config, workers=0)).to(DEVICE)
        return partial(peer_step(config, DEVICE, compiled=compiled), images)
    loader, config = _loader(config)
    strategy, batch = Replicated(MaskedAutoencoder(config), config, runtime), loader.build(0).to(DEVICE)
    return lambda: (strategy.accumulate(batch, is_last=True), strategy.update(1e-4))


def _steps_in_turn(config: Config, steps: int, compiled: bool) -> list[float]:
    """Both in one process, round by round: they differ by less than a shared machine drifts."""
    with start_runtime() as runtime:
        contenders = [_step(config, runtime, None), _step(config, runtime, compiled)]
        rounds = [[seconds_of(step, steps) for step in contenders] for _ in range(1 + 4 * ROUNDS)]
    return [steps * config.train.batch_size / statistics.median(timings) for timings in zip(*rounds[1:], strict=True)]


def _step_memory(config: Config, compiled: bool | None) -> float:
    with start_runtime() as runtime:
        seconds_of(_step(config, runtime, compiled), 3)
    return peak_memory_gb(DEVICE)


def _our_run(config: Config, steps: int) -> Speed:
    config = with_settings(config, {"train.steps": (1 + ROUNDS) * steps, "run.log_every": steps})
    shutil.rmtree(str(config.run.dir), ignore_errors=True)
    train(config)
    return Speed(max(logged(config, "perf/images_per_s")[1:]), logged(config, "perf/memory_gb")[-1])


def _peer_run(config: Config, steps: int, compiled: bool, workers: int) -> Speed:
    step, batches = peer_step(config, DEVICE, compiled=compiled), peer_batches(config, workers, pin_memory=ON_GPU)
    return speed_of(lambda: step(next(batches)), steps, config)


def _bare_run(config: Config, steps: int) -> Speed:
    loader, config = _loader(config)
    model, batches, precision = MaskedAutoencoder(config).to(DEVICE), loader.batches(0, 10**6), config.train.precision
    optimizer = build_optimizer(model, config.optim)
    forward = torch.compile(model) if config.train.compile else model

    def step() -> None:
        with torch.autocast(DEVICE.type, DTYPES[precision], enabled=precision != "fp32"):
            loss = forward(**next(batches).to(DEVICE).inputs).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return speed_of(step, steps, config)
