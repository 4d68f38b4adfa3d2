"""The processes, the device and the precision of this job, as Accelerate was launched."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs, DistributedType, InitProcessGroupKwargs, PartialState
from accelerate.utils import parse_flag_from_env

from mae.batch import BatchSplit
from mae.config.schema import Precision, TrainConfig
from mae.engine.precision import best_precision
from mae.errors import require
from mae.ranks import Ranks

IS_LAUNCHED = "ACCELERATE_MIXED_PRECISION" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ
_HOST_TIMEOUT = timedelta(days=2)  # ranks wait for each other while they index


@dataclass(frozen=True)
class Runtime:
    accelerator: Accelerator
    ranks: Ranks

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.accelerator.device.type == "cpu" else self.accelerator.device

    @property
    def uses_deepspeed(self) -> bool:
        return self.accelerator.distributed_type == DistributedType.DEEPSPEED

    def split(self, config: TrainConfig) -> BatchSplit:
        return BatchSplit(config.batch_size, config.micro_batch_size, self.ranks.rank, self.ranks.size)

    def precision(self, asked: Precision) -> Precision:
        return self.ranks.from_first(lambda: best_precision(self.device)) if asked == "auto" else asked


@contextmanager
def start_runtime(stall_minutes: float = 15) -> Iterator[Runtime]:
    accelerator = _accelerator(timedelta(minutes=min(stall_minutes + 10, 10**4)))  # so that the watchdog speaks first
    _require_what_was_launched(accelerator)
    size = accelerator.num_processes
    group = dist.new_group(backend="gloo", timeout=_HOST_TIMEOUT) if size > 1 else None
    ranks = Ranks(accelerator.process_index, size, group)
    yield Runtime(accelerator, ranks)
    ranks.gather(None)  # the first rank may upload for longer than the devices would wait
    if accelerator.use_distributed:  # in any other order, gloo's threads can abort a finished process as it exits
        accelerator.wait_for_everyone()
        accelerator.free_memory()
        gc.collect()
        accelerator.end_training()


def _accelerator(timeout: timedelta) -> Accelerator:
    # Without `cpu`, ranks launched on a machine that has no GPU would each train alone.
    cpu = not torch.accelerator.is_available()
    if parse_flag_from_env("ACCELERATE_USE_DEEPSPEED") and cpu:
        os.environ["DS_ACCELERATOR"] = "cpu"
        PartialState(cpu=True, timeout=timeout)  # joins the ranks; given `cpu` itself, Accelerator would drop DeepSpeed
        cpu = False
    return Accelerator(
        cpu=cpu,
        mixed_precision="no",  # strategies apply it themselves, so that it is the same under all of them
        gradient_accumulation_steps=1,
        dynamo_backend="no",
        kwargs_handlers=[
            InitProcessGroupKwargs(backend=None, timeout=timeout),
            DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True),
        ],
    )


def _require_what_was_launched(accelerator: Accelerator) -> None:
    """Accelerate falls back to fewer processes, or to another strategy, without a word."""
    asked, joined = int(os.environ.get("WORLD_SIZE", 1)), accelerator.num_processes
    require(asked == joined, f"The launcher asked for {asked} processes, but this one is joined to {joined}.")
    if IS_LAUNCHED and "MASTER_ADDR" in os.environ and "WORLD_SIZE" not in os.environ:
        require(
            "MASTER_ADDR" in psutil.Process(os.getppid()).environ(),  # else the launcher set it, for several processes
            "The launcher was asked for several processes, but started one. Use --multi_gpu, even on a CPU, not --cpu.",
        )
    require(
        parse_flag_from_env("ACCELERATE_USE_DEEPSPEED") == (accelerator.distributed_type == DistributedType.DEEPSPEED),
        "The launcher asked for DeepSpeed, but Accelerate did not start it. Unset ACCELERATE_USE_CPU.",
    )
    require(
        not (parse_flag_from_env("ACCELERATE_USE_FSDP") or parse_flag_from_env("ACCELERATE_USE_MEGATRON_LM")),
        "The launcher asked for FSDP or Megatron. The strategies here are DDP and DeepSpeed ZeRO: see launch/.",
    )
