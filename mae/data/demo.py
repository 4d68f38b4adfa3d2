"""The demo's data: tiles of the photographs that scikit-image ships. Whole photographs are held out."""

import itertools
from importlib import resources
from pathlib import Path

from PIL import Image

from mae.errors import require
from mae.files import home_cache, replacing

_PHOTOGRAPHS = {
    "train": (
        "coffee.png",
        "hubble_deep_field.jpg",
        "ihc.png",
        "motorcycle_left.png",
        "motorcycle_right.png",
        "retina.jpg",
        "rocket.jpg",
    ),
    "val": ("astronaut.png", "chelsea.png"),
}
_SHORT_SIDES = {"train": (96, 160), "val": (96,)}
_TILE, _STRIDE = 64, 16


def demo_folder(split: str) -> Path:
    require(split in _PHOTOGRAPHS, f"The demo's data is demo:train and demo:val, not demo:{split}.")
    folder = home_cache() / "demo-v1" / split
    if not (folder / ".complete").exists():
        for name, short_side in itertools.product(_PHOTOGRAPHS[split], _SHORT_SIDES[split]):
            _cut_tiles(name, short_side, folder)
        (folder / ".complete").touch()
    return folder


def _cut_tiles(name: str, short_side: int, folder: Path) -> None:
    with (resources.files("skimage.data") / name).open("rb") as file, Image.open(file) as original:
        scale = short_side / min(original.size)
        photograph = original.convert("RGB").resize((round(original.width * scale), round(original.height * scale)))
    for left, top in itertools.product(*(range(0, side - _TILE + 1, _STRIDE) for side in photograph.size)):
        with replacing(folder / f"{Path(name).stem}-{short_side}-{top}-{left}.jpg") as scratch:
            photograph.crop((left, top, left + _TILE, top + _TILE)).save(scratch, quality=98, subsampling=0)
