"""The settings page of the manual, from the dataclasses and their docstrings."""

import ast
import inspect
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import Any

from mae.config.schema import Config

_INTRODUCTION = """\
# Settings

<!-- Generated from mae/config/schema.py by `make docs`. -->

A run's settings are a preset or a YAML file, then `key=value` overrides. A file builds on a preset, or on a file beside
it, with `base`. Paths are relative to the working folder, and `null` unsets a value.

```yaml
base: vit-b
data: {train: /data/shards, image_size: [192, 256]}
train: {epochs: 100}
```

The defaults below are those of `vit-b`. The other presets are in [configs/](../configs).
"""


def settings_page() -> str:
    lines = [_INTRODUCTION]
    for group, rows in itertools.groupby(_rows(Config(), ""), lambda row: re.split(r"[.`]", row)[1]):
        lines += [f"## {group}\n", "| Key | Default | Meaning |", "|---|---|---|", *rows, ""]
    return "\n".join(lines)


def _rows(group: Any, prefix: str) -> Iterator[str]:
    definition: Any = ast.parse(inspect.getsource(type(group))).body[0]
    for statement, following in itertools.pairwise([*definition.body, definition]):
        if isinstance(statement, ast.AnnAssign):
            name = ast.unparse(statement.target)
            value = getattr(group, name)
            if is_dataclass(value):
                yield from _rows(value, f"{prefix}{name}.")
            else:
                default = "" if value is None else f"`{value if isinstance(value, str) else json.dumps(value)}`"
                yield f"| `{prefix}{name}` | {default} | {' '.join(following.value.value.split())} |"


if __name__ == "__main__":
    print(settings_page(), end="")
