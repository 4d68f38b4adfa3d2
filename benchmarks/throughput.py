"""ViT-B beside the peer: images a second from JPEG shards to optimizer step, the step alone, and peak memory."""

import itertools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from benchmarks.harness import DEVICE, ON_GPU, Bench, isolated, logged, seconds_of, table, training_loader
from benchmarks.peer import Peer, peer_batches
from benchmarks.scaling import StepCost, estimate_scaling
from mae.config.keys import with_settings
from mae.config.schema import Config
from mae.data.delivery import default_workers
from mae.engine.performance import peak_memory_gb
from mae.engine.runtime import start_runtime
from mae.engine.strategy import Replicated
from mae.models.objectives import MaskedAutoencoder
from mae.recipes.session import train

# The warm-up uses up what loaders have built ahead.
_WARM_STEPS, _STEPS = (3, 6) if ON_GPU else (1, 3)
Turn = Callable[[], Any]  # a context in which one contender has the machine to itself


class Result(NamedTuple):
    step_rate: float
    memory_gb: float
    rates: list[float]  # end to end, for each set of shards
    waits: list[float] | None = None
    cost: StepCost | None = None


def throughput(bench: Bench) -> None:
    sources = [bench.photo_shards(), bench.photo_shards(max_side=500, quality=90)]
    sizes = [f"data.train={sources[0]}", "train.micro_batch_size=256" if ON_GPU else "train.batch_size=4"]
    paper, fast = bench.config("vit-b", *sizes), bench.config("vit-b-fast", *sizes)
    contenders = {
        "vit-b": partial(_ours, paper),
        "vit-b-fast": partial(_ours, fast),
        "Peer, eager": partial(_peer, paper, False),
    } | ({"Peer, compiled": partial(_peer, paper, True)} if ON_GPU else {})

    # All compile at once, each in its own process. Then they are timed in turn.
    with multiprocessing.get_context("spawn").Manager() as manager, ThreadPoolExecutor(len(contenders)) as pool:
        all_ready = manager.Barrier(len(contenders))
        turn = partial(_turn, all_ready, manager.Lock())
        jobs = {name: pool.submit(isolated, measure, sources, turn) for name, measure in contenders.items()}
        for job in as_completed(jobs.values()):
            if error := job.exception():
                all_ready.abort()  # or the others would wait for it
                raise error
        results: dict[str, Result] = {name: job.result() for name, job in jobs.items()}

    rows = [
        (name, *rates, step_rate, memory_gb, " / ".join(f"{share:.1%}" for share in waits or ()))
        for name, (step_rate, memory_gb, rates, waits, _) in results.items()
    ]
    table(
        f"Images a second at batch {paper.train.batch_size}, {paper.train.precision}",
        ["", "Original JPEGs", "Packed at 500 pixels", "Step alone", "Peak GB", "Waiting for input"],
        rows,
    )
    if ON_GPU:
        estimate_scaling({name: result.cost for name, result in results.items() if result.cost})


@contextmanager
def _turn(all_ready: Any, lock: Any) -> Iterator[None]:
    torch.cuda.empty_cache()
    all_ready.wait()
    with lock:
        if ON_GPU:
            torch.cuda.reset_peak_memory_stats()
        yield
        torch.cuda.empty_cache()


def _step_alone(step: Callable[[], object], config: Config) -> tuple[float, float]:
    """On a batch that is already on the device."""
    seconds = statistics.median(seconds_of(step) for _ in range(3))
    return config.train.batch_size / seconds, peak_memory_gb(DEVICE)


def _ours(given: Config, sources: list[str], turn: Turn) -> Result:
    loader, config = training_loader(given)
    with start_runtime() as runtime:
        strategy, batch = Replicated(MaskedAutoencoder(config), config, runtime), loader.build(0).to(DEVICE)
        accumulate, update = partial(strategy.accumulate, batch, is_last=True), partial(strategy.update, 1e-4)

        def step() -> None:
            for _ in range(loader.split.accumulation):
                accumulate()
            update()

        accumulate(), update()
        with turn():
            rate, memory = _step_alone(step, config)
            start = time.perf_counter()
            accumulate()
            launching, updating = time.perf_counter() - start, seconds_of(update)
            gradient_bytes = sum(parameter.nbytes for parameter in strategy.task.parameters())
            cost = StepCost(config.train.batch_size, 1 / rate, launching, updating, gradient_bytes)
            rates, waits = zip(*(_our_run(given, *numbered) for numbered in enumerate(sources)), strict=True)
    return Result(rate, memory, list(rates), list(waits), cost)


def _our_run(config: Config, number: int, source: str) -> tuple[float, float]:
    folder = f"{config.run.dir}-{number}"
    length = {"train.steps": _WARM_STEPS + 4 * _STEPS, "run.log_every": _WARM_STEPS}
    train(with_settings(config, length | {"data.train": source, "run.dir": folder}))
    rates, waits = logged(folder, "perf/images_per_s")[1:], logged(folder, "perf/data_wait")[1:]
    return statistics.harmonic_mean(rates), statistics.mean(waits)


def _peer(config: Config, compiled: bool, sources: list[str], turn: Turn) -> Result:
    peer, same = Peer(config, DEVICE, compiled=compiled), itertools.repeat(next(peer_batches(config, 0)).to(DEVICE))

    def rate_from(source: str, workers: int) -> float:
        batches = peer_batches(with_settings(config, {"data.train": source}), workers, pin_memory=ON_GPU)
        seconds_of(partial(peer.step, batches), _WARM_STEPS)
        return _STEPS * config.train.batch_size / seconds_of(partial(peer.step, batches), _STEPS)

    peer.step(same)
    with turn():
        alone = _step_alone(partial(peer.step, same), config)
        counts = (default_workers(DEVICE), max(1, default_workers(DEVICE) - 2)) if ON_GPU else (0, 1)
        rate, workers = max((rate_from(sources[0], count), count) for count in counts)  # it gets the better
        return Result(*alone, [rate, *(rate_from(source, workers) for source in sources[1:])])
