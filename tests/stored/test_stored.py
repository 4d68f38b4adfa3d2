"""What format 1 stored must open in every later release, and a run in flight must go on as it would have.

`format-1` was written by the product, with `store` below. Never write it again: a new format gets a new folder.
"""

import json
import shutil

import numpy as np
import pytest
import torch

import mae
from mae.config.loader import load_config
from mae.data.index import index_folder
from mae.data.order import Order
from mae.data.shards import manifest_path
from mae.errors import UserError
from mae.interop.export import export
from mae.interop.opening import open_weights
from mae.models.masking import mask_noise
from mae.recipes.session import train
from tests.support import STORED, Run, loader, write_shards

SMALL = ["model.width=8", "model.depth=1", "objective.decoder.width=8", "train.steps=10", "checkpoint.every_steps=4"]


def draws(shard):
    """Everything that a position decides."""
    counts, positions = np.array([7, 0, 50, 3, 20, 11]), np.r_[:16, 88:96, 10**9 : 10**9 + 8]
    batches = [loader(shard).build(number).inputs for number in (0, 1, 10**6)]
    return {
        "full shuffle": np.stack(Order(counts, 8, 5).samples(positions)).tolist(),
        "lanes and windows": np.stack(Order(counts, 8, 5, lanes=2, window=2).samples(positions)).tolist(),
        "seeds": [batch["seeds"].tolist() for batch in batches],
        "crops": [batch["images"].float().mean(dim=(1, 2))[:, 0].round().tolist() for batch in batches],
        "masks": mask_noise(batches[0]["seeds"][:2], 16).argsort(dim=1).tolist(),
    }


def features(weights):
    return mae.load(weights)(torch.arange(768).view(1, 3, 16, 16) % 251 / 255)[0].tolist()


def store(folder):
    """With an empty MAE_CACHE."""
    shard = write_shards(folder, [6], "tar.gz") / "shard-000.tar.gz"
    run = Run(folder, shard, *SMALL, "checkpoint.keep=9").here()
    expected = {"rows": run.record(), "draws": draws(shard), "features": features(run.rewind_to(4).folder)}
    (folder / "expected.json").write_text(json.dumps(expected))
    for kind in ("timm", "hf"):
        export(open_weights(str(run.folder)), kind, folder / kind)
    shutil.copytree(index_folder(), folder / "index", ignore=shutil.ignore_patterns("*.summary"))
    shutil.rmtree(run.folder / "pictures")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setenv("MAE_CACHE", str(tmp_path / "cache"))
    return shutil.copytree(STORED, tmp_path / "stored")


@pytest.fixture
def expected():
    return json.loads((STORED / "expected.json").read_text())


def test_order_crops_and_masks_are_the_stored_ones(stored, expected):
    drawn = draws(stored / "shard-000.tar.gz")
    np.testing.assert_allclose(drawn.pop("crops"), expected["draws"].pop("crops"), atol=1)  # resizing may round anew
    assert drawn == expected["draws"]


def test_stored_run_resumes_on_its_stored_index_and_ends_on_the_stored_curve(stored, expected, capsys):
    shard = stored / "shard-000.tar.gz"
    shutil.copytree(stored / "index", index_folder())
    next(index_folder().glob("*.manifest")).rename(manifest_path([str(shard)]))  # named for the shard's place and date
    files = {path: path.stat().st_ino for path in index_folder().iterdir()}

    train(load_config(str(stored / "run/config.yaml"), [f"data.train={shard}", f"data.val={shard}"]))

    assert "Resuming from step 4" in capsys.readouterr().out
    assert {path: path.stat().st_ino for path in index_folder().iterdir()} == files
    assert Run(stored, shard).record() == [pytest.approx(row, abs=1e-3) for row in expected["rows"]]


@pytest.mark.parametrize("weights", ["run", "timm", "hf"])
def test_stored_weights_give_the_stored_features(expected, weights):
    assert features(STORED / weights) == pytest.approx(expected["features"], abs=1e-5)


def test_newer_export_is_refused_by_name(stored):
    (stored / "timm/mae.json").write_text('{"format_version": 2}')
    with pytest.raises(UserError, match="export format 2"):
        mae.load(stored / "timm")
