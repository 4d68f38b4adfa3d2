"""Every real file gives what an independent reader gives, or is named with a reason."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from mae.data.decode import File, opened
from mae.data.sources import find
from mae.recipes.inspection import inspect
from tests.support import tiny_config, views


def read(path):
    with opened([File(str(path), None)]) as raster:
        return raster.read(raster.whole)


def test_photographs_and_odd_images(shared_data):
    paths = [*(shared_data / "odd-images").iterdir(), *(shared_data / "photos").iterdir()]
    assert len(paths) == 150 == sum(len(find(str(shared_data / name)).images) for name in ("odd-images", "photos"))
    for path in paths:
        ours = read(path).pixels
        if path.suffix == ".tif":
            theirs = np.atleast_3d(tifffile.imread(path))
        elif "16" in path.stem and path.suffix == ".png":
            theirs = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
        else:
            theirs = np.array(ImageOps.exif_transpose(Image.open(path)).convert("RGBA"))[..., :3]
        np.testing.assert_array_equal(np.broadcast_to(ours, theirs.shape), theirs, path.name)


def test_exif_turned_photograph_is_upright(shared_data):
    upright, turned = (read(shared_data / f"odd-images/Landscape_{n}.jpg").pixels.astype(int) for n in (1, 6))
    assert np.median(np.abs(upright - turned)) < 3


def test_geotiffs(shared_data, eurosat):
    gaps = {"rgb_lzw": 0.33, "cog_nodata_nan": 0.51, "float_raster_with_nodata": 0.37, "all-nodata": 1}
    paths = [*(shared_data / "geotiff").rglob("*.tif"), *eurosat.rglob("*.tif")]
    assert len(paths) == 160
    for path in paths:
        pixels, valid = read(path)
        with tifffile.TiffFile(path) as file:
            theirs = file.pages[0].asarray()
            theirs = np.moveaxis(theirs, 0, 2) if file.pages[0].axes == "SYX" else np.atleast_3d(theirs)
        if path.stem == "cogeo":  # JPEG, whose decoders may round differently
            assert np.abs(pixels.astype(int) - theirs).mean() < 0.5
        else:
            np.testing.assert_array_equal(pixels, theirs, path.name, strict=True)
        if path.stem in gaps:
            assert 1 - valid.mean() == pytest.approx(gaps[path.stem], abs=0.01)
            assert np.isfinite(pixels[valid]).all()


def test_one_file_per_band_at_mixed_resolutions(shared_data):
    folder = shared_data / "geotiff/one-file-per-band"
    (view,) = views(folder, "data.image_size=120", "data.bands=[B8A,b1,B04]").values()
    for ours, band in zip(view["images"].numpy(), ("B8A", "B01", "B04"), strict=True):
        theirs = tifffile.imread(next(folder.glob(f"*{band}.tif")))
        np.testing.assert_array_equal(ours, np.kron(theirs, np.ones((120 // len(theirs),) * 2)))


def test_inspect_names_what_is_unusable(shared_data, tmp_path):
    facts = inspect(str(shared_data / "geotiff"), tiny_config(), tmp_path / "sheet.png")
    assert facts["samples"] == 9 and "differ in their number of bands" in facts["refusal"]
    assert facts["unreadable"] == [
        {"name": f"{shared_data}/geotiff/all-nodata.tif", "reason": "it holds nothing but nodata"}
    ]


@pytest.mark.parametrize(("name", "samples"), [("odd-images", 25), ("foreign-shards", 203)])
def test_mixed_sets_are_wholly_readable(shared_data, tmp_path, name, samples):
    facts = inspect(str(shared_data / name), tiny_config(), tmp_path / "sheet.png")
    assert (facts["samples"], facts["unreadable"], facts["bands"], facts["dtype"]) == (samples, [], 3, "uint8")
