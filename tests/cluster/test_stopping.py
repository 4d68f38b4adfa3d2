import os
import re
import signal
import time

import psutil
import pytest

from tests.support import DDP, Run, assert_same_curve, finish, ranks_of, wait_until

ENDLESS = ["train.steps=100000", "checkpoint.every_steps=null", "run.eval_every=0", "data.workers=1"]


def started(run, *overrides, launcher=DDP):
    step = run.logged_step()
    process = run.start(*overrides, launcher=launcher)
    wait_until(lambda: run.logged_step() > step + 1, process)
    return process, psutil.Process(process.pid).children(recursive=True)


def assert_gone(processes):
    wait_until(lambda: not any(each.is_running() and each.status() != "zombie" for each in processes), seconds=30)


@pytest.mark.slow
def test_every_way_of_stopping_saves_one_agreed_step(shards, tmp_path):
    run = Run(tmp_path / "stopped", shards, *ENDLESS)
    ways = {
        "to the launcher": lambda process, _: process.terminate(),
        "to one rank": lambda process, _: ranks_of(process)[1].send_signal(signal.SIGUSR1),
        "to every process": lambda process, family: [os.kill(each.pid, signal.SIGINT) for each in (process, *family)],
        "launcher killed": lambda process, _: process.kill(),
    }
    for way, stop in ways.items():
        process, family = started(run)
        stop(process, family)
        assert_gone(family)
        output = finish(process, status=None)
        assert re.findall(r"Saved and stopped at step ([\d,]+)", output) == [f"{run.logged_step():,}"], (way, output)
        assert run.saved_steps()[-1] == run.logged_step()
    assert [step for step, _ in run.series("train/loss")] == list(range(1, run.logged_step() + 1))


@pytest.mark.slow
def test_signal_during_evaluation_saves_that_step_and_the_evaluation_is_made_up(shards, tmp_path):
    settings = ["train.micro_batch_size=1", "train.batch_size=2", "train.steps=9", "model.depth=24"]
    run = Run(tmp_path / "stopped", shards, *settings)
    process = run.start(launcher=DDP)
    wait_until(run.rows, process)
    last_rank = ranks_of(process)[1]
    wait_until(lambda: run.logged_step() == 8, process)
    time.sleep(0.02)
    last_rank.terminate()
    assert "Saved and stopped at step 8" in finish(process) and run.series("val/loss") == []
    assert_same_curve(run.here(), Run(tmp_path / "whole", shards, *settings).here())


def test_time_limit_saves_and_stops(shards, tmp_path, capsys):
    assert Run(tmp_path, shards).here("run.max_minutes=1e-6").saved_steps() == [1]
    assert "run.max_minutes passed" in capsys.readouterr().out


def test_saves_come_by_the_clock_too(shards, tmp_path):
    run = Run(tmp_path, shards, "train.steps=4", "checkpoint.keep=9", "checkpoint.every_minutes=1e-9")
    assert run.here().saved_steps() == [1, 2, 3, 4]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"), [("kill", "exitcode  : -9"), ("suspend", "finished no step in run.stall_minutes")]
)
def test_dead_or_hung_rank_ends_the_job_with_the_cause(shards, tmp_path, fault, cause):
    process, family = started(Run(tmp_path, shards, *ENDLESS, "run.stall_minutes=0.15"))
    first, second = ranks_of(process)
    getattr(second, fault)()
    assert_gone([first])
    if fault == "suspend":
        second.kill()  # as the launcher would after 30 seconds
    assert cause in finish(process, status=1)
    assert_gone(family)
