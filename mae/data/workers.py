"""An ordered parallel map. Torch's loader provides the processes: they share tensors and exit with their parent."""

import gc
import itertools
import multiprocessing
import os
import signal
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from torch.utils.data import DataLoader

from mae.errors import RunError

Item = TypeVar("Item")
Result = TypeVar("Result")

PREFETCH = 2  # items that each worker is given ahead of the one last returned


def cores_per_rank() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def in_workers(
    work: Callable[[Item], Result], items: Sequence[Item], workers: int | None = None
) -> Generator[Result, None, None]:
    """`map(work, items)`, run ahead in `workers` processes: by default one a core; with 0, in this one."""
    workers = min(cores_per_rank(), 16) if workers is None else workers
    workers = min(workers, len(items)) if len(items) > 1 else 0
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        loader: Any = DataLoader(
            items,  # type: ignore[arg-type]
            batch_size=None,
            collate_fn=partial(_outcome, work),
            num_workers=workers,
            prefetch_factor=PREFETCH if workers else None,
            worker_init_fn=_ignore_stop_signals,
        )
        earlier = set(multiprocessing.active_children())
        gc.freeze()  # a worker must not collect this process's garbage: freeing a CUDA tensor would abort it
        outcomes = iter(loader)
        gc.unfreeze()
    processes = set(multiprocessing.active_children()) - earlier
    try:
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
            yield outcome
    finally:
        del outcomes  # ends the workers now, even while a traceback holds this frame
        for process in processes:
            process.kill()  # one that is stuck in a read would keep this process from exiting


def in_chunks(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """`in_workers` for many small items, where passing each alone would cost more than the work."""
    size = min(256, len(items) // (4 * cores_per_rank()) + 1)
    chunks = [items[start : start + size] for start in range(0, len(items), size)]
    return itertools.chain.from_iterable(in_workers(partial(_mapped, work), chunks))


def _mapped(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    return [work(item) for item in items]


def _outcome(work: Callable[[Item], Result], item: Item) -> Result | Exception:
    try:
        return work(item)
    except (RunError, OSError) as error:
        return error  # torch would wrap its message in a traceback


def _ignore_stop_signals(_worker: int) -> None:
    """Schedulers and terminals signal every process of a job. The trainer needs its workers until it has saved."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
