import psutil
import pytest

from tests.support import Run, finish


@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "env", "message"),
    [
        (["--cpu", "--num_processes", "2"], {}, "was asked for several processes, but started one"),
        (["--config_file", "launch/zero2.yaml"], {"ACCELERATE_USE_CPU": "true"}, "asked for DeepSpeed"),
    ],
)
def test_launch_that_is_not_what_was_asked_for_is_refused(shards, tmp_path, launcher, env, message):
    run = Run(tmp_path, shards)
    process = run.start(launcher=launcher, env=env)
    assert f"Error: The launcher {message}" in finish(process, status=None)
    assert process.returncode and not run.folder.exists()


@pytest.mark.slow
def test_one_gpu_launch_file(shards, unbroken, tmp_path):
    run = Run(tmp_path, shards).launch(launcher=["--config_file", "launch/one-gpu.yaml"])
    assert "one process" in run.output and run.record() == unbroken.record()


@pytest.mark.slow
def test_running_out_of_memory_names_the_setting(shards, tmp_path):
    run = Run(tmp_path, shards, "data.image_size=64", "model.patch_size=1", "objective.decoder.width=1024")
    process = run.start("train.batch_size=512", "train.micro_batch_size=512")
    psutil.Process(process.pid).rlimit(psutil.RLIMIT_DATA, (5 << 30, 5 << 30))
    output = finish(process, status=2)
    assert "Lower train.micro_batch_size below 512" in output and "Traceback" not in output
