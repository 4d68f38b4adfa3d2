import math
import time

import numpy as np
import pytest
import torch

from mae.data.pack import pack
from mae.engine.optim import learning_rate
from mae.engine.performance import Speedometer
from mae.errors import RunError, UserError
from mae.models.objectives import MaskedAutoencoder
from tests.support import (
    CPU,
    DDP,
    POISONED,
    Run,
    assert_identical,
    assert_same_curve,
    loader,
    picture,
    poisoned_folder,
    prepared,
    write_folder,
)

METRICS = """train/loss train/lr train/grad_norm train/skipped_steps data/replaced perf/images_per_s perf/mfu
perf/data_wait perf/memory_gb val/loss val/baseline_loss step""".split()  # noqa: SIM905


@pytest.mark.parametrize("clip", [None, 0.05])
def test_trainer_equals_a_plain_torch_loop(shards, tmp_path, clip):
    run = Run(tmp_path, shards, f"optim.clip={clip}", "optim.warmup=0.25").here()

    config = prepared(shards)[1]
    torch.manual_seed(0)
    model = MaskedAutoencoder(config)
    decays = {name: 0 if "norm" in name or "bias" in name else 0.05 for name, _ in model.named_parameters()}
    groups = [{"params": parameter, "weight_decay": decays[name]} for name, parameter in model.named_parameters()]
    optimizer = torch.optim.AdamW(groups, lr=0.05 * 8 / 256, betas=(0.9, 0.95))
    climb = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / 6, total_iters=5)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 18)
    schedule, losses = torch.optim.lr_scheduler.SequentialLR(optimizer, [climb, cosine], [6]), []
    for batch in loader(shards).batches(0, 24):
        optimizer.zero_grad()
        (loss := model(**batch.inputs).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip or math.inf)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    assert run.values("train/loss") == pytest.approx(losses, abs=1e-5)


def test_run_folder_holds_every_metric_and_picture(unbroken):
    assert {name for row in unbroken.rows() for name in row} == set(METRICS)
    assert [step for step, _ in unbroken.series("val/loss")] == [8, 16, 24]
    assert unbroken.saved_steps() == [20, 24]
    assert len(list(unbroken.folder.glob("pictures/*.png"))) == 4
    assert unbroken.values("val/loss")[-1] < unbroken.values("val/loss")[0]


def test_evaluation_and_logging_leave_training_unchanged(shards, unbroken, tmp_path):
    run = Run(tmp_path, shards, "run.eval_every=0", "run.log_every=12").here()
    torch.testing.assert_close(run.tensors(), unbroken.tensors(), rtol=0, atol=0)
    assert run.series("val/loss") == unbroken.series("val/loss")[-1:]
    assert run.values("train/loss") == pytest.approx(np.reshape(unbroken.values("train/loss"), (2, 12)).mean(axis=1))


def test_activation_checkpointing_changes_no_bit(shards, unbroken, tmp_path):
    assert_identical(Run(tmp_path, shards, "train.activation_checkpointing=true").here(), unbroken)


