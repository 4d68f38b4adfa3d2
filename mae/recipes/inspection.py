"""`mae inspect`: what a run would make of a data set, before it spends any time on it."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mae.batch import BatchSplit
from mae.config.keys import with_settings
from mae.config.schema import Config
from mae.data.census import take_census
from mae.data.dataset import Dataset, open_dataset, windowed
from mae.data.labels import UNLABELLED, read_labels
from mae.data.loader import TrainingLoader
from mae.data.sources import find
from mae.data.statistics import with_statistics
from mae.data.survey import describe_files
from mae.errors import UserError
from mae.evaluation.drawing import contact_sheet
from mae.files import digest, replacing
from mae.ranks import Ranks

_SHEET_SAMPLES = 24
_LISTED = 5


def inspect(source: str, config: Config, sheet: Path | None = None) -> dict[str, Any]:
    """The facts, ready for JSON. If the set cannot be trained on, `refusal` says why and the statistics are None."""
    files = open_dataset(find(source), config.data, Ranks())
    data, samples, refusal = replace(config.data, file_bands=None), files, None
    try:
        described = describe_files(files, config.data)
        samples = windowed(files, described, Ranks())
        data = with_statistics(samples, described)
    except UserError as error:
        refusal = str(error)

    census, label_problem = take_census(files, data), None
    try:
        classes, codes = read_labels(files.store, data)
    except UserError as error:  # pretraining needs none
        classes, codes, label_problem = (), np.full(len(files), UNLABELLED), str(error)
    if not refusal and len(census.unreadable) > data.max_unreadable * len(files) + 1:
        refusal = f"More than data.max_unreadable={data.max_unreadable} of the samples are unreadable."
    if not refusal:
        sheet = sheet or Path(f"runs/inspect/{digest(files.store.fingerprint, data)[:12]}.png")
        _draw_sheet(samples, with_settings(config, {"data": data}), sheet)
    return {
        "samples": len(files),
        "samples_per_epoch": len(samples),
        "unreadable": sorted(census.unreadable, key=lambda entry: entry["name"]),
        "sizes": {f"{height}x{width}": count for (height, width), count in census.sizes.most_common()},
        "bands": data.file_bands,
        "band_counts": dict(census.band_counts.most_common()),
        "band_names": [data.band_name(band) for band in data.carried_bands] if not refusal else None,
        "types": dict(census.types.most_common()),
        "dtype": data.dtype,
        "min": None if refusal else _finite(census.low),
        "max": None if refusal else _finite(census.high),
        "mean": None if refusal else data.mean,
        "std": None if refusal else data.std,
        "nodata": census.gaps / max(census.values, 1),
        "classes": dict(zip(classes, np.bincount(codes[codes != UNLABELLED]).tolist(), strict=True)),
        "unlabelled": int((codes == UNLABELLED).sum()),
        "label_problem": label_problem,
        "sheet": None if refusal else str(sheet),
        "refusal": refusal,
    }


def summary(facts: dict[str, Any]) -> str:
    windows = f", giving {facts['samples_per_epoch']:,} windows" * (facts["samples_per_epoch"] != facts["samples"])
    lines = [f"Samples     {facts['samples']:,}{windows}", f"Sizes       {_commonest(facts['sizes'])}"]
    lines += [f"Bands       {_commonest(facts['band_counts'])}", f"Types       {_commonest(facts['types'])}"]
    lines += [f"Nodata      {facts['nodata']:.1%} of values"]
    if classes := facts["classes"]:
        (fewest, rarest), (most, commonest) = (pick(zip(classes.values(), classes, strict=True)) for pick in (min, max))
        balance = f"of {most:,} each" if fewest == most else f"from {fewest:,} ({rarest}) to {most:,} ({commonest})"
        lines += [f"Classes     {len(classes):,}, {balance}; {facts['unlabelled']:,} samples unlabelled"]
    else:
        lines += [f"Classes     none. {facts['label_problem'] or ''}"]
    lines += [f"Unreadable  {len(facts['unreadable']):,}"]
    lines += [f"  {entry['name']}: {entry['reason']}" for entry in facts["unreadable"]]
    if not facts["refusal"]:
        columns = ("min", "max", "mean", "std")
        lines += ["", f"{'Band':<10}" + "".join(f"{name:>12}" for name in columns)]
        for name, *values in zip(facts["band_names"], *(facts[column] for column in columns), strict=True):
            lines += [f"{name:<10}" + "".join(f"{math.nan if value is None else value:>12.6g}" for value in values)]
        lines += ["For 8-bit images, mean and std are on a scale of 0 to 1."] * (facts["dtype"] == "uint8")
        lines += ["", f"Augmented samples: {facts['sheet']}"]
    return "\n".join(lines)


def _draw_sheet(samples: Dataset, config: Config, path: Path) -> None:
    samples = samples.at_most(1000) if samples.is_far else samples
    batch = TrainingLoader(samples, config, BatchSplit(_SHEET_SAMPLES, _SHEET_SAMPLES), torch.device("cpu")).build(0)
    with replacing(path) as scratch:
        contact_sheet(batch.inputs["images"], batch.inputs.get("valid"), config.data).save(scratch, "PNG")


def _finite(values: Any) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in np.atleast_1d(values).tolist()]


def _commonest(counts: dict[Any, int]) -> str:
    listed = ", ".join(f"{name} ({count:,})" for name, count in list(counts.items())[:_LISTED])
    return listed + (f", and {len(counts) - _LISTED:,} others" if len(counts) > _LISTED else "")
