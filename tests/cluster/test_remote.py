import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

import pytest
import torch

from mae.data import remote
from mae.errors import RunError, UserError
from mae.redaction import redact
from tests.servers import serving
from tests.support import (
    Run,
    assert_identical,
    assert_same_curve,
    finish,
    free_port,
    kill_tree,
    loader,
    prepared,
    wait_until,
    write_shards,
)

PATTERN = "shard-{000..047}.tar"
ORDER = ["data.lanes=2", "data.window=2", "data.holdout=0"]
CACHE_BYTES = 6 * 61_440  # three windows of one lane
SMALL_CACHE = f"data.cache_gb={CACHE_BYTES / 1e9}"


@pytest.fixture(scope="module")
def many_shards(tmp_path_factory):
    folder = write_shards(tmp_path_factory.mktemp("many"), [24] * 48)
    assert max(path.stat().st_size for path in folder.iterdir()) * 6 == CACHE_BYTES
    return folder


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(remote, "_RETRY_DELAYS", (0.01,) * 5)


@contextmanager
def watching_size(folder):
    sizes, done = [0], threading.Event()

    def watch():
        while not done.wait(0.001):
            with suppress(FileNotFoundError):
                sizes.append(sum(path.stat().st_size for path in folder.glob("*.*")))

    threading.Thread(target=watch).start()
    try:
        yield sizes
    finally:
        done.set()


def assert_two_nodes_read_an_epoch(source, local, tmp_path, *overrides):
    for node in range(2):
        cache = tmp_path / f"node-{node}"
        settings = [*ORDER, SMALL_CACHE, f"data.cache_dir={cache}", "data.mean=[0,0,0]", "data.std=[1,1,1]"]
        settings += ["data.file_bands=3", "data.dtype=uint8", "data.masked=false", "data.windows=false", *overrides]
        with watching_size(cache) as sizes:
            ours, theirs = (loader(where, *settings, rank=node, world_size=2) for where in (source, local))
            for got, expected in zip(ours.batches(0, 144), theirs.batches(0, 144), strict=True):
                torch.testing.assert_close(got.inputs, expected.inputs)
        assert 0 < max(sizes) <= CACHE_BYTES


def test_flaky_http_gives_the_right_batches_within_the_cache_and_fetch_limits(many_shards, tmp_path):
    faults = ["cut", 503, None, "silent cut", None]
    with serving(many_shards, lambda _, attempt: faults[(attempt - 1) % 5]) as server:
        prepared(f"{server.url}/{PATTERN}", f"data.cache_dir={tmp_path}/index")
        server.fetches.clear()
        assert_two_nodes_read_an_epoch(f"{server.url}/{PATTERN}", many_shards, tmp_path)
    assert 1 <= server.fetches.total() / 48 <= 1.3


