"""The cost of resuming early and late in a run."""

import json
import statistics
from dataclasses import replace
from pathlib import Path

from benchmarks.harness import Bench, isolated, seconds_of, table
from mae.config.schema import Config
from mae.engine.checkpoint import STATE_FILE, checkpoint_paths, open_checkpoint, state_text
from mae.engine.run_folder import RunFolder
from mae.recipes.session import train


def resume(bench: Bench) -> None:
    timings: dict[int, list[float]] = {10: [], 1_000_000: []}
    for step in list(timings) * 3:
        config = bench.config("demo", "train.steps=2000000")
        isolated(_one_step, config)
        _move_to(RunFolder(str(config.run.dir)), step, config.run.log_every)
        timings[step].append(isolated(_one_step, config))
    rows = [(f"{step:,}", statistics.median(seconds)) for step, seconds in timings.items()]
    table("Resume the demo, take one step, save and stop; imports left out", ["From step", "Seconds"], rows)


def _one_step(config: Config) -> float:
    folder = RunFolder(str(config.run.dir))
    folder.path.mkdir(exist_ok=True)
    folder.stop.touch()
    return seconds_of(lambda: train(config))


def _move_to(folder: RunFolder, step: int, log_every: int) -> None:
    """Relabel the checkpoint, and give it the record that a run stopped at that step would have."""
    rows = [{"step": logged, "train/loss": 1.0, "train/lr": 1e-4} for logged in range(log_every, step, log_every)]
    size = folder.metrics.write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path(folder.path / "wandb/delivered-bytes").write_text(str(size))
    path = checkpoint_paths(folder.checkpoints)[-1]
    state = replace(open_checkpoint(path).state, step=step, metrics_bytes=size)
    (path / STATE_FILE).write_text(state_text(state, json.loads((path / STATE_FILE).read_text())["files"]))
    path.rename(path.with_name(f"step-{step:08d}"))
