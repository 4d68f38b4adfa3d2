"""Evaluate, reconstruct and embed with finished weights, under the preprocessing that they were trained with."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from mae.batch import BatchSplit
from mae.config.schema import Config, DataConfig
from mae.data.bands import are_other_bands
from mae.data.dataset import Dataset, open_dataset, windowed
from mae.data.loader import EvaluationLoader
from mae.data.prepare import labelled
from mae.data.sources import Source, find
from mae.data.survey import describe_files
from mae.engine.failures import explaining_failures
from mae.engine.precision import autocast, best_precision
from mae.errors import require
from mae.evaluation import pictures
from mae.evaluation.accuracy import best_heads
from mae.evaluation.embedding import write_embeddings
from mae.evaluation.held_out import HeldOut
from mae.files import replacing
from mae.interop.loading import load_model
from mae.models.backbone import Backbone
from mae.models.classifiers import Classifier, Probes
from mae.models.objectives import MaskedAutoencoder
from mae.ranks import Ranks

_MOST_PICTURED = 32
_CHECKED_PHOTOGRAPHS = 16
_CPU_BATCH = 8  # larger batches fall out of a CPU's caches


def evaluate(weights: str, data: str, overrides: Sequence[str] = ()) -> dict[str, float]:
    source = find(data)
    model, config = load_model(weights, overrides, _trained_task)
    dataset, fitted = _fitted(source, config.data)
    if config.task != "pretrain":
        dataset, _ = labelled(dataset, fitted, data)
    with _running(model, config) as device:
        return best_heads(HeldOut(_loader(dataset, fitted, config, device), Ranks()).measure(model))


def embed(weights: str, data: str, out: Path, overrides: Sequence[str] = (), pool: str | None = None) -> int:
    source = find(data)
    model, config = load_model(weights, [*overrides, *[f"model.pool={pool}"] * bool(pool)], Backbone)
    require(pool != "cls" or config.model.class_token, "These weights have no class token. Use --pool mean.")
    dataset, fitted = _fitted(source, config.data)
    with _running(model, config) as device:
        return write_embeddings(model, HeldOut(_loader(dataset, fitted, config, device), Ranks()), out)


def reconstruct(weights: str, images: Sequence[str], out: Path, overrides: Sequence[str] = ()) -> None:
    require(images, "Name at least one image.")
    sources = [find(image) for image in images]
    source = Source(*([file for part in parts for file in part] for parts in zip(*sources, strict=True)))
    require(not all(source), "Give images or shards, not both.")
    model, config = load_model(weights, overrides, MaskedAutoencoder)
    dataset, fitted = _fitted(source, config.data, as_windows=False)
    with _running(model, config) as device:
        batch = _loader(dataset, fitted, config, device).examples(_MOST_PICTURED)
        require(not batch.unreadable, f"Cannot read {'; '.join(batch.unreadable)}.")
        panels = pictures.reconstruct(model, **batch.to(device).inputs)
    subject = f"{len(batch.weights)} of {len(dataset):,} images" if len(dataset) > _MOST_PICTURED else "Images"
    with replacing(out) as scratch:
        pictures.draw(panels, pictures.caption(model, subject), fitted).save(scratch, "PNG")


def _trained_task(config: Config) -> Backbone:
    return {"pretrain": MaskedAutoencoder, "probe": Probes, "finetune": Classifier}[config.task](config)


def _fitted(source: Source, trained: DataConfig, *, as_windows: bool = True) -> tuple[Dataset, DataConfig]:
    """The data, if it is of the kind that the weights know."""
    dataset = open_dataset(source, trained, Ranks())
    found = describe_files(
        dataset if trained.masked else dataset.at_most(_CHECKED_PHOTOGRAPHS), DataConfig(nodata=trained.nodata)
    )
    are_photographs = not (found.windows or trained.windows)
    require(
        found.file_bands == trained.file_bands
        or (are_photographs and {found.file_bands, trained.file_bands} == {1, 3}),
        f"These weights were trained on files of {trained.file_bands} bands, and these have {found.file_bands}. "
        "If the weights' bands are among them, set data.file_bands and data.bands.",
    )
    require(
        (found.dtype == "uint8") == (trained.dtype == "uint8") or (are_photographs and found.dtype != "float32"),
        f"These weights were trained on {trained.dtype} values, and these are {found.dtype}, on another scale.",
    )
    require(
        not are_other_bands(found.band_names, trained.band_names),
        f"These weights were trained on the bands {trained.band_names}, and these files hold {found.band_names}.",
    )
    dtype = trained.dtype if are_photographs or found.dtype == trained.dtype else "float32"
    fitted = replace(trained, masked=trained.masked or found.masked, nodata=found.nodata, dtype=dtype)
    return windowed(dataset, fitted, Ranks()) if as_windows else dataset, fitted


def _loader(dataset: Dataset, data: DataConfig, config: Config, device: torch.device) -> EvaluationLoader:
    limit = min(config.train.micro_batch_size, _CPU_BATCH) if device.type == "cpu" else config.train.micro_batch_size
    return EvaluationLoader(dataset, data, BatchSplit(len(dataset), limit), device)


@contextmanager
def _running(model: Backbone, config: Config) -> Iterator[torch.device]:
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    precision = best_precision(device) if config.train.precision == "auto" else config.train.precision
    model.to(device)
    with torch.no_grad(), autocast(device, precision), explaining_failures(config.train.micro_batch_size):
        yield device
