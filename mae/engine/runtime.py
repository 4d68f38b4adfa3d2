"""The processes, the device and the precision of this job, as Accelerate was launched."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs

from mae.batch import BatchSplit
from mae.config.schema import Precision, TrainConfig
from mae.errors import require
from mae.ranks import Ranks

_HOST_TIMEOUT = timedelta(days=2)  # ranks wait for each other while they index


@dataclass(frozen=True)
class Runtime:
    accelerator: Accelerator
    ranks: Ranks

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.accelerator.device.type == "cpu" else self.accelerator.device

    def split(self, config: TrainConfig) -> BatchSplit:
        return BatchSplit(config.batch_size, config.micro_batch_size, self.ranks.rank, self.ranks.size)

    def precision(self, asked: Precision) -> Precision:
        return self.ranks.from_first(lambda: best_precision(self.device)) if asked == "auto" else asked


@contextmanager
def start_runtime() -> Iterator[Runtime]:
    # Without `cpu`, ranks launched on a machine that has no GPU would each train alone.
    accelerator = Accelerator(
        cpu=not torch.accelerator.is_available(),
        mixed_precision="no",  # the strategy applies it, in one way on every device
        gradient_accumulation_steps=1,
        dynamo_backend="no",
        kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True)],
    )
    asked = int(os.environ.get("WORLD_SIZE", 1))
    require(
        accelerator.num_processes == asked,
        f"The launcher asked for {asked} processes, but this one is joined to {accelerator.num_processes}.",
    )
    group = dist.new_group(backend="gloo", timeout=_HOST_TIMEOUT) if asked > 1 else None
    yield Runtime(accelerator, Ranks(accelerator.process_index, asked, group))
    # In any other order, gloo's threads can abort a finished process as it exits.
    accelerator.wait_for_everyone()
    accelerator.free_memory()
    gc.collect()
    accelerator.end_training()


def best_precision(device: torch.device) -> Precision:
    """The launcher's choice, else the fastest that the hardware has. Emulated bf16 is many times slower than fp32."""
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if launched in ("bf16", "fp16"):
        return "bf16" if launched == "bf16" else "fp16"
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"
