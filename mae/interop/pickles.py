"""PyTorch's own files, read without running any of their code."""

import argparse
from pathlib import Path, PosixPath
from typing import Any

import torch

from mae.errors import UserError


def load_tensors(path: Path) -> Any:
    allowed: list[Any] = [argparse.Namespace, PosixPath]  # the paper's code saves its arguments
    with path.open("rb") as file, torch.serialization.safe_globals(allowed):
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception:  # unpickling raises all kinds on damaged input
            raise UserError(f"{path} is not a file of plain tensors: it is damaged, or would run code.") from None
