"""Where each sample lies in a plain tar. Members group into samples by webdataset's rules."""

import itertools
import json
import os
import re
import struct
import tarfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from webdataset.tariterators import base_plus_ext

from mae.data.bands import band_of, band_order
from mae.data.decode import IMAGE_EXTENSIONS
from mae.data.sources import is_clutter, is_image
from mae.files import digest, home_cache, read_sealed, write_sealed

FORMAT_VERSION = 1
_ROW = struct.Struct("<4q")
_METADATA_MEMBER = re.compile(r"__[^/]*__($|/)")
_DIGESTED_SAMPLES = 8


class Row(NamedTuple):
    """Byte offsets of one sample: all its members, and its image's data."""

    start: int
    stop: int
    image_start: int
    image_size: int  # 0 where each band is a member of its own


class Summary(NamedTuple):
    samples: int
    size: int  # bytes, unpacked
    digest: str  # of the members' names, sizes and places, and of a few images; also names the file of rows
    unused: int  # images that share a sample with the one that is used
    checksum: int = 0  # of all bytes, for a shard that is copied into the cache


def index_folder() -> Path:
    return home_cache() / f"index-v{FORMAT_VERSION}"


def rows_path(shard_digest: str) -> Path:
    return index_folder() / f"{shard_digest}.rows"


def save_summaries(path: Path, summaries: list[Summary]) -> None:
    write_sealed(path, json.dumps(summaries).encode())


def load_summaries(path: Path) -> list[Summary]:
    """Empty if they are lost or damaged. An index is a cache, and is then built again."""
    return [Summary(*fields) for fields in json.loads(read_sealed(path) or "[]")]


def read_row(path: str, number: int) -> Row:
    return Row(*_ROW.unpack(read_range(path, number * _ROW.size, _ROW.size)))


def read_range(path: str | Path, start: int, size: int) -> bytes:
    """No file stays open between reads, so any number of shards fits the limit on descriptors."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        data = os.pread(descriptor, size, start)
    finally:
        os.close(descriptor)
    if len(data) < size:
        raise OSError(f"{path} is shorter than when it was indexed")
    return data


def build_index(path: Path) -> Summary:
    """Scan a tar and store its rows. Raises `tarfile.ReadError` if it is not a whole tar."""
    rows, names, unused = [], [], 0
    with tarfile.open(path, "r:") as tar:
        samples = list(samples_in(tar))
        uses = Counter(extension_of(member) for members in samples for member in members if is_image(member.name))
        for members in samples:
            stop = members[-1].offset_data + members[-1].size
            for parts in _pictures_in(members, uses):
                rows.append(Row(members[0].offset, stop, parts[0].offset_data, parts[0].size * (len(parts) == 1)))
                names.append(parts[0].name)
                unused -= len(parts)
        unused += uses.total()
        end = tar.offset
    # tarfile takes a cut at or inside a header, or a damaged header, for the end of the archive.
    with path.open("rb") as file:
        file.seek(end)
        tail = file.read(2 * tarfile.RECORDSIZE)
    if len(tail) < tarfile.BLOCKSIZE or any(tail):
        raise tarfile.ReadError(f"it breaks off after {len(rows)} samples")

    spread = rows[:: len(rows) // _DIGESTED_SAMPLES + 1]
    contents = [
        read_range(path, row.image_start, min(row.stop - row.image_start, row.image_size or 1 << 9, 1 << 16))
        for row in spread
    ]
    table = b"".join(_ROW.pack(*row) for row in rows)
    summary = Summary(len(rows), path.stat().st_size, digest(names, table, contents), unused)
    write_sealed(rows_path(summary.digest), table)
    return summary


def samples_in(tar: tarfile.TarFile) -> Iterator[list[tarfile.TarInfo]]:
    """Runs of members whose names agree up to the first dot. A name that comes again begins a new sample."""
    files = (
        member
        for member in tar
        if member.isreg()
        and not _METADATA_MEMBER.match(member.name)
        and not any(part not in (".", "..") and is_clutter(part) for part in member.name.split("/"))
    )
    for key, members in itertools.groupby(files, lambda member: base_plus_ext(member.name)[0]):
        sample: dict[str, tarfile.TarInfo] = {}
        for member in members if key is not None else ():
            if member.name in sample:
                yield list(sample.values())
                sample = {}
            sample[member.name] = member
        if sample:
            yield list(sample.values())


def image_members(members: list[tarfile.TarInfo]) -> list[tarfile.TarInfo]:
    """A sample's bands, or else its image: `x.jpg` before `x.mask.png`, and both before `x.npy`, often an embedding."""

    def rank(member: tarfile.TarInfo) -> tuple[bool, bool]:
        extension = extension_of(member)
        return extension.endswith("npy"), extension not in IMAGE_EXTENSIONS

    images = [member for member in members if is_image(member.name)]
    if len(images) > 1 and len(bands := [member for member in images if band_of(member.name)[1]]) > 1:
        return sorted(bands, key=lambda member: band_order(band_of(member.name)[1]))
    return sorted(images, key=rank)[:1]


def _pictures_in(members: list[tarfile.TarInfo], uses: Counter[str]) -> list[list[tarfile.TarInfo]]:
    """In a tar of plain files, a.v2.jpg and a.v3.jpg are two pictures. A field, as in a.rgb.png, would recur."""
    used, images = image_members(members), [member for member in members if is_image(member.name)]
    if len(images) > len(used) == 1 and all(
        "." in (field := extension_of(image)) and uses[field] == 1 for image in images
    ):
        return [[image] for image in images]
    return [used] if used else []


def extension_of(member: tarfile.TarInfo) -> str:
    return base_plus_ext(member.name)[1].lower()
