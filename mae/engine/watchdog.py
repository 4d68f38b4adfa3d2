"""End a process that has stopped making progress, so that a hung job does not idle on its GPUs."""

import os
import sys
import threading
import time
import traceback


class Watchdog:
    def __init__(self, minutes: float, rank: int) -> None:
        self.minutes, self.rank = minutes, rank
        self._done = threading.Event()

    def __enter__(self) -> None:
        self.feed()
        threading.Thread(target=self._watch, args=(threading.get_ident(),), daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.stand_down()

    def feed(self) -> None:
        self._deadline = time.monotonic() + 60 * self.minutes

    def stand_down(self) -> None:
        self._done.set()

    def _watch(self, thread: int) -> None:
        while not self._done.wait(min(60, self._deadline - time.monotonic())):
            if time.monotonic() >= self._deadline:
                stack = "".join(traceback.format_stack(sys._current_frames()[thread]))
                message = (
                    f"{stack}Error: rank {self.rank} finished no step in run.stall_minutes={self.minutes:g}. Above is "
                    "where it waited; a rank that does not report is the one that hung.\n"
                )
                os.write(2, message.encode())
                os._exit(1)  # the main thread is stuck, so no exception could reach it
