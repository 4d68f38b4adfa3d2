"""An estimate of the rate on many GPUs, from the costs measured on one."""

from typing import NamedTuple

from benchmarks.harness import table

_GPUS = (8, 16, 32, 64, 128, 256)
_NODE_GPUS = 8
# Assumed all-reduce bus bandwidths, in bytes a second: NVLink within a node, and InfiniBand between nodes.
_WITHIN_NODE, _BETWEEN_NODES = 350e9, 100e9


class StepCost(NamedTuple):
    batch_size: int
    image_seconds: float
    launch_seconds: float  # the host's time to queue one micro-batch, which no smaller batch shortens
    update_seconds: float
    gradient_bytes: int

    def rate(self, gpus: int) -> float:
        """At the same global batch, with input that keeps up, and no overlap of communication with work."""
        work = max(self.batch_size / gpus * self.image_seconds, self.launch_seconds)
        bandwidth = _WITHIN_NODE if gpus <= _NODE_GPUS else _BETWEEN_NODES
        reduction = 2 * (gpus - 1) / gpus * self.gradient_bytes / bandwidth
        return self.batch_size / (work + reduction + self.update_seconds)


def estimate_scaling(costs: dict[str, StepCost]) -> None:
    rows = [
        (name, 1e3 * cost.launch_seconds, 1e3 * cost.update_seconds, cost.gradient_bytes / 1e6, *map(cost.rate, _GPUS))
        for name, cost in costs.items()
    ]
    header = ["", "Launching, ms", "Update, ms", "Gradients, MB", *(f"{gpus} GPUs" for gpus in _GPUS)]
    table("An estimate of images a second", header, rows)
