import json
import random
import shutil
import signal
import time

import pytest

from mae.config.loader import load_config
from mae.errors import UserError
from mae.recipes.session import train
from tests import wandb_files
from tests.support import (
    OBJECTIVES,
    Run,
    assert_identical,
    finish,
    kill_tree,
    wait_until,
    write_shards,
)


def test_run_stopped_inside_the_second_epoch_is_bitwise_equal_through_the_third(shards, unbroken, tmp_path):
    run = Run(tmp_path, shards)
    for _ in range(10):  # an epoch is 7.5 steps; one stop falls on an evaluation
        run.one_step()
    assert run.saved_steps()[-1] == 10
    assert_identical(run.here("data.workers=2"), unbroken)


@pytest.mark.parametrize("objective", OBJECTIVES.values(), ids=OBJECTIVES)
def test_each_objective_resumes_bitwise_with_dropout(shards, tmp_path, objective):
    settings = [*objective, "model.dropout=0.1", "model.drop_path=0.2", "train.steps=4"]
    assert_identical(
        Run(tmp_path / "a", shards, *settings).one_step().here(), Run(tmp_path / "b", shards, *settings).here()
    )


def test_stop_between_log_steps_logs_the_unbroken_means(shards, tmp_path):
    run = Run(tmp_path / "a", shards, "run.log_every=7").one_step().one_step().here()
    assert_identical(run, Run(tmp_path / "b", shards, "run.log_every=7").here())


@pytest.mark.slow
def test_killed_run_resumes_bitwise(shards, tmp_path):
    settings = ["train.steps=150", "checkpoint.every_steps=3", "run.eval_every=25", "data.workers=1"]
    run, chance, saves_cut = Run(tmp_path / "killed", shards, *settings, "wandb.mode=offline"), random.Random(0), 0
    for goal, is_aimed_at_save in [(1, False), (30, True), (60, False), (90, True)]:
        process = run.start()
        wait_until(lambda: run.logged_step() >= goal, process)  # noqa: B023
        time.sleep(chance.uniform(0, 0.1))
        while is_aimed_at_save:  # freeze it, to be sure that the kill lands inside a save
            wait_until(lambda: (run.folder / "checkpoints/.partial/model-00.safetensors").exists(), process)
            process.send_signal(signal.SIGSTOP)
            time.sleep(0.05)
            if (run.folder / "checkpoints/.partial").exists():
                saves_cut += 1
                break
            process.send_signal(signal.SIGCONT)
        kill_tree(process)
    assert saves_cut == 2
    assert_identical(run.launch(), Run(tmp_path / "whole", shards, *settings).here())

    assert len({record.run_id for record in wandb_files.all_records(run.folder, "run")}) == 1
    history = wandb_files.history(run.folder)
    for name in ("train/loss", "val/loss"):
        assert {(row["step"], row[name]) for row in history if name in row} == set(run.series(name))


@pytest.mark.slow
def test_three_killed_ranks_resume_bitwise(shards, tmp_path):
    """With more than two, the order of the gradient sum matters; a wide model fills several buckets."""
    launcher, settings = ["--multi_gpu", "--num_processes", "3"], ["model.width=256", "train.steps=16"]
    run = Run(tmp_path / "killed", shards, *settings)
    process = run.start(launcher=launcher)
    wait_until(run.checkpoints, process)
    kill_tree(process)
    assert "Resuming" in run.launch(launcher=launcher).output
    assert_identical(run, Run(tmp_path / "whole", shards, *settings).launch(launcher=launcher))


@pytest.mark.slow
def test_second_job_on_a_folder_is_refused(shards, tmp_path):
    run = Run(tmp_path, shards, "train.steps=100000", "checkpoint.every_steps=null", "run.log_every=50")
    process = run.start()
    try:
        wait_until(run.rows, process)
        with pytest.raises(UserError, match="Another job is writing"):
            run.here()
    finally:
        process.terminate()
    assert "Saved and stopped" in finish(process)


@pytest.mark.parametrize("damage", ["flipped bit", "cut", "missing", "state"])
def test_damaged_newest_checkpoint_is_reported_and_the_one_before_used(unbroken, tmp_path, capsys, damage):
    run = unbroken.copy_to(tmp_path)
    path = run.checkpoints()[-1] / ("state.json" if damage == "state" else "optimizer-00.safetensors")
    data = path.read_bytes()
    path.unlink()
    damaged = {"flipped bit": data[:-1] + bytes([data[-1] ^ 1]), "cut": data[:999], "state": data.replace(b"24", b"23")}
    if damage in damaged:
        path.write_bytes(damaged[damage])
    assert_identical(run.here(), unbroken)
    output = capsys.readouterr().out
    assert "step-00000024 is damaged" in output and "Resuming from step 20" in output


def test_run_with_no_intact_checkpoint_is_not_started_over(unbroken, tmp_path):
    run = unbroken.copy_to(tmp_path)
    for path in run.checkpoints():
        (path / "state.json").unlink()
    with pytest.raises(UserError, match="No checkpoint"):
        run.here()
    assert run.rows() == unbroken.rows()


def test_newer_format_is_refused_by_name(unbroken, tmp_path):
    run = unbroken.copy_to(tmp_path)
    (run.checkpoints()[-1] / "state.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match="has format 99"):
        run.here()


def test_resume_that_would_change_the_run_is_refused(shards, tmp_path):
    run = Run(tmp_path, shards).one_step()
    with pytest.raises(UserError, match=r"optim.base_lr was 0.05, now 0.1; train.seed was 0, now 1"):
        run.here("train.seed=1", "optim.base_lr=0.1")
    with pytest.raises(UserError, match="other data"):
        run.here(f"data.train={write_shards(tmp_path / 'other', [60])}", "data.val=null")
    assert run.saved_steps() == [1]


def test_moved_run_resumes_from_its_own_config_on_moved_data(shards, unbroken, tmp_path):
    run = Run(tmp_path / "old", shards).one_step().copy_to(tmp_path / "new")
    moved = shutil.copytree(shards, tmp_path / "moved")
    train(load_config(str(run.folder / "config.yaml"), [f"data.train={moved}", f"data.val={moved}"]))
    assert_identical(run, unbroken)


def test_finished_run_says_so(unbroken, tmp_path, capsys):
    assert unbroken.copy_to(tmp_path).here().rows() == unbroken.rows()
    assert "already finished" in capsys.readouterr().out


def test_state_larger_than_the_buffer_is_saved_in_parts(shards, unbroken, tmp_path):
    run = Run(tmp_path, shards, "checkpoint.buffer_gb=3e-5").one_step().here()
    assert len(list(run.checkpoints()[-1].iterdir())) > 10
    assert_identical(run, unbroken)
