from collections import Counter

import numpy as np
import psutil
import pytest
import torch

from mae.config.loader import load_config
from mae.data.pack import pack
from mae.data.raster import Tile
from mae.data.transforms import resize
from mae.errors import UserError
from mae.models.objectives import MaskedAutoencoder
from mae.recipes.session import train
from tests.support import Run, assert_identical, loader, picture, prepared, views, write_geotiff

NAMES = ("blue", "green", "red", "nir")


def chip(number, size=(12, 12), dtype="float32"):
    return (1000 + 10 * np.dstack([picture(number, size), picture(number + 99, size)[..., 0]]).astype(dtype)).transpose(
        2, 0, 1
    )


def coordinates(height, width):
    """A scene whose values say where they are."""
    return np.mgrid[1 : height + 1, 1 : width + 1].astype("uint16")


@pytest.mark.parametrize(("size", "norm_pix"), [((12, 12), True), ((40, 40), False)])
def test_every_kind_of_nodata_gives_one_and_the_same_run(tmp_path, size, norm_pix):
    is_gap = np.tri(*size, -3, dtype=bool)
    kinds = {
        "tagged": (0, {"nodata": 0}, []),
        "nan": (np.nan, {}, []),
        "masked": (7, {"mask": ~is_gap}, []),
        "given": (-5, {}, ["data.nodata=-5"]),
        "customary": (-9999, {}, []),
    }
    runs = []
    for kind, (fill, options, overrides) in kinds.items():
        for number in range(4):
            write_geotiff(tmp_path / kind / f"in/{number}.tif", np.where(is_gap, fill, chip(number, size)), **options)
        settings = ["train.steps=3", f"objective.norm_pix={norm_pix}", *overrides]
        runs.append(Run(tmp_path / kind, tmp_path / kind / "in", *settings).here())
        assert_identical(runs[-1], runs[0])
    assert min(load_config(str(runs[0].folder / "config.yaml")).data.mean) >= 1000
    row = runs[0].rows()[-1]
    assert row["val/loss"] == pytest.approx(np.mean([row[f"val/band_loss/{band}"] for band in range(1, 5)]))


def test_empty_tile_adds_nothing(tmp_path):
    source = write_geotiff(tmp_path / "a.tif", chip(0))
    model, batch, results = MaskedAutoencoder(prepared(source)[1]), loader(source).build(0), []
    batch.inputs["valid"][4:] = False
    for count in (4, 8):
        part = batch._replace(
            inputs={name: value[:count] for name, value in batch.inputs.items()}, weights=batch.weights[:count]
        )
        sums = part.summed(model(**part.inputs).metrics)
        results.append((sums, torch.autograd.grad(sums["loss"], list(model.parameters()))))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("size", [(7, 7), (50, 50)])
def test_nodata_does_not_bleed_in_resizing(size):
    valid = np.tri(20, dtype=bool)[..., None]
    view = resize(Tile(np.where(valid, 5000, 0).astype("uint16"), valid), size)
    assert view.pixels[view.valid].unique().tolist() == [5000] and 0.4 < view.valid.float().mean() < 0.6


def test_statistics_leave_out_nodata_and_wild_values(tmp_path):
    values = np.random.default_rng(0).normal(500, 20, (1, 128, 128)).astype("float32")
    values[0, :32], values[0, 99, 99] = np.nan, 1e12
    config = prepared(write_geotiff(tmp_path / "a.tif", values))[1].data
    assert config.mean + config.std == pytest.approx((500, 20), abs=0.6)


def test_bands_by_name_or_number_whatever_their_order_in_a_file(tmp_path):
    values = chip(0, (16, 16), "uint16")
    write_geotiff(tmp_path / "a.tif", values, names=NAMES)
    write_geotiff(tmp_path / "b.tif", values, names=NAMES)
    write_geotiff(tmp_path / "c.tif", values[::-1], names=NAMES[::-1])
    for view in views(tmp_path, "data.bands=[NIR,2]", "data.target_bands=[green,blue]").values():
        np.testing.assert_array_equal(view["images"], values[[3, 1, 0]])
    assert prepared(tmp_path)[1].data.display_bands == (3, 2, 1)
    with pytest.raises(UserError, match=r"band swir.*named blue, green, red, nir"):
        prepared(tmp_path, "data.bands=[swir]")


