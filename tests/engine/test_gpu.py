import pytest
import torch

from mae.data import delivery
from mae.engine.runtime import start_runtime
from mae.engine.strategy import Replicated
from mae.models.masking import mask_noise
from mae.models.objectives import MaskedAutoencoder
from tests.support import DDP, OBJECTIVES, Run, assert_identical, assert_same_curve, free_port, loader, prepared

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
FAST = [*OBJECTIVES["crossmae-local"], "objective.decoder.zero_head=true", "optim.name=muon", "optim.whitening=0.6"]


@pytest.fixture(autouse=True)
def default_kernels():
    torch.use_deterministic_algorithms(False)


def test_masks_equal_the_cpus():
    seeds = torch.randint(2**62, (64,))
    assert torch.equal(mask_noise(seeds.cuda(), 196).cpu(), mask_noise(seeds, 196))


@pytest.mark.parametrize(
    ("precision", "tolerance", "recipe"),
    [("fp32", 1e-3, []), ("bf16", 0.015, []), ("fp16", 0.005, []), ("bf16", 0.015, FAST)],
)
def test_compiled_run_follows_the_cpu_and_resumes_bitwise(shards, tmp_path, precision, tolerance, recipe):
    settings = [
        *recipe,
        f"train.precision={precision}",
        "train.compile=true",
        "train.deterministic=true",
        "data.workers=2",
    ]
    run = Run(tmp_path / "whole", shards, *settings).here()
    assert_same_curve(run, Run(tmp_path / "cpu", shards, *recipe).launch(env=NO_GPU), tolerance)
    assert_identical(Run(tmp_path / "stopped", shards, *settings).one_step().launch(), run)


@pytest.mark.parametrize("recipe", [[], FAST], ids=["paper", "fast"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_step_never_waits_for_the_device(shards, precision, recipe):
    config = prepared(shards, f"train.precision={precision}", "optim.clip=1", *recipe)[1]
    with start_runtime() as runtime:
        strategy = Replicated(MaskedAutoencoder(config), config, runtime)
        batch = loader(shards).build(0).to(runtime.device)
        try:
            for _ in range(3):
                strategy.accumulate(batch, is_last=True)
                norm = strategy.update(1e-3)
                torch.cuda.set_sync_debug_mode("error")
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert norm.is_cuda


def test_local_decoder_compiles_to_the_eager_gradients_at_196_patches(shards):
    sizes = ["data.image_size=56", "objective.decoder.width=128", *OBJECTIVES["crossmae-local"]]
    model = MaskedAutoencoder(prepared(shards, *sizes)[1]).cuda()
    inputs, gradients = loader(shards, *sizes).build(0).to(torch.device("cuda")).inputs, []
    for forward in (model, torch.compile(model, fullgraph=True)):
        with torch.autocast("cuda", torch.bfloat16):
            loss = forward(**inputs).loss
        gradients.append(torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))]))
    assert (gradients[1] - gradients[0]).norm() < 0.05 * gradients[0].norm()


def test_a_restart_on_another_node_compiles_nothing(shards, tmp_path):
    run, outputs = Run(tmp_path, shards, "train.compile=true", "train.precision=bf16", "run.max_minutes=1e-6"), []
    for node in ("first", "second"):
        caches = {"TORCHINDUCTOR_CACHE_DIR": f"{tmp_path}/{node}", "TRITON_CACHE_DIR": f"{tmp_path}/{node}/triton"}
        env = caches | {"MAE_CACHE": f"{tmp_path}/home", "TORCH_LOGS": "torch._inductor.codecache"}
        outputs.append(run.launch(env=env).output)
    assert ["fx graph cache miss" in output for output in outputs] == [True, False]


@pytest.mark.parametrize(("computing", "copying"), [(20_000_000, 0), (0, 60_000_000)])
def test_batches_arrive_whole_whichever_stream_is_behind(shards, monkeypatch, computing, copying):
    def late(tensors, stream, upload=delivery._uploaded):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(copying)
        return upload(tensors, stream)

    monkeypatch.setattr(delivery, "_uploaded", late)
    source = loader(shards, "data.workers=2")
    source.device = torch.device("cuda")
    copies = []
    for batch in source.batches(0, 40):
        torch.cuda._sleep(computing)
        copies.append(batch.inputs["images"].clone())
    assert all(torch.equal(copy.cpu(), source.build(number).inputs["images"]) for number, copy in enumerate(copies))


def test_ddp_over_nccl_with_one_rank_gives_the_plain_curve(shards, unbroken, tmp_path):
    group = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "NCCL_SOCKET_IFNAME": "lo", "NCCL_DEBUG": "INFO"}
    group |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    run = Run(tmp_path, shards, "train.compile=true", "train.micro_batch_size=4").launch(env=group)
    assert "Init COMPLETE" in run.output
    assert_same_curve(run, unbroken, 1e-3)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_nccl_gives_one_gpus_curve(shards, unbroken, tmp_path):
    assert_same_curve(Run(tmp_path, shards).launch(launcher=DDP), unbroken)