def test_accumulation_gives_the_same_curve(shards, unbroken, tmp_path):
    assert_same_curve(Run(tmp_path, shards, "train.micro_batch_size=3").here(), unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("micro", [4, 2])
def test_two_processes_give_one_processs_curve_and_one_can_continue_it(shards, unbroken, tmp_path, micro):
    run = Run(tmp_path, shards, f"train.micro_batch_size={micro}", "checkpoint.keep=9").launch(launcher=DDP)
    assert f"2 × cpu, micro-batch {micro}, accumulation {4 // micro}" in run.output
    assert_same_curve(run, unbroken)
    assert_same_curve(run.rewind_to(10).here(), unbroken)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_follows_fp32_and_resumes_bitwise(shards, unbroken, tmp_path, precision):
    run = Run(tmp_path / "a", shards, f"train.precision={precision}").here()
    assert run.values("train/loss") != unbroken.values("train/loss")
    assert_same_curve(run, unbroken, tolerance=0.03)
    assert_identical(Run(tmp_path / "b", shards, f"train.precision={precision}").one_step().here(), run)


def test_warm_up_is_a_share_of_the_run(shards):
    config = prepared(shards, "train.steps=200", "train.batch_size=512")[1]
    rates = [learning_rate(step, config) for step in range(200)]
    assert np.argmax(rates) == 9 and max(rates) == 0.1 and 0 < rates[-1] < 1e-4


def test_flat_folder_smaller_than_a_batch_trains(tmp_path):
    run = Run(tmp_path, write_folder(tmp_path / "images", 3), "data.val=null", "train.steps=null", "train.epochs=7.5")
    assert run.here().saved_steps() == [3]


def test_constant_and_saturated_bands_train(tmp_path):
    (tmp_path / "images").mkdir()
    for number in range(4):
        np.save(
            tmp_path / f"images/{number}.npy", np.dstack([picture(number), np.full((20, 24), 65535)]).astype("uint16")
        )
    run = Run(tmp_path, tmp_path / "images", "train.steps=4").here()
    assert run.values("train/skipped_steps")[-1] == 0 and math.isfinite(run.values("val/loss")[-1])


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_non_finite_step_changes_nothing(tmp_path, optimizer):
    run, states = Run(tmp_path, poisoned_folder(tmp_path / "images"), *POISONED, f"optim.name={optimizer}"), []
    for _ in range(4):
        states.append({name: tensor.clone() for name, tensor in run.one_step().tensors().items()})
    skipped = run.values("train/skipped_steps")
    assert skipped[-1] == 2
    for before, after, was_skipped in zip(states, states[1:], np.diff(skipped), strict=False):
        assert all(torch.equal(before[name], after[name]) for name in before) == bool(was_skipped)


@pytest.mark.slow
def test_one_ranks_non_finite_step_is_skipped_on_all_and_one_shard_feeds_four_workers(tmp_path):
    assert pack(str(poisoned_folder(tmp_path / "images")), tmp_path / "shards").shards == 1
    run = Run(tmp_path / "two", tmp_path / "shards", *POISONED, "data.workers=2").launch(launcher=DDP)
    alone = Run(tmp_path / "one", tmp_path / "shards", *POISONED).here()
    assert run.series("train/skipped_steps") == alone.series("train/skipped_steps")
    assert run.values("train/skipped_steps")[-1] == 12
    assert_same_curve(run, alone)


def test_many_non_finite_steps_stop_the_run_and_spare_the_checkpoint(shards, tmp_path):
    run = Run(tmp_path, shards, "optim.base_lr=1e30", "optim.max_skipped=6", "checkpoint.every_steps=1")
    with pytest.raises(RunError, match="6 steps in a row"):
        run.here()
    assert run.saved_steps() == [1]
    assert all(tensor.isfinite().all() for tensor in run.tensors().values())


def test_unreadable_files_are_named_once_and_counted_and_too_many_stop_the_run(tmp_path, capsys):
    images = write_folder(tmp_path / "images", 15)
    (images / "empty.jpg").touch()
    run = Run(tmp_path / "a", images, "data.val=null").here()
    assert run.values("data/replaced")[-1] == 12
    assert capsys.readouterr().out.count("empty.jpg: the file is empty") == 1
    with pytest.raises(UserError, match=r"data\.max_unreadable"):
        Run(tmp_path / "b", images, "data.max_unreadable=0.01").here()


def test_a_run_that_waits_for_input_says_so_once(capsys):
    def starved():
        time.sleep(0.02)
        yield

    speedometer = Speedometer(CPU, torch.float32, 8, 1.0)
    for row in range(12):
        if row < 4:  # a busy step
            time.sleep(0.002)
        else:
            speedometer.wait_for(starved())
        speedometer.row(1)
        said = capsys.readouterr().out
        assert bool(said) == (row == 6) and ("--max-side" in said) == (row == 6)


def test_cooldown_holds_the_peak_and_then_falls_in_a_line(shards):
    config = prepared(shards, "train.steps=200", "train.batch_size=512", "optim.cooldown=0.25")[1]
    expected = np.interp(np.arange(200), [-1, 9, 150, 200], [0, 0.1, 0.1, 0])
    assert [learning_rate(step, config) for step in range(200)] == pytest.approx(expected)
