"""Keep what `torch.compile` made, so that a restart on another node need not make it again.

Torch's own cache is a node's temporary folder, and its many small files are unsafe to share over NFS.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch._dynamo.utils import counters

from mae.config.schema import Config
from mae.files import digest, home_cache, read_sealed, write_sealed


@contextmanager
def reusing_compiled(config: Config, device: torch.device) -> Iterator[None]:
    """Around the first step. Torch checks each entry against the graph, so a stale one only costs the compiling."""
    # Never in the run folder: loading it runs code, and run folders are passed around.
    shapes = config.data.image_size, config.data.carried_bands, config.train.micro_batch_size, config.train.precision
    key = digest(torch.__version__, str(device), config.task, config.model, config.objective, shapes)
    path = home_cache() / "compiled" / key
    if kept := read_sealed(path):
        torch.compiler.load_cache_artifacts(kept)
    misses = counters["inductor"]["fxgraph_cache_miss"]
    yield
    is_new = counters["inductor"]["fxgraph_cache_miss"] > misses or not kept
    if is_new and (saved := torch.compiler.save_cache_artifacts()):
        with suppress(OSError):  # a full home folder is no reason to stop training
            write_sealed(path, saved[0])
