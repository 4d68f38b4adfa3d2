"""The checkpoint format, the same under every strategy and world size. No pickle.

step-00001200/
    state.json                  format version, step, settings, data fingerprint, W&B id, checksums
    model-00.safetensors        weights by parameter name; a gigabyte a file
    optimizer-00.safetensors    `parameter/exp_avg` and the like
"""

import json
import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, get_origin

from safetensors import safe_open
from torch import Tensor

from mae.console import say
from mae.errors import require
from mae.files import file_checksum

FORMAT_VERSION = 1
STATE_FILE = "state.json"


@dataclass(frozen=True)
class RunState:
    """All that a resume needs beside tensors. Order, crops and masks follow from the step."""

    step: int
    settings: dict[str, Any]
    data_fingerprint: str
    wandb_id: str
    metrics_bytes: int  # how much of metrics.jsonl belongs to the steps so far
    tally: dict[str, Any]

    def __post_init__(self) -> None:
        for field in fields(self):
            if not isinstance(getattr(self, field.name), get_origin(field.type) or field.type):  # type: ignore[arg-type]
                raise TypeError(field.name)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: RunState

    def tensors(self, group: str) -> Mapping[str, Tensor]:
        """The `model` or `optimizer` tensors, each read when it is asked for."""
        return _LazyTensors(sorted(self.path.glob(f"{group}-*.safetensors")))


class Damaged(Exception):
    """A checkpoint is not as it was written. The message says where."""


def checkpoint_paths(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name))


def open_checkpoint(path: Path) -> Checkpoint:
    try:
        record = json.loads((path / STATE_FILE).read_bytes())
        require(
            record["format_version"] <= FORMAT_VERSION,
            f"{path} has format {record['format_version']}; this release reads {FORMAT_VERSION}. Upgrade mae.",
        )
        if record.pop("checksum") != _record_checksum(record):
            raise Damaged(f"{STATE_FILE} fails its checksum")
        files = record.pop("files")
        present = {file.name for group in ("model", "optimizer") for file in path.glob(f"{group}-*.safetensors")}
        for name in sorted(present | set(files)):
            if name not in present or name not in files:
                raise Damaged(f"{name} is missing" if name in files else f"{name} is not one of its files")
            if file_checksum(path / name) != files[name]:
                raise Damaged(f"{name} fails its checksum")
        del record["format_version"]
        return Checkpoint(path, RunState(**record))
    except FileNotFoundError as error:
        raise Damaged(f"{Path(error.filename).name} is missing") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise Damaged(f"{STATE_FILE} cannot be read") from None


def newest_intact(folder: Path) -> Checkpoint | None:
    paths = checkpoint_paths(folder)
    for path in reversed(paths):
        try:
            return open_checkpoint(path)
        except Damaged as reason:
            say(f"Checkpoint {path} is damaged: {reason}.")
    require(not paths, f"No checkpoint in {folder} is intact. Restore one, or remove them to start the run again.")
    return None


def state_text(state: RunState, file_checksums: dict[str, int]) -> str:
    record = {"format_version": FORMAT_VERSION, **asdict(state), "files": file_checksums}
    return json.dumps(record | {"checksum": _record_checksum(record)}, indent=1)


def _record_checksum(record: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


class _LazyTensors(Mapping[str, Tensor]):
    def __init__(self, paths: list[Path]) -> None:
        files = [safe_open(path, "pt") for path in paths]
        self._files = {name: file for file in files for name in file.keys()}  # noqa: SIM118

    def __getitem__(self, name: str) -> Tensor:
        return self._files[name].get_tensor(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)
