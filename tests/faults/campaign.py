"""Train in real processes, break them at seeded random moments, and check what is left after each blow.

    unshare --map-root-user --mount python -m tests.faults.campaign --faults 200

`unshare` gives it mounts of its own, so that a disk can really be full or read-only.
"""

import argparse
import json
import os
import random
import re
import shutil
import subprocess
import tempfile
import time
import uuid
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support import Run, assert_same_curve, finish, kill_tree, write_shards

INTERVAL, PATIENCE = 10, 120  # steps between checkpoints; seconds before a job counts as hung
SETTINGS = [
    f"checkpoint.every_steps={INTERVAL}",
    "checkpoint.keep=3",
    "data.workers=1",
    "optim.base_lr=0.01",
    "run.eval_every=25",
    "train.batch_size=12",
]
ENDINGS = ["kill a rank", "kill a worker", "kill the launcher", "fill the disk"]
HARMS = ["damage the newest checkpoint", "delete the newest checkpoint"]
OTHERS = {"change the world size": 0.8, "make the data read-only": 0.7, "start a second job": 0.2}  # chance in a job


class Campaign:
    def __init__(self, home, seed, steps):
        self.home, self.chance, self.counts, self.losses = home, random.Random(seed), Counter(), []
        self.disk, self.data = mounted(home / "disk", "64m"), mounted(home / "data", "8m")
        self.settings = [*SETTINGS, f"train.steps={steps}"]
        self.shards, self.steps = write_shards(self.data, [7, 50, 3]), steps
        self.unbroken = Run(home / "unbroken", self.shards, *self.settings).here()
        self.world_size, self.finished_runs, self.tracebacks, self._due = 1, 0, [], {}

    def run_once(self, faults):
        """One run to its end, with faults until there have been this many in all."""
        run = Run(self.home / f"logs-{self.finished_runs}", self.shards, *self.settings)
        run.folder.parent.mkdir()
        (self.disk / "run").mkdir()
        run.folder.symlink_to(self.disk / "run")
        while not (run.folder / "FINISHED").exists():
            self._job(run, is_faulty=self.counts.total() < faults)
        assert_same_curve(run, self.unbroken)
        assert [step for step, _ in run.series("train/loss")] == list(range(1, self.steps + 1))
        shutil.rmtree(self.disk / "run")
        self.finished_runs += 1

    def _job(self, run, is_faulty):
        others = {name for name, chance in OTHERS.items() if self.chance.random() < chance or not self.counts[name]}
        if is_faulty and self.losses and "change the world size" in others:
            self.world_size = self.chance.choice([size for size in (1, 1, 2, 2, 2, 3) if size != self.world_size])
            self.counts["change the world size"] += 1
        expected, mark = self._intact_step(run), uuid.uuid4().hex
        launcher = ["--num_processes", str(self.world_size)] + ["--multi_gpu"] * (self.world_size > 1)
        process = run.start(launcher=launcher, env={"CAMPAIGN_JOB": mark})
        try:
            ending = self._strike(run, process, others, expected) if is_faulty else None
            wait_for(lambda: not members(mark), f"hung or left behind after: {ending}", process)
        finally:
            kill_tree(process)
            for member in members(mark):
                member.kill()
            (self.disk / "filler").unlink(missing_ok=True)
            mount("-o", "remount,rw", self.data)
        output = process.log.read_text()
        assert ending or process.returncode == 0, output
        if re.search(r'File "\S*/mae/', output):  # a failure is told in a line
            self.tracebacks.append(f"After: {ending}\n{output}")
        resumed = re.search(r"Resuming from step (\d+)", output)
        assert not resumed or int(resumed[1]) == expected, output
        assert resumed or not expected or "images/s" not in output, output

        # The interval of a save that was still being written is lost too, and is counted apart.
        self.losses.append(run.logged_step() - self._intact_step(run))
        assert self.losses[-1] <= 2 * INTERVAL, output
        if ending and self.chance.random() < 0.8:
            self._harm(run, self._next(HARMS))

    def _strike(self, run, process, others, first_step):
        """Returns the fault that should end the job, or None if it finished first."""
        ending, goal = self._next(ENDINGS), first_step + self.chance.randint(1, 3 * INTERVAL)
        wait_for(lambda: ranks_under(process) or process.poll() is not None, "no rank started", process)
        if self.losses and ending in ("kill a rank", "kill the launcher") and self.chance.random() < 0.2:
            time.sleep(self.chance.uniform(0, 8))  # during the start
            others = ()
        else:
            wait_for(lambda: is_past(run, process, goal), "no progress", process)
            time.sleep(self.chance.uniform(0, 0.05))
        with suppress(psutil.NoSuchProcess, IndexError):
            if "make the data read-only" in others:
                mount("-o", "remount,ro", self.data)
                self.counts["make the data read-only"] += 1
                wait_for(lambda: is_past(run, process, goal + 5), "no progress on read-only data", process)
                assert process.poll() in (None, 0), process.log.read_text()
            if "start a second job" in others and run.logged_step() < self.steps - INTERVAL:
                with frozen(ranks_under(process)):  # or this short run would be over before the other had started
                    assert "Another job is writing" in finish(run.start(), status=2)
                self.counts["start a second job"] += 1
            self._end(ending, process)
            self.counts[ending] += 1
            return ending
        return None

    def _end(self, ending, process):
        rank = self.chance.choice(ranks_under(process))
        if ending == "kill a rank":
            rank.kill()
        elif ending == "kill a worker":
            self.chance.choice(rank.children()).kill()
        elif ending == "kill the launcher":
            process.kill()
        else:  # but for a little, so that the failing write may be any part of a save
            with suppress(OSError), (self.disk / "filler").open("wb") as filler:
                free = shutil.disk_usage(self.disk).free
                os.posix_fallocate(filler.fileno(), 0, free - self.chance.choice([0, 8, 64, 256]) * 1024)

    def _harm(self, run, harm):
        intact = [path for path in run.checkpoints() if not (path / "harmed").exists()]
        if len(intact) < 2 or (run.folder / "FINISHED").exists():  # with none left, the job rightly refuses to start
            return
        self.counts[harm] += 1
        if harm == "delete the newest checkpoint":
            shutil.rmtree(intact[-1])
            return
        file = self.chance.choice(sorted(intact[-1].iterdir()))
        data = file.read_bytes()
        place = self.chance.randrange(len(data))
        flipped = data[:place] + bytes([data[place] ^ 0x80]) + data[place + 1 :]
        file.write_bytes(self.chance.choice([flipped, data[:place], bytes(len(data))]))
        (intact[-1] / "harmed").touch()

    def _intact_step(self, run):
        steps = zip(run.saved_steps(), run.checkpoints(), strict=True)
        return max((step for step, path in steps if not (path / "harmed").exists()), default=0)

    def _next(self, kinds):
        """Each kind once, in a random order, before any comes again."""
        due = self._due.setdefault(kinds[0], [])
        due += [] if due else self.chance.sample(kinds, len(kinds))
        return due.pop()

    def summary(self):
        over = [lost for lost in self.losses if lost > INTERVAL]
        totals = {"faults": self.counts.total(), "runs": self.finished_runs, "jobs": len(self.losses)}
        return (
            totals | {"most steps lost": max(self.losses), "jobs that lost over an interval": len(over)} | self.counts
        )