def test_target_bands_are_scored_and_never_seen(tmp_path):
    source, bands = (
        write_geotiff(tmp_path / "in/a.tif", chip(0), names=NAMES),
        ["data.bands=[1,2]", "data.target_bands=[nir]"],
    )
    model, inputs = MaskedAutoencoder(prepared(source, *bands)[1]), loader(source, *bands).build(0).inputs
    before = model.patches(inputs["images"])
    inputs["images"][:, 2] += 100
    after = model.patches(inputs["images"])
    assert torch.equal(before.inputs, after.inputs) and (before.targets != after.targets).all()
    assert [name for name in Run(tmp_path, source, *bands, "train.steps=2").here().rows()[0] if "band" in name] == [
        "train/band_loss/nir"
    ]


def test_hundreds_of_bands_train(tmp_path):
    (tmp_path / "in").mkdir()
    np.save(tmp_path / "in/cube.npy", np.random.default_rng(0).random((224, 32, 32)).astype(">f8"))
    row = Run(tmp_path, tmp_path / "in", "train.steps=2").here().rows()[-1]
    assert np.isfinite(row["val/band_loss/224"])


def test_different_band_counts_are_refused_naming_one_of_each(tmp_path):
    write_geotiff(tmp_path / "four.tif", chip(0))
    write_geotiff(tmp_path / "two.tif", chip(0)[:2])
    with pytest.raises(UserError, match=r"two\.tif has 2, .*four\.tif has 4"):
        prepared(tmp_path)


def test_files_of_one_band_each_survive_packing(tmp_path):
    for scene in ("fields/x.1", "fields/x.2", "sea/y"):
        for band, side in {"B02": 16, "B8A": 8, "B11": 4, "B08": 16}.items():
            write_geotiff(tmp_path / f"in/{scene}_{band}.tif", chip(side + len(band), (side, side), "uint16")[:1])
    pack(str(tmp_path / "in"), tmp_path / "out", max_side=4)
    assert prepared(tmp_path / "out")[1].data.band_names == ("B02", "B08", "B8A", "B11")
    torch.testing.assert_close(list(views(tmp_path / "out").values()), list(views(tmp_path / "in").values()))
    assert len(views(tmp_path / "in", "data.group_bands=false", "data.windows=false")) == 12


def test_windows_are_at_full_resolution_and_in_proportion_to_valid_area(tmp_path):
    mostly_empty = coordinates(320, 320) + 1000
    mostly_empty[:, 80:] = 0
    write_geotiff(tmp_path / "a.tif", coordinates(80, 160), nodata=0)
    write_geotiff(tmp_path / "b.tif", mostly_empty, nodata=0)
    write_geotiff(tmp_path / "c.tif", 0 * mostly_empty, nodata=0)
    training = loader(
        tmp_path, "data.holdout=0", "data.flip=false", "train.batch_size=150", "train.micro_batch_size=150"
    )
    assert len(training.dataset) == 150
    inputs = training.build(0).inputs
    images, valid = inputs["images"].int(), inputs["valid"]
    assert Counter((images.amax(dim=(1, 2, 3)) > 1000).tolist()) == {False: 50, True: 100}
    assert (images[:, 1].diff(dim=2)[valid[:, 1, :, 1:]] == 1).all() and valid.float().mean() > 0.95
    assert len(images[:, :, 0, 0].remainder(16).unique(dim=0)) > 50, "windows must not keep to a grid"


def test_training_windows_never_touch_held_out_ground(tmp_path):
    source = write_geotiff(tmp_path / "a.tif", coordinates(400, 170))
    held_out = prepared(source)[0].val
    top = min(held_out.store.corner(0, held_out.starts[0] + row)[0] for row in range(len(held_out)))
    assert max(batch.inputs["images"][:, 0].int().max() for batch in loader(source).batches(0, 90)) <= top


