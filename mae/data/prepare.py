"""From the `data` settings to a training set, a held-out set, and the same settings with nothing left open."""

import math
import os
import zlib
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from mae.config.schema import DataConfig
from mae.console import say
from mae.data.dataset import Dataset, open_dataset, windowed
from mae.data.labels import read_labels, recoded
from mae.data.remote import is_remote
from mae.data.shards import Shards
from mae.data.sources import Source, absolute, find
from mae.data.staging import needs_staging
from mae.data.statistics import with_statistics
from mae.data.survey import describe_files
from mae.errors import UserError, require
from mae.files import digest
from mae.ranks import Ranks
from mae.redaction import redact

_MAX_LANES, _MAX_WINDOW = 16, 8
_SHARDS_PER_LANE = 4  # at least: a shard that straddles two lanes is fetched twice


class Data(NamedTuple):
    train: Dataset
    val: Dataset | None
    config: DataConfig
    fingerprint: str


def find_sources(config: DataConfig) -> tuple[Source, Source | None]:
    """The training and the held-out files. Those of `val` are not trained on, even if they lie within `train`."""
    if config.train is None:
        raise UserError("data.train is not set. Add data.train=PATH: a folder of images, or shards.")
    train, val = find(config.train), find(config.val) if config.val else None
    if val is None:
        return train, None
    real_folder = cache(os.path.realpath)

    def real(file: str) -> str:
        folder, _, name = file.rpartition("/")
        return file if is_remote(file) else f"{real_folder(folder)}/{name}"

    held = {spelling for files in val for file in files for spelling in (real(file), os.path.realpath(file))}
    rest = Source(*([file for file in files if real(file) not in held] for files in train))
    if not any(rest):
        say("data.val holds all of data.train, so val/loss is not a held-out loss.")
        return train, val
    if rest != train:
        say("data.val lies within data.train, and is left out of training.")
    return rest, val


def prepare_data(
    sources: tuple[Source, Source | None], config: DataConfig, ranks: Ranks, trained: DataConfig | None = None
) -> Data:
    train, val = (source and open_dataset(source, config, ranks) for source in sources)
    assert train is not None
    fingerprint = digest(train.store.fingerprint, val and val.store.fingerprint)
    _report_unused(train)

    config = _with_order(train, config)
    train = whole = replace(train, is_far=bool(config.window))  # by a saved setting, so that moved data splits alike
    config = ranks.from_first(lambda: describe_files(whole, config, trained))
    train, val = windowed(train, config, ranks), val and windowed(val, config, ranks)
    if val and config.holdout:
        say("data.val is set, so data.holdout is not used.")
    holdout = 0 if val else _holdout(train, config)
    if holdout:
        train, val = train.split(holdout)
        say(f"No data.val: {holdout:,} samples are held out of training.")
    elif not val:
        say("No data.val, and no samples are held out: there will be no held-out loss.")
    train = train.at_most(math.ceil(config.fraction * len(train)))

    config = replace(
        config, train=absolute(str(config.train)), val=config.val and absolute(config.val), holdout=holdout
    )
    config = ranks.from_first(lambda: with_statistics(train, config))
    return Data(train, val, config, fingerprint)


def with_labels(data: Data, ranks: Ranks) -> Data:
    """The labelled samples alone, with the classes named in the settings."""
    if data.val is None:
        raise UserError("Accuracy needs held-out samples. Set data.val, or data.holdout.")
    train, classes = ranks.from_first(lambda: labelled(data.train, data.config, "data.train"))
    config = replace(data.config, classes=classes)
    val, _ = ranks.from_first(lambda: labelled(data.val or train, config, "The held-out data"))
    require(len(classes) > 1, f"data.train has only one class, {classes[0]}.")
    return Data(
        train,
        val,
        config,
        digest(data.fingerprint, *(zlib.crc32(np.asarray(part.labelled).tobytes()) for part in (train, val))),
    )


def labelled(dataset: Dataset, config: DataConfig, subject: str) -> tuple[Dataset, tuple[str, ...]]:
    found, codes = read_labels(dataset.store, config)
    classes = config.classes or found
    unknown = sorted(set(found) - set(classes))
    require(not unknown, f"{subject} has classes that training does not: {', '.join(unknown[:5])}. See data.classes.")
    kept = dataset.with_labels(recoded(codes, found, classes))
    require(len(kept), f"{subject} has no labels. They come from subfolders, a labels.csv, or .cls or .json members.")
    if len(kept) < len(dataset):
        say(f"{subject} has {len(dataset) - len(kept):,} samples with no label, which cannot be classified.")
    return kept, classes


def _holdout(dataset: Dataset, config: DataConfig) -> int:
    samples = len(dataset)
    count = config.holdout if config.holdout is not None else min(samples // 20, 1000) if samples >= 128 else 0
    if not count or (count < samples and len(dataset.split(count)[0])):
        return count
    require(config.holdout is None, f"data.holdout={count} leaves none of {samples} samples to train on.")
    return 0


def _report_unused(dataset: Dataset) -> None:
    if isinstance(dataset.store, Shards) and (unused := sum(summary.unused for summary in dataset.store.summaries)):
        say(f"{unused:,} images share a sample with another, such as x.mask.png beside x.jpg, and are not used.")
    if isinstance(dataset.store, Shards) and (empty := (dataset.counts == 0).nonzero()[0]).size:
        say(f"{empty.size} shards hold no images, such as {redact(dataset.store.locations[empty[0]])}.")


def _with_order(dataset: Dataset, config: DataConfig) -> DataConfig:
    """A full shuffle where every shard can be at hand, else lanes and windows that fit the cache."""
    lanes, window = 1, 0
    if isinstance(shards := dataset.store, Shards) and None in (config.lanes, config.window):
        sizes = [summary.size for summary in shards.summaries]
        limit = shards.cache.limit
        if any(map(is_remote, shards.locations)) or (sum(sizes) > limit and any(map(needs_staging, shards.locations))):
            room = limit // (
                3 * max(sizes)
            )  # the window in use, the next, and the last, which slower workers still read
            require(room, f"The cache must hold three shards of {max(sizes) / 1e9:.3g} GB. Raise data.cache_gb.")
            most = max(1, min(_MAX_LANES, len(sizes) // _SHARDS_PER_LANE, room))
            lanes = config.lanes or 1 << (most.bit_length() - 1)  # a power of two, which common node counts divide
            window = max(1, min(_MAX_WINDOW, room // lanes))
    return replace(config, lanes=config.lanes or lanes, window=window if config.window is None else config.window)
