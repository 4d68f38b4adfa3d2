import json
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from tests.support import ROOT, Run, finish, wait_until

pytestmark = pytest.mark.slow
IN_NAMESPACE = ["unshare", "--map-root-user", "--mount"]


def output_of(module, *arguments, prefix=()):
    command = [*prefix, sys.executable, "-m", f"tests.faults.{module}", *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_short_campaign_ends_on_the_unbroken_curve():
    if subprocess.run(f"{' '.join(IN_NAMESPACE)} mount -t tmpfs trial /tmp", shell=True).returncode:
        pytest.skip("needs a mount namespace")
    output = output_of("campaign", "--faults", "12", "--steps", "160", prefix=IN_NAMESPACE)
    assert json.loads(output.splitlines()[-1])["faults"] >= 12


def test_damaged_input_is_read_or_refused():
    report = json.loads(output_of("fuzz", "150"))
    assert report["failures"] == {} and sum(report["outcomes"].values()) == 5 * 150


@pytest.mark.parametrize("steps", [1500, pytest.param(20_000, marks=pytest.mark.soak)])
def test_memory_and_file_handles_stay_flat(shards, tmp_path, steps):
    often = ["run.log_every=20", f"run.eval_every={steps // 30}", "checkpoint.every_steps=50", "data.workers=1"]
    run = Run(tmp_path, shards, f"train.steps={steps}", "optim.base_lr=0.01", "wandb.mode=offline", *often)
    process = run.start()

    def least_use_after(share):
        """Megabytes and handles of the whole job. The least of many looks leaves out saves and evaluations."""
        wait_until(lambda: run.logged_step() >= share * steps, process, seconds=900, interval=0.2)
        looks, trainer = [], psutil.Process(process.pid)
        while len(looks) < 10 or run.logged_step() < (share + 0.05) * steps:
            with suppress(psutil.Error):
                family = [trainer, *trainer.children(recursive=True)]
                looks.append(
                    (sum(each.memory_info().rss for each in family) / 1e6, sum(each.num_fds() for each in family))
                )
            time.sleep(0.05)
        return [min(column) for column in zip(*looks, strict=True)]

    early, late = least_use_after(0.3), least_use_after(0.85)
    finish(process)
    print(f"MB and handles: {early} early, {late} late")
    assert late[0] < early[0] + 40 and late[1] <= early[1]
