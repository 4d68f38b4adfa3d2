"""Fine-tuning's augmentation, from timm's parts: RandAugment, random erasing, then mixup or CutMix."""

import random

import numpy as np
import torch
from PIL import Image
from timm.data import Mixup, rand_augment_transform
from timm.data.random_erasing import RandomErasing
from torch import Tensor

from mae.batch import Batch
from mae.config.schema import Config
from mae.data.hashing import Integers
from mae.errors import UserError


class Augmentation:
    def __init__(self, config: Config) -> None:
        data, settings = config.data, config.finetune
        self.mean, self.std = (data.unit * torch.tensor(values)[:, None, None] for values in (data.mean, data.std))
        self.class_count = len(data.classes or ())
        self.erase = RandomErasing(settings.erasing, mode="pixel", device="cpu")
        self.mix = None
        if settings.mixup or settings.cutmix:
            self.mix = Mixup(settings.mixup, settings.cutmix, label_smoothing=0, num_classes=self.class_count)
        self.policy = None
        # Its changes of colour and contrast mean nothing for measurements.
        if settings.rand_augment and data.dtype == "uint8" and len(self.mean) in (1, 3) and not data.masked:
            fill = tuple(self.mean.flatten().round().int().tolist())
            options = {"img_mean": fill, "interpolation": Image.Resampling.BICUBIC}
            try:
                self.policy = rand_augment_transform(settings.rand_augment, options)
            except (AssertionError, ValueError):
                raise UserError("finetune.rand_augment must be like rand-m9-mstd0.5-inc1, or null.") from None

    def __call__(self, batch: Batch, seeds: Integers) -> Batch:
        """Changes the images in place, and turns the labels into [batch, classes]."""
        images, valid = batch.inputs["images"], batch.inputs.get("valid")
        labels = torch.nn.functional.one_hot(batch.inputs["labels"], self.class_count).float()
        values = torch.empty_like(images, dtype=torch.float32)
        with torch.random.fork_rng(devices=[]):  # with no workers, torch's generator is also the model's
            for slot, seed in enumerate(seeds.tolist()):
                _seed(seed)
                values[slot] = self.erase((self._photographic(images[slot]) - self.mean) / self.std)
            if self.mix and (paired := len(images) // 2 * 2):
                if valid is not None:
                    values.masked_fill_(~valid, torch.nan)  # whatever nodata is mixed into is nodata
                _, labels[:paired] = self.mix(values[:paired], batch.inputs["labels"][:paired])
                if valid is not None:
                    valid.copy_(~values.isnan())
        values = values.nan_to_num_().mul_(self.std).add_(self.mean)
        if not images.is_floating_point():
            values.round_().clamp_(torch.iinfo(images.dtype).min, torch.iinfo(images.dtype).max)
        images.copy_(values)
        return batch._replace(inputs=batch.inputs | {"labels": labels})

    def _photographic(self, image: Tensor) -> Tensor:
        if self.policy is None:
            return image.float()
        photograph = self.policy(Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy()))
        return torch.from_numpy(np.atleast_3d(np.array(photograph))).permute(2, 0, 1)


def _seed(seed: int) -> None:
    """timm draws from all three global generators."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
