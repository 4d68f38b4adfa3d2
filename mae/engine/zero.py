"""DeepSpeed's ZeRO, with the numerics and the checkpoints of every other strategy."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mae.batch import Batch
from mae.config.schema import Config
from mae.engine.runtime import Runtime
from mae.engine.strategy import NamedTensors, Strategy
from mae.errors import require
from mae.task import Metrics, Task

_MOMENTS = ("exp_avg", "exp_avg_sq")


class Zero(Strategy):
    """Ranks share out the optimizer's state (stage 1), gradients too (2), and weights too (3).

    DeepSpeed sees an fp32 model that autocasts inside. Its own half precision would round the weights and the
    normalisation's statistics, and a run could not then move between strategies.
    """

    def __init__(self, task: Task, config: Config, runtime: Runtime) -> None:
        require(
            config.optim.name == "adamw" and all(parameter.requires_grad for parameter in task.parameters()),
            "ZeRO cuts up matrices, so it runs AdamW on a whole model, not Muon, LARS or a probe. Use launch/ddp.yaml.",
        )
        from deepspeed import utils

        super().__init__(task, config, runtime)
        self._fragments: Any = utils
        split, settings = runtime.split(config.train), runtime.accelerator.deepspeed_plugin.deepspeed_config
        stage = settings["zero_optimization"]["stage"]
        require(stage in (1, 2, 3), f"ZeRO stage {stage} shares nothing out. Use --multi_gpu, or --zero_stage 1 to 3.")
        self.name, self._accumulation = f"ZeRO-{stage}", split.accumulation
        self.is_compiled = config.train.compile and stage < 3  # stage 3 gathers weights in hooks, which break graphs
        settings.update(
            train_batch_size="auto",
            train_micro_batch_size_per_gpu=split.micro_size,
            gradient_accumulation_steps=split.accumulation,
            gradient_clipping=config.optim.clip or 0.0,  # left alone, it clips at 1
            zero_force_ds_cpu_optimizer=False,
            fp16={"enabled": False},
            bf16={"enabled": False},
        )
        # The default buckets take 2 GB each, more than most of these models.
        for bucket in ("reduce_bucket_size", "allgather_bucket_size"):
            settings["zero_optimization"].setdefault(bucket, 25_000_000)
        runtime.accelerator.gradient_accumulation_steps = split.accumulation
        self._engine, _ = runtime.accelerator.prepare(self._runnable(), self.optimizer)
        if stage < 3:
            # DeepSpeed maps the moments to parameters after the first group's first step, so all must exist by then.
            for (partition,) in (group["params"] for group in self.optimizer.param_groups):
                moments = {moment: torch.zeros_like(partition) for moment in _MOMENTS}
                self.optimizer.state[partition] = {"step": partition.new_zeros(()), **moments}

    def accumulate(self, batch: Batch, *, is_last: bool) -> Metrics:
        loss, sums = self._forward(self._engine, batch)
        self._engine.backward(loss * self._accumulation)  # which it divides by
        if not is_last:
            self._engine.step()  # only counts the micro-batch
        return sums

    def weights(self) -> NamedTensors:
        parameters = dict(self.task.named_parameters())
        for name, tensor in self.task.state_dict().items():
            yield name, self._fragments.safe_get_full_fp32_param(parameters[name]) if name in parameters else tensor

    def _start(self, batch: Batch, optimizer_state: Mapping[str, Tensor]) -> None:
        if not any("/" in key for key in optimizer_state):
            return
        # The moments can be reached by parameter only after a step. This one has no effect and cannot overflow.
        blank = Batch({name: torch.zeros_like(value) for name, value in batch.inputs.items()}, 0 * batch.weights)
        for micro_step in range(1, self._accumulation + 1):
            self.accumulate(blank, is_last=micro_step == self._accumulation)
        self.update(rate=0.0)
        for parameter, entry, value in self._saved_entries(optimizer_state):
            if entry in _MOMENTS and hasattr(parameter, "ds_id"):  # stage 3's setter of whole tensors forgets padding
                ranks = self.runtime.ranks
                shares = nn.functional.pad(value.flatten(), (0, -value.numel() % ranks.size)).chunk(ranks.size)
                self._fragments.safe_set_local_optimizer_state(parameter, shares[ranks.rank], entry)
            elif entry in _MOMENTS:
                self._fragments.safe_set_full_optimizer_state(parameter, value, entry)
            else:
                for state in self.optimizer.state.values():  # one step count for each flat partition
                    state[entry].copy_(value)

    def _step(self) -> Tensor:
        scale = self.loss_scale.value.item() if self.loss_scale else 1
        if self.loss_scale:  # DeepSpeed clips the scaled gradients; the fused kernel then unscales them
            self._engine.optimizer.clip_grad = (self.config.optim.clip or 0.0) * scale
            vars(self.optimizer).update(grad_scale=self.loss_scale.value)
        self._engine.step()  # skips, on all ranks, if the norm is not finite
        return torch.as_tensor(self._engine.get_global_grad_norm(), device=self.runtime.device).float() / scale

    def _entries(self, parameter: nn.Parameter) -> NamedTensors:
        steps = [state["step"] for state in self.optimizer.state.values() if state.get("step")]
        if steps:
            yield "step", steps[0]
            for moment in _MOMENTS:
                yield moment, self._fragments.safe_get_full_optimizer_state(parameter, moment)
