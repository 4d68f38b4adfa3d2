"""Random access to the samples of WebDataset shards, local or remote, plain or gzipped."""

import tarfile
import threading
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
from webdataset.tariterators import base_plus_ext

from mae.console import say, with_progress
from mae.data.cache import ShardCache
from mae.data.decode import File
from mae.data.index import (
    Row,
    Summary,
    extension_of,
    image_members,
    index_folder,
    load_summaries,
    read_range,
    read_row,
    rows_path,
    samples_in,
    save_summaries,
)
from mae.data.remote import identity, is_remote, retrying, version
from mae.data.staging import ShardFile
from mae.data.workers import in_workers
from mae.errors import RunError, UserError, require
from mae.files import digest, file_checksum, read_sealed
from mae.ranks import Ranks
from mae.redaction import redact

Result = TypeVar("Result")

_VERSIONS_ASKED = 16  # remote shards checked at the start; the rest are checked as they are fetched


class Shards:
    """Only a summary of each shard is in memory. Its rows, and the shard itself, are found when a sample is read."""

    def __init__(self, locations: list[str], cache: ShardCache, ranks: Ranks) -> None:
        self.locations, self.cache = locations, cache
        self._job = ranks.from_first(lambda: uuid.uuid4().hex)
        self._files: dict[int, tuple[ShardFile, str]] = {}
        self._manifest = ranks.from_first(lambda: manifest_path(locations).name)
        stored = ranks.from_first(lambda: load_summaries(index_folder() / self._manifest))
        self.summaries = stored or self._index(ranks)
        self.counts = np.array([summary.samples for summary in self.summaries], dtype=np.int64)
        self.fingerprint = digest([summary.digest for summary in self.summaries])
        self._checked: set[int] = set()
        self._wanted: Sequence[int] = ()

    def files(self, shard: int, number: int) -> list[File]:
        def read(path: Path, row: Row) -> list[File]:
            if row.image_size:
                return [File("", read_range(path, row.image_start, row.image_size))]
            return [File(member.name, _content(path, member)) for member in image_members(_members_at(path, row))]

        return self._with_sample(shard, number, read)

    def members(self, shard: int, number: int, extensions: Sequence[str]) -> dict[str, bytes]:
        def read(path: Path, row: Row) -> dict[str, bytes]:
            by_extension = {extension_of(member): member for member in _members_at(path, row)}
            return {name: _content(path, member) for name, member in by_extension.items() if name in extensions}

        return self._with_sample(shard, number, read)

    def key(self, shard: int, number: int) -> str:
        return base_plus_ext(self._with_sample(shard, number, _image_name))[0]

    def name(self, shard: int, number: int) -> str:
        return f"{self._with_sample(shard, number, _image_name)} in {redact(self.locations[shard])}"

    def corner(self, shard: int, number: int) -> None:
        """Each sample is a whole image."""

    def version(self, shard: int) -> str:
        return self._file(shard)[0].key

    def prefetch(self, shards: Sequence[int]) -> None:
        """Bring shards into the cache in the background, in the order given."""
        if shards != self._wanted:
            self._wanted = shards
            threading.Thread(target=self._fetch_wanted, args=(shards,), daemon=True).start()

    def _fetch_wanted(self, shards: Sequence[int]) -> None:
        with suppress(RunError, OSError):  # the read that needs the shard will meet the same failure, and report it
            for shard in shards:  # first mark those already here, so that fetching the others does not evict them
                self.cache.touch(self._file(shard)[0].key)
            for shard in shards:
                if self._wanted is shards:
                    retrying(partial(self._fetch, shard), self.locations[shard])

    def _with_sample(self, shard: int, number: int, use: Callable[[Path, Row], Result]) -> Result:
        file, rows = self._file(shard)

        def attempt() -> Result:
            self._fetch(shard)
            with suppress(FileNotFoundError):
                if shard in self._checked or read_sealed(Path(rows)):
                    self._checked.add(shard)
                    return use(file.path, read_row(rows, number))
            # Another node indexed this shard, or a cache has dropped or damaged a file.
            if file.is_staged and not file.path.exists():
                raise OSError("it was evicted at once; raise data.cache_gb")
            self._rescan(shard, file.path)
            return use(file.path, read_row(rows, number))

        return retrying(attempt, file.location)

    def _file(self, shard: int) -> tuple[ShardFile, str]:
        if shard not in self._files:
            file = ShardFile(self.locations[shard], self.cache, self._job)
            self._files[shard] = file, str(rows_path(self.summaries[shard].digest))
        return self._files[shard]

    def _fetch(self, shard: int) -> None:
        def verify(path: Path) -> None:
            if file_checksum(path) != self.summaries[shard].checksum:
                self._rescan(shard, path)  # tells a short read from a change

        self._file(shard)[0].fetch(verify)

    def _rescan(self, shard: int, path: Path) -> None:
        if self._file(shard)[0].scan(path) != self.summaries[shard]:
            (index_folder() / self._manifest).unlink(missing_ok=True)
            raise UserError(f"{redact(self.locations[shard])} has changed since it was indexed. Start again.")

    def _index(self, ranks: Ranks) -> list[Summary]:
        say(f"Indexing {len(self.locations):,} shards, once.")
        mine = self.locations[ranks.rank :: ranks.size]
        shares = ranks.each(lambda: list(with_progress(in_workers(self._summarise, mine), "Indexing", len(mine))))
        summaries = [shares[shard % ranks.size][shard // ranks.size] for shard in range(len(self.locations))]
        require(any(summary.samples for summary in summaries), f"{redact(self.locations[0])} holds no images.")
        save_summaries(index_folder() / self._manifest, summaries)
        return summaries

    def _summarise(self, location: str) -> Summary:
        """Each shard's summary is kept too, so that an interrupted or a growing index repeats no work."""
        file = ShardFile(location, self.cache, self._job)
        stored = index_folder() / f"{file.key}.summary"
        summaries = load_summaries(stored)
        if not summaries:
            retrying(lambda: file.fetch(lambda path: summaries.append(file.scan(path))), location)
            summaries = summaries[-1:] or [retrying(lambda: file.scan(file.path), location)]
            save_summaries(stored, summaries)
        return summaries[0]


def _members_at(path: Path, row: Row) -> list[tarfile.TarInfo]:
    with path.open("rb") as file:
        file.seek(row.start)
        with tarfile.open(fileobj=file, mode="r:") as tar:
            return next(samples_in(tar))


def _image_name(path: Path, row: Row) -> str:
    return next(member.name for member in _members_at(path, row) if member.offset_data == row.image_start)


def _content(path: Path, member: tarfile.TarInfo) -> bytes:
    return read_range(path, member.offset_data, member.size)


def manifest_path(locations: list[str]) -> Path:
    """The file that lists the summaries of these shards as they are now."""
    local = [location for location in locations if not is_remote(location)]
    remote = [location for location in locations if is_remote(location)]
    checked = local + remote[:: len(remote) // _VERSIONS_ASKED + 1]
    return (
        index_folder()
        / f"{digest(list(map(identity, locations)), [version(location) for location in checked])}.manifest"
    )
