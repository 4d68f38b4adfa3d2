"""Weights from anywhere, in our names, with the settings that they were trained under."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from mae.config.keys import flatten
from mae.config.loader import from_settings
from mae.config.schema import Config
from mae.errors import require

Tensors = dict[str, Tensor]

SETTINGS_FILE, EXPORT_FORMAT = "mae.json", 1  # in an export, beside the other library's own files
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Weights(NamedTuple):
    config: Config
    tensors: Mapping[str, Tensor]
    origin: str  # names exactly these weights

    @property
    def has_decoder(self) -> bool:
        return "decoder.head.weight" in self.tensors


def foreign_config(folder: Path | None, bands: int, settings: Mapping[str, Any]) -> Config:
    """The settings of another library's weights: ours if we exported them, else those of 8-bit photographs."""
    if folder and (folder / SETTINGS_FILE).exists():
        record = json.loads((folder / SETTINGS_FILE).read_bytes())
        version = record["format_version"]
        require(version <= EXPORT_FORMAT, f"{folder} has export format {version}; this release reads {EXPORT_FORMAT}.")
        return from_settings(flatten(record["settings"]) | {"objective.summary": 0})  # no export holds that head
    photographs = {"data.dtype": "uint8", "data.masked": False, "data.windows": False}
    photographs |= {"data.file_bands": bands, "data.bands": list(range(1, bands + 1))}
    config = from_settings(photographs | {"data.mean": IMAGENET_MEAN, "data.std": IMAGENET_STD, **settings})
    require(len(config.data.mean or ()) == bands, f"These weights take {bands} bands, but have no statistics for them.")
    return config


def from_vit_layout(tensors: Tensors, config: Config) -> Tensors:
    """Other ViTs embed patches with a convolution, and give the class token a row of the position table."""
    tensors = {name: tensor.float() for name, tensor in tensors.items()}
    tensors["encoder.patch_embed.weight"] = tensors["encoder.patch_embed.weight"].permute(0, 2, 3, 1).flatten(1)
    for side in ("encoder", "decoder"):
        if (table := tensors.get(f"{side}.pos_embed")) is not None:
            prefix, tensors[f"{side}.pos_embed"] = table[:, : -config.patch_count], table[0, -config.patch_count :]
            if prefix.any():
                require(side == "encoder", "This decoder has a learned position for the class token, which ours lacks.")
                tensors["encoder.cls_token"] = tensors["encoder.cls_token"] + prefix
    return tensors


def to_vit_layout(tensors: Mapping[str, Tensor], config: Config) -> Tensors:
    tensors, side = dict(tensors), config.model.patch_size
    kernel = tensors["encoder.patch_embed.weight"]
    tensors["encoder.patch_embed.weight"] = kernel.unflatten(1, (side, side, -1)).permute(0, 3, 1, 2)
    for name in tensors.keys() & {"encoder.pos_embed", "decoder.pos_embed"}:
        tensors[name] = F.pad(tensors[name], (0, 0, int(config.model.class_token), 0))[None]
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


def renamed(tensors: Mapping[str, Tensor], rules: Sequence[tuple[str, str]]) -> Tensors:
    """Apply every (pattern, replacement) in turn to each name."""
    names = list(tensors)
    for pattern, replacement in rules:
        names = [re.sub(pattern, replacement, name) for name in names]
    return dict(zip(names, tensors.values(), strict=True))


def depth_of(tensors: Mapping[str, Tensor], side: str) -> int:
    return sum(name.startswith(f"{side}.blocks.") and name.endswith("norm1.weight") for name in tensors)
