"""How much memory a run takes, and what to say when there is not enough."""

import re
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from mae.errors import UserError

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|bad_alloc")  # CUDA and MPS; the CPU


def peak_memory_gb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


@contextmanager
def explaining_out_of_memory(micro_batch_size: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "shared memory" in str(error) and "out of resource" not in str(error):  # the latter is a GPU kernel's
            raise UserError("The loader ran out of shared memory. Enlarge /dev/shm, or lower data.workers.") from None
        if not _OUT_OF_MEMORY.search(str(error)):
            raise
        raise UserError(
            f"Out of memory. Lower train.micro_batch_size below {micro_batch_size}, or set "
            "train.activation_checkpointing=true. Neither changes the run."
        ) from None
