"""launch/slurm.sbatch under a real one-node Slurm on loopback."""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from mae.config.loader import load_config
from tests.support import DDP, ROOT, TINY, Run, assert_identical, free_port, kill_tree, needs, wait_until

pytestmark = pytest.mark.slow

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=5
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 State=UNKNOWN
PartitionName=low Nodes=ALL Default=YES PriorityTier=1 GraceTime=60
PartitionName=high Nodes=ALL PriorityTier=2
"""


class Cluster:
    def __init__(self, home):
        self.home = home
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.env = os.environ | {"SLURM_CONF": f"{home}/slurm.conf", "MAE_RANKS_PER_NODE": "2", "PATH": path}

    def call(self, *command):
        return subprocess.run(command, env=self.env, cwd=ROOT, capture_output=True, text=True).stdout.strip()

    def submit(self, run, *overrides):
        arguments = ["launch/slurm.sbatch", "demo", *TINY, *run.overrides, *overrides]
        return self.call("sbatch", "--parsable", "--cpus-per-task=2", f"--output={self.home}/%j.txt", *arguments)

    def field(self, job, name):
        return re.search(rf"\b{name}=(\S+)", self.call("scontrol", "show", "job", job))[1]

    def outcome(self, job):
        wait_until(lambda: self.field(job, "JobState") in ("COMPLETED", "FAILED", "CANCELLED"), interval=0.5)
        return [self.field(job, name) for name in ("JobState", "ExitCode", "Restarts")]

    def output(self, job):
        return (self.home / f"{job}.txt").read_text()


@pytest.fixture(scope="module")
def cluster():
    needs(all(map(shutil.which, ["munged", "slurmctld", "slurmd", "sbatch"])), "Slurm is not installed")
    needs(os.geteuid() == 0, "the test cluster runs as root")
    home = Path(tempfile.mkdtemp())
    (home / "munge.key").write_bytes(os.urandom(128))
    (home / "munge.key").chmod(0o600)
    ports = [free_port(), free_port()]
    (home / "slurm.conf").write_text(
        CONFIGURATION.format(host=socket.gethostname().split(".")[0], home=home, ports=ports)
    )
    cluster, daemons = Cluster(home), []
    munged = ["munged", "-F", "-f", f"--socket={home}/munge.socket"]
    munged += [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed")]
    try:
        for command in (munged, ["slurmctld", "-D"], ["slurmd", "-D", "-N", "localhost"]):
            with (home / f"{command[0]}.log").open("w") as log:
                daemons.append(subprocess.Popen(command, env=cluster.env, stdout=log, stderr=log))
            wait_until((home / "munge.socket").exists, seconds=20)
        wait_until(lambda: "idle" in cluster.call("sinfo"), seconds=60, interval=0.5)
        yield cluster
    finally:
        cluster.call("scancel", "--me")
        for daemon in reversed(daemons):
            kill_tree(daemon)


def test_job_survives_a_time_warning_and_a_preemption_and_reports_true_statuses(cluster, shards, tmp_path):
    name = "two words; $(false) 'q' \"*\""
    settings = ["train.steps=200", "checkpoint.every_steps=null", "run.eval_every=0", f"wandb.name={name}"]
    run = Run(tmp_path / "slurm", shards, *settings)
    job = cluster.submit(run)

    wait_until(lambda: run.logged_step() > 2, interval=0.02)
    cluster.call("scancel", "--batch", "--signal=USR1", job)  # what --signal sends before the time limit
    wait_until(run.checkpoints, interval=0.1)
    wait_until(lambda: run.logged_step() > run.saved_steps()[0] + 2, interval=0.02)
    cluster.call("sbatch", "--partition=high", "--output=/dev/null", "--wrap=true")

    assert cluster.outcome(job) == ["COMPLETED", "0:0", "2"], cluster.output(job)
    assert re.findall(r"stopped at step \d+: (.*?)\.", cluster.output(job)) == [
        "the scheduler asked",
        "a signal arrived",
    ]
    assert load_config(str(run.folder / "config.yaml")).wandb.name == name
    assert_identical(run, Run(tmp_path / "whole", shards, *settings).launch(launcher=DDP))

    failing = cluster.submit(run, "train.sead=1")
    assert cluster.outcome(failing) == ["FAILED", "1:0", "0"] and "Did you mean train.seed" in cluster.output(failing)

    cancelled = Run(tmp_path / "cancelled", shards, *settings, "train.steps=100000")
    job = cluster.submit(cancelled)
    wait_until(cancelled.rows, interval=0.1)
    cluster.call("scancel", job)
    assert cluster.outcome(job)[::2] == ["CANCELLED", "0"] and cancelled.saved_steps() == [cancelled.logged_step()]
    assert not list(ROOT.glob(".mae-job-*"))
