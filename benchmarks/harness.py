"""What the benchmarks share: their inputs, fresh processes, clocks and tables."""

import json
import multiprocessing
import os
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from PIL import Image

from mae.batch import BatchSplit
from mae.config.keys import with_settings
from mae.config.loader import load_config
from mae.config.schema import Config
from mae.data.loader import TrainingLoader
from mae.data.pack import pack
from mae.data.prepare import Data, find_sources, prepare_data
from mae.engine.performance import peak_memory_gb
from mae.engine.precision import best_precision
from mae.ranks import Ranks

Result = TypeVar("Result")

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"
# Contenders take turns, and each one's best round counts: on a shared machine, noise only ever slows a round down.
_TURNS, ROUNDS = 2, 3  # rounds are timed after one to warm up


class Speed(NamedTuple):
    images_per_s: float
    memory_gb: float


@dataclass(frozen=True)
class Bench:
    scratch: Path
    photos: Path
    labelled: Path  # shards named train-* and test-*
    seeds: int
    overrides: Sequence[str]

    def config(self, preset: str, *overrides: str) -> Config:
        common = [f"train.precision={best_precision(DEVICE)}", f"train.compile={ON_GPU}", "data.holdout=0"]
        common += [f"run.dir={self.scratch}/run-{time.monotonic_ns()}", "wandb.mode=offline", "run.eval_every=0"]
        return load_config(preset, [*common, *overrides, *self.overrides])

    def photo_shards(self, max_side: int | None = None, quality: int | None = None) -> str:
        """The photographs, packed, and repeated so that each of the peer's workers has a shard."""
        folder = self.scratch / f"shards-{max_side}-{quality}"
        if not folder.exists():
            pack(str(self.jpegs()), folder, max_side, quality)
            for shard in list(folder.glob("*.tar")):
                for copy in range(15):
                    shard.with_stem(f"{shard.stem}-{copy}").symlink_to(shard)
        return f"{folder}/*.tar"

    def jpegs(self) -> Path:
        """The user's photographs, else scikit-image's at the size and quality of ImageNet's."""
        if self.photos.is_dir():
            return self.photos
        folder = self.scratch / "jpegs"
        folder.mkdir(exist_ok=True)
        for name in ("astronaut", "chelsea", "coffee", "ihc", "motorcycle_left"):
            with (resources.files("skimage.data") / f"{name}.png").open("rb") as file:
                image = Image.open(file).convert("RGB").resize((500, 375))
            for turn in range(25):
                image.rotate(turn / 5, Image.Resampling.BICUBIC).save(
                    folder / f"{name}{turn}.jpg", quality=96, subsampling=0
                )
        return folder


def copies_of_photos(bench: Bench, count: int) -> Path:
    """125 × `count` links, in five classes."""
    folder = bench.scratch / f"copies-{count}"
    for number, path in enumerate(sorted(bench.jpegs().iterdir())[:125] * count if not folder.exists() else ()):
        (folder / str(number % 5)).mkdir(parents=True, exist_ok=True)
        (folder / str(number % 5) / f"{number}{path.suffix}").symlink_to(path.absolute())
    return folder


def prepared(config: Config) -> tuple[Data, Config]:
    data = prepare_data(find_sources(config.data), config.data, Ranks())
    return data, with_settings(config, {"data": data.config})


def training_loader(config: Config) -> tuple[TrainingLoader, Config]:
    data, config = prepared(config)
    split = BatchSplit(config.train.batch_size, config.train.micro_batch_size)
    return TrainingLoader(data.train, config, split, DEVICE), config


def isolated(measure: Callable[..., Result], *arguments: Any) -> Result:
    """Measure in a fresh, quiet process, so that peak memory and caches are the contender's own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_quietly, measure, *arguments).result()


def _quietly(measure: Callable[..., Result], *arguments: Any) -> Result:
    multiprocessing.set_start_method(multiprocessing.get_all_start_methods()[0], force=True)  # the platform's own
    with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
        return measure(*arguments)


def seconds_of(work: Callable[[], object], repeats: int = 1, clock: Callable[[], float] = time.perf_counter) -> float:
    torch.get_device_module(DEVICE).synchronize()
    start = clock()
    for _ in range(repeats):
        work()
    torch.get_device_module(DEVICE).synchronize()
    return clock() - start


def contest(*contenders: tuple[Any, ...], turns: int = _TURNS) -> list[Speed]:
    speeds = [[isolated(*contender) for contender in contenders] for _ in range(turns)]
    return list(map(max, zip(*speeds, strict=True)))


def speed_of(step: Callable[[], object], steps: int, config: Config) -> Speed:
    timings = [seconds_of(step, steps) for _ in range(1 + ROUNDS)][1:]
    return Speed(steps * config.train.batch_size / min(timings), peak_memory_gb(DEVICE))


def logged(run: object, name: str) -> list[Any]:
    rows = map(json.loads, Path(f"{run}/metrics.jsonl").read_text().splitlines())
    return [row[name] for row in rows if name in row]


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In Markdown, ready for the docs."""

    def cell(value: object) -> str:
        return (f"{value:,.0f}" if value >= 100 else f"{value:.3g}") if isinstance(value, float) else str(value)

    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(cell, row))} |", flush=True)
