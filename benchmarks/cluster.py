"""What matters at scale: the pause for a save, and the start on a huge data set."""

import shutil
import statistics
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import torch
import webdataset

from benchmarks.harness import DEVICE, Bench, isolated, prepared, seconds_of, table, training_loader
from mae.batch import BatchSplit
from mae.config.keys import with_settings
from mae.config.schema import Config
from mae.data.cache import ShardCache
from mae.data.demo import demo_folder
from mae.data.index import save_summaries
from mae.data.loader import TrainingLoader
from mae.data.shards import Shards, manifest_path
from mae.data.sources import find
from mae.engine.checkpoint import RunState
from mae.engine.performance import peak_memory_gb
from mae.engine.runtime import start_runtime
from mae.engine.saving import CheckpointWriter
from mae.engine.strategy import Replicated
from mae.models.objectives import MaskedAutoencoder
from mae.ranks import Ranks

_SHARDS, _SAMPLES = 100_000, 10_000


def save(bench: Bench) -> None:
    config = bench.config("vit-b", f"data.train={bench.photo_shards()}", "train.batch_size=1", "train.compile=false")
    ours, theirs = isolated(_pauses, config)
    rows = [
        ("First save", ours[0], theirs[0]),
        ("Later saves", statistics.median(ours[1:]), statistics.median(theirs[1:])),
    ]
    header = ["", "mae, s", "accelerator.save_state, s", "Ratio"]
    table("The pause for a ViT-B checkpoint", header, [(*row, row[1] / row[2]) for row in rows])


def _pauses(config: Config) -> tuple[list[float], list[float]]:
    loader, config = training_loader(config)
    folder, ours, theirs = Path(str(config.run.dir)), [], []
    with start_runtime() as runtime:
        strategy = Replicated(MaskedAutoencoder(config), config, runtime)
        strategy.accumulate(loader.build(0).to(DEVICE), is_last=True)
        strategy.update(1e-4)
        runtime.accelerator.prepare(strategy.optimizer)
        writer = CheckpointWriter(folder, config.checkpoint)
        for step in range(4):
            tensors = {"model": strategy.weights(), "optimizer": strategy.optimizer_state()}
            ours.append(seconds_of(partial(writer.save, RunState(step, {}, "", "", 0, {}), tensors)))
            writer.wait()
            theirs.append(seconds_of(partial(runtime.accelerator.save_state, folder / "peer")))
            shutil.rmtree(folder / "peer")
    shutil.rmtree(folder)
    return ours, theirs


def billion(bench: Bench) -> None:
    """Every URL serves the same real shard, and the manifest is written for it 100,000 times."""
    shard, image = bench.scratch / "one.tar", next(demo_folder("val").glob("*.jpg")).read_bytes()
    with webdataset.TarWriter(str(shard), mtime=0) as tar:
        for number in range(_SAMPLES):
            tar.write({"__key__": str(number), "jpg": image})

    class Handler(SimpleHTTPRequestHandler):
        def translate_path(self, path: str) -> str:
            return str(shard)

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        source = f"http://127.0.0.1:{server.server_port}/{{000000..{_SHARDS - 1:06d}}}.tar"
        locations = find(source).shards
        summary = Shards(locations[:1], ShardCache(f"{bench.scratch}/indexing", 1), Ranks()).summaries[0]
        save_summaries(manifest_path(locations), [summary] * _SHARDS)
        config = bench.config("vit-b", f"data.train={source}", f"data.cache_dir={bench.scratch}/node", "data.workers=0")
        row = isolated(_first_batch, config)
        server.shutdown()
    title = "Rank 100 of 256 finds its first batch: a billion samples in 100,000 shards over HTTP, with an empty cache"
    table(title, ["Seconds", "MB on top of the imports", "MB for the imports"], [row])


def _first_batch(config: Config) -> tuple[float, float, float]:
    imports = psutil.Process().memory_info().rss / 1e6
    # The first rank alone measures these, on the first start alone.
    known = {"data.file_bands": 3, "data.dtype": "uint8", "data.masked": False, "data.windows": False}
    known |= {"data.mean": (0.5,) * 3, "data.std": (0.25,) * 3}

    def start() -> None:
        data, resolved = prepared(with_settings(config, known))
        next(TrainingLoader(data.train, resolved, BatchSplit(4096, 16, 100, 256), DEVICE).batches(0, 1))

    return seconds_of(start), 1000 * peak_memory_gb(torch.device("cpu")) - imports, imports
