"""Mixed precision: which to use, and what fp16 needs."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from mae.config.schema import Precision

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def best_precision(device: torch.device) -> Precision:
    """The launcher's choice, else the fastest that the hardware has. Emulated bf16 is many times slower than fp32."""
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION")
    if launched in ("bf16", "fp16"):
        return "bf16" if launched == "bf16" else "fp16"
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    return nullcontext() if precision == "fp32" else torch.autocast(device.type, DTYPES[precision])


class LossScale:
    """fp16's loss scale, on torch's schedule. `GradScaler` cannot serve: under ZeRO it never sees the gradients."""

    _GROWTH_STEPS = 2000

    def __init__(self, device: torch.device) -> None:
        self.state = torch.tensor([2.0**16, 0.0], device=device)
        self.value, self._steady_steps = self.state

    def update(self, is_finite: Tensor) -> None:
        self._steady_steps.add_(1).mul_(is_finite)
        grows = self._steady_steps == self._GROWTH_STEPS
        self.value.mul_(torch.where(is_finite, 1.0 + grows, 0.5)).clamp_(min=1)
        self._steady_steps.mul_(~grows)
