"""When to save and when to stop. All ranks agree on both at a step boundary, without touching the device."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path

from mae.config.schema import Config
from mae.engine.runtime import IS_LAUNCHED
from mae.engine.watchdog import Watchdog
from mae.ranks import Ranks

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_STARTED = time.monotonic()
_PARENT = os.getppid()


class Stop(IntEnum):
    """Why a run stops early. Where ranks differ, the highest wins."""

    NONE = 0
    TIME_LIMIT = 1
    LAUNCHER_GONE = 2
    SCHEDULER = 3
    SIGNAL = 4
    STOP_FILE = 5

    def __str__(self) -> str:
        return (
            "",
            "run.max_minutes passed",
            "the launcher ended",
            "the scheduler asked",
            "a signal arrived",
            "the STOP file appeared",
        )[self]


class Interrupted(Exception):
    """The run is stopping, so the evaluation under way is given up."""


class Stopper:
    def __init__(self, config: Config, stop_file: Path, ranks: Ranks) -> None:
        self.stop_file, self.ranks = stop_file, ranks
        self.max_minutes, self.save_minutes = config.run.max_minutes, config.checkpoint.every_minutes
        self.reason = Stop.NONE
        self.save_is_due = False
        self.watchdog = Watchdog(config.run.stall_minutes, ranks.rank)
        # Signals and exit statuses do not pass through srun and the launcher, so a batch script talks through files.
        self._mailbox = Path(os.environ["MAE_MAILBOX"]) if "MAE_MAILBOX" in os.environ else None
        self._signalled = False
        self._last_save = time.monotonic()

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        def note(*_: object) -> None:
            self._signalled = True

        earlier = {number: signal.signal(number, note) for number in STOP_SIGNALS}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def poll(self) -> None:
        """Agree on `reason` and `save_is_due`. Every rank must call this equally often."""
        reason, save_is_due = self.ranks.highest(self._own_reason(), _has_passed(self.save_minutes, self._last_save))
        self.reason, self.save_is_due = self.reason or Stop(reason), bool(save_is_due)
        self.watchdog.feed()

    def interrupt_if_asked(self) -> None:
        self.poll()
        if self.reason:
            raise Interrupted

    def saved(self) -> None:
        self._last_save = time.monotonic()

    def acknowledge(self, *, is_finished: bool) -> None:
        """Once the last step is on disk: consume the STOP file, and tell a batch script whether to come back."""
        if self.stop_file.exists():  # it may have appeared during the save
            self.reason = Stop.STOP_FILE
            self.stop_file.unlink()
        if self._mailbox and not is_finished and self.reason != Stop.STOP_FILE:
            (self._mailbox / "requeue").touch()

    def _own_reason(self) -> Stop:
        if self.ranks.is_first and self.stop_file.exists():
            return Stop.STOP_FILE
        if self._signalled:
            return Stop.SIGNAL
        if self.ranks.is_first and self._mailbox and (self._mailbox / "stop").exists():
            return Stop.SCHEDULER
        if IS_LAUNCHED and os.getppid() != _PARENT:  # orphans would hold the GPUs and the run folder
            return Stop.LAUNCHER_GONE
        return Stop.TIME_LIMIT if _has_passed(self.max_minutes, _STARTED) else Stop.NONE


def _has_passed(minutes: float | None, since: float) -> bool:
    return minutes is not None and time.monotonic() - since >= 60 * minutes
