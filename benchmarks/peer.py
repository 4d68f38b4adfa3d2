"""The peer: Hugging Face's ViTMAE, fed by webdataset, Pillow and torchvision."""

import io
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import webdataset
from PIL import Image
from torch import Tensor
from torchvision import transforms

from mae.config.schema import Config
from mae.engine.precision import DTYPES

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def peer_model(config: Config) -> Any:
    from transformers import ViTMAEConfig, ViTMAEForPreTraining
    from transformers.models.vit_mae.modeling_vit_mae import build_2d_sinusoidal_position_embedding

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
        width = table.shape[-1]
        positions = build_2d_sinusoidal_position_embedding(*config.grid, width, cls_token=True)
        table.data.copy_(positions.roll(width // 2, dims=1))
    return model


def peer_step(config: Config, device: torch.device, *, compiled: bool) -> Callable[[Tensor], None]:
    model = peer_model(config).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, betas=(0.9, 0.95), weight_decay=0.05, fused=True)
    forward = torch.compile(model) if compiled else model
    precision = config.train.precision

    def step(images: Tensor) -> None:
        with torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32"):
            loss = forward(images.to(device, non_blocking=True)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def peer_batches(config: Config, workers: int, *, pin_memory: bool = False) -> Iterator[Tensor]:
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
    shards = [str(path) for path in sorted(Path(str(config.data.train)).glob("*.tar"))]
    samples = webdataset.WebDataset(shards, resampled=True, shardshuffle=False).map(partial(_decoded, transform))
    return iter(
        torch.utils.data.DataLoader(samples, config.train.batch_size, num_workers=workers, pin_memory=pin_memory)
    )


def _decoded(transform: Callable[[Image.Image], Tensor], sample: dict[str, Any]) -> Tensor:
    data = sample.get("jpg") or sample.get("jpeg") or sample["png"]
    return transform(Image.open(io.BytesIO(data)).convert("RGB"))
