import math

import pytest
import torch

from mae.models.summary import SummaryHead, summarise
from tests.support import Run


def levels_and_edges(values, bands):
    """[batch, bands, 4, 4] and [batch, directions, 4, 4]."""
    return values.view(len(values), -1, 4, 4).split([bands, 8], dim=1)


def test_levels_are_each_bands_mean_in_each_cell():
    cells = torch.randn(2, 5, 4, 4, generator=torch.Generator().manual_seed(0)).cumsum(2).cumsum(3) / 10
    levels, _ = levels_and_edges(summarise(cells.repeat_interleave(24, 2).repeat_interleave(40, 3), None)[0], 5)
    torch.testing.assert_close(levels, cells, rtol=0, atol=0.06)  # neighbours bleed in a little


@pytest.mark.parametrize("turn", range(8))
def test_a_slope_lights_its_own_direction_whatever_its_contrast(turn):
    down, across = torch.meshgrid(*[torch.arange(66.0)] * 2, indexing="ij")
    angle = (turn + 1) * math.pi / 4
    slope = (down * math.sin(angle) + across * math.cos(angle))[None, None]
    faint, strong = (levels_and_edges(summarise(slope * gain, None)[0], 1)[1] for gain in (0.1, 3))
    assert (strong.argmax(dim=1) == turn).all()
    torch.testing.assert_close(faint, strong, rtol=0, atol=0.01)


def test_cells_with_nodata_count_for_nothing():
    torch.manual_seed(0)
    valid = torch.ones(3, 13, 64, 64, dtype=torch.bool)
    valid[0, :, :, :10] = valid[1, 4] = valid[2] = False
    images = torch.randn(valid.shape) * valid
    levels, edges = levels_and_edges(summarise(images, valid)[1], 13)
    assert levels[0].all(dim=(0, 1)).tolist() == edges[0].any(dim=(0, 1)).tolist() == [False, True, True, True]
    assert edges[1].all() and not levels[1, 4].any()
    losses = SummaryHead(8, 13).losses(torch.ones(3, 8), images, valid)
    assert ((losses[:2] > 0.3) & (losses[:2] < 0.5)).all() and losses[2] == 0  # 8 edges of unit variance in 21 values


def test_a_dropped_scan_line_is_no_edge():
    images, valid = 3 + torch.linspace(0, 2, 96).square().expand(1, 2, 96, 96), torch.ones(1, 2, 96, 96).bool()
    valid[:, :, 40] = False
    (values, counts), (whole, _) = summarise(images * valid, valid), summarise(images, None)
    assert counts.all()
    torch.testing.assert_close(values, whole, rtol=0, atol=0.01)


def test_summary_is_learned_beside_the_loss_and_not_within_it(shards, unbroken, tmp_path):
    run = Run(tmp_path, shards, "objective.summary=2").here()
    extra = run.values("train/extra_loss")
    assert sum(extra[-4:]) < 0.97 * sum(extra[:4]) and not run.values("val/extra_loss")
    assert run.values("train/loss")[0] == unbroken.values("train/loss")[0]
    further = Run(tmp_path / "on", shards, "objective.summary=2", f"model.init={run.folder}", "optim.base_lr=1e-12")
    torch.testing.assert_close(further.one_step().tensors()["summary.weight"], run.tensors()["summary.weight"])
