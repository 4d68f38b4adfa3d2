"""What a DATA argument stands for: shards, or image files."""

import glob
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from webdataset.shardlists import expand_urls

from mae.data.decode import IMAGE_EXTENSIONS
from mae.data.demo import demo_folder
from mae.data.remote import is_remote, list_remote
from mae.errors import UserError, require
from mae.files import user_path
from mae.redaction import HIDDEN, redact

_SHARD_ENDINGS = (".tar", ".tar.gz", ".tgz")
_RUN_OUTPUTS = ("checkpoints", "pictures", "wandb")  # of a run folder, and not data
_MOST_SHARDS = 1_000_000
_CLUTTER = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}


class Source(NamedTuple):
    """One of the two lists is empty."""

    shards: list[str]
    images: list[str]


def find(pattern: str) -> Source:
    name = redact(pattern)
    require(HIDDEN not in pattern, f"{name} was saved without its secrets. Give the source again on the command line.")
    source = Source([], [])
    for location in dict.fromkeys(found for part in _expand(pattern) for found in _files_at(part)):
        is_shard = is_remote(location) or not is_image(location)
        (source.shards if is_shard else source.images).append(location)
    require(source.shards or source.images, f"{name} holds no images and no .tar shards. Check the path.")
    if source.shards and source.images:
        raise UserError(
            f"{name} holds both shards ({redact(source.shards[0])}) and images ({source.images[0]}). "
            "Choose with a pattern, such as 'FOLDER/*.tar' or 'FOLDER/**/*.jpg'."
        )
    return source


def absolute(pattern: str) -> str:
    """The same source, named so that it can be found from any working folder."""
    if is_remote(pattern) or pattern.startswith(("demo:", "${")):
        return pattern
    return "::".join(str(user_path(part).absolute()) for part in pattern.split("::"))


def is_image(name: str) -> bool:
    return name.rpartition(".")[2].lower() in IMAGE_EXTENSIONS


def is_clutter(name: str) -> bool:
    """Whether a file or folder of this name was left by an operating system or a notebook."""
    return name.startswith(".") or name in _CLUTTER


def _expand(pattern: str) -> list[str]:
    if pattern.startswith("demo:"):
        return [str(demo_folder(pattern.removeprefix("demo:")))]
    if not is_remote(pattern) and os.path.lexists(pattern):  # a real name wins over a pattern's syntax
        return [pattern]
    for variable in re.findall(r"\$\{(\w+)\}", pattern):
        require(f"WDS_{variable}" in os.environ, f"${{{variable}}} in a source is read from WDS_{variable}. Set it.")
    for part in pattern.split("::"):
        ranges = re.findall(r"\{(-?\d+)\.\.(-?\d+)\}", part)
        count = math.prod(abs(float(last) - float(first)) + 1 for first, last in ranges)
        require(count <= _MOST_SHARDS, f"{redact(part)} stands for more than {_MOST_SHARDS:,} shards. Check its range.")
    try:
        return expand_urls(pattern)
    except ValueError:
        raise UserError(f"{redact(pattern)} has unbalanced braces.") from None


def _files_at(location: str) -> Iterator[str]:
    if is_remote(location):
        yield from list_remote(location, _SHARD_ENDINGS)
        return
    path = user_path(location).absolute()
    if path.is_file():
        yield str(path)
        return
    matches = [str(path)] if path.is_dir() else sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207
    require(matches, f"Nothing is at {location}. Check the path or pattern.")
    for match in matches:
        if any(is_clutter(part) and part not in path.parts for part in Path(match).parts) or _is_run_picture(match):
            continue  # a wildcard strayed
        files = _walk(match) if Path(match).is_dir() else [match]
        yield from (file for file in files if is_image(file) or file.lower().endswith(_SHARD_ENDINGS))


def _is_run_picture(file: str) -> bool:
    return Path(file).parent.name == "pictures" and Path(file).parent.with_name("metrics.jsonl").exists()


def _walk(root: str) -> Iterator[str]:
    def fail(error: OSError) -> None:
        raise UserError(f"Cannot list {error.filename}: {error.strerror}.")

    visited = set()
    for folder, subfolders, files in os.walk(root, onerror=fail, followlinks=True):
        real = os.path.realpath(folder)
        if real in visited:
            subfolders.clear()
            continue
        visited.add(real)
        outputs = _RUN_OUTPUTS if "metrics.jsonl" in files and "config.yaml" in files else ()
        subfolders[:] = sorted(name for name in subfolders if not is_clutter(name) and name not in outputs)
        yield from (f"{folder}/{name}" for name in sorted(files) if not is_clutter(name))
