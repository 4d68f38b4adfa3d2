import re
import subprocess
import sys
import zipfile

import pytest

from tests.support import DDP, ROOT, Run, free_port, mae, write_folder


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=3", "Did you mean train.epochs?"),
        ("objective.mask_ratio=2", "objective.mask_ratio must be"),
        pytest.param("data.train=nowhere/{0..3}.tar", "nowhere/0.tar", marks=pytest.mark.slow),
    ],
)
def test_mistake_gets_one_line_and_status_2(override, message, tmp_path):
    result = mae("pretrain", "vit-h", override, f"run.dir={tmp_path}/run")
    assert result.returncode == 2 and message in result.stderr and len(result.stderr.splitlines()) == 1
    assert not (tmp_path / "run").exists()


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "mae", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "pretrain" in result.stdout and not re.search(r"\b(torch|numpy)\b", result.stderr)


@pytest.mark.slow
def test_pack_then_index(tmp_path):
    assert "Packed 5 images" in mae("pack", write_folder(tmp_path / "in", 5), tmp_path / "out").stdout
    assert "5 samples in 1 shards" in mae("index", tmp_path / "out").stdout


@pytest.mark.slow
def test_demo_from_the_wheel_beats_the_baseline(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path)  # `-m` imports it from the working folder
    command = [sys.executable, "-m", "mae", "pretrain", "demo", "train.steps=250"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    loss, baseline = map(float, re.search(r"Held-out loss (\d\.\d+).* (\d\.\d+)", output).groups())
    assert loss < 0.95 * baseline and "images/s" in output and "left" in output
    assert f"{tmp_path}/runs/demo/pictures/reconstruction-00000250.png" in output


@pytest.mark.slow
def test_cifar100_trains_on_two_processes_in_bf16_compiled(shared_data, tmp_path):
    run = Run(tmp_path, None)
    command = [sys.executable, "-m", "accelerate.commands.launch", *DDP, "--main_process_port", str(free_port())]
    command += ["train.py", "cifar100", f"data.train={shared_data}/cifar100/train-000000.tar.gz", "data.holdout=16"]
    command += [
        "train.precision=bf16",
        "train.steps=8",
        "train.batch_size=8",
        "run.log_every=1",
        f"run.dir={run.folder}",
    ]
    output = subprocess.check_output(command, cwd=ROOT, text=True)
    assert "2 × cpu" in output and "bf16, compiled" in output
    assert run.values("train/loss")[-1] < run.values("train/loss")[0]
