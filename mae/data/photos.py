"""Photographs: upright, grey or RGB, at their own depth."""

import io
import struct
import warnings

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageOps

from mae.data.raster import ArrayRaster, Box, Pixels, Raster, Tile, require_readable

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
        is_plain = image.format == "JPEG" and image.mode in ("L", "RGB") and _orientation(image) == 1
        if is_plain and data.endswith(b"\xff\xd9"):  # else it may be cut short
            return _Jpeg(data, image)
        return ArrayRaster(pixels_of(image), is_photograph=True)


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


class _Jpeg(Raster):
    """Decoded only as far down as is asked for. Most of the cost is in entropy decoding, which cannot skip ahead."""

    def __init__(self, data: bytes, image: Image.Image) -> None:
        self.data, self.height, self.width, self.bands = data, image.height, image.width, len(image.mode)

    def _read(self, box: Box) -> Tile:
        rows = min(self.height, box.top + box.height + 2)  # colour is interpolated from the rows around
        shortened = self.data.replace(self._frame_header(self.height), self._frame_header(rows), 1)
        try:  # not strict, since the rows left over are a cause for a warning
            pixels = simplejpeg.decode_jpeg(shortened, "GRAY" if self.bands == 1 else "RGB", strict=False)
        except ValueError:  # Pillow has the last word on unusual and damaged files
            pixels = np.atleast_3d(pixels_of(Image.open(io.BytesIO(self.data))))
        return Tile(pixels[box.slices])

    def _frame_header(self, rows: int) -> bytes:
        """The start of a baseline JPEG's. Any other kind has none such, and is decoded whole."""
        return struct.pack(">HHBHH", 0xFFC0, 8 + 3 * self.bands, 8, rows, self.width)


def _orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)
