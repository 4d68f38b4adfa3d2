"""A newcomer's mistakes, through the command line: each gets its cause in a line or two, and changes no file."""

import shlex
import shutil
import sys

import pytest
import torch

from mae import cli
from tests.support import STORED, TINY, write_folder

PRETRAIN = f"pretrain demo {' '.join(TINY)} train.steps=2 data.train=photos"
MISTAKES = {
    f"{PRETRAIN} run.dir=other": "is not a run's, but holds metrics.jsonl",
    f"{PRETRAIN} run.dir=notes.txt": "is a file",
    f"{PRETRAIN} data.train=nowhere": "Nothing is at nowhere",
    f"{PRETRAIN} data.train={{0..99999999}}.tar": "more than 1,000,000 shards",
    f"{PRETRAIN} task=finetune": "does not go with `mae pretrain`",
    f"{PRETRAIN} optim.lr=1e-3": "optim.base_lr, the rate for a batch of 256",
    f"{PRETRAIN} train.steps=${{STEPS}}": "it takes a whole number",
    f"{PRETRAIN} data.holdout=0.1": "it takes a whole number",
    f"{PRETRAIN} data.image_size=16x16": "in square brackets",
    f"{PRETRAIN} objective.decoder.locality=2": "is for crossmae",
    "pretrain twice.yaml": "train.steps is given twice",
    "pretrain photos/0.png": "is not YAML text",
    "evaluate timm photos": "holds no decoder",
    "evaluate run photos data.mean=[123,116,103]": "Divide it by 255",
    "evaluate run photos data.std=[0.5]": "1 values for 3 bands",
    "evaluate run photos data.fraction=0.5": "would change nothing here",
    "embed timm/typo.safetensors photos --out a.npz": "There are no weights at",
    "embed runs/none photos --out a.npz": "There are no weights at",
    "embed cut.pth photos --out a.npz": "it is damaged",
    "embed notes.txt photos --out a.npz": "it is damaged",
    "embed run photos --out a.csv": "its name must end in that",
    "embed run photos --out notes.txt/a.npz": "notes.txt",
    "reconstruct run photos --out photos/0.png": "exists",
    "reconstruct run data.image_size=32 --out a.png": "Name at least one image",
    "export run --format timm --out photos": "exists",
    "pack photos other": "is not an empty folder",
    "pack photos shards data.fraction=0.5": "does not use data.fraction",
    "pack photos shards data.label_field=species": "no CSV file labels",
    "index shard-000.tar.gz data.cache_dir=notes.txt": "is a file",
}


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path, dirs_exist_ok=True))
    write_folder(tmp_path / "photos", 4)
    (tmp_path / "other").mkdir()
    for name in ("notes.txt", "other/metrics.jsonl"):
        (tmp_path / name).write_text("Go away")
    (tmp_path / "twice.yaml").write_text("train: {steps: 2}\ntrain.steps: 3\n")
    torch.save({"weight": torch.ones(9999)}, tmp_path / "cut.pth")
    (tmp_path / "cut.pth").write_bytes((tmp_path / "cut.pth").read_bytes()[:9999])
    return tmp_path


@pytest.fixture
def status_of(monkeypatch):
    def run(command):
        monkeypatch.setattr(sys, "argv", ["mae", *shlex.split(command)])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return ending.value.code

    return run


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("command", MISTAKES, ids=lambda command: command.replace(PRETRAIN, "pretrain"))
def test_mistake_is_named_and_changes_no_file(home, status_of, capsys, command):
    before = contents(home)
    assert status_of(command) == 2
    message = "".join(capsys.readouterr().err.partition("Error: ")[1:])
    assert MISTAKES[command] in message and len(message.splitlines()) <= 2
    assert contents(home) == before


def test_run_in_its_own_data_folder_resumes(home, status_of, capsys):
    assert [status_of(f"{PRETRAIN} run.dir=photos") for _ in range(2)] == [0, 0]
    assert "already finished" in capsys.readouterr().out


def test_any_part_of_a_run_stands_for_the_run(home, status_of, capsys):
    outputs = set()
    for weights in ("run", "run/checkpoints", "run/config.yaml"):
        assert status_of(f"evaluate {weights} photos") == 0
        outputs.add(capsys.readouterr().out)
    assert len(outputs) == 1
