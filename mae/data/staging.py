"""One shard as a plain tar on this node: the file itself if it is one, else an unpacked copy in the cache."""

import gzip
import io
import tarfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

from mae.data.cache import ShardCache
from mae.data.index import Summary, build_index
from mae.data.remote import identity, is_remote, open_stream, version
from mae.errors import UserError
from mae.files import digest, file_checksum

_CHUNK = 8 << 20
_GZIP_MAGIC = b"\x1f\x8b"


class ShardFile:
    def __init__(self, location: str, cache: ShardCache, job: str) -> None:
        self.location, self.cache = location, cache
        # A command's output cannot be checked for changes, so no other job's copy of it is trusted.
        self.key = digest(identity(location), version(location) or job)
        self.is_staged = needs_staging(location)
        self.path = cache.path(self.key) if self.is_staged else Path(location)

    def fetch(self, verify: Callable[[Path], object]) -> None:
        if self.is_staged and not self.cache.touch(self.key):
            self.cache.add(self.key, self._chunks(), verify)

    def scan(self, path: Path) -> Summary:
        try:
            return build_index(path)._replace(checksum=file_checksum(path) if self.is_staged else 0)
        except tarfile.ReadError as error:
            raise self._damaged(error) from None

    def _chunks(self) -> Iterator[bytes]:
        with open_stream(self.location) as stream:
            head = stream.read(2)
            whole: Any = io.BufferedReader(_Rewound(head, stream))  # fills each chunk, where a socket would not
            try:
                if head == _GZIP_MAGIC:  # the content decides, since names lie
                    whole = gzip.GzipFile(fileobj=whole)
                yield from iter(partial(whole.read, _CHUNK), b"")
            except (EOFError, gzip.BadGzipFile, zlib.error) as error:
                raise self._damaged(error) from None

    def _damaged(self, error: Exception) -> Exception:
        if is_remote(self.location):
            return OSError(f"it is not a whole tar file ({error})")  # perhaps a short read, so it is tried again
        return UserError(f"{self.location} is not a whole tar file: {error}. Copy it again, or leave it out.")


class _Rewound(io.RawIOBase):
    """A stream that cannot seek, with its first bytes put back."""

    def __init__(self, head: bytes, rest: IO[bytes]) -> None:
        self.head, self.rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self.head.read(len(buffer)) or self.rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


def needs_staging(location: str) -> bool:
    if is_remote(location):
        return True
    with Path(location).open("rb") as file:
        return file.read(2) == _GZIP_MAGIC
