"""Data handling at scale: many files, and large scenes."""

import io
import resource
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import webdataset
from PIL import Image

from benchmarks.harness import Bench, isolated, seconds_of, table, training_loader
from mae.config.keys import with_settings
from mae.config.schema import Config, DataConfig
from mae.data.dataset import open_dataset
from mae.data.pack import pack
from mae.data.sources import find
from mae.ranks import Ranks
from mae.recipes.inspection import inspect

_COUNTS = (50_000, 500_000)


def files(bench: Bench) -> None:
    """Tiny JPEGs, so that the cost of each file is all that is measured."""
    columns = []
    for count in _COUNTS:
        home = bench.scratch / str(count)
        folder, shards = _write_files(home / "images", count), home / "shards"
        jobs: dict[str, Callable[[], object]] = {
            "A plain ShardWriter loop": partial(_plain_pack, folder, home / "plain"),
            "mae pack": partial(pack, str(folder), shards),
            "mae index": partial(_index, shards),
            "mae inspect, on the folder": partial(inspect, str(folder), bench.config("vit-b"), home / "sheet.png"),
            "First batch from the folder": partial(_first_batch, bench.config("vit-b", f"data.train={folder}")),
            "First batch from indexed shards": partial(_first_batch, bench.config("vit-b", f"data.train={shards}")),
        }
        columns.append([isolated(_cost, job) for job in jobs.values()])
        shutil.rmtree(home)
    rows = [
        (name, small[0], large[0], large[0] / small[0], *large[1:])
        for name, small, large in zip(jobs, *columns, strict=True)
    ]
    table(
        "Many files", ["", *(f"{count:,} files, s" for count in _COUNTS), "Growth", "Peak GB", "Of which imports"], rows
    )


def windows(bench: Bench) -> None:
    import rasterio  # the other benchmarks run without it

    costs = []
    for side in (1_000, 10_000):
        path = bench.scratch / f"scene-{side}.tif"
        block = np.random.default_rng(0).integers(1, 4000, (4, 1000, 1000), dtype=np.uint16)
        layout = {
            "tiled": True,
            "compress": "deflate",
            "zlevel": 1,
            "nodata": 0,
            "transform": rasterio.Affine.scale(10, -10),
        }
        with rasterio.open(path, "w", "GTiff", side, side, 4, dtype="uint16", **layout) as scene:
            for top in range(0, side, 1024):
                height = min(1024, side - top)
                scene.write(np.resize(block, (4, height, side)), window=((top, top + height), (0, side)))
        sizes = "train.batch_size=100", "train.micro_batch_size=100"
        loader, _ = training_loader(bench.config("sentinel2", f"data.train={path}", *sizes))
        costs.append(10 * min(seconds_of(partial(loader.build, number)) for number in range(5)))
        path.unlink()
    header = ["1,000 × 1,000, ms", "10,000 × 10,000, ms", "Ratio"]
    table("One 96-pixel window from a tiled, compressed, four-band scene", header, [(*costs, costs[1] / costs[0])])


def _write_files(folder: Path, count: int) -> Path:
    Image.new("RGB", (16, 16), "teal").save(data := io.BytesIO(), "JPEG")
    for label in range(100):
        (folder / f"class-{label}").mkdir(parents=True)
        for number in range(count // 100):
            (folder / f"class-{label}/image-{number:06d}.jpg").write_bytes(data.getvalue())
    return folder


def _cost(job: Callable[[], object]) -> tuple[float, float, float]:
    """Seconds, the peak of the largest process, and what was held before the job began."""

    def peak_gb() -> float:
        return max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)) / 1e6

    before = peak_gb()
    return seconds_of(job), peak_gb(), before


def _plain_pack(folder: Path, out: Path) -> None:
    out.mkdir()
    with webdataset.ShardWriter(f"{out}/%06d.tar", maxcount=2000, verbose=0) as shards:
        for number, path in enumerate(np.random.permutation([str(path) for path in folder.glob("*/*")])):
            shards.write({"__key__": str(number), "jpg": Path(path).read_bytes(), "cls": number % 100})


def _index(shards: Path) -> None:
    open_dataset(find(str(shards)), DataConfig(), Ranks())


def _first_batch(config: Config) -> None:
    training_loader(with_settings(config, {"train.batch_size": 64}))[0].build(0)
