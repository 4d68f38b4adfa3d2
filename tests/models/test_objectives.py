import math
import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.peer import peer_model
from mae.config.keys import with_settings
from mae.config.loader import load_config
from mae.models.losses import masked_loss
from mae.models.masking import Mask, mask_noise, random_mask
from mae.models.objectives import MaskedAutoencoder
from mae.models.patches import patchify, take, unpatchify
from mae.models.position import neighbour_distances
from tests.support import OBJECTIVES, tiny_config

each_objective = pytest.mark.parametrize("objective", OBJECTIVES.values(), ids=OBJECTIVES)


def with_bands(config, bands, dtype="float32"):
    return with_settings(
        config,
        {
            "data.mean": (0.0,) * bands,
            "data.std": (1.0,) * bands,
            "data.dtype": dtype,
            "data.bands": tuple(range(1, bands + 1)),
        },
    )


def tiny_model(*overrides, bands=3):
    torch.manual_seed(0)
    config = with_bands(tiny_config(*overrides), bands)
    return MaskedAutoencoder(config), torch.randn(4, bands, *config.data.image_size), torch.arange(4)


def in_our_names(peer, pick):
    """Hugging Face's weights, or their gradients, laid out as ours."""
    embeddings, decoder = peer.vit.embeddings, peer.decoder
    projection = embeddings.patch_embeddings.projection
    tensors = {
        "encoder.cls_token": pick(embeddings.cls_token),
        "encoder.patch_embed.weight": pick(projection.weight).permute(0, 2, 3, 1).flatten(1),
        "encoder.patch_embed.bias": pick(projection.bias),
        "decoder.mask_token": pick(decoder.mask_token),
    }
    layers = {
        "encoder.norm": [peer.vit.layernorm],
        "decoder.embed": [decoder.decoder_embed],
        "decoder.norm": [decoder.decoder_norm],
        "decoder.head": [decoder.decoder_pred],
    }
    for side, blocks in (("encoder", peer.vit.layers), ("decoder", decoder.decoder_layers)):
        for depth, block in enumerate(blocks):
            attention = block.attention
            parts = {
                "norm1": [block.layernorm_before],
                "attn.qkv": [attention.q_proj, attention.k_proj, attention.v_proj],
                "attn.proj": [attention.o_proj],
                "norm2": [block.layernorm_after],
                "mlp.fc1": [block.mlp.fc1],
                "mlp.fc2": [block.mlp.fc2],
            }
            layers |= {f"{side}.blocks.{depth}.{name}": modules for name, modules in parts.items()}
    for name, modules in layers.items():
        for kind in ("weight", "bias"):
            tensors[f"{name}.{kind}"] = torch.cat([pick(getattr(module, kind)) for module in modules])
    return tensors


@pytest.mark.parametrize("norm_pix", [False, True])
def test_loss_and_every_gradient_equal_hugging_face(norm_pix):
    overrides = [f"objective.norm_pix={norm_pix}", "objective.decoder.depth=2"]
    model, images, seeds = tiny_model(*overrides)
    peer = peer_model(tiny_config(*overrides))
    for parameter in filter(lambda parameter: parameter.requires_grad, peer.parameters()):
        parameter.data += 0.1 * torch.randn_like(parameter)  # no bias stays zero, no norm stays one
    missing, unexpected = model.load_state_dict(in_our_names(peer, torch.detach), strict=False)
    assert (missing, unexpected) == (["encoder.pos_embed", "decoder.pos_embed"], [])  # each side builds its own

    ours, theirs = model(images, seeds).loss, peer(images, noise=mask_noise(seeds, 16).double()).loss
    (ours + theirs).backward()

    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    torch.testing.assert_close(gradients, in_our_names(peer, lambda parameter: parameter.grad), rtol=0, atol=1e-5)


@each_objective
def test_hidden_pixels_change_no_prediction(objective):
    model, images, seeds = tiny_model(*objective)
    patches, mask = model.patches(images).inputs, model.mask(seeds)
    altered = patches.scatter(1, mask.hidden[..., None].expand(-1, -1, patches.shape[2]), math.nan)
    assert torch.equal(model.predict_all(altered, mask), model.predict_all(patches, mask))


@each_objective
def test_predictions_in_raster_order_are_those_that_are_scored(objective):
    model, images, seeds = tiny_model(*objective)
    patches, mask = model.patches(images).inputs, model.mask(seeds)
    torch.testing.assert_close(take(model.predict_all(patches, mask), mask.hidden), model.predict(patches, mask)[1])


