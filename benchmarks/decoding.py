"""Input for each core, from JPEG shards to a batch, beside Pillow and torchvision."""

import time
from functools import partial

import torch

from benchmarks.harness import Bench, isolated, seconds_of, table, training_loader
from benchmarks.peer import peer_batches
from mae.config.schema import Config

_BATCH, _ROUNDS = 125, 20


def decoding(bench: Bench) -> None:
    rows = []
    for name, packing in {"Original JPEGs": (), "Packed with --max-side 500 --quality 90": (500, 90)}.items():
        source = f"data.train={bench.photo_shards(*packing)}"
        ours, theirs = isolated(_rates, bench.config("vit-b", source, f"train.batch_size={_BATCH}", "data.workers=0"))
        rows.append((name, ours, theirs, ours / theirs))
    table("Images for each CPU second, cropped to 224", ["", "mae", "Peer", "Ratio"], rows)


def _rates(config: Config) -> list[float]:
    """Both in one process, batch by batch, so that the machine's drift falls on both."""
    torch.set_num_threads(1)
    streams = training_loader(config)[0].batches(0, 1 + _ROUNDS), peer_batches(config, workers=0)
    rounds = [
        [seconds_of(partial(next, stream), clock=time.process_time) for stream in streams] for _ in range(1 + _ROUNDS)
    ]
    return [_BATCH * _ROUNDS / sum(timings) for timings in zip(*rounds[1:], strict=True)]
