"""Micro-batches as a function of their number, built ahead by worker processes."""

from collections.abc import Callable, Generator
from functools import partial

import numpy as np
import torch

from mae.batch import Batch, BatchSplit
from mae.config.schema import Config, DataConfig
from mae.data.augmentation import Augmentation
from mae.data.dataset import Dataset
from mae.data.delivery import Canvas, blank_canvas, deliver
from mae.data.hashing import Integers, Purpose, hashed, uniform
from mae.data.order import Order
from mae.data.raster import Undecodable, centres
from mae.data.transforms import DRAWS, View, evaluation_view, training_view
from mae.errors import UserError

_Sample = tuple[View, int | None]  # with its class, if the set has labels

_NEARBY_ATTEMPTS = 8  # replacements come first from the same shard, which is already on this node
_ATTEMPTS = 200


class TrainingLoader:
    def __init__(self, dataset: Dataset, config: Config, split: BatchSplit, device: torch.device) -> None:
        self.dataset, self.config, self.split, self.device = dataset, config.data, split, device
        self.seed = config.train.seed
        self.augment = Augmentation(config) if config.task == "finetune" else None
        self.order = Order(dataset.counts, split.batch_size, self.seed, config.data.lanes or 1, config.data.window or 0)

    def batches(self, first_step: int, steps: int) -> Generator[Batch, None, None]:
        """This rank's micro-batches from `first_step` on, on the device. Starting late costs nothing."""
        numbers = range(first_step * self.split.accumulation, steps * self.split.accumulation)
        return deliver(self.build, numbers, self.split.micro_size, self.config, self.device)

    def build(self, number: int, canvas: Canvas | None = None) -> Batch:
        step, micro_step = divmod(number, self.split.accumulation)
        slots, is_real = self.split.micro_slots(micro_step)
        first = step * self.split.batch_size
        positions = first + slots
        if self.config.window and self.split.slots:
            self.dataset.store.prefetch(self.order.upcoming(first + np.array(self.split.slots)))

        shards, rows = self.order.samples(positions)
        draws = uniform(self.seed, Purpose.CROP, positions[:, None], np.arange(DRAWS)).tolist()
        images, unreadable = _Images(canvas or blank_canvas(len(slots), self.config)), []
        for slot, (shard, row) in enumerate(zip(shards.tolist(), rows.tolist(), strict=True)):
            try:
                images[slot] = self._view(shard, row, draws[slot])
            except Undecodable as reason:
                images[slot] = self._replacement(shard, int(positions[slot]), draws[slot])
                unreadable += [f"{self.dataset.name(shard, row)}: {reason}"] * int(is_real[slot])
        batch = _batch(images, hashed(self.seed, Purpose.MASK, positions), is_real, unreadable)
        return self.augment(batch, hashed(self.seed, Purpose.AUGMENTATION, positions)) if self.augment else batch

    def _view(self, shard: int, row: int, draws: list[float]) -> _Sample:
        return _read(self.dataset, shard, row, self.config, partial(training_view, draws=draws))

    def _replacement(self, shard: int, position: int, draws: list[float]) -> _Sample:
        for attempt, choice in enumerate(hashed(self.seed, Purpose.REPLACEMENT, position, np.arange(_ATTEMPTS))):
            if attempt < _NEARBY_ATTEMPTS:
                row = int(choice % self.dataset.counts[shard])
            else:
                shard, row = map(int, self.dataset.locate(choice % len(self.dataset)))
            try:
                return self._view(shard, row, draws)
            except Undecodable as error:
                reason = str(error)
        raise UserError(
            f"{_ATTEMPTS} samples in a row are unreadable, the last {self.dataset.name(shard, row)}: {reason}"
        )


class EvaluationLoader:
    """Every sample once, in stored order, with a mask that depends on its number alone."""

    def __init__(self, dataset: Dataset, config: DataConfig, split: BatchSplit, device: torch.device) -> None:
        self.dataset, self.config, self.device = dataset, config, device
        self.split = BatchSplit(len(dataset), split.micro_limit, split.rank, split.world_size)

    def batches(self) -> Generator[Batch, None, None]:
        """This rank's share, on the device. All ranks get equally many batches."""
        return deliver(self._share, range(self.split.accumulation), self.split.micro_size, self.config, self.device)

    def examples(self, count: int) -> Batch:
        """A few samples from all over the set, the same on every rank."""
        numbers = centres(len(self.dataset), min(count, len(self.dataset)))
        return self._build(numbers, np.ones(len(numbers), bool), blank_canvas(len(numbers), self.config))

    def _share(self, number: int, canvas: Canvas) -> Batch:
        return self._build(*self.split.micro_slots(number), canvas)

    def _build(self, numbers: Integers, is_real: np.ndarray, canvas: Canvas) -> Batch:
        images, unreadable = _Images(canvas), []
        shards, rows = self.dataset.locate(numbers)
        for slot, (shard, row) in enumerate(zip(shards.tolist(), rows.tolist(), strict=True)):
            try:
                images[slot] = _read(self.dataset, shard, row, self.config, evaluation_view)
            except Undecodable as reason:  # left out: a replacement would count another sample twice
                unreadable += [f"{self.dataset.name(shard, row)}: {reason}"] * int(is_real[slot])
                images[slot], is_real[slot] = (View(torch.zeros(()), None), self.dataset.label(shard, row)), False
        return _batch(images, hashed(Purpose.EVALUATION, numbers), is_real, unreadable)


def _read(dataset: Dataset, shard: int, row: int, config: DataConfig, view: Callable[..., View]) -> _Sample:
    return dataset.read(shard, row, config, partial(view, config=config)), dataset.label(shard, row)


class _Images:
    """A canvas, and labels if the set has them, filled a sample at a time."""

    def __init__(self, canvas: Canvas) -> None:
        self.tensors = dict(canvas)

    def __setitem__(self, slot: int, sample: _Sample) -> None:
        view, label = sample
        if label is not None:
            self.tensors.setdefault("labels", torch.zeros(len(self.tensors["images"]), dtype=torch.int64))[slot] = label
        self.tensors["images"][slot] = view.pixels
        if "valid" in self.tensors:
            self.tensors["valid"][slot] = True if view.valid is None else view.valid


def _batch(images: _Images, seeds: Integers, is_real: np.ndarray, unreadable: list[str]) -> Batch:
    inputs = images.tensors | {"seeds": torch.from_numpy(seeds)}
    return Batch(inputs, torch.from_numpy(is_real).float(), tuple(unreadable))
