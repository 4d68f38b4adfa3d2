"""How gradients become an update: precision, compilation, synchronisation, clipping and skipping."""

import os
import shutil
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from mae.batch import Batch
from mae.config.schema import Config
from mae.engine.compiling import reusing_compiled
from mae.engine.optim import build_optimizer
from mae.engine.precision import LossScale, autocast
from mae.engine.runtime import Runtime
from mae.errors import require
from mae.task import Metrics, Task, total_loss

NamedTensors = Iterator[tuple[str, Tensor]]
_LOSS_SCALE = "loss_scale"


class Strategy(ABC):
    """Runs a task's forward and backward passes and its optimizer, on all ranks together."""

    name: str
    is_compiled: bool

    def __init__(self, task: Task, config: Config, runtime: Runtime) -> None:
        self.task, self.config, self.runtime = task.to(runtime.device), config, runtime
        self.optimizer = build_optimizer(task, config)
        # BatchNorm's running statistics change in the forward pass, so they are kept as of the last good step.
        self._norms = nn.ModuleList(module for module in task.modules() if isinstance(module, nn.BatchNorm1d))
        self._good_statistics = [buffer.clone() for buffer in self._norms.buffers()]
        self.loss_scale = LossScale(runtime.device) if config.train.precision == "fp16" else None

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        if self.runtime.ranks.size > 1:  # BatchNorm's statistics are each rank's own, and the first rank's are saved
            for buffer in self.task.buffers():
                torch.distributed.broadcast(buffer, 0)
        self.task.eval()
        with torch.no_grad(), autocast(self.runtime.device, self.config.train.precision):
            yield
        self.task.train()

    def start(self, batch: Batch, optimizer_state: Mapping[str, Tensor]) -> None:
        """Get ready for the first step of this process, so that it is like any later one."""
        self._start(batch, optimizer_state)
        for buffer, good in zip(self._norms.buffers(), self._good_statistics, strict=True):
            buffer.copy_(good)
        if self.loss_scale and _LOSS_SCALE in optimizer_state:
            self.loss_scale.state.copy_(optimizer_state[_LOSS_SCALE])

    @abstractmethod
    def accumulate(self, batch: Batch, *, is_last: bool) -> Metrics:
        """Add a micro-batch's gradients, and return its metrics summed over samples."""

    def update(self, rate: float) -> Tensor:
        """Apply the gradients and return their norm. If that is not finite, no rank changes anything."""
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group.get("lr_scale", 1)
        norm = self._step()
        for buffer, good in zip(self._norms.buffers(), self._good_statistics, strict=True):
            good.copy_(buffer.copy_(buffer.where(norm.isfinite(), good)))
        if self.loss_scale:
            self.loss_scale.update(norm.isfinite())
        return norm

    @abstractmethod
    def weights(self) -> NamedTensors:
        """Whole fp32 tensors by name. All ranks must go through this together, as through `optimizer_state`."""

    def optimizer_state(self) -> NamedTensors:
        """Whole tensors named `parameter/entry`, and the loss scale if there is one."""
        for name, parameter in self.task.named_parameters():
            yield from ((f"{name}/{entry}", value) for entry, value in self._entries(parameter))
        if self.loss_scale:
            yield _LOSS_SCALE, self.loss_scale.state

    @abstractmethod
    def _start(self, batch: Batch, optimizer_state: Mapping[str, Tensor]) -> None: ...

    @abstractmethod
    def _step(self) -> Tensor: ...

    @abstractmethod
    def _entries(self, parameter: nn.Parameter) -> NamedTensors: ...

    def _saved_entries(self, optimizer_state: Mapping[str, Tensor]) -> Iterator[tuple[nn.Parameter, str, Tensor]]:
        parameters = dict(self.task.named_parameters())
        for key in sorted(optimizer_state.keys() - {_LOSS_SCALE}):
            name, entry = key.split("/")
            yield parameters[name], entry, optimizer_state[key].to(self.runtime.device, copy=True)

    def _runnable(self) -> nn.Module:
        """The task as training calls it."""
        if self.is_compiled and self.runtime.device.type == "cpu":
            require(
                shutil.which(os.environ.get("CXX", "c++")),
                "Compiling for a CPU needs a C++ compiler. Install one, or set train.compile=false.",
            )
        runnable = _Runnable(self.task, self.runtime.device, self.config.train.precision)
        if self.is_compiled:
            runnable.compile(fullgraph=True, dynamic=False)
        return runnable

    def _forward(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Metrics]:
        """The loss to take the gradient of, and the metrics' sums."""
        sums = batch.summed(model(**batch.inputs))
        # Ranks' gradients are averaged, so this makes every sample count for one part in the global batch.
        loss = total_loss(sums) * (self.runtime.ranks.size / self.config.train.batch_size)
        if self.loss_scale:
            loss = loss * self.loss_scale.value
        return loss, {name: total.detach() for name, total in sums.items()}


