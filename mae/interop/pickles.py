"""PyTorch's own files, read without running any of their code."""

import argparse
import pickle
from pathlib import Path, PosixPath
from typing import Any

import torch

from mae.errors import UserError


def load_tensors(path: Path) -> Any:
    try:
        with torch.serialization.safe_globals([argparse.Namespace, PosixPath]):  # the paper's code saves its arguments
            return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError):
        raise UserError(f"{path} is not a file of plain tensors. It is damaged, or would run code to load.") from None
