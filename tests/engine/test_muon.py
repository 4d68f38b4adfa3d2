import copy

import pytest
import torch
from torch import nn

from mae.config.schema import OptimConfig
from mae.engine.muon import Muon
from tests.support import DDP, POISONED, Run, assert_identical, assert_same_curve, poisoned_folder

MUON = ["optim.name=muon", "optim.clip=0.5"]


def test_steps_equal_torchs_muon_and_adamw():
    torch.manual_seed(0)
    ours = nn.Sequential(*(nn.Linear(*shape) for shape in [(24, 48), (48, 24), (24, 48), (48, 48)]), nn.LayerNorm(48))
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours)
    groups = [{"params": list(ours.parameters()), "lr": 0.01, "weight_decay": 2.0}]
    muon = Muon(groups, {layer.weight for layer in ours[:-1]}, OptimConfig(), torch.float32)
    muon.grad_scale = torch.tensor(8.0)
    matrices, rest = ([each for each in theirs.parameters() if each.ndim == ndim] for ndim in (2, 1))
    references = [
        torch.optim.Muon(matrices, 0.01, weight_decay=2.0, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, 0.01, (0.9, 0.95), weight_decay=2.0),
    ]
    for _ in range(10):
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            other.grad = torch.randn_like(other)
            mine.grad = 8 * other.grad
        for optimizer in (muon, *references):
            optimizer.step()
    for mine, other, first in zip(ours.parameters(), theirs.parameters(), start.parameters(), strict=True):
        assert (mine - other).norm() < (0.02 if mine.ndim == 2 else 1e-5) * (other - first).norm()  # torch's is bf16


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_muon_learns_and_resumes_bitwise(shards, tmp_path, precision):
    settings = [*MUON, f"train.precision={precision}"]
    whole = Run(tmp_path / "whole", shards, *settings).here()
    assert whole.values("val/loss")[-1] < whole.values("val/loss")[0]
    assert "encoder.blocks.0.attn.qkv.weight/momentum" in whole.tensors()
    assert_identical(Run(tmp_path / "stopped", shards, *settings).one_step().one_step().here(), whole)


@pytest.mark.slow
def test_muon_on_two_ranks_gives_one_processs_curve(tmp_path):
    images = poisoned_folder(tmp_path / "images")
    run = Run(tmp_path / "two", images, *POISONED, *MUON).launch(launcher=DDP)
    assert_same_curve(run, Run(tmp_path / "one", images, *POISONED, *MUON).here(), 1e-3)
