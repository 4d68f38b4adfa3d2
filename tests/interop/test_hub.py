import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

import mae
from mae.models.masking import mask_noise
from mae.recipes import using
from tests.support import needs

pytestmark = pytest.mark.slow
NAME = "facebook/vit-mae-base"


@pytest.fixture(scope="module", autouse=True)
def hub():
    try:
        snapshot_download(NAME, allow_patterns=["*.json", "model.safetensors"])
    except Exception as error:
        needs(False, f"the hub does not give {NAME}: {error}")


def test_imported_weights_give_hugging_faces_predictions_and_known_loss(shared_data):
    encoder, ours, seeds = mae.load(NAME), mae.load(NAME, with_decoder=True), torch.arange(2)
    images = torch.stack([encoder.preprocess(path) for path in sorted((shared_data / "photos").iterdir())[:2]])
    with torch.no_grad():
        theirs = transformers.ViTMAEForPreTraining.from_pretrained(NAME)(
            ours.bands(images), noise=mask_noise(seeds, 196).double()
        )
        predictions = ours.predict_all(ours.patches(images).inputs, ours.mask(seeds))
        assert encoder.tokens(torch.zeros(1, 3, 480, 640)).shape == (1, 1 + 30 * 40, 768)
    torch.testing.assert_close(predictions, theirs.logits, rtol=0, atol=1e-4)
    assert using.evaluate(NAME, str(shared_data / "photos"), ["train.micro_batch_size=8"])["val/loss"] == pytest.approx(
        0.26, abs=0.02
    )
