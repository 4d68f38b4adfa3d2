"""The manual's commands, run as written but for a tiny model, tiny data and one process."""

import re
import shlex
import shutil
import sys
import tempfile

import numpy as np
import pytest
from accelerate.commands.launch import launch_command_parser

from benchmarks.__main__ import parser as benchmarks_parser
from mae import cli
from tests.support import ROOT, TINY, encoded, picture, write_folder, write_geotiff, write_shards

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These need a network, a cluster, a container engine or a GPU, or run the tests themselves.
NOT_RUN = r"""(?x)(make|pip|source|sbatch|docker|apptainer|unshare|benchmarks/gpu.sh|mae\ download)\b
    |python\ -m\ (tests|pytest|benchmarks\.)|.*(://|facebook/)"""
SHORT = ["train.steps=2", "train.batch_size=8", "train.compile=false", "wandb.mode=disabled"]
SMALL = [setting for setting in TINY if not setting.startswith(("data.val", "train."))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    """Everything that the manual's commands name."""
    home = tmp_path_factory.mktemp("examples")
    for name in ("photos", "data/photos"):
        write_folder(home / name, 6)
    for name in ("shards", "train", "val", "cifar100/train", "cifar100/test"):
        write_shards(home / "data" / name, [6, 6] if "train" in name else [9])
    for name in ("a.jpg", "b.jpg", "cat.jpg"):
        (home / name).write_bytes(encoded(picture(0), "JPEG"))
    values = np.random.default_rng(0).integers(1, 4000, (4, 100, 100), np.uint16)
    write_geotiff(home / "scenes/a.tif", values, names=["B02", "B03", "B04", "B08"])
    places = f"data.train={home}/photos", f"run.dir={home}/runs/vit-b-fast"
    cli.run_training("vit-b-fast", [*SMALL, *SHORT, *places], None)
    return home


def run(words, monkeypatch):
    if words[:3] == ["python", "-m", "benchmarks"]:
        benchmarks_parser().parse_args(words[3:])
        return
    program = cli.main
    if words[:2] == ["accelerate", "launch"]:
        launch = launch_command_parser().parse_args(words[2:])
        assert all((ROOT / file).is_file() for file in (launch.training_script, launch.config_file) if file)
        program, words = cli.train, ["train.py", *launch.training_script_args]
    if program is cli.train or words[1] in ("pretrain", "probe", "finetune"):
        has_weights = any(word.startswith("model.init") for word in words)
        words += [f"run.dir={tempfile.mkdtemp()}", *SHORT] if has_weights else [*SMALL, *SHORT]
        if not has_weights:
            shutil.rmtree(f"runs/{words[1 if program is cli.train else 2]}", ignore_errors=True)
    if words[1] == "pack":
        shutil.rmtree(words[3], ignore_errors=True)
    monkeypatch.setattr(sys, "argv", words)
    with pytest.raises(SystemExit) as ending:
        program()
    assert ending.value.code == 0, words


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_examples_run_and_links_lead_somewhere(page, examples, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(examples, tmp_path, dirs_exist_ok=True))
    for line in "".join(blocks(page, "bash")).replace("\\\n", "").splitlines():
        words = shlex.split(re.sub(r"(?<![\w/])/data/", "data/", line), comments=True)
        if words and not re.match(NOT_RUN, " ".join(words)):
            run(words, monkeypatch)
    for code in blocks(page, "python"):
        exec(code, {})
    for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
        assert (page.parent / link).exists(), link
