"""Write checkpoints in the background, through a bounded amount of host memory."""

import queue
import shutil
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from mae.config.schema import CheckpointConfig
from mae.engine.checkpoint import STATE_FILE, RunState, checkpoint_paths, state_text
from mae.errors import RunError
from mae.files import file_checksum, sync, write_text

_PART_BYTES = 10**9
_ALIGNMENT = 64


class CheckpointWriter:
    """Training pauses only to copy its state into buffers. They are reused, since touching fresh memory is slow."""

    def __init__(self, folder: Path, config: CheckpointConfig) -> None:
        self.folder, self.keep = folder, config.keep
        self._scratch = folder / ".partial"
        budget = int(config.buffer_gb * 1e9)
        self._part_bytes = min(_PART_BYTES, budget // 2)
        self._free: queue.LifoQueue[Tensor] = queue.LifoQueue()
        for _ in range(budget // self._part_bytes):
            self._free.put(torch.empty(0, dtype=torch.uint8))  # grown on first use
        self._thread = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None

    def save(self, state: RunState, groups: Mapping[str, Iterable[tuple[str, Tensor]]]) -> None:
        self.wait()
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._scratch.mkdir(parents=True)
        parts, may_write = {}, threading.Event()
        self._thread.submit(may_write.wait)  # writing would slow the copying, so it waits while there are buffers
        try:
            for group, tensors in groups.items():
                for number, (buffer, copies) in enumerate(self._copy(tensors)):
                    name = f"{group}-{number:02d}.safetensors"
                    parts[name] = self._thread.submit(self._write_part, name, buffer, copies)
                    if self._free.empty():
                        may_write.set()
        finally:
            may_write.set()
        self._saving = self._thread.submit(self._commit, state, parts)

    def wait(self) -> None:
        """Return when the save under way is on disk, or raise its failure."""
        saving, self._saving = self._saving, None
        try:
            if saving:
                saving.result()
        except (OSError, SafetensorError) as error:
            shutil.rmtree(self._scratch, ignore_errors=True)
            raise RunError(
                f"Could not write a checkpoint in {self.folder}: {error}. Earlier ones are intact."
            ) from None

    def check(self) -> None:
        """Raise the failure of a save that has ended, without waiting for one that has not."""
        if self._saving and self._saving.done():
            self.wait()

    def _copy(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
        buffer, used = self._free.get(), 0
        copies: dict[str, Tensor] = {}
        for name, tensor in tensors:
            if copies and used + tensor.nbytes > len(buffer):
                yield buffer, copies
                buffer, used, copies = self._free.get(), 0, {}
            if tensor.nbytes > len(buffer):
                buffer = torch.empty(max(self._part_bytes, tensor.nbytes), dtype=torch.uint8)
            copies[name] = buffer[used : used + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
            used += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        yield buffer, copies

    def _write_part(self, name: str, buffer: Tensor, tensors: dict[str, Tensor]) -> int:
        path = self._scratch / name
        try:
            save_file(tensors, path)
        finally:
            self._free.put(buffer)
        path.chmod(self._scratch.stat().st_mode & 0o666)  # safetensors would leave it readable by its owner alone
        sync(path)
        return file_checksum(path)

    def _commit(self, state: RunState, parts: dict[str, Future[int]]) -> None:
        """Rename the whole checkpoint into place, and only then remove older ones."""
        write_text(self._scratch / STATE_FILE, state_text(state, {name: part.result() for name, part in parts.items()}))
        sync(self._scratch)
        self._scratch.rename(self.folder / f"step-{state.step:08d}")
        sync(self.folder)
        for old in checkpoint_paths(self.folder)[: -self.keep]:
            shutil.rmtree(old.rename(self._scratch))  # a kill must not leave half of it under its name