def mount(*arguments):
    subprocess.run(["mount", "--options-mode", "ignore", *map(str, arguments)], check=True)


def mounted(folder, size):
    folder.mkdir()
    mount("-t", "tmpfs", "-o", f"size={size}", "campaign", folder)
    return folder


def members(mark):
    """Every living process of a job, whoever its parent now is."""
    return [
        each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get("CAMPAIGN_JOB") == mark
    ]


def ranks_under(process):
    with suppress(psutil.NoSuchProcess):
        return [child for child in psutil.Process(process.pid).children() if "train.py" in child.cmdline()]
    return []


def is_past(run, process, step):
    """The record of the last job may run further, so this one must first have wound it back."""
    return process.poll() is not None or ("images/s" in process.log.read_text() and run.logged_step() >= step)


def wait_for(condition, complaint, process):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"{complaint}\n{process.log.read_text()}"
        time.sleep(0.05)


@contextmanager
def frozen(processes):
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--steps", type=int, default=400, help="of each run")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        os.environ["MAE_CACHE"] = f"{home}/cache"
        campaign = Campaign(Path(home), options.seed, options.steps)
        try:
            while campaign.counts.total() < options.faults:
                campaign.run_once(options.faults)
                print(json.dumps(campaign.summary()), flush=True)
            assert not campaign.tracebacks, "\n".join(campaign.tracebacks)
        finally:
            subprocess.run(["umount", "--lazy", campaign.disk, campaign.data], check=True)


if __name__ == "__main__":
    main()
