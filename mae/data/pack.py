"""Pack a folder of images into shuffled WebDataset shards."""

import io
import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import webdataset
from PIL import Image

from mae.config.schema import DataConfig
from mae.console import with_progress
from mae.data.bands import band_of
from mae.data.decode import File, has_sidecar, opened
from mae.data.folder import Folder
from mae.data.labels import UNLABELLED, Labels, read_labels
from mae.data.raster import Undecodable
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


def pack(
    source: str, out: Path, max_side: int | None = None, quality: int | None = None, config: DataConfig | None = None
) -> Packed:
    config, images = config or DataConfig(), find(source).images
    require(images, f"{source} holds shards already. `mae pack` takes a folder of images.")
    staging = out / ".packing"
    require(
        not out.exists() or (out.is_dir() and set(out.iterdir()) <= {staging}),
        f"{out} exists and is not an empty folder. Choose another place for the shards.",
    )
    folder = Folder(images, group_bands=config.group_bands)  # its order is already a shuffle
    del images
    labels, samples = read_labels(folder, config), int(folder.counts[0])
    count = min(samples, math.ceil(max(folder.sizes.sum() / _SHARD_BYTES, samples / _SHARD_SAMPLES)))

    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    written = in_workers(_ShardWriter(folder, staging, count, labels, max_side, quality).write, range(count))
    left_out = [line for lines in with_progress(written, "Packing", count) for line in lines]
    require(len(left_out) < samples, f"No image in {source} can be read, such as {''.join(left_out[:1])}.")
    if labels.classes:
        lines = "".join(f"{' '.join(name.splitlines())}\n" for name in labels.classes)
        (staging / "classes.txt").write_text(lines, "utf-8", "surrogateescape")
    for file in sorted(staging.iterdir()):  # shards appear only when all of them are whole
        file.rename(out / file.name)
    staging.rmdir()
    return Packed(samples - len(left_out), count, left_out)


@dataclass
class _ShardWriter:
    folder: Folder
    out: Path
    shard_count: int
    labels: Labels
    max_side: int | None
    quality: int | None

    def write(self, shard: int) -> list[str]:
        path, left_out, keys = self.out / f"shard-{shard:06d}.tar", [], set()
        with path.open("wb") as file, webdataset.TarWriter(file, encoder=False, mtime=0, format="PAX_FORMAT") as tar:
            for row in range(shard, self.folder.counts[0], self.shard_count):
                files, name = self.folder.files(0, row), self.folder.key(0, row)
                try:
                    members = self._members(files)
                except Undecodable as reason:
                    left_out.append(f"{self.folder.name(0, row)}: {reason}")
                    continue
                stem = name.rpartition(".")[0] if len(files) == 1 else name
                keys.add(key := name if stem in keys else stem)
                label = {} if self.labels.codes[row] == UNLABELLED else {"cls": b"%d" % self.labels.codes[row]}
                tar.write({"__key__": _escaped(key), **members, **label})
        sync(path)
        return left_out

    def _members(self, files: list[File]) -> dict[str, bytes]:
        """A sample's bytes by extension. Only 8-bit photographs are ever re-encoded."""
        members = {_extension(file.name, is_band=len(files) > 1): file.read() for file in files}
        data = next(iter(members.values()))
        is_plainly_whole = data[:3] in _ENDINGS and data.endswith(_ENDINGS[data[:3]])
        if is_plainly_whole and not (self.max_side or self.quality):
            return members
        with opened(files) as raster:
            pixels, valid = raster.read(raster.whole)
        if any(map(has_sidecar, files)):
            with opened([File(file.name, file.read()) for file in files]) as alone:
                if not np.array_equal(valid, alone.read(alone.whole).valid):  # type: ignore[arg-type]
                    raise Undecodable("its nodata is in a .aux.xml or .msk file, which a shard cannot carry")
        is_large = self.max_side and max(pixels.shape[:2]) > self.max_side
        if not (raster.is_photograph and pixels.dtype == np.uint8 and (is_large or self.quality)):
            return members
        image = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
        if self.max_side:
            image.thumbnail((self.max_side, self.max_side), Image.Resampling.BICUBIC, reducing_gap=None)
        image.save(encoded := io.BytesIO(), "JPEG", quality=self.quality or _DEFAULT_QUALITY)
        return {"jpg": encoded.getvalue()}


def _extension(name: str, *, is_band: bool) -> str:
    extension = name.rpartition(".")[2].lower()
    return f"{band_of(name)[1]}.{extension}" if is_band else extension


def _escaped(key: str) -> str:
    """webdataset ends a key at its first dot, and skips names like `__this__`."""
    key = key.replace("%", "%25").replace(".", "%2E")
    return f"%5F{key[1:]}" if key.startswith("__") else key
