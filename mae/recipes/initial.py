"""Where a run starts from: its checkpoint, or the weights of `model.init` and the settings that follow from them."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mae.config.keys import settings_of
from mae.config.loader import converted, from_settings, load_config
from mae.config.schema import Config
from mae.console import say
from mae.engine.checkpoint import Checkpoint, checkpoint_paths
from mae.engine.run_folder import RunFolder
from mae.files import user_path
from mae.interop.adapting import adapt
from mae.interop.loading import DECODER_KEYS, encoder_keys
from mae.interop.opening import open_weights
from mae.interop.weights import Weights
from mae.task import Task

Load = Callable[[Task], None]  # gives a new task its weights

_DEFAULTS = ("data.image_size", "data.eval_crop", "data.turns", "model.positions", "model.heads", "model.pool")


def config_from_weights(settings: Mapping[str, Any]) -> Config:
    """The weights fix the model's sizes, and are the default for its input."""
    name, folder = str(settings["model.init"]), RunFolder(settings["run.dir"])
    # A run that has saved a checkpoint no longer needs the weights, which may be gone.
    trained = (
        load_config(str(folder.config)) if checkpoint_paths(folder.checkpoints) and folder.config.exists() else None
    )
    if trained and trained.model.init and _names(name, trained.model.init):
        origin, has_decoder = trained.model.init, True
    else:
        weights = open_weights(name)
        trained, origin, has_decoder = weights.config, weights.origin, weights.has_decoder
    theirs = settings_of(trained)
    keeps_decoder = has_decoder and settings.get("objective.name", "mae") == trained.objective.name
    fixed = {key: theirs[key] for key in encoder_keys(origin) + DECODER_KEYS * keeps_decoder}
    if overruled := [
        f"{key}={value}" for key, value in fixed.items() if key in settings and converted(key, settings[key]) != value
    ]:
        say(f"The weights set {', '.join(overruled)}.")
    return from_settings({key: theirs[key] for key in _DEFAULTS} | dict(settings) | fixed | {"model.init": origin})


def load_initial(config: Config, checkpoint: Checkpoint | None, weights: Weights | None, task: Task) -> None:
    if checkpoint:
        task.load_state_dict(checkpoint.tensors("model"))
    elif weights:
        say("\n".join([f"Starting from {weights.origin}.", *adapt(task, config, weights)]))
    elif config.task != "pretrain":
        say("The encoder is random. To start from weights, give model.init on the command line.")


def _names(name: str, origin: str) -> bool:
    """A run folder names whichever of its checkpoints was the newest at the first start."""
    return name == origin or user_path(name).absolute() in (Path(origin), Path(origin).parent.parent)
