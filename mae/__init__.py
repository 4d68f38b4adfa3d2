"""Pretrain vision transformers as masked autoencoders."""

from os import PathLike
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn


def load(weights: str | PathLike[str], *overrides: str, with_decoder: bool = False) -> "nn.Module":
    """An encoder with its preprocessing, in evaluation mode; or `with_decoder`, the whole masked autoencoder.

    `weights` is a run folder, a checkpoint, an export, a Hugging Face folder or hub name, or a `.pth` of the paper's
    code. `overrides` are settings, such as "model.pool=mean".
    """
    from mae.interop.loading import load_model  # here, so that importing mae stays quick
    from mae.interop.pretrained import Pretrained, PretrainedAutoencoder

    return load_model(str(weights), overrides, PretrainedAutoencoder if with_decoder else Pretrained)[0]
