"""A second data set for `elsewhere`, cut from the photographs."""

from pathlib import Path

import numpy as np
import webdataset
from PIL import Image

from benchmarks.harness import Bench


def tiles_of_photos(bench: Bench) -> Path:
    """40,000 tiles from four fifths of the photographs, and 5,000 from the others."""
    folder, random = bench.scratch / "tiles", np.random.default_rng(0)
    if not folder.exists():
        folder.mkdir(parents=True)
        photos = [Image.open(path).convert("RGB") for path in sorted(bench.jpegs().iterdir())]
        held_out = len(photos) // 5
        for name, sources in {
            "test-0": photos[:held_out],
            **{f"train-{n}": photos[held_out:] for n in range(8)},
        }.items():
            with webdataset.TarWriter(str(folder / f"{name}.tar"), mtime=0) as tar:
                for number in range(5000):
                    photo = sources[random.integers(len(sources))]
                    side = int(random.uniform(0.3, 0.9) * min(photo.size))
                    left, top = (int(random.integers(length - side)) for length in photo.size)
                    tile = photo.resize((64, 64), Image.Resampling.BICUBIC, (left, top, left + side, top + side))
                    tar.write({"__key__": str(number), "jpg": tile})
    return folder
