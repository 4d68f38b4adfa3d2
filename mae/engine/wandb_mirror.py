"""Copy a run's record to W&B from a thread of its own, so that no failure or delay there reaches training."""

import os
import queue
import shlex
import threading
from contextlib import suppress
from typing import Any

from mae.config.keys import public_settings
from mae.config.schema import Config
from mae.console import say
from mae.engine.checkpoint import STATE_FILE, checkpoint_paths
from mae.engine.run_folder import RunFolder
from mae.files import write_text

_RESENT_BYTES = 256 << 10  # of metrics.jsonl: several times what W&B buffers
_CLOSING_SECONDS, _UPLOAD_SECONDS = 120, 3600


class WandbMirror:
    def __init__(self, config: Config, folder: RunFolder, run_id: str) -> None:
        import wandb  # here, not in the thread: loader workers may be forked in the middle of its import

        self.wandb: Any = wandb
        self.config, self.folder, self.run_id = config, folder, run_id
        self._has_failed = False
        self._delivered = folder.path / "wandb" / "delivered-bytes"
        self._rows: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        for row in self._rows_in_doubt():
            self.send(row)
        self._thread = threading.Thread(target=self._mirror, daemon=True)
        self._thread.start()

    def send(self, row: dict[str, Any]) -> None:
        self._rows.put(row)

    def close(self, *, has_failed: bool) -> None:
        self._has_failed = has_failed
        self._rows.put(None)
        self._thread.join(_UPLOAD_SECONDS if self._logs_weights() else _CLOSING_SECONDS)

    def _logs_weights(self) -> bool:
        return self.config.wandb.log_weights and self.folder.finished.exists()

    def _rows_in_doubt(self) -> list[dict[str, Any]]:
        """A killed process loses the rows that W&B had buffered, so those since the last clean end are sent again."""
        size, delivered = self.folder.metrics.stat().st_size, 0
        with suppress(FileNotFoundError, ValueError):
            delivered = int(self._delivered.read_text())
        return self.folder.rows(start=min(size, max(delivered, size - _RESENT_BYTES)))

    def _mirror(self) -> None:
        try:
            run = self._start()
            for row in iter(self._rows.get, None):
                run.log(row | self._pictures(row))
            is_offline = run.settings.mode == "offline"
            if self._logs_weights():
                run.log_artifact(self._weights())
            run.finish(exit_code=int(self._has_failed))
            write_text(self._delivered, str(self.folder.metrics.stat().st_size))
            if is_offline:
                say(f"To upload to W&B: wandb sync {shlex.quote(str(self.folder.path))}/wandb/offline-run-*")
        except Exception as error:
            say(f"W&B failed, and training goes on without it: {error}")

    def _start(self) -> Any:
        mode = self.config.wandb.mode
        chosen = os.environ.get("WANDB_MODE", "online") if mode == "auto" else mode
        if chosen == "online":
            try:
                if self.wandb.login(prompt=False, verify=False):
                    run = self._init("online")
                    say(f"W&B: {run.url}")
                    return run
                say("No W&B key, so W&B logs offline. `wandb login` adds one.")
            except Exception as error:
                say(f"W&B cannot be reached, so it logs offline: {error}")
        return self._init("offline" if chosen == "online" else chosen)

    def _init(self, mode: str) -> Any:
        config = self.config.wandb
        run = self.wandb.init(
            id=self.run_id,
            resume="allow" if mode == "online" else None,
            mode=mode,
            dir=self.folder.path,
            project=config.project,
            entity=config.entity,
            name=config.name or self.folder.path.name,
            config=public_settings(self.config),
            allow_val_change=True,
            # The command line and the console may hold a data source's secrets.
            settings=self.wandb.Settings(
                silent=True,
                console="off",
                x_disable_meta=True,
                disable_git=True,
                save_code=False,
                # Else a server that has gone away would keep this process from ever exiting.
                finish_timeout=_UPLOAD_SECONDS if config.log_weights else _CLOSING_SECONDS,
                finish_timeout_raises=True,
            ),
        )
        # W&B's own step may not go back, which ours does after a resume.
        run.define_metric("*", step_metric="step")
        return run

    def _weights(self) -> Any:
        artifact = self.wandb.Artifact(f"weights-{self.run_id}", type="model")
        checkpoint = checkpoint_paths(self.folder.checkpoints)[-1]
        for path in [*checkpoint.glob("model-*"), checkpoint / STATE_FILE]:
            artifact.add_file(str(path), policy="immutable", skip_cache=True)
        return artifact

    def _pictures(self, row: dict[str, Any]) -> dict[str, Any]:
        if "train/lr" in row:  # pictures come with an evaluation's row
            return {}
        paths = self.folder.pictures.glob(f"[!.]*-{row['step']:08d}.png")
        return {f"pictures/{path.stem.rpartition('-')[0]}": self.wandb.Image(str(path)) for path in paths}
