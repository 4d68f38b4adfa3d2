"""Hugging Face's ViTMAE and ViT, read and written as files: transformers itself is not needed."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from mae.config.keys import settings_of
from mae.config.schema import Config
from mae.console import say
from mae.errors import require
from mae.interop.pickles import load_tensors
from mae.interop.weights import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    Tensors,
    Weights,
    foreign_config,
    from_vit_layout,
    renamed,
    to_vit_layout,
)

# Their name, as on the hub, and ours.
_NAMES = [
    ("vit.embeddings.patch_embeddings.projection.", "encoder.patch_embed."),
    ("vit.embeddings.position_embeddings", "encoder.pos_embed"),
    ("vit.embeddings.cls_token", "encoder.cls_token"),
    ("vit.encoder.layer.", "encoder.blocks."),
    ("vit.layernorm.", "encoder.norm."),
    ("decoder.decoder_embed.", "decoder.embed."),
    ("decoder.decoder_pos_embed", "decoder.pos_embed"),
    ("decoder.decoder_layers.", "decoder.blocks."),
    ("decoder.decoder_norm.", "decoder.norm."),
    ("decoder.decoder_pred.", "decoder.head."),
    (".layernorm_before.", ".norm1."),
    (".layernorm_after.", ".norm2."),
    (".attention.output.dense.", ".attn.proj."),
    (".intermediate.dense.", ".mlp.fc1."),
    (".output.dense.", ".mlp.fc2."),
]
# What other versions of transformers save, and a bare encoder's lack of a prefix.
_OTHER_SPELLINGS = [
    (r"^(embeddings|encoder|layers|layernorm)\.", r"vit.\1."),
    (r"^vit\.layers\.", "vit.encoder.layer."),
    (r"decoder_encoder\.layer\.", "decoder_layers."),
    (r"\.o_proj\.", ".output.dense."),
    *((rf"\.{part[0]}_proj\.", f".attention.{part}.") for part in ("query", "key", "value")),
]
_SIZES = {
    "patch_size": "model.patch_size",
    "hidden_size": "model.width",
    "num_hidden_layers": "model.depth",
    "num_attention_heads": "model.heads",
    "layer_norm_eps": "model.norm_eps",
    "decoder_hidden_size": "objective.decoder.width",
    "decoder_num_hidden_layers": "objective.decoder.depth",
    "decoder_num_attention_heads": "objective.decoder.heads",
    "norm_pix_loss": "objective.norm_pix",
    "mask_ratio": "objective.mask_ratio",
    "image_size": "data.image_size",
}


def read_hugging_face(folder: Path, described: dict[str, Any], origin: str) -> Weights:
    kind = str(described.get("model_type"))
    require(kind in ("vit_mae", "vit"), f"{origin} is a {kind} model. Only ViTMAE and ViT can be read.")
    require(described.get("hidden_act", "gelu") == "gelu", f"{origin} has an activation other than GELU.")
    settings = {ours: described[theirs] for theirs, ours in _SIZES.items() if described.get(theirs) not in (None, 0.0)}
    settings |= {
        "objective.norm_pix": described.get("norm_pix_loss", False),
        "model.positions": "sincos" if kind == "vit_mae" else "learned",
    }
    bands = described.get("num_channels", 3)
    config = foreign_config(folder, bands, settings | _statistics(folder, bands, kind))

    tensors: Tensors = {}
    for path in sorted(folder.glob("model*.safetensors")):
        tensors |= load_file(path)
    if not tensors and (folder / "pytorch_model.bin").exists():
        tensors = load_tensors(folder / "pytorch_model.bin")
    require(tensors, f"{origin} has no model.safetensors.")
    tensors = renamed(tensors, [*_OTHER_SPELLINGS, *((re.escape(theirs), ours) for theirs, ours in _NAMES)])
    for name in [name for name in tensors if ".attention.attention.query." in name]:
        parts = [tensors.pop(name.replace(".query.", f".{part}.")) for part in ("query", "key", "value")]
        tensors[name.replace("attention.attention.query", "attn.qkv")] = torch.cat(parts)
    return Weights(config, from_vit_layout(tensors, config), origin)


def write_hugging_face(weights: Weights, folder: Path) -> list[str]:
    """Returns what the format could not hold."""
    config, data = weights.config, weights.config.data
    require(config.model.class_token, "Hugging Face's ViTMAE needs a class token. Use --format timm.")
    is_square = data.image_size[0] == data.image_size[1]
    is_plain = config.objective.name == "mae" and config.objective.error == "squared" and config.block_side == 1
    has_decoder = weights.has_decoder and is_plain and is_square and data.target_bands in (None, data.bands)
    parts = ("encoder.", "decoder.") if has_decoder else ("encoder.",)
    kept = {name: value for name, value in weights.tensors.items() if name.startswith(parts)}

    tensors = renamed(to_vit_layout(kept, config), [(re.escape(ours), theirs) for theirs, ours in _NAMES])
    for name in [name for name in tensors if ".attn.qkv." in name]:
        for part, tensor in zip(("query", "key", "value"), tensors.pop(name).chunk(3), strict=True):
            tensors[name.replace("attn.qkv", f"attention.attention.{part}")] = tensor.clone()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    settings = settings_of(config)
    described = {theirs: settings[ours] for theirs, ours in _SIZES.items()} | {
        "model_type": "vit_mae",
        "architectures": ["ViTMAEForPreTraining" if has_decoder else "ViTMAEModel"],
        "image_size": data.image_size[0] if is_square else data.image_size,
        "num_channels": len(data.bands or ()),
        "intermediate_size": 4 * config.model.width,
        "decoder_intermediate_size": 4 * config.objective.decoder.width,
        "mask_ratio": config.objective.mask_ratio if has_decoder else 0.0,
    }
    (folder / "config.json").write_text(json.dumps(described, indent=2))
    (folder / "preprocessor_config.json").write_text(json.dumps(_processor(config), indent=2))
    lost = {name.partition(".")[0] for name in weights.tensors.keys() - kept.keys()}
    notes = [f"Left out, since ViTMAE has no such part: {', '.join(sorted(lost))}."] if lost else []
    if data.windows or data.masked or not is_square:
        notes.append("The processor only normalises. Choose the bands, crop or resize, and blank nodata yourself.")
    return notes


def _statistics(folder: Path, bands: int, kind: str) -> dict[str, Any]:
    """What their processor does to 8-bit values, as a mean and a deviation from 0 to 1."""
    path = folder / "preprocessor_config.json"
    usual = (IMAGENET_MEAN, IMAGENET_STD) if kind == "vit_mae" and bands == 3 else ((0.5,) * bands,) * 2
    if not path.exists():
        say(f"{folder} has no {path.name}. Assuming data.mean={list(usual[0])} and data.std={list(usual[1])}.")
    processor = json.loads(path.read_bytes()) if path.exists() else {}
    moments = processor.get("image_mean", usual[0]), processor.get("image_std", usual[1])
    scale = 255 * (processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1)
    mean, std = (
        np.broadcast_to(values, bands) / scale
        for values in (moments if processor.get("do_normalize", True) else (0, 1))
    )
    return {"data.mean": mean.tolist(), "data.std": std.tolist()}


def _processor(config: Config) -> dict[str, Any]:
    data, count = config.data, len(config.data.bands or ())
    (height, width), is_8_bit = data.image_size, data.dtype == "uint8"
    crops = height == width and not (data.windows or data.masked)
    return {
        "input_data_format": None if is_8_bit and count in (1, 3) else "channels_first",
        "image_processor_type": "ViTImageProcessor",
        "do_convert_rgb": is_8_bit and count == 3,
        "do_resize": crops,
        "size": {"shortest_edge": round(height / data.eval_crop)},
        "resample": 3,  # bicubic
        "do_center_crop": crops,
        "crop_size": {"height": height, "width": width},
        "do_rescale": is_8_bit,
        "do_normalize": True,
        "image_mean": (data.mean or ())[:count],
        "image_std": (data.std or ())[:count],
    }
