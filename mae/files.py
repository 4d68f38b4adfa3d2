"""Our own files: where they are cached, their names, and writes that a kill cannot leave half done."""

import hashlib
import os
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden scratch path, which becomes `path` only if the block completes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}.{path.name}")
    try:
        yield scratch
        sync(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_sealed(path: Path, content: bytes) -> None:
    """For a cache, whose damage must be noticed: the content, then its checksum."""
    with replacing(path) as scratch:
        scratch.write_bytes(content + _seal(content))


def read_sealed(path: Path) -> bytes | None:
    """None if the file is missing, unreadable or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    return stored[:-8] if stored[-8:] == _seal(stored[:-8]) else None


def _seal(content: bytes) -> bytes:
    return b"%08x" % zlib.crc32(content, 1)  # from 1, so that no file of zeros is whole


def file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(16 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def user_path(text: str) -> Path:
    """With `~` expanded as by a shell. `Path.expanduser` raises on a name such as `~notes`."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def home_cache() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mae"
    return Path(os.environ.get("MAE_CACHE") or default)


def digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()
