"""From loader workers to the device: pixels are written once, to memory that the device copies as it computes."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from mae.batch import Batch
from mae.config.schema import DataConfig
from mae.data.workers import PREFETCH, cores_per_rank, in_workers

Canvas = dict[str, Tensor]  # `images`, and `valid` if the set has nodata: each [batch, bands, height, width]
Build = Callable[[int, Canvas], Batch]  # the batch of that number, with its pixels on that canvas


def blank_canvas(count: int, config: DataConfig) -> Canvas:
    """Bands are adjacent in memory, as decoders give them and patches want them."""
    shape = (count, *config.image_size, len(config.carried_bands))
    types = {"images": getattr(torch, str(config.dtype))} | ({"valid": torch.bool} if config.masked else {})
    return {name: torch.empty(shape, dtype=dtype).permute(0, 3, 1, 2) for name, dtype in types.items()}


def deliver(
    build: Build, numbers: range, size: int, config: DataConfig, device: torch.device
) -> Generator[Batch, None, None]:
    """Batches of `size` samples, on the device and in order."""
    workers = default_workers(device) if config.workers is None else config.workers
    # A ring of canvases: one for each batch that workers may be building, and one that is being copied.
    slots = max(1, min(len(numbers), PREFETCH * workers + 1))
    memory = blank_canvas(slots * size, config)
    if workers or device.type == "cuda":  # pinning too needs pages that hold nothing else
        for tensor in memory.values():
            tensor.share_memory_()
    ring = [{name: tensor[slot * size :][:size] for name, tensor in memory.items()} for slot in range(slots)]

    stream = torch.cuda.Stream(device) if device.type == "cuda" else None
    with ExitStack() as stack:
        built = stack.enter_context(closing(in_workers(partial(_fill, build, ring), numbers, workers)))
        for number, (arrays, weights, unreadable) in zip(numbers, built, strict=True):
            if stream and number == numbers.start:  # only now: the workers had to be forked first
                stack.enter_context(_page_locked(memory.values(), stream))
            tensors = [*map(torch.from_numpy, (weights, *arrays.values())), *ring[number % slots].values()]
            first, *rest = _uploaded(tensors, stream) if stream else [item.to(device, copy=True) for item in tensors]
            yield Batch(dict(zip([*arrays, *memory], rest, strict=True)), first, unreadable)
            if stream:
                stream.synchronize()  # asking for another batch hands this canvas back to a worker


def default_workers(device: torch.device) -> int:
    return cores_per_rank() // 8 if device.type == "cpu" else min(cores_per_rank(), 16)  # a CPU's model needs the rest


def _fill(build: Build, ring: list[Canvas], number: int) -> tuple[dict[str, np.ndarray], np.ndarray, tuple[str, ...]]:
    """What is not on the canvas is small, and travels faster as arrays: each tensor would get memory of its own."""
    canvas = ring[number % len(ring)]
    inputs, weights, unreadable = build(number, canvas)
    return {name: inputs[name].numpy() for name in inputs if name not in canvas}, weights.numpy(), unreadable


def _uploaded(tensors: list[Tensor], stream: torch.cuda.Stream) -> list[Tensor]:
    """Copied on a stream of their own, beside the work that is still queued."""
    computing = torch.cuda.current_stream(stream.device)
    with torch.cuda.stream(stream):
        copies = [tensor.to(stream.device, non_blocking=True) for tensor in tensors]
    computing.wait_stream(stream)
    for copy in copies:
        copy.record_stream(computing)
    return copies


@contextmanager
def _page_locked(tensors: Iterable[Tensor], stream: torch.cuda.Stream) -> Iterator[None]:
    """Pins shared memory where it lies. `Tensor.pin_memory` would make a private copy."""
    runtime = torch.cuda.cudart()
    with ExitStack() as stack:
        for tensor in tensors:
            torch.cuda.check_error(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0))
            stack.callback(runtime.cudaHostUnregister, tensor.data_ptr())
        stack.callback(stream.synchronize)
        yield
