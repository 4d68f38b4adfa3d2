"""Each sample's class: from its folder, a CSV file, or a shard's `.cls` or `.json` member."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mae.config.schema import DataConfig
from mae.console import with_progress
from mae.data.folder import Folder
from mae.data.hashing import Integers
from mae.data.index import index_folder
from mae.data.label_table import USUAL_FIELDS, NoLabels, label_text, table_labels
from mae.data.remote import is_remote
from mae.data.scenes import Scenes
from mae.data.shards import Shards
from mae.data.workers import in_workers
from mae.errors import require
from mae.files import digest, user_path, write_text

UNLABELLED = -1


class Labels(NamedTuple):
    classes: tuple[str, ...]
    codes: Integers  # for each sample of the store, in order: its place in `classes`, or UNLABELLED


def read_labels(store: Folder | Scenes | Shards, config: DataConfig) -> Labels:
    if isinstance(store, Scenes):
        classes, codes = read_labels(store.folder, config)
        return Labels(classes, codes.repeat(store.counts))
    names = _folder_labels(store, config) if isinstance(store, Folder) else _shard_labels(store, config)
    seen: dict[str | None, int] = {}
    codes = np.fromiter((seen.setdefault(name, len(seen)) for name in names), np.int64)
    classes = tuple(
        sorted(filter(None, seen), key=lambda name: (int(name), "") if name.isdecimal() else (np.inf, name))
    )
    return Labels(classes, recoded(codes, list(seen), classes))


def recoded(codes: Integers, old: Sequence[str | None], new: Sequence[str]) -> Integers:
    places: dict[str | None, int] = {name: place for place, name in enumerate(new)}
    return np.array([*(places.get(name, UNLABELLED) for name in old), UNLABELLED])[codes]


def _folder_labels(folder: Folder, config: DataConfig) -> Iterable[str | None]:
    keys = [folder.key(0, row) for row in range(folder.counts[0])]
    if config.labels:
        return table_labels(user_path(config.labels), folder.root, keys, config.label_field)
    if (folder.root / "labels.csv").is_file():
        return table_labels(folder.root / "labels.csv", folder.root, keys, config.label_field)
    for guess in (folder.root / "metadata.csv", folder.root.parent / "labels.csv", folder.root.parent / "metadata.csv"):
        with suppress(FileNotFoundError, NoLabels):  # it may be about something else
            return table_labels(guess, folder.root, keys, config.label_field)
    require(not config.label_field, f"data.label_field names a column, but no CSV file labels {folder.root}.")
    return [key.partition("/")[0] if "/" in key else None for key in keys]


def _shard_labels(shards: Shards, config: DataConfig) -> Iterable[str | None]:
    require(not config.labels, "data.labels is for a folder. Shards carry their labels in .cls or .json members.")
    by_shard = in_workers(partial(_labels_in_shard, shards, config.label_field), range(len(shards.counts)))
    names_in, by_shard_shown = cache(_class_names), with_progress(by_shard, "Reading labels", len(shards.counts))
    for location, labels in zip(shards.locations, by_shard_shown, strict=True):
        names = {} if is_remote(location) else names_in(Path(location).with_name("classes.txt"))
        yield from (names.get(label or "", label) for label in labels)


def _class_names(listing: Path) -> dict[str, str]:
    """By number. Two classes of one name, as ImageNet's cranes, stay apart."""
    names = listing.read_text("utf-8-sig", "surrogateescape").splitlines() if listing.is_file() else []
    uses = Counter(names)
    return {str(number): name if uses[name] == 1 else f"{name} ({number})" for number, name in enumerate(names) if name}


def _labels_in_shard(shards: Shards, field: str | None, shard: int) -> list[str | None]:
    content = [shards.summaries[shard], shards.version(shard)]
    path = index_folder() / f"{digest(content, field)}.labels.json"
    if not path.exists():
        labels = [
            _member_label(shards.members(shard, row, ("cls", "json")), field) for row in range(shards.counts[shard])
        ]
        write_text(path, json.dumps(labels))
    return json.loads(path.read_bytes())


def _member_label(members: dict[str, bytes], field: str | None) -> str | None:
    if "cls" in members and not field:
        return label_text(members["cls"].decode(errors="replace"))
    try:
        record = json.loads(members.get("json", b"{}"))
        return next((label_text(record[name]) for name in ([field] if field else USUAL_FIELDS) if name in record), None)
    except (ValueError, TypeError):
        return None
