"""Failures that torch reports as a bare RuntimeError, in a line that says what to do."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from mae.errors import RunError, UserError

_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|bad_alloc")  # CUDA and MPS; the CPU
_LOST_WORKER = re.compile(r"DataLoader worker \(pid")
_LOST_RANK = re.compile(r"gloo.*(closed by peer|reset by peer|Broken pipe)|remote process exited")  # the last is NCCL's


@contextmanager
def explaining_failures(micro_batch_size: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # A wait for a dead worker ends in a vaguer error than the one that caused it.
        message = str(error.__cause__ if _LOST_WORKER.search(str(error.__cause__)) else error).strip()
        if "shared memory" in message and "out of resource" not in message:  # the latter is a GPU kernel's
            raise UserError("The loader ran out of shared memory. Enlarge /dev/shm, or lower data.workers.") from None
        if _NO_MEMORY.search(message):
            raise UserError(
                f"Out of memory. Lower train.micro_batch_size below {micro_batch_size}, or set "
                "train.activation_checkpointing=true. Neither changes the run."
            ) from None
        if _LOST_WORKER.search(message):
            hint = " If memory ran short, give the job more, or lower data.workers." * ("Killed" in message)
            raise RunError(message + hint) from None
        if _LOST_RANK.search(message):  # every survivor's traceback would bury the cause
            raise RunError(f"Another rank has failed or cannot be reached: {message.splitlines()[-1]}") from None
        raise
