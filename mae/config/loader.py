"""Turn a preset or a YAML file, and key=value overrides, into a checked `Config`."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from mae.config.checks import check
from mae.config.keys import flatten, public_settings, with_settings
from mae.config.schema import Config, TaskName
from mae.config.values import converted, members
from mae.errors import UserError, require
from mae.files import user_path

_HERE = Path(__file__).parent
PRESETS = _HERE / "presets" if (_HERE / "presets").is_dir() else _HERE.parents[1] / "configs"  # wheel, else checkout
_LENT = r"data\.(?!crop_scale|target_bands|mean|std|holdout)|model\.(?!drop|pool|init)|wandb\.(?!name)|train\.compile"
_LARGEST_FILE = 10**6
_NULL = ("", "~", "null", "Null", "NULL", "None")


def load_config(source: str, overrides: Sequence[str] = (), task: TaskName | None = None) -> Config:
    return from_settings(read_settings(source, overrides, task))


def read_settings(source: str, overrides: Sequence[str] = (), task: TaskName | None = None) -> dict[str, Any]:
    """What the user has chosen, by dotted key and not yet checked. `task` is that of the command, if it has one."""
    path = _locate(source, Path())
    settings, name = _read_with_bases(path, ()), path.stem
    if path.name == "config.yaml" and path.with_name("metrics.jsonl").exists():
        settings["run.dir"] = str(path.parent)  # a run folder that was moved or copied resumes where it now is
    converted("task", settings.get("task", "pretrain"))
    if task and settings.get("task", "pretrain" if task == "pretrain" else None) != task:
        require(task != "pretrain", f"{source} is for `mae {settings.get('task')}`, not for pretraining.")
        if "task" in settings:  # another task's file lends only what it says of the data and the encoder
            lent = _LENT + r"|model\.pool" * (task == "probe")  # fine-tuning learns its own feature
            settings, name = {key: value for key, value in settings.items() if re.match(lent, key)}, f"{name}-{task}"
        settings = _layered(_read_with_bases(PRESETS / f"{task}.yaml", ()), settings)
    settings = _layered(settings, parse_overrides(overrides))
    require(
        not task or settings.get("task", task) == task, f"task={settings.get('task')} does not go with `mae {task}`."
    )

    chosen = settings.get("run.dir") or f"runs/{name}"
    require(isinstance(chosen, str) and "\0" not in chosen, f"run.dir cannot be {chosen!r}: it takes a folder's name.")
    folder = user_path(chosen).resolve()
    trial = os.environ.get("WANDB_RUN_ID") if "WANDB_SWEEP_ID" in os.environ else None
    if trial and folder.name != trial:
        folder /= trial  # a sweep's trials share one command line
    return settings | {"run.dir": str(folder)}


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    return dict(map(_parse_override, overrides))


def from_settings(settings: Mapping[str, Any]) -> Config:
    """A config from dotted keys."""
    config = with_settings(Config(), {key: converted(key, value) for key, value in settings.items()})
    if config.data.nodata is not None and not math.isfinite(config.data.nodata):
        config = with_settings(config, {"data.nodata": None})  # such values are always nodata
    check(config)
    return config


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(public_settings(config), sort_keys=False, allow_unicode=True, width=120)


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


class _TextLoader(yaml.BaseLoader):
    """Leaves scalars as text for the schema to convert, so that `1e-4` is a number and a name such as `no` is not."""

    def construct_scalar(self, node: Any) -> Any:
        return None if not node.style and node.value in _NULL else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping, names = super().construct_mapping(node, deep), set()
        for key, _ in node.value:
            _require_yaml(key.value not in names, f"{key.value} is given twice", key)
            names.add(key.value)
        return mapping

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        """With these two rules, no file stands for much more than its own length."""
        if isinstance(node, yaml.MappingNode):
            _require_yaml(node not in self.constructed_objects, "an alias cannot stand for a group", node)
        if isinstance(node, yaml.SequenceNode):
            is_flat = all(isinstance(item, yaml.ScalarNode) for item in node.value)
            _require_yaml(is_flat, "a setting takes a flat list of values", node)
        return super().construct_object(node, deep)


def _require_yaml(condition: bool, problem: str, node: yaml.Node) -> None:
    if not condition:
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _locate(source: str, folder: Path) -> Path:
    for path in (folder / user_path(source), PRESETS / f"{source}.yaml"):
        if path.is_file():
            return path.resolve()
    raise UserError(f"{source} is neither a YAML file nor a preset. The presets are {', '.join(preset_names())}.")


def _read_with_bases(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    require(path not in children, f"{path} builds on itself. Remove one `base:` from the circle.")
    require(path.stat().st_size <= _LARGEST_FILE, f"{path} is over a megabyte, so it is not a file of settings.")
    tree = _parse(path.read_bytes(), str(path)) or {}
    require(isinstance(tree, dict), f"{path} must hold settings as `key: value` lines.")
    base = tree.pop("base", None)
    inherited = _read_with_bases(_locate(str(base), path.parent), (*children, path)) if base else {}
    # A group whose lines are all commented out reads as null.
    own = {key: value for key, value in flatten(tree).items() if value is not None or not members(key)}
    return _layered(inherited, own)


def _layered(lower: dict[str, Any], upper: dict[str, Any]) -> dict[str, Any]:
    """`upper` wins. Steps win over epochs given beside them, but not over epochs given later."""
    return lower | ({"train.steps": None} if "train.epochs" in upper else {}) | upper


def _parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    require(equals, f"Expected key=value, not {override!r}. Quote a glob or brace pattern to keep it from the shell.")
    if text.startswith("[") and text.endswith("]"):
        return key, _parse(text, override)
    return key, None if text in _NULL else text


def _parse(document: bytes | str, origin: str) -> Any:
    try:
        return yaml.load(document, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise UserError(f"{origin}, line {line}, is not valid YAML: {error.problem}.") from None
    except RecursionError:
        raise UserError(f"{origin} is nested too deeply.") from None
    except yaml.YAMLError:
        raise UserError(f"{origin} is not YAML text. Save it as UTF-8.") from None
