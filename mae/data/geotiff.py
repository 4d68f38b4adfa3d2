"""GeoTIFF and other deep rasters, through rasterio. Only the window that is asked for is read."""

import io
import warnings
from contextlib import ExitStack
from typing import Any

from mae.data.raster import Box, Raster, Tile, Undecodable, mark_gaps
from mae.errors import UserError

# Listing the folder at each open would make large folders quadratic.
_GDAL_SETTINGS = {"GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR", "GDAL_CACHEMAX": 64 << 20}


class GdalRaster(Raster):
    def __init__(self, source: bytes | str, driver: str) -> None:
        """Naming the `driver` keeps out formats that point at other files or at URLs."""
        try:
            import rasterio
        except ImportError:
            raise UserError("GeoTIFF and 16-bit colour images need rasterio: pip install rasterio.") from None
        with ExitStack() as resources, warnings.catch_warnings(action="ignore"):
            resources.enter_context(rasterio.Env(**_GDAL_SETTINGS))
            options = {"GEOREF_SOURCES": "NONE"} if driver == "GTiff" else {}  # the projection takes long to parse
            stream = io.BytesIO(source) if isinstance(source, bytes) else source
            self._file = file = resources.enter_context(rasterio.open(stream, driver=driver, **options))
            if "complex" in file.dtypes[0]:
                raise Undecodable("its values are complex; store amplitude and phase as bands")
            self._indexes = [band for band, use in enumerate(file.colorinterp, 1) if use.name != "alpha"]
            self.height, self.width, self.bands = file.height, file.width, len(self._indexes)
            names = tuple(file.descriptions[band - 1] for band in self._indexes)
            self.band_names = names if all(names) and len(set(names)) == len(names) else None
            self.is_photograph = driver == "PNG"
            flags = {flag.name for flag in file.mask_flag_enums[0]}
            self._has_mask = "per_dataset" in flags and not self.is_photograph
            self.may_have_gaps = self._has_mask or file.nodata is not None or "float" in file.dtypes[0]
            self._resources = resources.pop_all()

    def overview(self, height: int, width: int, nodata: float | None = None) -> Tile:
        return mark_gaps(self._tile(out_shape=(self.bands, height, width)), nodata)

    def close(self) -> None:
        self._resources.close()

    def _read(self, box: Box) -> Tile:
        return self._tile(window=tuple((part.start, part.stop) for part in box.slices))

    def _tile(self, **region: Any) -> Tile:
        pixels = self._file.read(self._indexes, **region).transpose(1, 2, 0)
        valid = self._file.read_masks(self._indexes, **region).transpose(1, 2, 0) > 0 if self._has_mask else None
        return mark_gaps(Tile(pixels, valid), self._file.nodata)
