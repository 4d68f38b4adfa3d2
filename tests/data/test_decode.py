import io
from dataclasses import replace

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from torchvision.transforms import RandomResizedCrop

from mae.config.schema import DataConfig
from mae.data.decode import File, opened
from mae.data.raster import ArrayRaster, Box
from mae.data.transforms import DRAWS, random_box, training_view
from tests.support import encoded, loader

PHOTOS = DataConfig(file_bands=3, dtype="uint8", bands=(1, 2, 3))


def decode(data):
    with opened([File("", data)]) as raster:
        return raster.read(raster.whole).pixels


def test_photographs_match_pillows_crop_and_resize(shared_data):
    random, differences = np.random.default_rng(0), []
    for path in sorted((shared_data / "photos").iterdir())[::4]:
        image, draws = Image.open(path).convert("RGB"), random.random(DRAWS).tolist()
        top, left, height, width = random_box(Box(0, 0, image.height, image.width), PHOTOS, draws[2:])
        theirs = np.array(
            image.crop((left, top, left + width, top + height)).resize((224, 224), Image.Resampling.BICUBIC)
        )
        with opened([File("", path.read_bytes())]) as raster:
            ours = training_view(raster, None, PHOTOS, draws).pixels.permute(1, 2, 0).numpy()
        differences.append(np.abs(ours.astype(int) - (theirs[:, ::-1] if draws[0] < 0.5 else theirs)).mean())
    assert np.mean(differences) < 0.1


def test_crops_are_spread_as_torchvisions():
    torch.manual_seed(0)
    ours = [
        random_box(Box(0, 0, 375, 500), PHOTOS, draws) for draws in np.random.default_rng(0).random((4000, DRAWS - 2))
    ]
    theirs = [RandomResizedCrop.get_params(torch.empty(3, 375, 500), (0.2, 1), (3 / 4, 4 / 3)) for _ in range(4000)]
    np.testing.assert_allclose(np.mean(ours, axis=0), np.mean(theirs, axis=0), atol=4)
    np.testing.assert_allclose(np.std(ours, axis=0), np.std(theirs, axis=0), atol=4)


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize(
    ("bands", "dtype"), [(3, "uint16"), (4, "uint8"), (13, "uint16"), (2, "int16"), (5, "float32")]
)
def test_tiff_values_reach_the_batch_exactly(bands, dtype, planar, tmp_path):
    limits = np.iinfo("int16" if dtype == "float32" else dtype)
    values = np.random.default_rng(0).integers(limits.min, limits.max, (bands, 16, 16), endpoint=True).astype(dtype)
    layout = {"photometric": "minisblack", "planarconfig": "separate" if planar else "contig"}
    tifffile.imwrite(tmp_path / "a.tif", values if planar else values.transpose(1, 2, 0), **layout)
    images = loader(tmp_path, "data.crop_scale=[1,1]", "data.flip=false").build(0).inputs["images"]
    np.testing.assert_array_equal(images[0].numpy(), values, strict=True)


def test_16_bit_png_keeps_its_bits(shared_data):
    grey, colour = (
        decode((shared_data / "odd-images" / name).read_bytes()) for name in ("basn0g16.png", "basn2c16.png")
    )
    assert grey.dtype == colour.dtype == np.uint16 and (colour % 257).any()
    np.testing.assert_array_equal(colour >> 8, Image.open(shared_data / "odd-images/basn2c16.png"))


@pytest.mark.parametrize("shape", [(13, 64, 64), (64, 64, 13), (200, 64, 64), (64, 64, 200), (3, 20, 30), (20, 30, 3)])
def test_arrays_may_have_bands_first_or_last(shape):
    np.save(file := io.BytesIO(), np.zeros(shape, "float32"))
    assert decode(file.getvalue()).shape[2] in (3, 13, 200)


def test_resizing_deep_images_does_not_wrap_around():
    pixels = np.zeros((8, 8, 1), "uint16")
    pixels[:, 4:] = 65535
    config = replace(PHOTOS, file_bands=1, bands=(1,), dtype="uint16", image_size=(32, 32), crop_scale=(1, 1))
    view = training_view(ArrayRaster(pixels, is_photograph=True), None, config, [0.5] * DRAWS).pixels
    assert view.min() == 0 and view.max() == 65535


@pytest.mark.parametrize(
    "options",
    [{"subsampling": 0}, {"subsampling": 1}, {"subsampling": 2}, {"progressive": True}, {"restart_marker_rows": 1}],
    ids=str,
)
def test_any_part_of_a_jpeg_is_pillows(options):
    random = np.random.default_rng(0)
    for _ in range(100):
        height, width = random.integers(1, 70, 2).tolist()
        pixels = random.integers(0, 256, (height, width, *[3][: random.integers(2)]), np.uint8)
        data = encoded(pixels, "JPEG", **options)
        top, left = int(random.integers(height)), int(random.integers(width))
        box = Box(top, left, int(random.integers(height - top)) + 1, int(random.integers(width - left)) + 1)
        with opened([File("", data)]) as raster:
            assert np.array_equal(raster.read(box).pixels, np.atleast_3d(Image.open(io.BytesIO(data)))[box.slices])
