import shutil
import tarfile

import pytest
import webdataset

from mae.config.schema import DataConfig
from mae.data.dataset import open_dataset
from mae.data.index import index_folder
from mae.data.sources import find
from mae.errors import UserError
from mae.ranks import Ranks
from tests.support import encoded, picture, write_folder, write_shards


def opened(source, **settings):
    return open_dataset(find(str(source)), DataConfig(**settings), Ranks())


def contents(dataset):
    return [
        dataset.store.files(shard, row)[0].data for shard, count in enumerate(dataset.counts) for row in range(count)
    ]


@pytest.mark.parametrize(
    ("pattern", "extension", "count"),
    [
        ("foreign-shards/img2dataset-00000.tar", "jpg", 100),
        ("foreign-shards/webdataset-sample.tgz", "png", 90),
        ("foreign-shards/gzipped-but-named.tar", "jpg", 7),
        ("foreign-shards/repeated-keys-{0..1}.tar", "jpg", 6),
        ("cifar100/test-000000.tar.gz", "png", 5000),
    ],
)
def test_samples_equal_webdatasets(shared_data, pattern, extension, count):
    theirs = [sample[extension] for sample in webdataset.WebDataset(f"{shared_data}/{pattern}", shardshuffle=False)]
    assert len(theirs) == count and contents(opened(shared_data / pattern)) == theirs


@pytest.mark.parametrize("pattern", ["", "shard-*.tar", "shard-{000..002}.tar", "**/*"])
def test_every_way_to_name_shards_gives_the_same_set(shards, pattern):
    assert contents(opened(shards / pattern)) == [encoded(picture(number)) for number in range(60)]


def test_fingerprint_follows_content_not_place_or_compression(shards, tmp_path):
    fingerprint = opened(shards).store.fingerprint
    assert opened(write_shards(tmp_path / "same", [7, 50, 3], "tar.gz")).store.fingerprint == fingerprint
    assert opened(write_shards(tmp_path / "same", [7, 50, 2], "tar.gz")).store.fingerprint != fingerprint


def test_indexing_writes_nothing_beside_the_data_and_a_lost_index_is_rebuilt(tmp_path):
    dataset = opened(write_shards(tmp_path, [3, 4]))
    expected = contents(dataset)
    assert len(list(tmp_path.iterdir())) == 2
    shutil.rmtree(index_folder())
    assert contents(dataset) == expected
    assert dataset.name(1, 2) == f"00005.png in {tmp_path}/shard-001.tar"


@pytest.mark.parametrize("cut", ["between members", "in a header", "in data", "empty"])
def test_cut_tar_is_named_at_indexing(cut, tmp_path):
    path = write_shards(tmp_path, [5]) / "shard-000.tar"
    with tarfile.open(path) as tar:
        member = tar.getmember("00003.png")
    ends = {"between members": member.offset, "in a header": member.offset + 99, "in data": member.offset_data + 9}
    path.write_bytes(path.read_bytes()[: ends.get(cut, 0)])
    with pytest.raises(UserError, match=r"shard-000\.tar is not a whole tar"):
        opened(tmp_path)


def test_cut_gzip_is_named_at_indexing(tmp_path):
    path = write_shards(tmp_path, [5], "tgz") / "shard-000.tgz"
    path.write_bytes(path.read_bytes()[:-6])
    with pytest.raises(UserError, match=r"shard-000\.tgz is not a whole tar"):
        opened(tmp_path)


def test_missing_shard_and_empty_sources_are_refused(shards, shared_data, tmp_path):
    with pytest.raises(UserError, match=r"Nothing is at .*shard-003\.tar"):
        opened(shards / "shard-{000..003}.tar")
    with pytest.raises(UserError, match="holds no images"):
        opened(tmp_path)
    with pytest.raises(UserError, match=r"no-images\.tar holds no images"):
        opened(shared_data / "foreign-shards/no-images.tar")


def test_a_run_folder_among_the_images_is_not_data(tmp_path):
    write_folder(tmp_path, 2)
    write_folder(tmp_path / "runs/a/pictures", 3)
    for name in ("metrics.jsonl", "config.yaml"):
        (tmp_path / "runs/a" / name).touch()
    assert len(opened(tmp_path)) == 2