@each_objective
def test_every_parameter_gets_a_gradient(objective):
    model, images, seeds = tiny_model(*objective)
    model(images, seeds).loss.backward()
    assert [name for name, parameter in model.named_parameters() if not parameter.grad.any()] == []


def test_activation_checkpointing_keeps_far_less_for_the_backward_pass():
    def kept_bytes(*overrides):
        (model, images, seeds), sizes = tiny_model("model.depth=8", *overrides), []
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: sizes.append(saved.nbytes), lambda _: None):
            model(images, seeds)
        return sum(sizes)

    assert kept_bytes("train.activation_checkpointing=true") < kept_bytes() / 5


@each_objective
def test_one_batch_can_be_overfitted(objective):
    model, images, seeds = tiny_model(*objective, "objective.decoder.width=64", "model.width=64")
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(200):
        optimizer.zero_grad()
        (loss := model(images, seeds).loss).backward()
        optimizer.step()
    assert loss < 0.08


@pytest.mark.parametrize("bands", [1, 13])
def test_rectangular_images_of_any_bands_round_trip(bands):
    model, images, seeds = tiny_model("data.image_size=[32,64]", "model.patch_size=8", bands=bands)
    patches = patchify(images, 8)
    assert torch.equal(patches[0, 9], images[0, :, 8:16, 8:16].permute(1, 2, 0).flatten())
    assert torch.equal(unpatchify(patches, 8, (4, 8)), images)
    assert model.predict_all(patches, model.mask(seeds)).shape == patches.shape
    assert len(model.encoder.pos_embed.unique(dim=0)) == 32


def test_initialisation_is_the_papers():
    model, images, seeds = tiny_model("model.width=512", "objective.decoder.width=256")
    for name, parameter in model.named_parameters():
        if name.endswith("token"):
            assert parameter.std().item() == pytest.approx(0.02, rel=0.15), name
        elif parameter.ndim == 2:
            bound = math.sqrt(6 / sum(parameter.shape))
            assert parameter.abs().max() <= bound
            assert parameter.std().item() == pytest.approx(bound / math.sqrt(3), rel=0.03), name
        else:
            assert (parameter == float(name.endswith("weight"))).all(), name
    predictions = model.predict(model.patches(images).inputs, model.mask(seeds))[1][0]
    assert torch.pdist(predictions).min() > 0.01


@pytest.mark.parametrize(("preset", "size"), [("vit-b", 111_907_840), ("vit-l", 329_541_888), ("vit-h", 657_074_508)])
def test_preset_has_the_papers_size(preset, size):
    config = with_bands(load_config(preset), 3)
    with torch.device("meta"):
        model = MaskedAutoencoder(config)
    class_token_rows = config.model.width + config.objective.decoder.width  # all zeros, so we do not store them
    assert sum(tensor.numel() for tensor in model.state_dict().values()) + class_token_rows == size


@each_objective
def test_flops_match_torchs_count(objective):
    with torch.device("meta"):
        model, images, seeds = tiny_model(*objective)
    with FlopCounterMode(display=False) as counter:
        model(images, seeds)
    assert model.flops_per_image() == 3 * counter.get_total_flops() // len(images)


@pytest.mark.parametrize("norm_pix", [False, True])
@pytest.mark.parametrize("value", [0, 65535])
def test_flat_and_saturated_images_give_finite_loss_and_gradients(norm_pix, value):
    model, images, seeds = tiny_model(f"objective.norm_pix={norm_pix}")
    loss = model(torch.full(images.shape, value, dtype=torch.uint16), seeds).loss
    loss.backward()
    assert loss.isfinite() and all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_baseline_predicts_the_visible_patches_mean():
    model, images, seeds = tiny_model("objective.norm_pix=false")
    patches, mask = patchify(images, 4), model.mask(seeds)
    expected = (patches[1, mask.hidden[1]] - patches[1, mask.visible[1]].mean(dim=0)).square().mean()
    torch.testing.assert_close(model.eval()(images, seeds).metrics["baseline_loss"][1], expected)


def test_masks_are_each_images_own_and_even():
    noise = mask_noise(torch.arange(4000), 196)
    mask = random_mask(noise, 49)
    assert len(mask.visible.sort().values.unique(dim=0)) == 4000
    assert noise.sort().values.diff().all(), "ties would sort differently on different devices"
    is_visible = torch.zeros(4000, 196).scatter(1, mask.visible, 1.0)
    assert (is_visible.mean(dim=0) - 0.25).abs().max() < 0.03
    assert (torch.corrcoef(is_visible.T) - torch.eye(196)).abs().max() < 0.09


