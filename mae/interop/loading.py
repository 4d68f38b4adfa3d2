"""From WEIGHTS and overrides to a model that is ready to use."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import torch

from mae.config.keys import settings_of, with_settings
from mae.config.loader import from_settings, parse_overrides
from mae.config.schema import Config
from mae.data.statistics import check_statistics
from mae.data.survey import with_band_numbers
from mae.errors import UserError, require
from mae.interop.adapting import adapt
from mae.interop.opening import open_weights
from mae.models.backbone import Backbone
from mae.models.objectives import MaskedAutoencoder

Model = TypeVar("Model", bound=Backbone)

# The sizes that weights fix.
DECODER_KEYS = tuple(f"objective.decoder.{name}" for name in ("width", "depth", "heads", "locality"))
# The machine that trained the weights is not the one that uses them.
_FOR_USE = {
    "objective.predict_ratio": None,
    "objective.summary": 0,
    "train.precision": "fp32",
    "train.micro_batch_size": 64,
    "data.workers": None,
    "data.cache_dir": None,
    "data.labels": None,
}
_USED = (
    r"data\.(?!train|val|holdout|fraction|crop_scale|flip|turns|lanes|window$)|model\.(?!init)|probe\."
    r"|objective\.(?!summary)|train\.(precision|micro_batch_size|activation_checkpointing)"
)


def encoder_keys(origin: str) -> tuple[str, ...]:
    """A bare file does not say how many heads it has."""
    names = ("patch_size", "width", "depth", "class_token", "norm_eps", *([] if Path(origin).is_file() else ["heads"]))
    return tuple(f"model.{name}" for name in names)


def load_model(name: str, overrides: Sequence[str], build: Callable[[Config], Model]) -> tuple[Model, Config]:
    given, weights = parse_overrides(overrides), open_weights(name)
    fixed = given.keys() & {"task", "objective.name", *encoder_keys(weights.origin), *DECODER_KEYS}
    require(not fixed, f"The weights fix {', '.join(sorted(fixed))}.")
    config = from_settings(settings_of(weights.config) | _FOR_USE | given)
    idle = [key for key in given if not re.match(_USED, key)]
    require(not idle, f"{', '.join(idle)} is for training, and would change nothing here.")
    config = with_settings(config, {"data": with_band_numbers(config.data)})
    require(
        len(config.data.carried_bands) == len(weights.config.data.carried_bands),
        f"These weights take {len(weights.config.data.carried_bands)} bands, each with a mean and a deviation.",
    )
    check_statistics(config.data)
    with torch.random.fork_rng(devices=[]):
        model = build(config)
    if isinstance(model, MaskedAutoencoder):
        require(weights.has_decoder, f"{name} holds no decoder, so it cannot reconstruct. `mae embed` can use it.")
    missing = {key.partition(".")[0] for key in model.state_dict().keys() - weights.tensors.keys()}
    require(not missing, f"{name} lacks these parts: {', '.join(sorted(missing))}.")
    # Bands chosen here say where a file keeps the weights' own bands, so they are not adapted.
    parts = {key: weights.tensors[key] for key in model.state_dict()}
    try:
        adapt(
            model,
            with_settings(weights.config, {"data.image_size": config.data.image_size}),
            weights._replace(tensors=parts),
        )
    except RuntimeError as error:
        raise UserError(f"These settings do not fit the weights: {str(error).splitlines()[-1].strip()}") from None
    return model.eval(), config
