"""The `perf/` metrics: rate, utilisation, waiting and memory."""

import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from mae.console import say

Item = TypeVar("Item")

_STARVED_ROWS = 3  # in a row, before input is blamed


class Speedometer:
    def __init__(self, device: torch.device, dtype: torch.dtype, batch_size: int, flops_per_step: float) -> None:
        """`flops_per_step` is this rank's share."""
        self.device, self.batch_size = device, batch_size
        self._ideal_step_seconds = flops_per_step / matmul_rate(device, dtype)
        self._starved_rows = 0
        self.restart()

    def restart(self) -> None:
        self._since, self._waited = time.perf_counter(), 0.0

    def wait_for(self, items: Iterator[Item]) -> Item:
        start = time.perf_counter()
        item = next(items)
        self._waited += time.perf_counter() - start
        return item

    @contextmanager
    def paused(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._since += time.perf_counter() - start

    def row(self, steps: int) -> dict[str, float]:
        """Figures for the `steps` since the last row. The device must have finished them."""
        seconds = time.perf_counter() - self._since
        row = {
            "perf/images_per_s": steps * self.batch_size / seconds,
            "perf/mfu": steps * self._ideal_step_seconds / seconds,
            "perf/data_wait": self._waited / seconds,
            "perf/memory_gb": peak_memory_gb(self.device),
        }
        self._mention_waiting(row["perf/data_wait"])
        self.restart()
        return row

    def _mention_waiting(self, share: float) -> None:
        if self._starved_rows == _STARVED_ROWS:
            return
        is_starved = share > (0.5 if self.device.type == "cpu" else 0.1)  # a CPU has to decode in any case
        self._starved_rows = self._starved_rows + 1 if is_starved else 0
        if self._starved_rows == _STARVED_ROWS:
            say(
                f"Training waits for input {share:.0%} of the time. Give each rank more cores and data.workers, or "
                "make photographs cheaper to read: mae pack FOLDER OUT --max-side 500 --quality 90."
            )


def peak_memory_gb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second in a large matrix product: the ceiling for `perf/mfu`, on any device."""
    side = {"cuda": 8192, "cpu": 768}.get(device.type, 2048)
    matrix = torch.rand(side, side, device=device, dtype=dtype)
    timings = []
    for _ in range(4):
        start = time.perf_counter()
        torch.nn.functional.linear(matrix, matrix)[0, 0].item()
        timings.append(time.perf_counter() - start)
    if device.type == "cuda":
        del matrix
        torch.cuda.reset_peak_memory_stats(device)
    return 2 * side**3 / min(timings)
