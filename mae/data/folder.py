"""Image files on disk, read in place."""

import hashlib
import itertools
import os
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mae.data.bands import band_of, band_order
from mae.data.decode import File, has_sidecar
from mae.data.remote import retrying
from mae.files import digest

_DIGESTED_FILES = 64
_READ_WHOLE_BYTES = 1 << 20


class Folder:
    """Looks like one shard. Samples stand in the order of their names' hashes, so any stretch is a fair draw."""

    def __init__(self, paths: list[str], *, group_bands: bool = True) -> None:
        self.root = Path(os.path.commonpath([str(Path(min(paths)).parent), str(Path(max(paths)).parent)]))
        skipped = len(str(self.root).rstrip("/")) + 1

        def place(name: str) -> tuple[bytes, tuple[int, str], bytes]:
            sample, band = band_of(name) if group_bands else (name, "")
            return hashlib.md5(os.fsencode(sample)).digest(), band_order(band), os.fsencode(name)

        places = sorted(place(path[skipped:]) for path in paths)
        # Blocks of memory, which forked workers share and never copy.
        self._names = np.array([name for *_, name in places])
        file_counts = [len(list(files)) for _, files in itertools.groupby(places, lambda place: place[0])]
        self._starts = np.cumsum([0, *file_counts])
        self.sizes = np.array([_size(self._path(number)) for number in range(len(places))])
        self.counts = np.array([len(file_counts)], dtype=np.int64)

        spread = range(0, len(places), len(places) // _DIGESTED_FILES + 1)
        heads = [File(self._path(number), None).read(1 << 16) for number in spread if self.sizes[number]]
        self.fingerprint = digest(
            *(zlib.crc32(array.tobytes()) for array in (self._names, self._starts, self.sizes)), heads
        )

    def files(self, shard: int, row: int) -> list[File]:
        return [self._file(number) for number in range(self._starts[row], self._starts[row + 1])]

    def key(self, shard: int, row: int) -> str:
        """The sample's path within the folder; of files that hold a band each, the part that they share."""
        first, stop = self._starts[row : row + 2]
        name = os.fsdecode(self._names[first])
        return name if stop == first + 1 else band_of(name)[0][:-1] or self.root.name

    def name(self, shard: int, row: int) -> str:
        return f"{self.root}/{self.key(shard, row)}"

    def corner(self, shard: int, row: int) -> None:
        """Each sample is a whole image."""

    def prefetch(self, shards: Sequence[int]) -> None:
        """Files are read where they are."""

    def _path(self, number: int) -> str:
        return f"{self.root}/{os.fsdecode(self._names[number])}"

    def _file(self, number: int) -> File:
        path, size = self._path(number), self.sizes[number]
        if size > _READ_WHOLE_BYTES or (path.lower().endswith((".tif", ".tiff")) and has_sidecar(File(path, None))):
            return File(path, None)
        return File(path, retrying(File(path, None).read, path) if size else b"")


def _size(path: str) -> int:
    try:
        return os.stat(path).st_size  # noqa: PTH116
    except FileNotFoundError:  # a broken link counts as an empty file
        return 0
