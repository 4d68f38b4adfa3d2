"""GeoTIFF and other deep rasters, through rasterio. Only the window that is asked for is read."""

import io
import warnings
from contextlib import ExitStack
from typing import Any

from mae.data.raster import Box, Raster, Tile, Undecodable, mark_gaps
from mae.errors import UserError

# Listing the folder at each open would make large folders quadratic.
_GDAL_SETTINGS = {"GDAL_DISABLE_READDIR_ON_OPEN": "TRUE", "GDAL_CACHEMAX": 64 << 20}


class GdalRaster(Raster):
    is_photograph = False

    def __init__(self, source: bytes | str, driver: str, file_bands: int | None = None) -> None:
        """Naming the `driver` keeps out formats that point at other files or at URLs."""
        try:
            import rasterio
        except ImportError:
            raise UserError("GeoTIFF and 16-bit colour images need rasterio: pip install rasterio.") from None
        with ExitStack() as resources, warnings.catch_warnings(action="ignore"):
            resources.enter_context(rasterio.Env(**_GDAL_SETTINGS))
            options = {"GEOREF_SOURCES": "PAM"} if driver == "GTiff" else {}  # the projection takes long to parse
            stream = io.BytesIO(source) if isinstance(source, bytes) else source
            self._file = file = resources.enter_context(rasterio.open(stream, driver=driver, **options))
            if "complex" in file.dtypes[0]:
                raise Undecodable("its values are complex; store amplitude and phase as bands")
            # GDAL calls the fourth of four 8-bit bands alpha unless told otherwise, and it is often infrared.
            is_alpha = [
                use.name == "alpha" and (name or "alpha").lower() == "alpha" and file.count != file_bands
                for use, name in zip(file.colorinterp, file.descriptions, strict=True)
            ]
            self._indexes = [band for band, alpha in enumerate(is_alpha, 1) if not alpha]
            self._alpha = is_alpha.index(True) + 1 if any(is_alpha) else None
            self.height, self.width, self.bands = file.height, file.width, len(self._indexes)
            names = tuple(file.descriptions[band - 1] for band in self._indexes)
            self.band_names = names if all(names) and len(set(names)) == len(names) else None
            flags = {flag.name for flag in file.mask_flag_enums[0]}
            self._has_mask = "per_dataset" in flags and ("alpha" not in flags or any(is_alpha))
            self.nodata = file.nodata
            self.may_have_gaps = self._has_mask or file.nodata is not None or "float" in file.dtypes[0]
            self._resources = resources.pop_all()

    def overview(self, height: int, width: int, nodata: float | None = None) -> Tile:
        return mark_gaps(self._tile(out_shape=(self.bands, height, width)), nodata)

    def hides_a_band(self, box: Box) -> bool:
        if self._alpha is None:
            return False
        values = self._file.read(self._alpha, window=_window(box))
        return bool((values[values > 0] < values.max()).sum() > (values > 0).sum() / 2)

    def close(self) -> None:
        self._resources.close()

    def _read(self, box: Box) -> Tile:
        return self._tile(window=_window(box))

    def _tile(self, **region: Any) -> Tile:
        pixels = self._file.read(self._indexes, **region).transpose(1, 2, 0)
        valid = self._file.read_masks(self._indexes, **region).transpose(1, 2, 0) > 0 if self._has_mask else None
        return mark_gaps(Tile(pixels, valid), self.nodata)


def _window(box: Box) -> tuple[tuple[int, int], ...]:
    return tuple((part.start, part.stop) for part in box.slices)
