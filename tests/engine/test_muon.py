import copy

import pytest
import skimage.data
import torch
from torch import nn

from mae.config.schema import OptimConfig
from mae.engine.muon import Muon
from mae.engine.zero import Zero
from mae.errors import UserError
from mae.models.patches import patchify
from mae.models.whitening import PatchWhitening
from tests.support import DDP, POISONED, Run, assert_identical, assert_same_curve, poisoned_folder, tiny_config

MUON = ["optim.name=muon", "optim.whitening=0.6", "optim.clip=0.5", "objective.summary=0.3"]


def test_steps_equal_torchs_muon_and_adamw():
    torch.manual_seed(0)
    ours = nn.Sequential(*(nn.Linear(*shape) for shape in [(24, 48), (48, 24), (24, 48), (48, 48)]), nn.LayerNorm(48))
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours)
    groups = [{"params": list(ours.parameters()), "lr": 0.01, "weight_decay": 2.0}]
    muon = Muon(groups, {layer.weight for layer in ours[:-1]}, {}, OptimConfig(), torch.float32)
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


def test_whitened_matrix_learns_as_if_its_inputs_were_whitened():
    torch.manual_seed(0)
    whiten, plain, behind = PatchWhitening(4, 3, 0.6, "cpu"), nn.Linear(48, 16, False), nn.Linear(48, 16, False)
    plain.weight.data = whiten(behind.weight.data)
    optimizers = [
        Muon([{"params": [layer.weight], "lr": 0.01}], {layer.weight}, whiteners, OptimConfig(), torch.float32)
        for layer, whiteners in ((plain, {plain.weight: whiten}), (behind, {}))
    ]
    for inputs in torch.randn(10, 32, 48):
        (plain(inputs).sin().sum() + behind(whiten(inputs)).sin().sum()).backward()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(plain.weight, whiten(behind.weight), rtol=0, atol=1e-3)


def test_whitening_spreads_a_photographs_variance():
    patches = patchify(torch.from_numpy(skimage.data.astronaut()).permute(2, 0, 1)[None].float(), 8)[0]

    def share_of_the_largest(strength):
        variances = torch.linalg.eigvalsh(PatchWhitening(8, 3, strength, "cpu")(patches).T.cov())
        return variances[-1] / variances.sum()

    assert share_of_the_largest(0) > 0.7 and share_of_the_largest(0.6) < 0.3 and share_of_the_largest(1) < 0.1


def test_zero_refuses_muon():
    with pytest.raises(UserError, match="not Muon"):
        Zero(nn.Linear(2, 2), tiny_config(*MUON), runtime=None)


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