@pytest.mark.skipif(not psutil.LINUX, reason="counts the bytes that a process reads")
def test_a_window_reads_little_of_a_large_scene(tmp_path):
    write_geotiff(tmp_path / "a.tif", np.tile(coordinates(500, 500), (1, 8, 8)), tiled=True)
    training = loader(tmp_path, "train.batch_size=1")
    training.build(0)
    before = psutil.Process().io_counters().read_chars
    training.build(1)
    assert psutil.Process().io_counters().read_chars - before < (tmp_path / "a.tif").stat().st_size / 30


@pytest.mark.parametrize(("size", "orientations"), [((16, 16), 8), ((16, 32), 4)])
def test_flips_and_turns_give_every_orientation_and_move_the_mask_along(tmp_path, size, orientations):
    values = coordinates(*size)
    values[:, :2, :5] = 0
    settings = ["data.turns=true", "train.batch_size=99", f"data.image_size={list(size)}"]
    inputs = loader(write_geotiff(tmp_path / "a.tif", values, nodata=0), *settings).build(0).inputs
    assert len(inputs["images"].int().unique(dim=0)) == orientations
    assert torch.equal(inputs["valid"], inputs["images"].int() > 0)


def test_undeclared_fill_at_a_large_scenes_edge_is_found(tmp_path):
    values = np.full((1, 900, 900), 1000, "int16")
    values[..., :100] = -9999
    assert prepared(write_geotiff(tmp_path / "a.tif", values))[1].data.mean == (1000,)


@pytest.mark.parametrize("is_infrared", [True, False])
def test_fourth_band_called_alpha_is_kept_if_it_holds_measurements(tmp_path, is_infrared):
    values = np.random.default_rng(0).integers(256, size=(4, 16, 16), dtype="uint8")
    values[3] = values[3] if is_infrared else 255 * np.tri(16)
    (view,) = views(write_geotiff(tmp_path / "a.tif", values, photometric="rgb", alpha="yes")).values()
    np.testing.assert_array_equal(view["images"], values if is_infrared else values[:3] * np.tri(16))
    assert view["valid"].all() == is_infrared


def test_file_with_other_bands_is_never_taken_for_the_sets(tmp_path):
    for name, bands in {"a": NAMES, "b": NAMES, "c": (*NAMES[1:], "swir")}.items():
        write_geotiff(tmp_path / f"{name}.tif", chip(0), names=bands)
    assert "c.tif: its bands are green, red, nir, swir" in loader(tmp_path).build(0).unreadable[0]


def test_nodata_in_a_sidecar_is_honoured_and_never_packed_away(tmp_path):
    folder = write_geotiff(tmp_path / "in/a.tif", 1000 * np.tri(16, dtype="uint16")[None])
    write_geotiff(folder / "b.tif", np.full((1, 16, 16), 1000, "uint16"))
    note = '<PAMDataset><PAMRasterBand band="1"><NoDataValue>0</NoDataValue></PAMRasterBand></PAMDataset>'
    (folder / "a.tif.aux.xml").write_text(note)
    assert prepared(folder)[1].data.mean == (1000,)
    assert "a shard cannot carry" in pack(str(folder), tmp_path / "out").left_out[0]


def test_held_out_windows_come_from_many_scenes(tmp_path):
    for number in range(10):
        write_geotiff(tmp_path / f"{number}.tif", coordinates(160, 160))
    assert prepared(tmp_path)[0].val.counts.tolist() == [5] * 10


@pytest.mark.slow
def test_sentinel2_on_eurosat_chips_beats_the_baseline(eurosat, tmp_path, caplog):
    run = Run(tmp_path, None)
    small = "model.width=64 model.depth=1 model.heads=2 objective.decoder.width=64 objective.decoder.depth=1"
    small += " objective.decoder.heads=2 train.batch_size=8 train.steps=800 optim.base_lr=0.15 optim.clip=1"
    small += " train.compile=false"
    train(
        load_config(
            "sentinel2", [*small.split(), f"data.train={eurosat}", f"run.dir={run.folder}", "wandb.mode=disabled"]
        )
    )
    assert run.values("val/loss")[-1] < 0.95 * run.values("val/baseline_loss")[-1]
    assert not caplog.records
