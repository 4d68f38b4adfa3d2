"""Pack a folder of images into shuffled WebDataset shards."""

import io
import math
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import webdataset
from PIL import Image

from mae.console import with_progress
from mae.data.decode import Undecodable, decode
from mae.data.folder import Folder
from mae.data.sources import find
from mae.data.workers import in_workers
from mae.errors import require
from mae.files import sync

_SHARD_BYTES, _SHARD_SAMPLES = 250_000_000, 2000
_DEFAULT_QUALITY = 90
_ENDINGS = {b"\xff\xd8\xff": b"\xff\xd9", b"\x89PN": b"IEND\xaeB`\x82"}  # how a whole JPEG and a whole PNG end


class Packed(NamedTuple):
    samples: int
    shards: int
    left_out: list[str]  # a name and a reason each


def pack(source: str, out: Path, max_side: int | None = None, quality: int | None = None) -> Packed:
    images = find(source).images
    require(images, f"{source} holds shards already. `mae pack` takes a folder of images.")
    staging = out / ".packing"
    require(
        not out.exists() or (out.is_dir() and set(out.iterdir()) <= {staging}),
        f"{out} exists and is not an empty folder. Choose another place for the shards.",
    )
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)

    folder = Folder(images)  # its order is already a shuffle
    count = min(len(images), math.ceil(max(folder.sizes.sum() / _SHARD_BYTES, len(images) / _SHARD_SAMPLES)))
    classes = sorted({_class_of(folder.relative(number)) for number in range(len(images))})
    labels = {name: label for label, name in enumerate(classes)} if "" not in classes else {}
    writer = _ShardWriter(folder, staging, count, labels, max_side, quality)
    left_out = [
        line for lines in with_progress(in_workers(writer.write, range(count)), "Packing", count) for line in lines
    ]
    require(len(left_out) < len(images), f"No image in {source} can be read, such as {left_out[:1]}.")

    if labels:
        (out / "classes.txt").write_text("".join(f"{name}\n" for name in classes), "utf-8", "surrogateescape")
    for shard in staging.iterdir():  # shards appear only when all of them are whole
        shard.rename(out / shard.name)
    staging.rmdir()
    return Packed(len(images) - len(left_out), count, left_out)


@dataclass
class _ShardWriter:
    folder: Folder
    out: Path
    shard_count: int
    labels: dict[str, int]
    max_side: int | None
    quality: int | None

    def write(self, shard: int) -> list[str]:
        path, left_out = self.out / f"shard-{shard:06d}.tar", []
        keys = Counter[str]()
        with (
            path.open("wb") as file,
            webdataset.TarWriter(file, encoder=False, mtime=0, format="PAX_FORMAT") as tar,
        ):
            for number in range(shard, len(self.folder.sizes), self.shard_count):
                name = self.folder.relative(number)
                stem, _, extension = name.rpartition(".")
                try:
                    data, new_extension = self._encoded(self.folder.read(0, number))
                except Undecodable as reason:
                    left_out.append(f"{self.folder.path(number)}: {reason}")
                    continue
                keys[stem] += 1
                sample = {"__key__": _key(stem if keys[stem] == 1 else name), new_extension or extension.lower(): data}
                if self.labels:
                    sample["cls"] = str(self.labels[_class_of(name)]).encode()
                tar.write(sample)
        sync(path)
        return left_out

    def _encoded(self, data: bytes) -> tuple[bytes, str | None]:
        """The bytes to store, and their extension if they are new. Only 8-bit photographs are ever re-encoded."""
        keeps_bytes = self.max_side is None and self.quality is None
        if keeps_bytes and data[:3] in _ENDINGS and data.endswith(_ENDINGS[data[:3]]):
            return data, None
        pixels = decode(data)
        is_large = self.max_side is not None and max(pixels.shape[:2]) > self.max_side
        if pixels.dtype != np.uint8 or pixels.shape[2] not in (1, 3) or not (is_large or self.quality):
            return data, None
        image = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
        if self.max_side:
            image.thumbnail((self.max_side, self.max_side), Image.Resampling.BICUBIC, reducing_gap=None)
        image.save(encoded := io.BytesIO(), "JPEG", quality=self.quality or _DEFAULT_QUALITY)
        return encoded.getvalue(), "jpg"


def _class_of(name: str) -> str:
    return name.partition("/")[0] if "/" in name else ""


def _key(name: str) -> str:
    """webdataset ends a key at its first dot, and skips names like `__this__`."""
    key = name.replace("%", "%25").replace(".", "%2E")
    return f"%5F{key[1:]}" if key.startswith("__") else key
