"""Convert a setting, as a user wrote it, to the type that the schema gives its key."""

import difflib
import re
from dataclasses import make_dataclass
from decimal import Decimal
from functools import reduce
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mae.config.keys import settings_of
from mae.config.schema import Config
from mae.errors import UserError, require

_KEYS = list(settings_of(Config()))
_BAND_LISTS = ("data.bands", "data.target_bands", "data.display_bands")
_DISGUISE = "${", "$\0{"  # keeps OmegaConf from reading a user's text as its own syntax
_LIST_FAULTS = re.compile(r"TupleConfig|\$VALUE")  # whose messages mean nothing to a user


def converted(key: str, value: Any) -> Any:
    if key not in _KEYS:
        raise UserError(f"Unknown setting {key}. Did you mean {_nearest_key(key)}?")
    items = value if isinstance(value, list | tuple) else ()
    require(all(isinstance(item, str | int | float) for item in items), f"{key} takes a flat list of values.")
    require("???" not in (value, *items), f"{key} is still the placeholder ???. Give it a value.")
    require("\0" not in "".join(map(str, items or [value])), f"{key} holds a NUL character.")

    *groups, name = key.split(".")
    kind = reduce(getattr, groups, Config()).__annotations__[name]
    given = [value, value] if key == "data.image_size" and isinstance(value, str | int) else value
    if kind in (int, int | None) and re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d\d?", str(value)):
        whole = Decimal(value)  # steps: 1e5
        given = int(whole) if whole == int(whole) else value
    try:
        merged = OmegaConf.unsafe_merge(
            OmegaConf.structured(make_dataclass("Setting", [(name, kind)])), {name: _replaced(given, *_DISGUISE)}
        )
        result = _replaced(getattr(OmegaConf.to_object(merged), name), *_DISGUISE[::-1])
    except OmegaConfBaseException as error:
        raise UserError(f"{key} cannot be {value!r}: {_reason(str(error).splitlines()[0])}.") from None
    if key in _BAND_LISTS and result:  # the schema allows both numbers and names, so it has not told them apart
        return tuple(int(band) if str(band).isdecimal() else band for band in result)
    return result


def members(group: str) -> list[str]:
    return [key for key in _KEYS if key.startswith(f"{group}.")]


def _reason(theirs: str) -> str:
    if _LIST_FAULTS.search(theirs):
        return "it takes a list of the right length and kind, in square brackets"
    return "it takes a whole number" if theirs.endswith("to Integer") else _replaced(theirs, *_DISGUISE[::-1])


def _replaced(value: Any, old: str, new: str) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_replaced(item, old, new) for item in value)
    return value.replace(old, new) if isinstance(value, str) else value


def _nearest_key(key: str) -> str:
    name = key.rpartition(".")[2]
    if name in ("lr", "blr", "learning_rate"):
        return "optim.base_lr, the rate for a batch of 256"
    candidates = members(key) or [known for known in _KEYS if known.rpartition(".")[2] == name]
    return difflib.get_close_matches(key, candidates or _KEYS, n=1, cutoff=0)[0]
