"""Every command as a user runs it, on a small and a large input."""

import subprocess
import sys
from functools import partial

from benchmarks.harness import Bench, copies_of_photos, seconds_of, table

_COPIES = (1, 20)
_SHORT = "train.epochs=1 train.batch_size=32 train.compile=false wandb.mode=offline"
_COMMANDS = {
    "--help": "--help",
    "pack": "pack {images} {out}/shards",
    "pack --max-side 250": "pack {images} {out}/small --max-side 250",
    "index": "index {out}/shards",
    "inspect": "inspect {out}/shards --sheet {out}/sheet.png",
    "pretrain": "pretrain cifar100-fast data.train={out}/shards run.dir={out}/run " + _SHORT,
    "probe": "probe probe model.init={out}/run data.train={images} data.holdout=20 run.dir={out}/probe " + _SHORT,
    "finetune": "finetune finetune model.init={out}/run data.train={images} data.holdout=20 run.dir={out}/tuned "
    + _SHORT,
    "evaluate": "evaluate {out}/run {out}/shards",
    "embed": "embed {out}/run {out}/shards --out {out}/features.npz",
    "reconstruct": "reconstruct {out}/run {image} --out {out}/look.png",
    "export": "export {out}/run --format timm --out {out}/timm",
}


def commands(bench: Bench) -> None:
    columns = []
    for copies in _COPIES:
        images, out = copies_of_photos(bench, copies), bench.scratch / f"commands-{copies}"
        places = {"images": images, "image": next(images.glob("*/*")), "out": out}
        out.mkdir()
        lines = [[word.format(**places) for word in command.split()] for command in _COMMANDS.values()]
        run = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
        columns.append([seconds_of(partial(run, [sys.executable, "-m", "mae", *line])) for line in lines])
    header = ["", *(f"{125 * copies:,} photographs, s" for copies in _COPIES)]
    table("Whole commands, imports included", header, zip(_COMMANDS, *columns, strict=True))
