"""Muon (Jordan et al., 2024) for the matrices, at AdamW's scale (arXiv 2502.16982), and AdamW for the rest.

`torch.optim.Muon` takes one matrix at a time, always in bf16, and cannot skip a step without waiting for the device.
"""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from timm.optim.muon import zeropower_via_newtonschulz
from torch import Tensor, nn

from mae.config.schema import OptimConfig
from mae.task import Whiteners

_COEFFICIENTS = [(3.4445, -4.7750, 2.0315)]
_ADAMW_RMS = 0.2  # of a typical update, in units of the rate


class Muon(torch.optim.AdamW):
    """Like fused AdamW, it divides the gradients by `grad_scale` and changes nothing if `found_inf`."""

    grad_scale: Tensor | None = None
    found_inf = torch.zeros(())

    def __init__(
        self,
        groups: list[dict[str, Any]],
        matrices: Collection[Tensor],
        whiteners: Whiteners,
        config: OptimConfig,
        dtype: torch.dtype,
    ) -> None:
        """A matrix with a whitener learns as if its inputs went through that. `dtype` is for Newton-Schulz."""
        super().__init__(groups, betas=config.betas, fused=True)
        self.whiteners, self.iterations, self.dtype = whiteners, config.muon_iterations, dtype
        self._alike: dict[tuple[int, torch.Size], list[nn.Parameter]] = defaultdict(list)
        for number, group in enumerate(self.param_groups):
            for parameter in group["params"]:
                if parameter in matrices:
                    self._alike[number, parameter.shape].append(parameter)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for (number, _), matrices in self._alike.items():
            self._update(matrices, self.param_groups[number])
        super().step()

    def _update(self, matrices: list[Any], group: dict[str, Any]) -> None:
        """Matrices of one shape, as one batch."""
        gradient = torch.stack([self._whitened(matrix, matrix.grad) for matrix in matrices])
        if self.grad_scale is not None:
            gradient /= self.grad_scale
        for matrix in matrices:
            matrix.grad = None  # so that AdamW passes it by
            if not self.state[matrix]:
                self.state[matrix]["momentum"] = torch.zeros_like(matrix)
        momenta = [self.state[matrix]["momentum"] for matrix in matrices]
        momentum, beta = torch.stack(momenta), group["betas"][0]

        # In a skipped step the momentum moves towards itself, and the rate is zero.
        gradient, rate = gradient.where(self.found_inf == 0, momentum), group["lr"] * (1 - self.found_inf)
        nesterov = gradient.lerp_(momentum.lerp_(gradient, 1 - beta), beta)
        direction = zeropower_via_newtonschulz(nesterov, self.iterations, _COEFFICIENTS, dtype=self.dtype)
        update = gradient.copy_(direction).mul_(rate * _ADAMW_RMS * max(direction.shape[1:]) ** 0.5)

        torch._foreach_copy_(momenta, momentum.unbind())
        torch._foreach_mul_(matrices, 1 - rate * group["weight_decay"])
        torch._foreach_sub_(matrices, list(map(self._whitened, matrices, update)))

    def _whitened(self, matrix: Tensor, rows: Tensor) -> Tensor:
        return self.whiteners[matrix](rows) if matrix in self.whiteners else rows
