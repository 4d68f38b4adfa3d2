import argparse
import os
import tempfile
from pathlib import Path

import torch

from benchmarks.cluster import billion, save
from benchmarks.commands import commands
from benchmarks.decoding import decoding
from benchmarks.downstream import downstream
from benchmarks.harness import ON_GPU, SHARED_DATA, Bench
from benchmarks.imagery import files, windows
from benchmarks.overhead import overhead
from benchmarks.quality import accuracy, elsewhere, gains, quality, rates
from benchmarks.resuming import resume
from benchmarks.throughput import throughput
from mae.data.workers import cores_per_rank

_HEADLINE = (quality, accuracy, rates, gains, elsewhere, decoding, throughput)
_OTHERS = (commands, overhead, resume, save, billion, files, windows, downstream)
BENCHMARKS = {benchmark.__name__: benchmark for benchmark in _HEADLINE + _OTHERS}


def parser() -> argparse.ArgumentParser:
    def known(name: str) -> str:
        if name not in BENCHMARKS:
            raise argparse.ArgumentTypeError(f"there is no benchmark named {name}")
        return name

    parser = argparse.ArgumentParser("python -m benchmarks", description="Measure mae beside its peers.")
    parser.add_argument("names", nargs="*", type=known, help=f"of {', '.join(BENCHMARKS)}; by default all")
    parser.add_argument("--photos", type=Path, default=SHARED_DATA / "photos", help="a folder of JPEGs")
    parser.add_argument("--labelled", type=Path, default=SHARED_DATA / "cifar100", help="train-* and test-* shards")
    parser.add_argument("--seeds", type=int, default=3, help="for quality and accuracy")
    parser.add_argument("--keep", type=Path, help="a folder in which training runs are kept, and reused")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a setting for both sides")
    return parser


def main() -> None:
    options = parser().parse_args()
    print(f"{torch.cuda.get_device_name() if ON_GPU else 'CPU'}, {cores_per_rank()} cores, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(MAE_CACHE=f"{scratch}/cache", WANDB_ERROR_REPORTING="false")
        for name in options.names or BENCHMARKS:
            folder = options.keep or Path(scratch)
            BENCHMARKS[name](Bench(folder.absolute(), options.photos, options.labelled, options.seeds, options.set))


if __name__ == "__main__":
    main()
