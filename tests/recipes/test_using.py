import json

import numpy as np
import pytest
import torch
from PIL import Image

import mae
from mae.errors import UserError
from mae.recipes import using
from tests import support
from tests.support import Run, picture, write_folder, write_geotiff


def test_evaluate_repeats_the_runs_held_out_loss(shards, unbroken):
    first, second = (
        using.evaluate(str(weights), str(shards)) for weights in (unbroken.folder, unbroken.checkpoints()[-1])
    )
    assert (
        first
        == second
        == pytest.approx({name: unbroken.values(name)[-1] for name in ("val/loss", "val/baseline_loss")})
    )


@pytest.mark.parametrize("pool", ["cls", "mean"])
def test_embed_is_repeatable_and_equals_load(unbroken, tmp_path, pool):
    images = write_folder(tmp_path / "in/é", 70).parent
    (images / "empty.jpg").touch()
    for name in ("a.npz", "b.npz"):
        assert using.embed(str(unbroken.folder), str(images), tmp_path / name, pool=pool) == 70
    assert (tmp_path / "a.npz").read_bytes() == (tmp_path / "b.npz").read_bytes()
    model, saved = mae.load(unbroken.folder, f"model.pool={pool}"), np.load(tmp_path / "a.npz")
    expected = model(torch.stack([model.preprocess(images / key) for key in saved["keys"]]))
    torch.testing.assert_close(torch.from_numpy(saved["features"]), expected)


def test_features_repeat_in_raster_order_at_any_size(unbroken):
    model = mae.load(unbroken.folder)
    images = model.preprocess(Image.fromarray(picture(0)))[None]
    assert torch.equal(model(images), model(images)) and not model.training
    torch.testing.assert_close(model(images / 255), model(images))
    changed = images.clone()
    changed[..., 4:8, 8:12] ^= 255
    assert (model.tokens(changed) - model.tokens(images)).norm(dim=2).argmax() == 1 + 6
    assert model.tokens(torch.zeros(1, 3, 48, 64, dtype=torch.uint8)).shape == (1, 1 + 12 * 16, 32)
    for wrong, message in [
        (images.float(), "from 0 to 1"),
        (images[:, :2], "take 3 bands"),
        (images[..., 1:], "steps of 4"),
    ]:
        with pytest.raises(UserError, match=message):
            model(wrong)


def test_data_of_another_kind_is_refused(unbroken, tmp_path):
    for bands, message in [(5, "files of 3 bands, and these have 5"), (3, "on another scale")]:
        with pytest.raises(UserError, match=message):
            using.evaluate(
                str(unbroken.folder), str(write_geotiff(tmp_path / "a.tif", np.ones((bands, 9, 9), "uint16")))
            )


def test_reconstruct_takes_any_bands_and_mask_ratio(tmp_path):
    source = write_geotiff(tmp_path / "in/a.tif", np.arange(5 * 256, dtype="uint16").reshape(5, 16, 16))
    run, greys = Run(tmp_path, source, "train.steps=1", "data.target_bands=[2]").here(), []
    for ratio in (0.25, 0.75):
        using.reconstruct(str(run.folder), [f"{source}/a.tif"], tmp_path / "out.png", [f"objective.mask_ratio={ratio}"])
        greys.append((np.array(Image.open(tmp_path / "out.png")) == 128).all(axis=2).sum())
    assert greys[1] / greys[0] == pytest.approx(3, rel=0.1)


@pytest.mark.slow
def test_commands(shards, unbroken, tmp_path):
    assert json.loads(support.mae("evaluate", unbroken.folder, shards, "--json").stdout)["val/loss"] > 0
    assert (
        json.loads(support.mae("inspect", shards, "--json", "--sheet", tmp_path / "sheet.png").stdout)["samples"] == 60
    )
    support.mae("export", unbroken.folder, "--format", "hf", "--out", tmp_path / "hf", check=True)
    support.mae("embed", tmp_path / "hf", shards, "--out", tmp_path / "a.npz", "--pool", "mean", check=True)
    support.mae("reconstruct", tmp_path / "hf", shards, "data.image_size=32", "--out", tmp_path / "a.png", check=True)
    again = support.mae("embed", tmp_path / "hf", shards, "--out", tmp_path / "a.npz")
    assert again.returncode == 2 and "exists" in again.stderr and len(np.load(tmp_path / "a.npz")["keys"]) == 60


def test_raw_tile_with_tagged_nodata_and_reordered_bands_gives_the_loaders_features(tmp_path):
    values = np.random.default_rng(0).integers(1, 999, (3, 16, 16), "int16") * np.tri(16, dtype="int16")
    source = write_geotiff(tmp_path / "in/a.tif", values, nodata=0, names=["B2", "B3", "B4"])
    run = Run(tmp_path, source, "train.steps=1", "data.bands=[3,2,1]").here()
    using.embed(str(run.folder), str(source), tmp_path / "a.npz")
    model, expected = mae.load(run.folder), torch.from_numpy(np.load(tmp_path / "a.npz")["features"])
    for tile in (torch.from_numpy(values), model.preprocess(source / "a.tif")):
        torch.testing.assert_close(model(tile[None]), expected)
    with pytest.raises(UserError, match="trained on the bands"):
        using.evaluate(str(run.folder), str(write_geotiff(tmp_path / "other/a.tif", values, names=["B4", "B8", "B11"])))


def test_loaded_autoencoder_takes_floats_and_refuses_another_size(unbroken):
    model, images = mae.load(unbroken.folder, with_decoder=True), torch.randint(256, (2, 3, 16, 16), dtype=torch.uint8)
    torch.testing.assert_close(model(images / 255, torch.arange(2)).loss, model(images, torch.arange(2)).loss)
    with pytest.raises(UserError, match=r"data\.image_size"):
        model(images.repeat(1, 1, 2, 2))
