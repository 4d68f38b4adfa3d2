import numpy as np
import pytest
import torch

from mae.batch import BatchSplit
from mae.data.loader import EvaluationLoader
from mae.errors import UserError
from tests.support import CPU, encoded, loader, numbers_in, picture, prepared, write_folder, write_shards


def global_batches(source, *overrides, world_size=1, steps=(0, 9)):
    """Images and seeds as all ranks together see them."""
    ranks = [loader(source, *overrides, rank=rank, world_size=world_size) for rank in range(world_size)]
    streams = [list(rank.batches(*steps)) for rank in ranks]
    assert len({len(stream) for stream in streams}) == 1, "ranks must take equally many steps"
    assert len({batch.weights.shape for stream in streams for batch in stream}) == 1, "shapes must be static"
    micro = ranks[0].split.accumulation
    batches = [b for at in range(0, len(streams[0]), micro) for stream in streams for b in stream[at : at + micro]]
    return {name: torch.cat([b.inputs[name][b.weights > 0] for b in batches]) for name in ("images", "seeds")}


@pytest.mark.parametrize(("world_size", "micro", "workers"), [(2, 8, 0), (2, 2, 0), (3, 2, 0), (11, 8, 0), (1, 3, 2)])
def test_any_ranks_workers_and_accumulation_see_the_same_batches(shards, world_size, micro, workers):
    overrides = f"train.micro_batch_size={micro}", f"data.workers={workers}"
    torch.testing.assert_close(global_batches(shards, *overrides, world_size=world_size), global_batches(shards))


def test_each_of_100_samples_comes_once_an_epoch_in_a_new_order(tmp_path):
    batches = loader(write_shards(tmp_path, [30, 1, 69])).batches(0, 25)
    first, second = np.reshape([number for batch in batches for number in numbers_in(batch)], (2, 100))
    assert sorted(first) == sorted(second) == list(range(100))
    assert (first != second).mean() > 0.9


def test_a_resumed_rank_reads_only_its_share_of_the_steps_left(tmp_path):
    folder = write_folder(tmp_path / "images", 64)
    resumed = loader(folder, rank=1, world_size=2)
    expected = [number for batch in list(resumed.batches(0, 6))[4:] for number in numbers_in(batch)]
    for number in set(range(64)) - set(expected):
        (folder / f"{number}.png").unlink()  # any other read now fails
    assert [number for batch in resumed.batches(4, 6) for number in numbers_in(batch)] == expected


def test_a_sample_gets_a_new_crop_and_mask_each_time(tmp_path):
    batch = loader(write_folder(tmp_path, 1)).build(0)
    assert len(batch.inputs["images"].unique(dim=0)) == len(batch.inputs["seeds"].unique()) == 8
    assert batch.inputs["images"].dtype == torch.uint8


def test_unreadable_samples_are_named_and_replaced_the_same_way_each_time(tmp_path):
    write_folder(tmp_path, 6)
    whole = encoded(picture(99, (200, 200)), "JPEG")
    (tmp_path / "half.jpg").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "empty.png").touch()
    batch = loader(tmp_path).build(0)
    assert sorted(line.split("/")[-1].split(":")[0] for line in batch.unreadable) == ["empty.png", "half.jpg"]
    assert set(numbers_in(batch)) == set(range(6)) and batch.weights.all()
    assert numbers_in(loader(tmp_path).build(0)) == numbers_in(batch)


@pytest.mark.parametrize("world_size", [1, 7])
def test_evaluation_sees_every_sample_once_with_a_fixed_mask(shards, world_size):
    data, config = prepared(shards)
    ranks = [
        EvaluationLoader(data.train, config.data, BatchSplit(8, 4, rank, world_size), CPU) for rank in range(world_size)
    ]
    batches = [batch for rank in ranks for batch in rank.batches()]
    assert [number for batch in batches for number in numbers_in(batch)] == list(range(60))
    seeds = torch.cat([batch.inputs["seeds"][batch.weights > 0] for batch in batches])
    assert torch.equal(seeds, ranks[0].examples(60).inputs["seeds"])


@pytest.mark.parametrize(
    "write", [lambda folder: write_folder(folder, 200), lambda folder: write_shards(folder, [10] * 20)]
)
def test_held_out_samples_are_never_trained_on(write, tmp_path):
    data, config = prepared(write(tmp_path))
    held = numbers_in(EvaluationLoader(data.val, config.data, BatchSplit(8, 8), CPU).examples(200))
    trained = {number for batch in loader(tmp_path).batches(0, 24) for number in numbers_in(batch)}
    assert len(held) == 10 and trained == set(range(200)) - set(held)


def test_validation_files_inside_the_training_source_are_left_out(shards):
    data, _ = prepared(shards, f"data.val={shards}/shard-000.tar")
    assert (len(data.train), len(data.val)) == (53, 7)


def test_statistics_are_those_of_the_pixels(shards):
    config = prepared(shards)[1].data
    pixels = np.stack([picture(number) for number in range(60)]).reshape(-1, 3) / 255
    assert (config.bands, config.dtype) == ((1, 2, 3), "uint8")
    assert config.mean + config.std == pytest.approx([*pixels.mean(axis=0), *pixels.std(axis=0)], rel=1e-5)


@pytest.mark.parametrize(
    ("override", "message"),
    [("data.bands=[4]", "images have 3"), ("data.mean=[0.5]", "1 values for 3"), ("data.std=[58,57,57]", "by 255")],
)
def test_settings_that_do_not_fit_the_data_are_refused(shards, override, message):
    with pytest.raises(UserError, match=message):
        prepared(shards, override)
