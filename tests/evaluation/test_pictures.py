import numpy as np
import pytest
import torch

from mae.evaluation import pictures
from mae.models.objectives import MaskedAutoencoder
from tests.support import loader, prepared


def model_and_batch(shards, norm_pix):
    settings = [f"objective.norm_pix={norm_pix}", "data.image_size=[16,32]", "objective.mask_ratio=0.75"]
    config = prepared(shards, *settings)[1]
    return MaskedAutoencoder(config), loader(shards, *settings).build(0).inputs, config.data


@pytest.mark.parametrize("norm_pix", [False, True])
def test_perfect_prediction_draws_the_original(shards, norm_pix):
    model, inputs, data = model_and_batch(shards, norm_pix)
    perfect, _ = model.target(model.patches(inputs["images"]), torch.arange(32).expand(8, -1))
    panels = pictures.panels(model, inputs["images"], None, perfect, model.mask(inputs["seeds"]))
    torch.testing.assert_close(panels.reconstruction, inputs["images"].float(), rtol=0, atol=1e-3)
    sheet = np.array(pictures.draw(panels, "", data))[24:]
    original, visible, reconstruction, filled = np.split(sheet[:, 6:], 4, axis=1)
    assert (reconstruction == original).all() and (filled == original).all() and (visible != original).any()


def test_panels_show_what_the_model_saw_and_what_it_predicted(shards):
    model, inputs, _ = model_and_batch(shards, False)
    panels = pictures.reconstruct(model, **inputs)
    is_hidden = panels.visible.isnan()
    assert is_hidden.float().mean() == 0.75
    assert torch.equal(panels.filled[~is_hidden], panels.original[~is_hidden])
    assert torch.equal(panels.filled[is_hidden], panels.reconstruction[is_hidden])


@pytest.mark.parametrize("norm_pix", [False, True])
def test_caption_owns_up_to_borrowed_statistics(shards, norm_pix):
    assert ("borrows its mean" in pictures.caption(model_and_batch(shards, norm_pix)[0], "Images")) == norm_pix