@each_objective
def test_compiles_to_one_graph_for_all_batches(objective):
    model, images, seeds = tiny_model(*objective)
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for shift in range(3):
        torch.testing.assert_close(compiled(images + shift, seeds + shift), model(images + shift, seeds + shift))
    assert len(graphs) == 1


@pytest.mark.slow
def test_models_import_without_training_libraries():
    code = "import sys; sys.modules.update(accelerate=None, wandb=None, deepspeed=None); import mae.models.objectives"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@each_objective
def test_forward_gives_loss_latent_reconstruction_and_mask_for_any_bands(objective):
    model, images, _ = tiny_model(*objective, "objective.norm_pix=false", "data.image_size=[16,32]", bands=5)
    valid = torch.rand(images.shape) > 0.3
    output = model.eval()(images.where(valid, math.nan), valid=valid)
    hidden = output.mask.hidden
    assert output.latent.shape[::2] == (4, 32) and output.reconstruction.shape == (*hidden.shape, 80)
    expected = masked_loss(
        output.reconstruction, *(take(patchify(each, 4), hidden) for each in (images, valid)), model.error
    )
    torch.testing.assert_close(output.loss, expected)


@pytest.mark.parametrize("name", ["mae", "crossmae"])
def test_training_predicts_a_share_and_evaluation_all(name):
    model, images, seeds = tiny_model(
        f"objective.name={name}", "objective.predict_ratio=0.25", "objective.mask_ratio=0.75"
    )
    assert [model.train(mode)(images, seeds).reconstruction.shape[1] for mode in (True, False)] == [4, 12]


def test_simmim_hides_whole_blocks_rounding_up():
    with torch.device("meta"):
        model = MaskedAutoencoder(with_bands(load_config("simmim-b"), 3))
    blocks = model.mask(torch.arange(8)).is_hidden().view(8, 7, 2, 7, 2).sum(dim=(2, 4))
    assert blocks.unique().tolist() == [0, 4] and (blocks.sum(dim=(1, 2)) == 30 * 4).all()
    assert len(blocks.unique(dim=0)) == 8


def test_geo_toy_scores_a_little_over_one_on_noise():
    model = MaskedAutoencoder(with_bands(load_config("geo-toy"), 6))
    assert 1 < model(torch.randn(8, 6, 64, 64)).loss < 1.25


def test_masked_loss():
    prediction, target = torch.randn(2, 5, 3, requires_grad=True), torch.randn(2, 5, 3)
    mask = torch.tensor([[1, 0, 0, 1, 0], [0, 0, 1, 0, 0]], dtype=torch.bool)
    torch.testing.assert_close(
        masked_loss(prediction, target, mask), torch.nn.MSELoss()(prediction[mask], target[mask])
    )
    (empty := masked_loss(prediction, target, torch.zeros(2, 5))).backward()
    assert empty == 0 and not prediction.grad.any()


def test_each_local_head_looks_to_its_own_side():
    distances = neighbour_distances(torch.tensor([[7]]), torch.arange(15)[None], columns=5, heads=4)[0, :, 0]
    assert distances.argmin(dim=1).tolist() == [8, 12, 6, 2]  # right, down, left and up, on three rows of five
    assert distances[0, 0].item() == pytest.approx(math.dist((0, 0), (1, 3)))


def test_local_decoder_predicts_from_nearby_patches():
    def share_of_the_nearest(locality):
        model, images, _ = tiny_model("objective.name=crossmae", f"objective.decoder.locality={locality}")
        patches = model.patches(images).inputs.requires_grad_()
        mask = Mask(torch.tensor([[1, 11, 14, 15]] * 4), torch.tensor([[0]] * 4))
        influence = torch.autograd.grad(model.predict(patches, mask)[1].square().sum(), patches)[0].norm(dim=(0, 2))
        return influence[1] / influence.sum()

    assert share_of_the_nearest(0) < 0.35 < 0.5 < share_of_the_nearest(4)


def test_zero_head_starts_at_the_loss_of_predicting_nothing():
    model, images, seeds = tiny_model("objective.decoder.zero_head=true")
    assert model(images, seeds).loss.item() == pytest.approx(47 / 48, abs=1e-4)  # by the unbiased variance
