import json

import pytest

from tests import wandb_files
from tests.support import Run, assert_identical


@pytest.mark.slow
def test_wandb_holds_settings_metrics_and_pictures_under_one_id(shards, tmp_path, capsys):
    run = Run(tmp_path, shards, "wandb.mode=offline").one_step().here()
    assert f"wandb sync {run.folder}/wandb/offline-run-*" in capsys.readouterr().out

    starts = wandb_files.all_records(run.folder, "run")
    assert len(wandb_files.segments(run.folder)) == 2 and len({start.run_id for start in starts}) == 1
    assert {item.key: json.loads(item.value_json) for item in starts[0].config.update}["model"]["width"] == 32
    history = wandb_files.history(run.folder)
    assert [{name: logged[name] for name in row} for row, logged in zip(run.rows(), history, strict=True)] == run.rows()
    pictures = [row["pictures/reconstruction.path"] for row in history if "pictures/reconstruction.path" in row]
    assert len(pictures) == 3
    assert all((wandb_files.segments(run.folder)[-1].parent / "files" / path).exists() for path in pictures)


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
