import os
import shutil
import tempfile

import pytest

from tests import support


@pytest.fixture(scope="session", autouse=True)
def private_caches():
    folder = tempfile.mkdtemp(prefix="mae-")  # short, since sockets are made in it
    os.environ.update(MAE_CACHE=f"{folder}/home", WANDB_CONFIG_DIR=f"{folder}/wandb", WANDB_DATA_DIR=f"{folder}/wandb")
    os.environ.update(WANDB_CACHE_DIR=f"{folder}/wandb")
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{tempfile.gettempdir()}/mae-tests-inductor")
    os.environ["TMPDIR"] = tempfile.tempdir = folder
    yield
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def shared_data():
    folder = support.ROOT.parent / "shared" / "data"
    support.needs(folder.is_dir(), "the real images are not in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def eurosat(shared_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("eurosat")
    shutil.unpack_archive(shared_data / "eurosat.tar.gz", folder, filter="data")
    return folder


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    """60 samples in shards of 7, 50 and 3."""
    return support.write_shards(tmp_path_factory.mktemp("shards"), [7, 50, 3])


@pytest.fixture(scope="session")
def unbroken(shards, tmp_path_factory):
    """The tiny run, in one process and never interrupted."""
    return support.Run(tmp_path_factory.mktemp("unbroken"), shards).here()
