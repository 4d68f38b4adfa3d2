"""Image files on disk, read in place."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mae.data.cache import digest
from mae.data.remote import retrying

_DIGESTED_FILES = 64


class Folder:
    """Looks like one shard. Files stand in the order of their names' hashes, so any stretch is a fair sample."""

    def __init__(self, paths: list[str]) -> None:
        self.root = Path(os.path.commonpath([str(Path(min(paths)).parent), str(Path(max(paths)).parent)]))
        skipped = len(str(self.root).rstrip("/")) + 1
        names = sorted((os.fsencode(path[skipped:]) for path in paths), key=lambda name: hashlib.md5(name).digest())
        self._names = np.array(names)  # one block of memory, which forked workers share and never copy
        self.counts = np.array([len(names)], dtype=np.int64)
        self.sizes = np.array([_size(self.path(number)) for number in range(len(names))])
        spread = [number for number in range(0, len(names), len(names) // _DIGESTED_FILES + 1) if self.sizes[number]]
        self.fingerprint = digest(names, self.sizes.tobytes(), [_head(self.path(number)) for number in spread])

    def relative(self, number: int) -> str:
        return os.fsdecode(self._names[number])

    def path(self, number: int) -> str:
        return f"{self.root}/{self.relative(number)}"

    def read(self, shard: int, number: int) -> bytes:
        path = self.path(number)
        return retrying(Path(path).read_bytes, path) if self.sizes[number] else b""

    def name(self, shard: int, number: int) -> str:
        return self.path(number)

    def prefetch(self, shards: Sequence[int]) -> None:
        """Files are read where they are."""


def _size(path: str) -> int:
    try:
        return os.stat(path).st_size  # noqa: PTH116
    except FileNotFoundError:  # a broken link counts as an empty file
        return 0


def _head(path: str) -> bytes:
    with Path(path).open("rb") as file:
        return file.read(1 << 16)