@pytest.mark.slow
def test_s3_gives_the_right_batches_within_the_cache_and_fetch_limits(many_shards, tmp_path, monkeypatch):
    import fsspec

    port, log = free_port(), tmp_path / "moto.txt"
    settings = {"ENDPOINT_URL": f"http://127.0.0.1:{port}", "ACCESS_KEY_ID": "x", "SECRET_ACCESS_KEY": "x"}
    for name, value in (settings | {"DEFAULT_REGION": "us-east-1"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    with log.open("w") as file:
        server = subprocess.Popen(
            [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], stderr=file
        )
    try:
        wait_until(lambda: "Running on" in log.read_text(), interval=0.1)
        fsspec.filesystem("s3").mkdir("bucket")
        fsspec.filesystem("s3").put(f"{many_shards}/", "bucket/set/", recursive=True)
        for source in ("s3://bucket/set", "s3://bucket/set/*.tar", f"s3://bucket/set/{PATTERN}"):
            assert prepared(source, f"data.cache_dir={tmp_path}/index")[0].train.counts.size == 48
        with pytest.raises(UserError, match=r"s3://bucket/set/other\.tar does not exist"):
            prepared("s3://bucket/set/other.tar")
        start = len(log.read_text())
        assert_two_nodes_read_an_epoch("s3://bucket/set", many_shards, tmp_path, "data.workers=2")
        assert 1 <= len(re.findall(r"GET /bucket/set/shard", log.read_text()[start:])) / 48 <= 1.3
    finally:
        kill_tree(server)


def test_order_and_cache_are_fitted_to_remote_data(many_shards, tmp_path):
    with serving(many_shards) as server:
        config = prepared(f"{server.url}/{PATTERN}", f"data.cache_dir={tmp_path}", "data.cache_gb=0.0035")[1].data
        assert (config.lanes, config.window) == (8, 2)
        with pytest.raises(UserError, match=r"Raise data\.cache_gb"):
            prepared(f"{server.url}/{PATTERN}", f"data.cache_dir={tmp_path}", "data.cache_gb=0.0001")
    assert prepared(many_shards)[1].data.window == 0


def test_pipe_source_resumes_bitwise(tmp_path):
    source = f"pipe:cat {write_shards(tmp_path / 'shards', [15] * 4, 'tgz')}/shard-{{000..003}}.tgz"
    assert_identical(Run(tmp_path / "a", source).one_step().here(), Run(tmp_path / "b", source).here())


def test_shard_that_changes_on_the_server_is_never_read_stale(tmp_path):
    folder = write_shards(tmp_path / "shards", [3] * 40)
    with serving(folder) as server:
        source = f"{server.url}/shard-{{000..039}}.tar"
        prepared(source)
        time.sleep(0.01)
        write_shards(tmp_path / "new", [3, 2]).joinpath("shard-001.tar").replace(folder / "shard-001.tar")
        with pytest.raises(UserError, match=r"shard-001\.tar has changed"):
            prepared(source)[0].train.store.files(1, 0)
        assert len(prepared(source)[0].train) == 119


@pytest.mark.parametrize(
    ("fault", "message"), [(500, "Could not read"), ("cut", "Could not read"), (403, "denied"), (404, "not exist")]
)
def test_lasting_failure_names_the_shard_and_not_the_token(shards, fault, message):
    with serving(shards, lambda *_: fault) as server, pytest.raises(RunError, match=message) as failure:
        prepared(f"{server.url}/shard-001.tar?token=hunter2")
    assert "shard-001.tar" in str(failure.value) and "hunter2" not in str(failure.value)
    assert server.requests.total() == (6 if message == "Could not read" else 1)


def test_new_token_needs_no_new_index(shards):
    with serving(shards) as server:
        for token in ("old", "new"):
            prepared(f"{server.url}/shard-001.tar?token={token}")
    assert server.fetches.total() == 1


def test_signed_url_arrives_as_it_was_signed(shards):
    target = "/shard-001.tar?credential=a%2Fb&signature=c%3D%7E"
    with serving(shards) as server:
        prepared(server.url + target)
    assert server.last_target == target


def test_proxy_of_the_environment_is_used(shards, monkeypatch):
    with serving(shards) as origin, serving(shards) as proxy:
        for name, value in {"http_proxy": proxy.url, "no_proxy": ""}.items():
            monkeypatch.setenv(name, value)
            monkeypatch.setenv(name.upper(), value)
        assert len(prepared(f"{origin.url}/shard-001.tar")[0].train) == 50
    assert proxy.last_target == f"{origin.url}/shard-001.tar" and not origin.requests


def test_failing_command_names_the_shard_and_not_the_token():
    with pytest.raises(RunError, match=r"a\.tar: the command ended with exit 1") as failure:
        prepared("pipe:false hunter2 a.tar")
    assert "hunter2" not in str(failure.value)


@pytest.mark.slow
def test_secrets_reach_no_file_and_no_output(shards, tmp_path):
    with serving(shards) as server:
        signed = server.url.replace("//", "//me:hunter2@") + "/shard-{000..002}.tar?sig=hunter2"
        piped = f"data.val=pipe:curl -s -H 'Authorization: Bearer hunter2' {server.url}/shard-000.tar"
        run = Run(tmp_path, signed, piped, "wandb.mode=offline", "train.steps=2", f"data.cache_dir={tmp_path}/cache")
        assert "Finished" in run.launch(env={"MAE_CACHE": str(tmp_path / "home")}).output
    assert [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()] == []


@pytest.mark.parametrize(
    ("source", "public"),
    [
        ("https://a:b@host/x-{0..9}.tar?s=1&t=2", "https://***@host/x-{0..9}.tar?***"),
        ("https://host/x.tar?token=${TOKEN}", "https://host/x.tar?token=${TOKEN}"),
        ("s3://key:a/b@bucket/x.tar?t=a::b::s3://c/y.tar", "s3://***@bucket/x.tar?***::s3://c/y.tar"),
        ("pipe:curl -s me:pw@host/x.tar", "pipe:curl -s ***"),
        ("hf://datasets/a/b@main/*.tar", "hf://datasets/a/b@main/*.tar"),
        ("pipe:aws s3 cp s3://b/x.tar -", "pipe:aws s3 cp s3://b/x.tar -"),
        ("pipe:KEY=abc curl -u me:pw -ppassword https://h/x.tar?k=1", "pipe:*** curl -u *** *** https://h/x.tar?***"),
    ],
)
def test_redaction(source, public):
    assert redact(source) == public


@pytest.mark.slow
def test_two_machines_with_their_own_caches_give_one_processs_curve(many_shards, tmp_path):
    launcher = ["--config_file", "launch/multi-node.yaml", "--num_processes", "2", "--main_process_ip", "127.0.0.1"]
    launcher += ["--main_process_port", str(free_port())]
    with serving(many_shards) as server:
        settings = [*ORDER, f"data.val={server.url}/shard-047.tar"]
        run = Run(tmp_path / "two", f"{server.url}/{PATTERN}", *settings, SMALL_CACHE, "data.workers=1")
        machines = [
            run.start(
                f"data.cache_dir={tmp_path}/shards-{rank}",
                launcher=[*launcher, "--machine_rank", str(rank)],
                env={"MAE_CACHE": f"{tmp_path}/home-{rank}"},
            )
            for rank in range(2)
        ]
        assert "DDP: 2 × cpu" in "".join([finish(machine) for machine in machines])
        assert_same_curve(run, Run(tmp_path / "one", f"{server.url}/{PATTERN}", *settings).here())
