"""From a file's bytes to its pixels, [height, width, bands], at the file's own depth. Content decides the format."""

import io
import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from mae.errors import RunError, UserError

Pixels = NDArray[Any]

# Pillow knows these, but only identifies them or hands them to another program.
_NOT_PICTURES = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}
IMAGE_EXTENSIONS = {"npy", "mpo"} | {
    extension[1:]
    for extension, name in Image.registered_extensions().items()
    if name in Image.OPEN and name not in _NOT_PICTURES
}
_PILLOW_FORMATS = [name for name in Image.ID if name not in _NOT_PICTURES]
_GREY_MODES = {"1", "L", "LA", "La"}
_DEEP_MODES = {"I", "F", "I;16", "I;16B", "I;16L"}
_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


class Undecodable(Exception):
    """The bytes hold no usable image. The message says why."""


def decode(data: bytes) -> Pixels:
    if not data:
        raise Undecodable("the file is empty")
    try:
        pixels = _decode(data)
    except (Undecodable, RunError):
        raise
    except Image.UnidentifiedImageError:
        raise Undecodable("it is not an image in any known format") from None
    except Exception as error:  # decoders raise all kinds on damaged input
        raise Undecodable(str(error) or type(error).__name__) from None
    return pixels[..., None] if pixels.ndim == 2 else pixels


def _decode(data: bytes) -> Pixels:
    if data.startswith(b"\xff\xd8"):
        with suppress(ValueError):  # Pillow has the last word on unusual and damaged JPEGs
            return _decode_jpeg(data)
    if data.startswith(b"\x93NUMPY"):
        return _decode_array(data)
    if _is_deep_colour_png(data) or (data.startswith(_TIFF_MAGIC) and not _is_photo_tiff(data)):
        return _decode_raster(data)
    with Image.open(io.BytesIO(data), formats=_PILLOW_FORMATS) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode in _DEEP_MODES:
            return np.array(image)
        return np.array(image.convert("L" if image.mode in _GREY_MODES else "RGB"))


def _decode_jpeg(data: bytes) -> Pixels:
    """libjpeg-turbo straight into an array."""
    with Image.open(io.BytesIO(data), formats=["JPEG"]) as header:
        if header.mode not in ("L", "RGB") or header.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            raise ValueError("needs converting or turning")
        return simplejpeg.decode_jpeg(data, colorspace="GRAY" if header.mode == "L" else "RGB")


def _decode_array(data: bytes) -> Pixels:
    array = np.load(io.BytesIO(data), allow_pickle=False)
    if array.ndim not in (2, 3) or array.dtype.kind not in "uif" or not array.size:
        raise Undecodable(f"an array of shape {array.shape} and type {array.dtype} is not an image")
    bands_first = array.ndim == 3 and _has_bands_first(*array.shape)
    return array.transpose(1, 2, 0) if bands_first else array


def _has_bands_first(first: int, middle: int, last: int) -> bool:
    """Two equal sides are a square image's. Failing that, the bands are the shorter end."""
    return first != middle and (middle == last or first < last)


def _is_deep_colour_png(data: bytes) -> bool:
    """Pillow would keep only 8 of the 16 bits."""
    return data.startswith(b"\x89PNG") and data[24:25] == b"\x10" and data[25:26] != b"\0"


def _is_photo_tiff(data: bytes) -> bool:
    """Whether Pillow reads this TIFF whole. It drops extra bands, and bits, without a word."""
    with suppress(Image.UnidentifiedImageError), Image.open(io.BytesIO(data), formats=["TIFF"]) as image:
        tags = image.tag_v2  # type: ignore[attr-defined]
        has_plain_bands = 0 not in tags.get(TiffImagePlugin.EXTRASAMPLES, ())
        is_unsigned = set(tags.get(TiffImagePlugin.SAMPLEFORMAT, (1,))) == {1}
        is_shallow = max(tags.get(TiffImagePlugin.BITSPERSAMPLE, (1,))) <= 8 or image.mode.startswith("I;16")
        return has_plain_bands and is_unsigned and is_shallow
    return False


def _decode_raster(data: bytes) -> Pixels:
    try:
        import rasterio
    except ImportError:
        raise UserError("Many-band and 16-bit colour images need rasterio: pip install rasterio.") from None
    with warnings.catch_warnings(action="ignore"), rasterio.MemoryFile(data) as file, file.open() as raster:
        bands = [band for band, meaning in enumerate(raster.colorinterp, 1) if meaning.name != "alpha"]
        return raster.read(bands).transpose(1, 2, 0)
