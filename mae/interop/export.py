"""Write weights as a folder that timm or transformers loads, with a model card."""

import json
import shutil
from pathlib import Path

from mae.config.keys import public_settings, with_settings
from mae.config.schema import Config
from mae.errors import require
from mae.interop.hugging_face import write_hugging_face
from mae.interop.timm_format import write_timm
from mae.interop.weights import EXPORT_FORMAT, SETTINGS_FILE, Weights

_USAGE = {
    "timm": """model = timm.create_model("local-dir:FOLDER", pretrained=True).eval()
tokens = model.forward_features(pixels)""",
    "hf": """pixels = transformers.AutoImageProcessor.from_pretrained("FOLDER")(image, return_tensors="pt").pixel_values
model = transformers.ViTMAEModel.from_pretrained("FOLDER", mask_ratio=0).eval()
in_order = torch.arange({patches}.0)[None]  # without this noise, ViTMAE shuffles the tokens
tokens = model(pixels, noise=in_order).last_hidden_state""",
}
# An export is made to be shared, and these name places on the trainer's machines.
_PRIVATE = (
    "data.train",
    "data.val",
    "data.labels",
    "data.cache_dir",
    "model.init",
    "run.dir",
    "wandb.entity",
    "wandb.name",
)


def export(weights: Weights, kind: str, out: Path) -> list[str]:
    """Returns what the format could not hold."""
    require(not out.exists() or (out.is_dir() and not any(out.iterdir())), f"{out} exists. Choose a new folder.")
    out = out.resolve()
    require(out != Path.cwd(), "The working folder cannot become the export. Name a new folder.")
    config = with_settings(weights.config, dict.fromkeys(_PRIVATE))
    scratch = out.with_name(f".{out.name}.partial")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        notes = (write_timm if kind == "timm" else write_hugging_face)(weights, scratch)
        record = {"format_version": EXPORT_FORMAT, "settings": public_settings(config)}
        (scratch / SETTINGS_FILE).write_text(json.dumps(record, indent=2))
        (scratch / "README.md").write_text(_card(config, kind, notes), "utf-8")
        shutil.copymode(scratch / SETTINGS_FILE, scratch / "model.safetensors")  # else its owner's alone
        scratch.replace(out)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return notes


def _card(config: Config, kind: str, notes: list[str]) -> str:
    data, model = config.data, config.model
    rows = [
        f"| {place} | {band} | {_plain(data.band_name(band))} | {mean} | {std} |"
        for place, (band, mean, std) in enumerate(zip(data.bands or (), data.mean or (), data.std or (), strict=False))
    ]
    scale = (
        "Divide 8-bit values by 255, then" if data.dtype == "uint8" else "Take values as stored, with no scaling, then"
    )
    crop = (
        "cut at their own resolution, or resized if smaller"
        if data.windows
        else f"the central {data.eval_crop:.1%}, resized"
    )
    lines = [
        f"---\nlibrary_name: {'timm' if kind == 'timm' else 'transformers'}\ntags: [image-feature-extraction]\n---\n",
        f"# A vision transformer trained with mae\n\nTask: {config.task}. Width {model.width}, depth {model.depth}, "
        f"{model.heads} heads, patches of {model.patch_size} pixels. All settings are in `{SETTINGS_FILE}`.\n",
        f"```python\n{_USAGE[kind].format(patches=config.patch_count)}\n```\n",
        f"## Input\n\nImages are {data.image_size[0]}×{data.image_size[1]}: {crop}. {scale} subtract each band's "
        f"mean and divide by its deviation.{' Set nodata to zero after that.' * bool(data.masked)}\n",
        "| Channel | Band in the files | Name | Mean | Deviation |\n|---|---|---|---|---|",
        *rows,
        *(["\n## Not in this export\n", *notes] if notes else []),
    ]
    return "\n".join(lines) + "\n"


def _plain(text: str) -> str:
    """A band's name comes from a file, and must not be read as markup."""
    return "".join(character if character.isalnum() else f"&#{ord(character)};" for character in text)