class Replicated(Strategy):
    """Every rank holds the whole model: one process, or DDP. With a fused optimizer, nothing waits for the device."""

    def __init__(self, task: Task, config: Config, runtime: Runtime) -> None:
        super().__init__(task, config, runtime)
        self.name = "DDP" if runtime.ranks.size > 1 else "one process"
        self.is_compiled = config.train.compile and runtime.device.type != "mps"
        self._parameters = list(task.parameters())
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # Accelerate offers no other way
            self._model = runtime.accelerator.prepare_model(self._runnable())

    def accumulate(self, batch: Batch, *, is_last: bool) -> Metrics:
        with nullcontext() if is_last else self.runtime.accelerator.no_sync(self._model):
            loss, sums = self._forward(self._model, batch)
            self.runtime.accelerator.backward(loss)
        return sums

    def weights(self) -> NamedTensors:
        yield from self.task.state_dict().items()

    def _start(self, batch: Batch, optimizer_state: Mapping[str, Tensor]) -> None:
        # Compiles. And DDP regroups its buckets after one pass, which changes the order of its sums: without this, the
        # first step after a resume would round differently from the same step of an unbroken run.
        if self.is_compiled or self.runtime.ranks.size > 1:
            with reusing_compiled(self.config, self.runtime.device) if self.is_compiled else nullcontext():
                self.accumulate(batch, is_last=True)
            self.optimizer.zero_grad()
        for parameter, entry, value in self._saved_entries(optimizer_state):
            self.optimizer.state[parameter][entry] = value

    def _step(self) -> Tensor:
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        norm = nn.utils.get_total_norm(gradients)
        divisor: Any = None
        if self.loss_scale:
            norm, divisor = norm / self.loss_scale.value, self.loss_scale.value
        if clip := self.config.optim.clip:
            divisor = (norm / clip).clamp(min=1) * (1 if divisor is None else divisor)
        if self.optimizer.defaults.get("fused") and norm.device.type != "mps":  # its kernel has ignored both
            # The kernel reads both on the device: it divides the gradients by the first, and the second cancels it.
            vars(self.optimizer).update(grad_scale=divisor, found_inf=(~norm.isfinite()).float())
            self.optimizer.step()
        elif norm.isfinite():  # waits for the device
            for gradient in gradients if divisor is not None else ():
                gradient /= divisor
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def _entries(self, parameter: nn.Parameter) -> NamedTensors:
        yield from self.optimizer.state.get(parameter, {}).items()


class _Runnable(nn.Module):
    """A task's metrics alone. Autocast is part of it, since DeepSpeed switches off any that surrounds its engine."""

    def __init__(self, task: nn.Module, device: torch.device, precision: str) -> None:
        super().__init__()
        self.task, self.device, self.precision = task, device, precision

    def forward(self, **inputs: Tensor) -> Metrics:
        with autocast(self.device, self.precision):
            return self.task(**inputs).metrics
