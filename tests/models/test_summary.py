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
    images, valid, head = torch.randn(2, 3, 64, 64), torch.ones(2, 3, 64, 64, dtype=torch.bool), SummaryHead(8, 3)
    valid[0, :, :, :10] = valid[1] = False
    levels, edges = levels_and_edges(summarise(images, valid)[1], 3)
    assert levels[0].all(dim=(0, 1)).tolist() == edges[0].all(dim=(0, 1)).tolist() == [False, True, True, True]
    losses = [head.losses(torch.ones(2, 8), images.where(valid, fill), valid) for fill in (0, 50)]
    assert torch.equal(*losses) and losses[0][0] > 0 and losses[0][1] == 0


def test_summary_is_learned_beside_the_loss_and_not_within_it(shards, unbroken, tmp_path):
    run = Run(tmp_path, shards, "objective.summary=2").here()
    extra = run.values("train/extra_loss")
    assert sum(extra[-4:]) < 0.97 * sum(extra[:4]) and not run.values("val/extra_loss")
    assert run.values("train/loss")[0] == unbroken.values("train/loss")[0]
