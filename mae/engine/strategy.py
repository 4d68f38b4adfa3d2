"""How gradients become an update: precision, compilation, synchronisation, clipping and skipping."""

import os
import shutil
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from mae.batch import Batch
from mae.config.schema import Config
from mae.engine.optim import build_optimizer
from mae.engine.runtime import Runtime
from mae.errors import require

Metrics = dict[str, Tensor]
NamedTensors = Iterator[tuple[str, Tensor]]
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class Strategy(ABC):
    """Runs a task: a module that maps a batch's inputs to per-sample metrics, each [batch], `loss` among them."""

    def __init__(self, task: nn.Module, config: Config, runtime: Runtime) -> None:
        self.task, self.config, self.runtime = task.to(runtime.device), config, runtime
        self.optimizer = build_optimizer(task, config.optim)
        # Ranks' gradients are averaged, so this makes every sample count for one part in the global batch.
        self._loss_share = runtime.ranks.size / config.train.batch_size

    def autocast(self) -> AbstractContextManager[Any]:
        return _autocast(self.runtime.device, self.config.train.precision)

    def accumulate(self, batch: Batch, *, is_last: bool) -> Metrics:
        """Add a micro-batch's gradients, and return its metrics summed over samples."""
        with self._synchronising(is_last):
            sums = {name: values @ batch.weights for name, values in self._forward(batch).items()}
            self._backward(sums["loss"] * self._loss_share)
        return {name: total.detach() for name, total in sums.items()}

    def update(self, rate: float) -> Tensor:
        """Apply the gradients and return their norm. If that is not finite, no rank changes anything."""
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        return self._step()

    def _runnable(self, *, compiled: bool) -> nn.Module:
        """The task as training calls it."""
        if compiled and self.runtime.device.type == "cpu":
            require(
                shutil.which(os.environ.get("CXX", "c++")),
                "Compiling for a CPU needs a C++ compiler. Install one, or set train.compile=false.",
            )
        task: Any = torch.compile(self.task, fullgraph=True, dynamic=False) if compiled else self.task
        return _InPrecision(task, self.runtime.device, self.config.train.precision)

    @abstractmethod
    def warm_up(self, batch: Batch) -> None:
        """Do what makes a process's first step unlike its later ones, with no effect on the run."""

    @abstractmethod
    def weights(self) -> NamedTensors:
        """Whole fp32 tensors by name. All ranks must go through this together, as through `optimizer_state`."""

    @abstractmethod
    def optimizer_state(self) -> NamedTensors:
        """Whole tensors named `parameter/entry`, and the loss scale if there is one."""

    @abstractmethod
    def restore(self, weights: Mapping[str, Tensor], optimizer_state: Mapping[str, Tensor]) -> None: ...

    @abstractmethod
    def _synchronising(self, is_last: bool) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def _forward(self, batch: Batch) -> Metrics: ...

    @abstractmethod
    def _backward(self, loss: Tensor) -> None: ...

    @abstractmethod
    def _step(self) -> Tensor: ...


class Replicated(Strategy):
    """Every rank holds the whole model: one process, or DDP. Nothing here waits for the device."""

    def __init__(self, task: nn.Module, config: Config, runtime: Runtime) -> None:
        super().__init__(task, config, runtime)
        self._parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        self._scaler = torch.GradScaler(runtime.device.type, enabled=config.train.precision == "fp16")
        compiled = config.train.compile and runtime.device.type != "mps"
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # Accelerate offers no other way
            self._model = runtime.accelerator.prepare_model(self._runnable(compiled=compiled))

    def warm_up(self, batch: Batch) -> None:
        # Compiles. And DDP regroups its buckets after one pass, which changes the order of its sums: without this, the
        # first step after a resume would round differently from the same step of an unbroken run.
        if self.config.train.compile or self.runtime.ranks.size > 1:
            self._forward(batch)["loss"].mean().backward()
            self.optimizer.zero_grad()

    def weights(self) -> NamedTensors:
        yield from self.task.state_dict().items()

    def optimizer_state(self) -> NamedTensors:
        for name, parameter in self.task.named_parameters():
            for entry, value in self.optimizer.state.get(parameter, {}).items():
                yield f"{name}/{entry}", value
        if scaler := self._scaler.state_dict():
            yield "loss_scale", torch.tensor([scaler["scale"], scaler["_growth_tracker"]])

    def restore(self, weights: Mapping[str, Tensor], optimizer_state: Mapping[str, Tensor]) -> None:
        self.task.load_state_dict(weights)
        parameters = dict(self.task.named_parameters())
        for key, value in optimizer_state.items():
            if key == "loss_scale":
                scale, steady_steps = value.tolist()
                self._scaler.load_state_dict(
                    self._scaler.state_dict() | {"scale": scale, "_growth_tracker": int(steady_steps)}
                )
            else:
                name, entry = key.split("/")
                self.optimizer.state[parameters[name]][entry] = value.to(self.runtime.device, copy=True)

    def _synchronising(self, is_last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if is_last else self.runtime.accelerator.no_sync(self._model)

    def _forward(self, batch: Batch) -> Metrics:
        return self._model(**batch.inputs)

    def _backward(self, loss: Tensor) -> None:
        self.runtime.accelerator.backward(self._scaler.scale(loss))

    def _step(self) -> Tensor:
        self._scaler.unscale_(self.optimizer)
        norm = nn.utils.get_total_norm([parameter.grad for parameter in self._parameters if parameter.grad is not None])
        # The fused kernel reads these two on the device: it divides the gradients by one, and the other cancels it.
        clip = self.config.optim.clip
        self.optimizer.grad_scale = (norm / clip).clamp(min=1) if clip else None  # type: ignore[attr-defined]
        self.optimizer.found_inf = (~norm.isfinite()).float()  # type: ignore[attr-defined]
        self.optimizer.step()
        self._scaler.update()
        self.optimizer.zero_grad()
        return norm


class _InPrecision(nn.Module):
    """Autocast as part of the module, since DeepSpeed switches off any that surrounds its engine."""

    def __init__(self, task: nn.Module, device: torch.device, precision: str) -> None:
        super().__init__()
        self.task, self.device, self.precision = task, device, precision

    def forward(self, **inputs: Tensor) -> Metrics:
        with _autocast(self.device, self.precision):
            return self.task(**inputs)


def _autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    return nullcontext() if precision == "fp32" else torch.autocast(device.type, DTYPES[precision])
