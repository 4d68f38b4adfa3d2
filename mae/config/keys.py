"""Settings addressed by dotted key, as users write them."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from mae.config.schema import Config
from mae.errors import require
from mae.redaction import redact


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        entries = flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {f"{prefix}{name}": value}
        for key in entries:
            require(key not in flat, f"{key} is given twice.")
        flat |= entries
    return flat


def settings_of(config: Config) -> dict[str, Any]:
    return flatten(asdict(config))


def public_settings(config: Config) -> dict[str, Any]:
    """The settings as a tree that is safe to save, print or upload."""
    tree = asdict(config)
    for name in ("train", "val"):
        tree["data"][name] = tree["data"][name] and redact(tree["data"][name])
    return tree


def with_settings(config: Any, settings: Mapping[str, Any]) -> Any:
    """A copy of a config, or of one of its groups, with some dotted keys changed."""
    for key, value in settings.items():
        name, _, rest = key.partition(".")
        config = replace(config, **{name: with_settings(getattr(config, name), {rest: value}) if rest else value})
    return config
