"""Small data sets, and tiny runs in this process or in real ones."""

import io
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import webdataset
from PIL import Image
from safetensors.torch import load_file

from mae.batch import BatchSplit
from mae.cli import run_training
from mae.config.keys import with_settings
from mae.config.loader import load_config
from mae.data.loader import EvaluationLoader, TrainingLoader
from mae.data.prepare import find_sources, prepare_data
from mae.ranks import Ranks

ROOT = Path(__file__).parents[1]
STORED = ROOT / "tests/stored/format-1"
CPU = torch.device("cpu")
TINY = """
    data.image_size=16 data.val=null data.workers=0 model.patch_size=4 model.width=32 model.depth=2 model.heads=2
    objective.decoder.width=16 objective.decoder.depth=1 objective.decoder.heads=2 objective.norm_pix=true
    train.batch_size=8 train.steps=24 train.precision=fp32 optim.base_lr=0.05 optim.clip=null
    run.log_every=1 run.eval_every=8 checkpoint.every_steps=5 wandb.mode=disabled
""".split()  # noqa: SIM905
OBJECTIVES = {
    "mae": [],
    "mae-tutorial": ["model.class_token=false", "model.positions=learned", "objective.predict_ratio=0.25"],
    "crossmae": ["objective.name=crossmae", "objective.predict_ratio=0.25", "objective.decoder.depth=2"],
    "crossmae-local": ["objective.name=crossmae", "objective.decoder.locality=2", "objective.summary=0.3"],
    "simmim": ["objective.name=simmim", "objective.mask_block=8", "objective.error=absolute"],
}
DDP = ["--multi_gpu", "--num_processes", "2"]


def needs(condition, reason):
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def picture(number, size=(20, 24)):
    """A smooth image that a model can learn, with its number as the whole of its blue band."""
    corners = np.random.default_rng(number).integers(0, 256, (3, 3, 3), dtype=np.uint8)
    pixels = np.array(Image.fromarray(corners).resize(size[::-1], Image.Resampling.BILINEAR))
    pixels[..., 2] = number % 256
    return pixels


def numbers_in(batch):
    return batch.inputs["images"][batch.weights > 0, 2, 0, 0].tolist()


def encoded(pixels, kind="PNG", **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def write_shards(folder, counts, ending="tar"):
    folder.mkdir(parents=True, exist_ok=True)
    for shard, count in enumerate(counts):
        with webdataset.TarWriter(str(folder / f"shard-{shard:03d}.{ending}"), mtime=0) as tar:
            for number in range(sum(counts[:shard]), sum(counts[:shard]) + count):
                tar.write({"__key__": f"{number:05d}", "png": encoded(picture(number)), "cls": number % 3})
    return folder


def write_folder(folder, count):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        (folder / f"{number}.png").write_bytes(encoded(picture(number)))
    return folder


def poisoned_folder(folder):
    """Sixteen arrays. One overflows fp32, so exactly one step in each epoch of two is not finite."""
    folder.mkdir()
    for number in range(16):
        np.save(folder / f"{number}.npy", picture(number).astype("float32") * (1e25 if number == 5 else 1))
    return folder


POISONED = [
    "data.mean=[99,99,99]",
    "data.std=[50,50,50]",
    "data.val=null",
    "objective.norm_pix=false",
    "data.windows=false",
]


def tiny_config(*overrides):
    return load_config("demo", [*TINY, *overrides])


def prepared(source, *overrides):
    """The data, and the tiny config with nothing left open."""
    config = tiny_config(f"data.train={source}", *overrides)
    data = prepare_data(find_sources(config.data), config.data, Ranks())
    return data, with_settings(config, {"data": data.config})


def loader(source, *overrides, rank=0, world_size=1):
    data, config = prepared(source, *overrides)
    split = BatchSplit(config.train.batch_size, config.train.micro_batch_size, rank, world_size)
    return TrainingLoader(data.train, config, split, CPU)


def views(source, *overrides):
    """Every sample's evaluation inputs, by key."""
    data, config = prepared(source, "data.holdout=0", *overrides)
    batch = EvaluationLoader(data.train, config.data, BatchSplit(1, 1), CPU).examples(len(data.train))
    keys = map(data.train.key, *data.train.locate(np.arange(len(data.train))))
    return {
        key: {name: batch.inputs[name][slot] for name in batch.inputs if name != "seeds"}
        for slot, key in enumerate(keys)
    }


def write_geotiff(path, values, *, nodata=None, names=None, mask=None, **options):
    """`values` is [bands, height, width]."""
    import rasterio  # the GPU tests run without it

    path.parent.mkdir(parents=True, exist_ok=True)
    count, height, width = values.shape
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 0, 0, -10, 0)}
    with rasterio.open(
        path,
        "w",
        "GTiff",
        width,
        height,
        count,
        dtype=values.dtype,
        nodata=nodata,
        **place,
        **({"photometric": "minisblack"} | options),
    ) as file:
        file.write(values)
        if names:
            file.descriptions = names
        if mask is not None:
            file.write_mask(mask)
    return path.parent


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def mae(*arguments, **options):
    """The command line, as a user runs it."""
    command = [sys.executable, "-m", "mae", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=ROOT, **options)


