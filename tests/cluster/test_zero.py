import pytest

from tests.support import DDP, OBJECTIVES, POISONED, Run, assert_identical, assert_same_curve, poisoned_folder

pytestmark = pytest.mark.slow
SETTINGS = ["optim.clip=0.5", "train.micro_batch_size=2", "checkpoint.keep=9"]


def zero(stage):
    return ["--config_file", f"launch/zero{stage}.yaml"]


@pytest.fixture(scope="module")
def ddp(shards, tmp_path_factory):
    run = Run(tmp_path_factory.mktemp("ddp"), shards, *SETTINGS).launch(launcher=DDP)
    norms = run.values("train/grad_norm")
    assert min(norms) < 0.5 < max(norms), "some steps must be clipped, and some not"
    return run


def test_zero_1_as_typed_gives_the_plain_curve_and_does_not_clip_unasked(shards, tmp_path):
    typed = ["--use_deepspeed", "--zero_stage", "1", "--num_processes", "2"]
    run = Run(tmp_path / "zero", shards, "objective.norm_pix=false").launch(launcher=typed)
    assert "ZeRO-1: 2 × cpu" in run.output and max(run.values("train/grad_norm")) > 1
    assert_same_curve(run, Run(tmp_path / "plain", shards, "objective.norm_pix=false").here())


@pytest.mark.parametrize("stage", [2, 3])
def test_zero_to_one_process_and_back_stays_on_the_curve(shards, ddp, tmp_path, stage):
    run = Run(tmp_path, shards, *SETTINGS, "train.activation_checkpointing=true", "checkpoint.buffer_gb=1e-4")
    assert f"ZeRO-{stage}: 2 × cpu, micro-batch 2, accumulation 2" in run.launch(launcher=zero(stage)).output
    assert_same_curve(run, ddp)
    assert {name: tensor.shape for name, tensor in run.tensors().items()} == {
        name: tensor.shape for name, tensor in ddp.tensors().items()
    }
    assert_same_curve(run.rewind_to(5).here(), ddp)
    assert "Resuming from step 15" in run.rewind_to(15).launch(launcher=zero(stage)).output
    assert_same_curve(run, ddp)


@pytest.mark.parametrize(("stage", "precision"), [(1, "bf16"), (2, "bf16"), (3, "bf16"), (2, "fp16")])
def test_zero_trains_in_mixed_precision(shards, ddp, tmp_path, stage, precision):
    run = Run(tmp_path, shards, *SETTINGS, f"train.precision={precision}").launch(launcher=zero(stage))
    assert run.values("train/loss") != pytest.approx(ddp.values("train/loss"), abs=1e-6)
    assert_same_curve(run, ddp, tolerance=0.03)


def test_zero_skips_non_finite_steps_and_resumes_bitwise(tmp_path):
    images = poisoned_folder(tmp_path / "images")
    odd = "objective.decoder.depth=1"  # its mix of layers then has three values, which two ranks cannot share evenly
    settings = [*POISONED, *OBJECTIVES["crossmae"], "model.positions=learned", odd]
    run = Run(tmp_path / "zero", images, *settings, "checkpoint.keep=9").launch(launcher=zero(3))
    assert_same_curve(run, Run(tmp_path / "plain", images, *settings).here())
    assert_identical(run.copy_to(tmp_path / "again").rewind_to(10).launch(launcher=zero(3)), run)
