"""Refuse impossible settings before any work is done."""

import math
from collections.abc import Callable
from typing import Any

from mae.config.keys import settings_of
from mae.config.schema import Config
from mae.errors import require

# What a value must be, its test, and the keys it applies to. Each item of a list is tested.
_RANGES: list[tuple[str, Callable[[Any], bool], str]] = [
    (
        "above 0",
        lambda value: value > 0,
        """data.image_size data.std data.file_bands data.lanes data.cache_gb
        model.patch_size model.width model.depth model.heads
        objective.decoder.width objective.decoder.depth objective.decoder.heads optim.base_lr optim.clip
        optim.muon_iterations optim.max_skipped train.batch_size train.micro_batch_size train.epochs train.steps
        run.log_every run.max_minutes run.stall_minutes
        checkpoint.every_steps checkpoint.every_minutes checkpoint.keep checkpoint.buffer_gb
        model.norm_eps model.position_temperature objective.mask_block
        probe.rates probe.neighbours probe.knn_samples probe.online_samples""",
    ),
    (
        "0 or more",
        lambda value: value >= 0,
        """data.holdout data.window data.workers objective.summary objective.decoder.locality optim.weight_decay
        run.eval_every finetune.mixup finetune.cutmix""",
    ),
    ("above 0 and below 1", lambda value: 0 < value < 1, "objective.mask_ratio"),
    (
        "above 0 and at most 1",
        lambda value: 0 < value <= 1,
        "data.crop_scale data.eval_crop data.fraction objective.predict_ratio optim.cooldown finetune.layer_decay",
    ),
    (
        "a share: at least 0 and below 1",
        lambda value: 0 <= value < 1,
        """optim.betas optim.warmup data.max_unreadable model.dropout model.drop_path finetune.smoothing
        finetune.erasing""",
    ),
    ("from 0 to 1", lambda value: 0 <= value <= 1, "optim.whitening"),
    ("from 0 to 2^63 - 1", lambda value: 0 <= value < 2**63, "train.seed"),
]


def check(config: Config) -> None:
    _check_ranges(settings_of(config))
    data, patch_size = config.data, config.model.patch_size
    require(
        data.crop_scale[0] <= data.crop_scale[1], f"data.crop_scale={list(data.crop_scale)} must be [least, greatest]."
    )
    require(
        all(side % patch_size == 0 for side in data.image_size),
        f"data.image_size={list(data.image_size)} must be a multiple of model.patch_size={patch_size}.",
    )
    require(len(data.display_bands or "RGB") in (1, 3), "data.display_bands takes three bands, or one.")
    require(len(set(config.probe.rates)) == len(config.probe.rates), "probe.rates lists a rate twice.")
    require(
        not config.optim.whitening or config.optim.name == "muon",
        f"optim.whitening is for muon. Set it to 0 for {config.optim.name}.",
    )
    if config.task == "pretrain":
        _check_masking(config)
    for name, stack in (("model", config.model), ("objective.decoder", config.objective.decoder)):
        require(
            stack.width % stack.heads == 0 and stack.width % 4 == 0,
            f"{name}.width={stack.width} must be a multiple of 4 and of {name}.heads={stack.heads}.",
        )


def _check_masking(config: Config) -> None:
    objective, block = config.objective, config.objective.mask_block or config.model.patch_size
    require(
        block % config.model.patch_size == 0 and all(side % block == 0 for side in config.data.image_size),
        f"objective.mask_block={block} must be a multiple of model.patch_size, and divide data.image_size.",
    )
    require(
        0 < config.visible_patches < config.patch_count,
        f"objective.mask_ratio={objective.mask_ratio} leaves {config.visible_patches} of {config.patch_count} patches "
        "visible, but some must be visible and some hidden. Change it, or use a smaller model.patch_size.",
    )
    require(
        not objective.decoder.locality or objective.name == "crossmae",
        f"objective.decoder.locality is for crossmae. Set it to 0 for {objective.name}.",
    )
    if objective.predict_ratio is not None:
        require(objective.name != "simmim", "SimMIM predicts every hidden patch. Unset objective.predict_ratio.")
        require(
            objective.predict_ratio <= objective.mask_ratio,
            f"objective.predict_ratio={objective.predict_ratio} is a share of all patches, so it cannot exceed "
            f"objective.mask_ratio={objective.mask_ratio}.",
        )


def _check_ranges(settings: dict[str, Any]) -> None:
    def items(key: str) -> tuple[Any, ...]:
        value = settings[key]
        return () if value is None else value if isinstance(value, tuple) else (value,)

    for key, value in settings.items():
        require(value != (), f"{key} is an empty list. Give it values, or leave it unset.")
        require(all(math.isfinite(item) for item in items(key) if isinstance(item, float)), f"{key} must be finite.")
    for description, holds, keys in _RANGES:
        for key in keys.split():
            for item in items(key):
                require(holds(item), f"{key} must be {description}, not {item}.")
