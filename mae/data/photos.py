"""Photographs: upright, grey or RGB, at their own depth."""

import io
import warnings
from contextlib import suppress

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageOps

from mae.data.raster import ArrayRaster, Pixels, Raster, require_readable

# Pillow knows these, but only identifies them or hands them to another program.
_NOT_PICTURES = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}
PHOTO_EXTENSIONS = {"mpo"} | {
    extension[1:]
    for extension, name in Image.registered_extensions().items()
    if name in Image.OPEN and name not in _NOT_PICTURES
}
_FORMATS = [name for name in Image.ID if name not in _NOT_PICTURES]
_GREY_MODES = {"1", "L", "LA", "La"}
_DEEP_MODES = {"I", "F", "I;16", "I;16B", "I;16L"}

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # our own limit is checked instead


def open_photo(data: bytes) -> Raster:
    with Image.open(io.BytesIO(data), formats=["JPEG"] if data.startswith(b"\xff\xd8") else _FORMATS) as image:
        require_readable(image.height, image.width, 1)
        return ArrayRaster(_pixels(image, data), is_photograph=True)


def pixels_of(image: Image.Image) -> Pixels:
    """Changes the image."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode in _DEEP_MODES:
        return np.array(image, np.uint16 if (image.format, image.mode) == ("PPM", "I") else None)
    image.info.pop("transparency", None)  # alpha is dropped
    return np.array(image.convert("L" if image.mode in _GREY_MODES else "RGB"))


def upright(pixels: Pixels, data: bytes) -> Pixels:
    """Turn pixels that another reader decoded, as the file's EXIF tag asks."""
    with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
        orientation = _orientation(image)
    turns = {3: 2, 4: 2, 5: 1, 6: 3, 7: 3, 8: 1}.get(orientation, 0)
    return np.ascontiguousarray(np.rot90(pixels[:, ::-1] if orientation in (2, 4, 5, 7) else pixels, turns))


def _pixels(image: Image.Image, data: bytes) -> Pixels:
    if image.format == "JPEG" and image.mode in ("L", "RGB") and _orientation(image) == 1:
        with suppress(ValueError):  # Pillow has the last word on unusual and damaged files
            return simplejpeg.decode_jpeg(data, colorspace="GRAY" if image.mode == "L" else "RGB")
    return pixels_of(image)


def _orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)
