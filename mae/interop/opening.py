"""What a WEIGHTS argument stands for."""

import json
import re
from pathlib import Path

import torch
from safetensors import SafetensorError

from mae.console import say
from mae.engine.checkpoint import STATE_FILE, Checkpoint, Damaged, checkpoint_paths, newest_intact, open_checkpoint
from mae.engine.run_folder import RunFolder, saved_config
from mae.errors import UserError, require
from mae.files import user_path
from mae.interop.hugging_face import read_hugging_face
from mae.interop.timm_format import read_paper_file, read_timm
from mae.interop.weights import Weights
from mae.models.backbone import Backbone
from mae.models.objectives import MaskedAutoencoder

_RECORDS = (STATE_FILE, "config.json")
_HEADS = ("head.", "classifier.", "vit.pooler.", "pooler.")


def open_weights(name: str) -> Weights:
    path = user_path(name).absolute()
    is_in_model = path.suffix in (".safetensors", ".bin") and any(path.with_name(each).exists() for each in _RECORDS)
    is_in_run = path.name in ("checkpoints", "config.yaml") and _is_run(path.parent)
    if path.exists() and (is_in_model or is_in_run):
        path = path.parent  # which knows its settings
    if (path / STATE_FILE).exists() or _is_run(path):
        checkpoint = _checkpoint(path)
        return Weights(saved_config(checkpoint), checkpoint.tensors("model"), str(checkpoint.path))
    try:
        return _checked(_foreign(name, path))
    except (SafetensorError, json.JSONDecodeError, KeyError) as error:
        raise UserError(f"{name} is damaged or incomplete: {error}.") from None


def _is_run(path: Path) -> bool:
    """Other trainers leave a metrics.jsonl too, beside their config.json."""
    folder = RunFolder(path)
    return bool(checkpoint_paths(folder.checkpoints)) or (
        folder.metrics.exists() and not (path / "config.json").exists()
    )


def _checkpoint(path: Path) -> Checkpoint:
    try:
        checkpoint = (
            open_checkpoint(path) if (path / STATE_FILE).exists() else newest_intact(RunFolder(path).checkpoints)
        )
    except Damaged as reason:
        raise UserError(f"Checkpoint {path} is damaged: {reason}.") from None
    if checkpoint is None:
        raise UserError(f"The run in {path} has saved no checkpoint yet.")
    return checkpoint


def _foreign(name: str, path: Path) -> Weights:
    if path.is_file():
        return read_paper_file(path)
    folder, origin = (path, str(path)) if path.is_dir() else (_download(name), name)
    require((folder / "config.json").exists(), f"{name} is not a run folder, a checkpoint or a model's folder.")
    described = json.loads((folder / "config.json").read_bytes())
    require(isinstance(described, dict), f"{name} has a config.json that does not describe a model.")
    return read_timm(folder, origin) if "architecture" in described else read_hugging_face(folder, described, origin)


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    is_hub_name = re.fullmatch(r"(?!runs/)\w[\w.-]*/\w[\w.-]*", name) and not Path(name).parent.exists()
    require(is_hub_name, f"There are no weights at {name}. Check the path.")
    try:
        folder = Path(snapshot_download(name, allow_patterns=["*.json", "model*.safetensors"]))
        return folder if any(folder.glob("*.safetensors")) else Path(snapshot_download(name, allow_patterns="*.bin"))
    except Exception as error:  # the hub's client has many classes of error
        raise UserError(f"{name} is not a path, and the hub did not give it: {str(error).splitlines()[0]}") from None


def _checked(weights: Weights) -> Weights:
    """Refuse a ViT that has parts which ours has not, or lacks some."""
    with torch.device("meta"):
        expected = (MaskedAutoencoder if weights.has_decoder else Backbone)(weights.config).state_dict()
    heads = {name for name in weights.tensors if name.startswith(_HEADS)}
    shapes = {name: tensor.shape for name, tensor in weights.tensors.items() if name not in heads}
    odd = sorted(
        {name for name, _ in shapes.items() ^ {name: tensor.shape for name, tensor in expected.items()}.items()}
    )
    require(not odd, f"{weights.origin} is not a plain ViT. It differs in {', '.join(odd[:4])}.")
    if heads and weights.config.task != "finetune":
        say(f"Leaving out the classifier of {weights.origin}.")
        return weights._replace(tensors={name: weights.tensors[name] for name in shapes})
    return weights
