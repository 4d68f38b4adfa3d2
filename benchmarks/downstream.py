"""Embedding and fine-tuning beside the plain timm loops that a user would write."""

from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from timm.loss import SoftTargetCrossEntropy
from timm.optim import create_optimizer_v2
from torchvision.datasets import ImageFolder

from benchmarks.harness import (
    DEVICE,
    ON_GPU,
    Bench,
    Speed,
    contest,
    copies_of_photos,
    isolated,
    prepared,
    seconds_of,
    speed_of,
    table,
)
from mae.batch import Batch
from mae.config.keys import with_settings
from mae.config.schema import Config
from mae.data.workers import cores_per_rank
from mae.engine.performance import peak_memory_gb
from mae.engine.precision import autocast
from mae.engine.runtime import start_runtime
from mae.engine.strategy import Replicated
from mae.interop.export import export
from mae.interop.weights import Weights
from mae.models.backbone import Backbone
from mae.models.classifiers import Classifier
from mae.recipes import using

_SIZES = [] if ON_GPU else ["model.width=192", "model.heads=3"]  # ViT-B on a GPU, ViT-Ti on a CPU
_BATCH, _CLASSES = 128 if ON_GPU else 16, 1000


def downstream(bench: Bench) -> None:
    _, config = prepared(bench.config("finetune", f"data.train={bench.jpegs()}", f"train.batch_size={_BATCH}", *_SIZES))
    config = with_settings(config, {"data.classes": tuple(map(str, range(_CLASSES)))})
    weights, copies = _exported(config, bench.scratch / "vit"), 40 if ON_GPU else 2
    images = copies_of_photos(bench, copies)
    pairs = {
        "Embedding a folder, from loading to saving": contest(
            (_our_embed, weights, images), (_timm_embed, weights, images)
        ),
        "A fine-tuning step": contest((_our_step, config), (_timm_step, weights, config)),
    }
    rows = [(name, ours[0], theirs[0], ours[0] / theirs[0]) for name, (ours, theirs) in pairs.items()]
    table(f"A ViT of width {config.model.width} at 224", ["", "mae, images/s", "timm, images/s", "Ratio"], rows)

    # Wide features from a cheap encoder, so that holding them would show.
    cheap = {"model.width": 1024, "model.heads": 8, "model.depth": 1, "data.image_size": (16, 16)}
    weights = _exported(with_settings(config, cheap), bench.scratch / "wide")
    peaks = [
        (f"{125 * count:,}", isolated(_our_embed, weights, copies_of_photos(bench, count)).memory_gb)
        for count in (16, 160)
    ]
    table("Peak memory of mae embed", ["Images", "GB"], peaks)


def _exported(config: Config, folder: Path) -> Path:
    export(Weights(config, Backbone(config).state_dict(), ""), "timm", folder)
    return folder


def _embedding_speed(work: Any, images: Path) -> Speed:
    return Speed(len(list(images.glob("*/*"))) / seconds_of(work), peak_memory_gb(torch.device("cpu")))


def _our_embed(weights: Path, images: Path) -> Speed:
    return _embedding_speed(lambda: using.embed(str(weights), str(images), images.with_suffix(".npz")), images)


def _timm_embed(weights: Path, images: Path) -> Speed:
    @torch.inference_mode()
    def embed() -> None:
        model = timm.create_model(f"local-dir:{weights}", pretrained=True).to(DEVICE).eval()
        folder = ImageFolder(images, timm.data.create_transform(**timm.data.resolve_model_data_config(model)))
        loader = torch.utils.data.DataLoader(folder, 64, num_workers=cores_per_rank(), pin_memory=ON_GPU)
        features = torch.cat([model(batch.to(DEVICE)).cpu() for batch, _ in loader])
        np.savez(images.with_suffix(".npz"), keys=[path for path, _ in folder.samples], features=features.numpy())

    return _embedding_speed(embed, images)


def _our_step(config: Config) -> Speed:
    images = torch.randint(256, (_BATCH, 224, 224, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
    batch = Batch({"images": images, "labels": torch.rand(_BATCH, _CLASSES).softmax(1)}, torch.ones(_BATCH)).to(DEVICE)
    with start_runtime() as runtime:
        strategy = Replicated(Classifier(config), config, runtime)
        return speed_of(
            lambda: (strategy.accumulate(batch, is_last=True), strategy.update(1e-4)), 20 if ON_GPU else 1, config
        )


def _timm_step(weights: Path, config: Config) -> Speed:
    model = timm.create_model(f"local-dir:{weights}", num_classes=_CLASSES, drop_path_rate=0.1).to(DEVICE)
    optimizer = create_optimizer_v2(model, "adamw", lr=1e-4, weight_decay=0.05, layer_decay=0.65, fused=True)
    images, labels = (
        torch.randn(_BATCH, 3, 224, 224, device=DEVICE),
        torch.rand(_BATCH, _CLASSES, device=DEVICE).softmax(1),
    )

    def step() -> None:
        with autocast(DEVICE, config.train.precision):
            loss = SoftTargetCrossEntropy()(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return speed_of(step, 20 if ON_GPU else 1, config)
