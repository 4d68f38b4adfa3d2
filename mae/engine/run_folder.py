"""The run folder: who may write it, and whether it holds a run to continue."""

import fcntl
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mae.config.keys import flatten
from mae.config.loader import from_settings, load_config, to_yaml
from mae.config.resume import require_same_run
from mae.config.schema import Config
from mae.console import say
from mae.engine.checkpoint import Checkpoint, checkpoint_paths
from mae.errors import UserError, require
from mae.files import write_text

_LOCK_PATIENCE = 5  # seconds, for a job that is just ending


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self._original_config = self.path / "config.original.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.pictures = self.path / "pictures"
        self.stop = self.path / "STOP"
        self.finished = self.path / "FINISHED"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """A POSIX lock: it works over NFS, dies with this process, and is not inherited by loader workers."""
        require(not self.path.is_file(), f"run.dir={self.path} is a file. Name a folder.")
        if not ((self.path / ".lock").exists() or checkpoint_paths(self.checkpoints)):  # no job has been here
            ours = self.metrics, self.checkpoints, self.pictures, self._original_config
            clashes = ", ".join(path.name for path in ours if path.exists())
            require(not clashes, f"run.dir={self.path} is not a run's, but holds {clashes}. Name another folder.")
        self.path.mkdir(parents=True, exist_ok=True)
        deadline = time.monotonic() + _LOCK_PATIENCE
        with (self.path / ".lock").open("w") as file:
            while True:
                try:
                    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except (BlockingIOError, PermissionError):
                    if time.monotonic() > deadline:
                        raise UserError(f"Another job is writing {self.path}. Stop it, or set run.dir.") from None
                    time.sleep(0.1)
            yield

    def rows(self, start: int = 0) -> list[dict[str, Any]]:
        """The whole rows of metrics.jsonl from byte `start` on."""
        rows = []
        with self.metrics.open("rb") as file:
            file.seek(start)
            for line in file:
                with suppress(ValueError):
                    rows.append(json.loads(line))
        return rows

    def require_continues(self, config: Config, data_fingerprint: str, checkpoint: Checkpoint | None) -> None:
        """Refuse to mix this run with another one in the folder."""
        if checkpoint:
            require(
                data_fingerprint == checkpoint.state.data_fingerprint,
                f"{self.path} holds a run on other data: the files of data.train or data.val have changed.\n"
                "Restore them to resume it, or choose another run.dir.",
            )
            require_same_run(config, saved_config(checkpoint))
        elif self.config.exists() and self.metrics.exists() and self.metrics.stat().st_size:
            require_same_run(config, load_config(str(self.config)))

    def begin(self, config: Config, checkpoint: Checkpoint | None) -> str:
        """Wind the folder back to the checkpoint, or to nothing. Returns the run's W&B id."""
        step, metrics_bytes = (checkpoint.state.step, checkpoint.state.metrics_bytes) if checkpoint else (0, 0)
        if self.config.exists() and not self.metrics.exists():
            say(f"Your {self.config.name} is kept as {self.config.rename(self._original_config)}.")
        with self.metrics.open("ab") as file:
            file.truncate(min(metrics_bytes, file.tell()))
        write_text(self.config, to_yaml(config))
        self.finished.unlink(missing_ok=True)
        for path in checkpoint_paths(self.checkpoints):
            if int(path.name.removeprefix("step-")) > step:
                shutil.rmtree(damaged := self.checkpoints / f"damaged-{path.name}", ignore_errors=True)
                path.rename(damaged)

        id_file = self.path / "wandb" / "run-id"  # for a run that is killed before its first checkpoint
        if checkpoint or not id_file.exists():
            new_id = os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]  # a sweep's agent chooses it
            write_text(id_file, checkpoint.state.wandb_id if checkpoint else new_id)
        return id_file.read_text()


def saved_config(checkpoint: Checkpoint) -> Config:
    return from_settings(flatten(checkpoint.state.settings))
