"""The peer: Hugging Face's ViTMAE, fed by webdataset, Pillow and torchvision.

`python -m benchmarks.peer CONFIG [key=value ...]` trains it, and leaves a Hugging Face folder in `run.dir`.
"""

import io
import itertools
import json
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from glob import glob
from pathlib import Path
from typing import Any

import torch
import webdataset
from PIL import Image
from torch import Tensor
from torchvision import transforms

from mae.batch import BatchSplit
from mae.config.loader import load_config
from mae.config.schema import Config
from mae.engine.optim import learning_rate
from mae.engine.precision import autocast
from mae.interop.weights import IMAGENET_MEAN, IMAGENET_STD
from mae.models.position import position_table
from mae.task import decay_groups


class Peer:
    def __init__(self, config: Config, device: torch.device, *, compiled: bool) -> None:
        self.model, self.device, self.precision = peer_model(config).to(device).train(), device, config.train.precision
        groups = decay_groups(self.model, config.optim.weight_decay)
        self.optimizer = torch.optim.AdamW(groups, 1e-4, config.optim.betas, fused=True)
        self._forward = torch.compile(self.model) if compiled else self.model
        self.accumulation = _split(config).accumulation

    def step(self, batches: Iterator[Tensor]) -> Tensor:
        """Returns the last micro-batch's loss."""
        for images in itertools.islice(batches, self.accumulation):
            with autocast(self.device, self.precision):
                loss = self._forward(images.to(self.device, non_blocking=True)).loss
            (loss / self.accumulation).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


def peer_batches(config: Config, workers: int, *, shuffle: int = 1, pin_memory: bool = False) -> Iterator[Tensor]:
    transform = transforms.Compose(
        [
            transforms.RandomResizedCrop(
                config.data.image_size, config.data.crop_scale, interpolation=transforms.InterpolationMode.BICUBIC
            ),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD),
        ]
    )
    shards = sorted(glob(str(config.data.train)))  # noqa: PTH207
    stream = webdataset.WebDataset(shards, shardshuffle=len(shards), seed=config.train.seed)
    samples = stream.shuffle(shuffle, seed=config.train.seed).map(partial(_decoded, transform)).repeat()
    return iter(
        torch.utils.data.DataLoader(samples, _split(config).micro_size, num_workers=workers, pin_memory=pin_memory)
    )


def pretrain(config: Config) -> None:
    torch.manual_seed(config.train.seed)
    device, steps = torch.device("cuda" if torch.cuda.is_available() else "cpu"), config.train.steps or 0
    peer, folder = Peer(config, device, compiled=config.train.compile), Path(str(config.run.dir))
    batches = peer_batches(config, config.data.workers or 0, shuffle=5000, pin_memory=device.type == "cuda")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "metrics.jsonl").open("w", buffering=1) as metrics:
        for first in range(0, steps, config.run.log_every):
            start, losses = time.perf_counter(), []
            for step in range(first, min(first + config.run.log_every, steps)):
                for group in peer.optimizer.param_groups:
                    group["lr"] = learning_rate(step, config)
                losses.append(peer.step(batches))
            row = {"step": first + len(losses), "train/loss": torch.stack(losses).mean().item()}
            row["perf/images_per_s"] = len(losses) * config.train.batch_size / (time.perf_counter() - start)
            print(json.dumps(row), file=metrics)
    peer.model.save_pretrained(folder)
    statistics = {"image_mean": IMAGENET_MEAN, "image_std": IMAGENET_STD}
    (folder / "preprocessor_config.json").write_text(json.dumps(statistics))


def peer_model(config: Config) -> Any:
    from transformers import ViTMAEConfig, ViTMAEForPreTraining

    encoder, decoder = config.model, config.objective.decoder
    model = ViTMAEForPreTraining(
        ViTMAEConfig(
            image_size=config.data.image_size[0],
            patch_size=encoder.patch_size,
            hidden_size=encoder.width,
            num_hidden_layers=encoder.depth,
            num_attention_heads=encoder.heads,
            intermediate_size=4 * encoder.width,
            decoder_hidden_size=decoder.width,
            decoder_num_hidden_layers=decoder.depth,
            decoder_num_attention_heads=decoder.heads,
            decoder_intermediate_size=4 * decoder.width,
            mask_ratio=config.objective.mask_ratio,
            norm_pix_loss=config.objective.norm_pix,
            layer_norm_eps=1e-6,
        )
    )
    # Built from a config, it has position tables of zeros and cannot learn.
    for table in (model.vit.embeddings.position_embeddings, model.decoder.decoder_pos_embed):
        table.data[0, 1:] = position_table(config, table.shape[-1])
    return model


def _split(config: Config) -> BatchSplit:
    return BatchSplit(config.train.batch_size, config.train.micro_batch_size)


def _decoded(transform: Callable[[Image.Image], Tensor], sample: dict[str, Any]) -> Tensor:
    data = sample.get("jpg") or sample.get("jpeg") or sample["png"]
    return transform(Image.open(io.BytesIO(data)).convert("RGB"))


if __name__ == "__main__":
    pretrain(load_config(sys.argv[1], sys.argv[2:]))
