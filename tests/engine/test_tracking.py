import json
import os
import subprocess
import sys

import pytest
import yaml

from mae.engine.dashboard import build_workspace
from tests import wandb_files
from tests.support import ROOT, TINY, Run, assert_identical


@pytest.mark.slow
def test_wandb_holds_settings_metrics_and_pictures_under_one_id(shards, tmp_path, capsys):
    run = Run(tmp_path, shards, "wandb.mode=offline", "wandb.log_weights=true").one_step().here()
    assert f"wandb sync {run.folder}/wandb/offline-run-*" in capsys.readouterr().out

    starts = wandb_files.all_records(run.folder, "run")
    assert len(wandb_files.segments(run.folder)) == 2 and len({start.run_id for start in starts}) == 1
    assert {item.key: json.loads(item.value_json) for item in starts[0].config.update}["model"]["width"] == 32
    history = wandb_files.history(run.folder)
    assert [{name: logged[name] for name in row} for row, logged in zip(run.rows(), history, strict=True)] == run.rows()
    pictures = [row["pictures/reconstruction.path"] for row in history if "pictures/reconstruction.path" in row]
    assert len(pictures) == 3
    assert all((wandb_files.segments(run.folder)[-1].parent / "files" / path).exists() for path in pictures)
    (artifact,) = wandb_files.all_records(run.folder, "artifact")
    assert {entry.path for entry in artifact.manifest.contents} == {"model-00.safetensors", "state.json"}


@pytest.mark.slow
def test_with_no_key_it_logs_offline_without_asking(shards, tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    env = {"NETRC": str(tmp_path / "none"), "WANDB_BASE_URL": "http://127.0.0.1:1"}
    run = Run(tmp_path, shards, "wandb.mode=auto", "train.steps=2").launch(env=env)
    assert "No W&B key" in run.output and "wandb sync" in run.output
    assert len(wandb_files.history(run.folder)) == 3


def test_wandbs_failure_does_not_stop_training(shards, unbroken, tmp_path, capsys):
    run = Run(tmp_path, shards, "wandb.mode=offline", "wandb.project=not/allowed").here()
    assert "W&B failed" in capsys.readouterr().out
    assert_identical(run, unbroken)


def test_dashboard_shows_every_metric_that_a_run_logs(unbroken):
    workspace = build_workspace("mae", "team")
    assert [section.name for section in workspace.sections] == ["Learning", "Speed", "Health", "Pictures"]
    sent = workspace._to_model().spec.model_dump_json()
    assert [
        name for row in unbroken.rows() for name in [*row, "pictures/reconstruction"] if f'"{name}"' not in sent
    ] == []


@pytest.mark.slow
def test_sweep_trial_runs_as_the_agent_starts_it(shards, tmp_path):
    """The agent needs W&B's server, so its command is built here with its own function."""
    from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

    sweep = yaml.safe_load((ROOT / "launch/sweep.yaml").read_text())
    chosen = {
        key: spec.get("value") or spec.get("min") or spec["values"][0] for key, spec in sweep["parameters"].items()
    }
    chosen |= {"data.train": str(shards), "train.compile": False}
    macros = create_sweep_command_args({"args": {key: {"value": value} for key, value in chosen.items()}})
    macros |= {"env": ["env"], "interpreter": [sys.executable], "program": [str(ROOT / sweep["program"])]}
    command = [word for part in sweep["command"] for word in macros.get(part.strip("${}"), [part])]
    small = [setting for setting in TINY if not setting.startswith(("optim", "wandb"))]
    env = os.environ | {"WANDB_SWEEP_ID": "sweep1", "WANDB_RUN_ID": "trial1"}
    subprocess.run([*command, *small, f"data.val={shards}"], cwd=tmp_path, env=env, check=True)

    folder = tmp_path / "runs/sweep/trial1"
    assert yaml.safe_load((folder / "config.yaml").read_text())["optim"]["base_lr"] == 0.002
    assert [(start.run_id, start.sweep_id) for start in wandb_files.all_records(folder, "run")] == [
        ("trial1", "sweep1")
    ]
    assert sweep["metric"]["name"] in wandb_files.history(folder)[-1]
