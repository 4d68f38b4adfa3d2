"""From a sample's files to a raster. Content decides the format, never the name."""

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO, Literal, NamedTuple

import numpy as np
from numpy.lib import format as npy
from PIL import Image
from PIL import TiffImagePlugin as tiff

from mae.data.bands import band_of
from mae.data.geotiff import GdalRaster
from mae.data.photos import PHOTO_EXTENSIONS, open_photo, upright
from mae.data.raster import ArrayRaster, BandStack, Raster, Undecodable
from mae.errors import RunError

IMAGE_EXTENSIONS = PHOTO_EXTENSIONS | {"npy"}
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TIFF_COLOURS = {0: 1, 1: 1, 2: 3, 3: 1, 5: 4, 6: 3}  # bands in grey, RGB, palette, CMYK and YCbCr images
_JPEG_2000 = b"\0\0\0\x0cjP  "
_GEO_TAGS = {33550, 33922, 34264, 34735, 42112, 42113}  # georeferencing; GDAL's metadata and nodata


class File(NamedTuple):
    name: str
    data: bytes | None  # None for a large file, which is read in parts; `name` is then its path

    def open(self) -> IO[bytes]:
        return Path(self.name).open("rb") if self.data is None else io.BytesIO(self.data)

    def read(self, size: int = -1) -> bytes:
        with self.open() as stream:
            return stream.read(size)


@contextmanager
def opened(files: list[File], file_bands: int | None = None) -> Iterator[Raster]:
    """One file's raster, or several files' as the bands of one. A fault in reading it raises `Undecodable`."""
    try:
        with ExitStack() as resources:
            rasters = [
                resources.enter_context(closing(_open(file, file_bands, is_band=len(files) > 1))) for file in files
            ]
            yield rasters[0] if len(files) == 1 else BandStack(rasters, tuple(band_of(file.name)[1] for file in files))
    except (Undecodable, RunError, MemoryError):
        raise
    except Image.UnidentifiedImageError:
        raise Undecodable("it is not an image in any known format") from None
    except Exception as error:  # decoders raise all kinds on damaged input
        if isinstance(error, OSError) and error.errno:
            raise  # the disk's fault, not the file's
        raise Undecodable(str(error.__cause__ or error) or type(error).__name__) from None


def _open(file: File, file_bands: int | None, *, is_band: bool) -> Raster:
    head = file.read(26)
    if not head:
        raise Undecodable("the file is empty")
    if head.startswith(npy.MAGIC_PREFIX):
        return _open_array(file)
    if head.startswith(_TIFF) and (kind := _tiff_kind(file)) != "photograph":
        return _deep_photo(file, "GTiff") if kind == "deep" else GdalRaster(file.data or file.name, "GTiff", file_bands)
    if head.startswith(_JPEG_2000) and is_band:
        return GdalRaster(file.data or file.name, "JP2OpenJPEG")
    if head.startswith(b"\x89PNG") and head[24:25] == b"\x10" and head[25:] != b"\0":
        return _deep_photo(file, "PNG")
    return open_photo(file.read())


def _deep_photo(file: File, driver: str) -> Raster:
    """16-bit colour, of which Pillow would keep 8 bits."""
    with closing(GdalRaster(file.data or file.name, driver)) as raster:
        return ArrayRaster(upright(raster.read(raster.whole).pixels, file.read()), is_photograph=True)


def _tiff_kind(file: File) -> Literal["photograph", "deep", "measurements"]:
    """Pillow reads only the first kind whole. It drops extra bands, bits and nodata without a word."""
    with file.open() as stream, warnings.catch_warnings(action="ignore"):
        header = stream.read(8)
        if b"+" in header[:4]:  # BigTIFF
            return "measurements"
        tags = tiff.ImageFileDirectory_v2(header)
        stream.seek(tags.next)
        tags.load(stream)
        extras, bands = tags.get(tiff.EXTRASAMPLES, ()), tags.get(tiff.SAMPLESPERPIXEL, 1)
        colours = _TIFF_COLOURS.get(tags.get(tiff.PHOTOMETRIC_INTERPRETATION, 1))
        bits = max(tags.get(tiff.BITSPERSAMPLE, (1,)))
        is_unsigned = set(tags.get(tiff.SAMPLEFORMAT, (1,))) == {1}
    has_only_colours = extras in ((), (1,), (2,)) and bands - len(extras) == colours  # and perhaps alpha
    if not (has_only_colours and is_unsigned) or bits > 16 or _GEO_TAGS & set(tags) or has_sidecar(file):
        return "measurements"
    return "photograph" if bits <= 8 or (bits, bands) == (16, 1) else "deep" if colours == 3 else "measurements"


def has_sidecar(file: File) -> bool:
    """GDAL may keep a file's nodata or mask beside it."""
    return file.data is None and any(Path(file.name + ending).exists() for ending in (".aux.xml", ".msk"))


def _open_array(file: File) -> Raster:
    """The header is checked before any value is touched, and nothing is unpickled."""
    with file.open() as stream:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        (shape, is_fortran, dtype), start = read_header(stream), stream.tell()
    if len(shape) not in (2, 3) or dtype.kind not in "uif" or min(shape) < 1:
        raise Undecodable(f"an array of shape {shape} and type {dtype} is not an image")
    content = np.memmap(file.name, mode="r") if file.data is None else file.data
    array = np.frombuffer(content, dtype, math.prod(shape), start).reshape(shape, order="F" if is_fortran else "C")
    if len(shape) == 3 and _has_bands_first(*shape):
        array = array.transpose(1, 2, 0)
    return ArrayRaster(array, is_photograph=dtype == np.uint8 and array.shape[2:] in ((), (1,), (3,)))


def _has_bands_first(first: int, middle: int, last: int) -> bool:
    """Two equal sides are a square image's. Failing that, the bands are the shorter end."""
    return first != middle and (middle == last or first < last)