def wait_until(condition, process=None, seconds=180, interval=0.001):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        assert process is None or process.poll() is None, process.log.read_text()
        time.sleep(interval)


def kill_tree(process):
    """SIGKILL a process that a test started, and all of its descendants."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(process.pid)
        for member in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


class Run:
    preset, base = "demo", TINY

    def __init__(self, folder, source, *overrides):
        self.folder = Path(folder) / "run"
        self.overrides = [f"data.train={source}", f"data.val={source}", f"run.dir={self.folder}", *overrides]
        self._starts = 0

    def here(self, *overrides):
        run_training(self.preset, [*self.base, *self.overrides, *overrides], None)
        return self

    def one_step(self, *overrides):
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "STOP").touch()
        return self.here(*overrides)

    def start(self, *overrides, launcher=None, env=None):
        command = [sys.executable]
        if launcher is not None:
            port = [] if "--main_process_port" in launcher else ["--main_process_port", str(free_port())]
            command += ["-m", "accelerate.commands.launch", *port, *launcher]
        command += ["train.py", self.preset, *self.base, *self.overrides, *overrides]
        self._starts += 1
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        log = self.folder.with_name(f"output-{self._starts}.txt")
        with log.open("w") as file:
            process = subprocess.Popen(command, cwd=ROOT, stdout=file, stderr=file, env=os.environ | (env or {}))
        process.log = log
        return process

    def launch(self, *overrides, launcher=None, env=None):
        self.output = finish(self.start(*overrides, launcher=launcher, env=env))
        return self

    def rows(self):
        path = self.folder / "metrics.jsonl"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def series(self, name):
        return [(row["step"], row[name]) for row in self.rows() if name in row]

    def values(self, name):
        return [value for _, value in self.series(name)]

    def record(self):
        """Everything logged that does not depend on the clock."""
        return [{name: value for name, value in row.items() if not name.startswith("perf/")} for row in self.rows()]

    def logged_step(self):
        return max((row["step"] for row in self.rows()), default=0)

    def checkpoints(self):
        return sorted((self.folder / "checkpoints").glob("step-*"))

    def copy_to(self, folder):
        copy = type(self)(folder, None)
        copy.overrides = [*self.overrides, f"run.dir={copy.folder}"]
        shutil.copytree(self.folder, copy.folder)
        return copy

    def rewind_to(self, step):
        """As if the run had been killed just after saving that step."""
        for path, saved in zip(self.checkpoints(), self.saved_steps(), strict=True):
            if saved > step:
                shutil.rmtree(path)
        assert self.saved_steps()[-1] == step
        return self

    def saved_steps(self):
        return [int(path.name.removeprefix("step-")) for path in self.checkpoints()]

    def tensors(self):
        files = self.checkpoints()[-1].glob("*.safetensors")
        return {name: tensor for file in files for name, tensor in load_file(file).items()}


class Probe(Run):
    preset = "probe"
    base = """
        train.batch_size=8 train.steps=12 train.compile=false train.precision=fp32 run.log_every=1 data.workers=0
        checkpoint.every_steps=5 wandb.mode=disabled
    """.split()  # noqa: SIM905


class Finetune(Probe):
    preset = "finetune"


def ranks_of(process):
    """The training processes under a launcher, in rank order."""
    ranks = [child for child in psutil.Process(process.pid).children() if "train.py" in child.cmdline()]
    return sorted(ranks, key=lambda child: child.environ().get("RANK"))


def finish(process, status=0):
    try:
        process.wait(400)
    finally:
        kill_tree(process) if process.poll() is None else None
    output = process.log.read_text()
    assert status is None or process.returncode == status, output
    return output


def assert_identical(run, reference):
    assert run.record() == reference.record()
    torch.testing.assert_close(run.tensors(), reference.tensors(), rtol=0, atol=0)


def assert_same_curve(run, reference, tolerance=1e-4):
    assert run.series("train/lr") == reference.series("train/lr")
    for name in ("train/loss", "val/loss", "train/grad_norm"):
        assert run.values(name) == pytest.approx(reference.values(name), abs=tolerance, rel=tolerance), name
