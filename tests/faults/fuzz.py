"""Feed damaged input to what we parse ourselves, under a memory cap. Each must be read right, or clearly refused.

python -m tests.faults.fuzz ROUNDS
"""

import json
import os
import random
import resource
import shutil
import sys
import tempfile
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path

import psutil

from mae.config.keys import settings_of
from mae.config.loader import PRESETS, load_config
from mae.config.schema import Config, DataConfig
from mae.data.dataset import open_dataset
from mae.data.index import index_folder
from mae.data.sources import find
from mae.engine.checkpoint import _record_checksum
from mae.errors import UserError
from mae.interop.opening import open_weights
from mae.ranks import Ranks
from tests.support import STORED, encoded, picture, write_shards

HEADROOM = 500 << 20
BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{x: *a{n}, y: *a{n}}}\n" for n in range(60))
TEXTS = [
    *"0 -1 1.5 1e400 nan -inf 0x10 1_0 ٣ ² true no null ~ ??? ${x} ${ \\ [] [[]] [1] [1,] [a,b] [null] [{a:1}]".split(),  # noqa: SIM905
    *("", " ", "{a: 1}", "[*a]", "[&a 1, *a]", "[!!python/name:os.system 1]", "\0", "\udc80", "~nobody-such/x", "a\nb"),
    *("9" * 30, "9" * 5000, f"[{'9' * 400}, 1]", "[" * 3000 + "]" * 3000, "x" * 5000, "{0..99999999999}.tar"),
]
VALUES = [None, True, -1, 0, 10**30, 1.5, float("nan"), "", "x", [], [[1]], {}, {"x": 1}, {"/dev/zero": 0}]


def mutated(data, chance):
    place, length = chance.randrange(len(data)), chance.choice([1, 1, 8, 600])
    before, after = data[:place], data[place + length :]
    flipped = before + bytes([data[place] ^ 1 << chance.randrange(8)]) + data[place + 1 :]
    spliced = before + chance.choice(TEXTS).encode(errors="surrogateescape") + after
    noise, zeros = before + chance.randbytes(length) + after, before + bytes(length) + after
    return chance.choice([flipped, flipped, spliced, noise, zeros, before, before + after, bytes(len(data))])


def overrides(home, chance):
    keys = chance.sample(
        [*settings_of(Config()), "data.train", "run.dir", "data", "", "a.b.c.d"], chance.choice([1, 1, 2])
    )
    config = load_config("demo", [f"{key}={chance.choice(TEXTS)}" for key in keys])
    if "data.train" in keys and config.data.train:
        find(config.data.train)


def settings_file(home, chance):
    text = chance.choice([*sorted(PRESETS.glob("*.yaml")), STORED / "run/config.yaml"]).read_bytes()
    special = [BOMB.encode(), b"base: " + chance.choice(TEXTS).encode(errors="surrogateescape")]
    (home / "a.yaml").write_bytes(chance.choice(special) if chance.random() < 0.2 else mutated(text, chance))
    load_config(str(home / "a.yaml"))


def checkpoint(home, chance):
    """Damage is caught by the checksum, so most records get one that fits, as another program might write."""
    path = shutil.copytree(next(STORED.glob("run/checkpoints/*")), home / "checkpoint", dirs_exist_ok=True)
    text = (path / "state.json").read_bytes()
    record = branch = json.loads(text)
    del record["checksum"]
    key = chance.choice(list(branch))
    while isinstance(branch[key], dict) and branch[key] and chance.random() < 0.7:
        branch = branch[key]
        key = chance.choice(list(branch))
    branch[key] = chance.choice(VALUES)
    resealed = json.dumps(record | {"checksum": _record_checksum(record)}).encode()
    (path / "state.json").write_bytes(mutated(text, chance) if chance.random() < 0.3 else resealed)
    open_weights(str(path))


def samples(folder):
    dataset = open_dataset(find(str(folder)), DataConfig(), Ranks())
    places = [(shard, row) for shard, count in enumerate(dataset.counts) for row in range(count)]
    return [(dataset.key(*place), dataset.store.files(*place)[0].data) for place in places]


def index(home, chance):
    """A cache: whatever happens to it, the same samples must come."""
    shards = home / "shards" if (home / "shards").exists() else write_shards(home / "shards", [5])
    samples(shards)
    for file in chance.sample(sorted(index_folder().iterdir()), chance.randint(1, 3)):
        file.write_bytes(mutated(file.read_bytes() or b"0", chance))
    assert samples(shards) == [(f"{number:05d}", encoded(picture(number))) for number in range(5)]


def shard(home, chance):
    path = write_shards(home / "damaged", [3]) / "shard-000.tar"
    path.write_bytes(mutated(path.read_bytes(), chance))
    samples(path)


def main(rounds):
    cap = psutil.Process().memory_info().data + HEADROOM
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    outcomes, failures = Counter(), {}
    for target in (overrides, settings_file, checkpoint, index, shard):
        with tempfile.TemporaryDirectory() as home, redirect_stdout(None):
            os.environ["MAE_CACHE"] = f"{home}/cache"
            for seed in range(rounds):
                try:
                    target(Path(home), random.Random(seed))
                    outcomes[f"{target.__name__}: read"] += 1
                except (UserError, OSError) as refusal:
                    assert target is not index and str(refusal), refusal
                    outcomes[f"{target.__name__}: refused"] += 1
                except Exception as error:
                    failures[f"{target.__name__}: {error!r:.100}"] = seed
    print(json.dumps({"outcomes": outcomes, "failures": failures}, indent=1))


if __name__ == "__main__":
    main(int(sys.argv[1]))
