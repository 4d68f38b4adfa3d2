"""Decide whether the settings on a command line continue a saved run."""

from mae.config.keys import settings_of, with_settings
from mae.config.schema import Config
from mae.errors import require

# How a run is carried out and reported, as opposed to what it computes. Data may move: its fingerprint is compared.
_FREE = (
    "run.",
    "checkpoint.",
    "wandb.",
    "data.train",
    "data.val",
    "probe.online",
    "data.labels",
    "data.display_bands",
    "data.workers",
    "data.cache_dir",
    "data.cache_gb",
    "data.max_unreadable",
    "optim.max_skipped",
    "train.epochs",  # compared through the steps that it comes to
    "train.micro_batch_size",
    "train.compile",
    "train.activation_checkpointing",
    "train.deterministic",
)
# Worked out at the first start when left open, and fixed from then on.
_SETTLED = (
    "data.holdout",
    "data.bands",
    "data.mean",
    "data.std",
    "data.file_bands",
    "data.dtype",
    "data.nodata",
    "data.classes",
    "data.band_names",
    "data.masked",
    "data.windows",
    "data.lanes",
    "data.window",
    "train.precision",
)


def inherit_settled(config: Config, saved: Config) -> Config:
    given, earlier = settings_of(config), settings_of(saved)
    return with_settings(config, {key: earlier[key] for key in _SETTLED if given[key] in (None, "auto")})


def require_same_run(config: Config, saved: Config) -> None:
    given, earlier = settings_of(config), settings_of(saved)
    changes = [
        f"{key} was {earlier[key]}, now {value}"
        for key, value in given.items()
        if value != earlier[key] and not key.startswith(_FREE)
    ]
    require(
        not changes,
        f"{config.run.dir} holds a run with other settings: {'; '.join(changes)}.\n"
        "Restore them to resume it, or choose another run.dir.",
    )
