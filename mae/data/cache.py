"""Whole unpacked shards, kept on each node."""

import errno
import os
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from mae.errors import require
from mae.files import sync, user_path


class ShardCache:
    """A folder that all of a node's processes share, and that never outgrows its limit.

    Room is claimed before it is written to, by evicting the shards used longest ago. Readers hold no lock: they open a
    shard for each read, and fetch it again if it has gone.
    """

    def __init__(self, folder: str | None, limit_gb: float) -> None:
        self.is_default = folder is None
        self.folder = user_path(folder or f"{tempfile.gettempdir()}/mae-shards-{os.getuid()}")
        require(not self.folder.is_file(), f"data.cache_dir={self.folder} is a file. Name a folder.")
        self.limit = int(limit_gb * 1e9)

    def path(self, key: str) -> Path:
        return self.folder / f"{key}.mae-shard"

    def touch(self, key: str) -> bool:
        """Mark a shard as wanted, and say whether it is here."""
        with suppress(FileNotFoundError):
            os.utime(self.path(key))
            return True
        return False

    def add(self, key: str, chunks: Iterable[bytes], verify: Callable[[Path], object]) -> None:
        """Store a shard, unless another process does so first. It appears only once `verify` has passed it."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        is_ours = not self.is_default or self.folder.stat().st_uid == os.getuid()
        require(is_ours, f"{self.folder} belongs to another user. Set data.cache_dir.")
        partial = self.folder / f"{key}.mae-partial"
        with self._lock(key):
            if self.touch(key):
                return
            try:
                with partial.open("wb") as file:
                    for chunk in chunks:
                        size = file.tell() + len(chunk)
                        require(size <= self.limit, "A shard is larger than the whole cache. Raise data.cache_gb.")
                        with self._lock("room"):
                            self._evict_for(len(chunk))
                            file.truncate(size)
                        file.write(chunk)
                verify(partial)
                sync(partial)
                with self._lock("room"):
                    partial.rename(self.path(key))
            except BaseException:
                with self._lock("room"):
                    partial.unlink(missing_ok=True)
                raise

    def _evict_for(self, wanted: int) -> None:
        files = {path: path.stat() for path in self.folder.glob("*.mae-*")}  # never a file of the user's
        excess = sum(status.st_size for status in files.values()) + wanted - self.limit
        for path in sorted(files, key=lambda path: files[path].st_mtime_ns):
            if excess <= 0:
                return
            with suppress(Timeout), self._lock(path.stem).acquire(blocking=False):  # spares downloads under way
                path.unlink()
                excess -= files[path].st_size
        if excess > 0:
            raise OSError(errno.ENOSPC, "downloads under way fill the cache; raise data.cache_gb")

    def _lock(self, name: str) -> FileLock:
        return FileLock(self.folder / "locks" / name)
