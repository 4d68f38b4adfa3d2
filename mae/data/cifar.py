"""Fetch CIFAR-100 (Alex Krizhevsky, 2009) and store it as shards."""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.error import URLError

from PIL.Image import Image
from torchvision.datasets import CIFAR100

from mae.data.pack import pack
from mae.errors import RunError, require


def download_cifar100(out: Path) -> None:
    require(not out.exists(), f"{out} exists. Choose another place for the data.")
    with tempfile.TemporaryDirectory() as scratch:
        for split in ("train", "test"):
            try:
                images = CIFAR100(scratch, train=split == "train", download=True)  # checks the archive's checksum
            except URLError as error:
                raise RunError(f"Could not download {CIFAR100.url}: {error.reason}.") from None
            pack_labelled(images, images.classes, out / split)


def pack_labelled(samples: Iterable[tuple[Image, int]], classes: Sequence[str], out: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for name in classes:
            Path(scratch, name).mkdir()
        for number, (image, label) in enumerate(samples):
            image.save(f"{scratch}/{classes[label]}/{number}.png")
        pack(scratch, out)
