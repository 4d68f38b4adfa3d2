"""The record of a run: metrics.jsonl and pictures in the run folder, and a copy of both in W&B."""

import json
import math
import os
from collections.abc import Mapping

from PIL.Image import Image

from mae.config.schema import Config
from mae.engine.curves import draw_curves
from mae.engine.run_folder import RunFolder
from mae.engine.wandb_mirror import WandbMirror
from mae.files import replacing


class Tracker:
    """Only the first rank has one."""

    def __init__(self, config: Config, folder: RunFolder, wandb_id: str) -> None:
        self.folder, self.wandb_id = folder, wandb_id
        self._file = folder.metrics.open("ab", buffering=0)
        self._wandb = None if config.wandb.mode == "disabled" else WandbMirror(config, folder, wandb_id)

    def log(self, step: int, metrics: Mapping[str, float], pictures: Mapping[str, Image] | None = None) -> None:
        for name, picture in (pictures or {}).items():
            with replacing(self.folder.pictures / f"{name}-{step:08d}.png") as scratch:
                picture.save(scratch)
        # JSON has no NaN.
        row = {"step": step} | {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        self._file.write(json.dumps(row).encode() + b"\n")
        if self._wandb:
            self._wandb.send(row)

    def draw_curves(self) -> None:
        with replacing(self.folder.pictures / "loss.png") as scratch:
            draw_curves(self.folder.rows(), scratch)

    def flush(self) -> int:
        """Put the rows so far on the disk, and return their length in bytes."""
        os.fsync(self._file.fileno())
        return self._file.tell()

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        self._file.close()
        if self._wandb:
            self._wandb.close(has_failed=error_type is not None)
