"""Bands' names: in the names of files that hold one each, and in settings."""

import re
from collections.abc import Sequence

from mae.errors import UserError

# Sentinel-2, Landsat and Sentinel-1: scene_B8A.tif, scene_B04_10m.jp2, scene/B4.TIF, key.VV.tif
_BAND_FILE = re.compile(r"(|.*[-_./])(B\d{1,2}A?|VV|VH|HH|HV)(?:_\d+m)?\.(?:tiff?|jp2)", re.IGNORECASE | re.DOTALL)
_NUMBERED = re.compile(r"b\d+a?")
_TRUE_COLOURS = (("red", "green", "blue"), ("B4", "B3", "B2"))


def band_of(name: str) -> tuple[str, str]:
    """The sample that a file belongs to, and the band that it holds. An ordinary image is its own sample."""
    match = _BAND_FILE.fullmatch(name)
    return (match[1], match[2].upper()) if match else (name, "")


def band_order(band: str) -> tuple[int, str]:
    """By number, which puts B8A between B08 and B09."""
    return int(re.sub(r"\D", "", band) or 0), band


def canonical(name: str) -> str:
    """B04, b4 and B4 are one band."""
    return re.sub(r"^b0+(?=\d)", "b", name.strip().lower())


def are_other_bands(names: Sequence[str] | None, expected: Sequence[str] | None) -> bool:
    """Lists with no name in common are just other words, unless both are a satellite's band numbers."""
    own, others = (set(map(canonical, each or ())) for each in (names, expected))
    are_numbered = all(_NUMBERED.fullmatch(name) for name in own | others)
    return bool(own and others and own != others and (own & others or are_numbered))


def band_numbers(key: str, chosen: Sequence[int | str], count: int, names: Sequence[str] | None) -> tuple[int, ...]:
    known = {canonical(name): number for number, name in enumerate(names or (), 1)}
    known |= {str(number): number for number in range(1, count + 1)}
    for band in chosen:
        if canonical(str(band)) not in known:
            naming = f", named {', '.join(names)}" if names else ", with no names; data.band_names can give them"
            raise UserError(f"{key} asks for band {band}, but the images have {count}, counted from 1{naming}.")
    return tuple(known[canonical(str(band))] for band in chosen)


def true_colour(count: int, names: Sequence[str] | None) -> tuple[int, ...] | None:
    """The numbers of the red, green and blue bands, where they can be told."""
    for colours in _TRUE_COLOURS:
        if set(map(canonical, colours)) <= set(map(canonical, names or ())):
            return band_numbers("", colours, count, names)
    if names and all(_NUMBERED.fullmatch(canonical(name)) for name in names):
        return None
    return {3: (1, 2, 3), 12: (4, 3, 2), 13: (4, 3, 2)}.get(count)  # 12 or 13 nameless bands are Sentinel-2's
