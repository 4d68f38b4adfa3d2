"""timm's ViTs, and the files of the paper's code, which share their names."""

import json
import math
from pathlib import Path
from typing import Any

import timm
from safetensors.torch import load_file, save_file
from timm.models import VisionTransformer

from mae.console import say
from mae.errors import UserError, require
from mae.interop.pickles import load_tensors
from mae.interop.weights import Tensors, Weights, depth_of, foreign_config, from_vit_layout, renamed, to_vit_layout

_TO_OURS = [
    (r"^module\.", ""),
    (r"^patch_embed\.proj\.", "patch_embed."),
    (r"^fc_norm\.", "norm."),
    (r"^(cls_token|pos_embed|patch_embed|blocks|norm)\b", r"encoder.\1"),
    (r"^decoder_pred\.", "decoder.head."),
    (r"^decoder_", "decoder."),
    (r"^mask_token", "decoder.mask_token"),
]
_PAPER_HEADS = {768: 12, 1024: 16, 1280: 16}  # by width; a file does not say


def read_timm(folder: Path, origin: str) -> Weights:
    try:
        model = timm.create_model(f"local-dir:{folder}", pretrained=True)
    except (RuntimeError, ValueError, TypeError) as error:
        raise UserError(f"timm cannot load {origin}: {str(error).splitlines()[0]}") from None
    require(type(model) is VisionTransformer, f"{origin} is a {type(model).__name__}. Only plain ViTs can be read.")
    activation = type(model.blocks[0].mlp.act).__name__
    require(activation == "GELU", f"{origin} has the activation {activation}, not GELU.")
    preprocessing = model.pretrained_cfg
    settings = {
        "model.heads": model.blocks[0].attn.num_heads,
        "model.norm_eps": model.blocks[0].norm1.eps,
        "model.positions": "learned",
        "model.pool": "cls" if model.global_pool == "token" else "mean",
        "data.image_size": list(model.patch_embed.img_size),
        "data.mean": list(preprocessing["mean"]),
        "data.std": list(preprocessing["std"]),
        "data.eval_crop": preprocessing.get("crop_pct") or 0.875,
    }
    return _weights(model.state_dict(), folder, settings, origin)


def read_paper_file(path: Path) -> Weights:
    content: Any = load_file(path) if path.suffix == ".safetensors" else load_tensors(path)
    require(isinstance(content, dict), f"{path} holds no weights.")
    tensors = next(
        part for part in (content.get("model"), content.get("state_dict"), content) if isinstance(part, dict)
    )
    arguments = content.get("args")
    shapes: dict[str, Any] = {
        str(name).removeprefix("module."): getattr(tensor, "shape", ()) for name, tensor in tensors.items()
    }
    if not shapes.keys() >= {"pos_embed", "patch_embed.proj.weight"}:
        raise UserError(f"{path} is not a ViT of the paper's code. For other weights, name their folder.")
    width, _, patch_size, _ = shapes["patch_embed.proj.weight"]
    settings = {
        "model.heads": _PAPER_HEADS.get(width, max(1, width // 64)),
        "data.image_size": patch_size * math.isqrt(shapes["pos_embed"][1]),
        "objective.norm_pix": getattr(arguments, "norm_pix_loss", False),
    }
    if width not in _PAPER_HEADS:
        say(f"{path} does not say how many heads it has. Assuming {settings['model.heads']}; else set model.heads.")
    if "mask_token" in shapes:
        decoder_width = shapes["mask_token"][-1]
        settings |= {"objective.decoder.width": decoder_width, "objective.decoder.heads": max(1, decoder_width // 32)}
        if arguments is None:
            say(f"{path} does not say what it predicts. Assuming raw pixels; else set objective.norm_pix=true.")
    return _weights(tensors, None, settings, str(path))


def _weights(theirs: Tensors, folder: Path | None, settings: dict[str, Any], origin: str) -> Weights:
    if any("fc_norm" in name for name in theirs):
        say(f"{origin} normalises after pooling. Here that norm comes before it, so features will differ.")
    tensors = renamed(theirs, _TO_OURS)
    width, bands, patch_size, _ = tensors["encoder.patch_embed.weight"].shape
    settings |= {"model.width": width, "model.patch_size": patch_size, "model.depth": depth_of(tensors, "encoder")}
    settings |= {"model.class_token": "encoder.cls_token" in tensors}
    if depth := depth_of(tensors, "decoder"):
        settings["objective.decoder.depth"] = depth
    config = foreign_config(folder, bands, settings)
    return Weights(config, from_vit_layout(tensors, config), origin)


def write_timm(weights: Weights, folder: Path) -> list[str]:
    """Returns what the format could not hold."""
    config, model, data = weights.config, weights.config.model, weights.config.data
    parts = ("encoder.", "head.") if config.task == "finetune" else ("encoder.",)
    kept = {name: value for name, value in weights.tensors.items() if name.startswith(parts)}
    names = [(r"^encoder\.patch_embed\.", "patch_embed.proj."), (r"^encoder\.", "")]
    save_file(renamed(to_vit_layout(kept, config), names), folder / "model.safetensors")

    bands, classes = len(data.bands or ()), data.classes if "head.weight" in kept else None
    arguments = {
        "img_size": data.image_size,
        "patch_size": model.patch_size,
        "in_chans": bands,
        "embed_dim": model.width,
    }
    arguments |= {"depth": model.depth, "num_heads": model.heads, "class_token": model.class_token}
    arguments |= {"global_pool": "token" if config.pool == "cls" else "avg", "fc_norm": False}
    preprocessing = {"input_size": [bands, *data.image_size], "fixed_input_size": True, "interpolation": "bicubic"}
    preprocessing |= {"crop_pct": data.eval_crop, "mean": (data.mean or ())[:bands], "std": (data.std or ())[:bands]}
    described = {
        "architecture": "vit_base_patch16_224",  # every size is overridden
        "num_classes": len(classes or ()),
        **({"label_names": classes} if classes else {}),
        "model_args": arguments,
        "pretrained_cfg": preprocessing | {"first_conv": "patch_embed.proj", "classifier": "head"},
    }
    (folder / "config.json").write_text(json.dumps(described, indent=2))
    lost = sorted({name.partition(".")[0] for name in weights.tensors.keys() - kept.keys()})
    notes = [f"Left out, since timm's ViT has no such part: {', '.join(lost)}."] if lost else []
    return notes + [f"timm's LayerNorm has epsilon 1e-06, not {model.norm_eps}."] * (model.norm_eps != 1e-6)
