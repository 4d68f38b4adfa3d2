import argparse
import json

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from timm.models._hub import save_for_hf

import mae
from benchmarks.peer import peer_model
from mae.errors import UserError
from mae.interop.export import export
from mae.interop.opening import open_weights
from mae.interop.weights import to_vit_layout
from mae.models.masking import mask_noise
from mae.models.position import resampled
from mae.recipes import using
from tests.support import OBJECTIVES, Finetune, Probe, Run, picture, tiny_config, write_geotiff

IMAGES = torch.from_numpy(np.stack([picture(number, (16, 16)) for number in range(3)])).permute(0, 3, 1, 2)
TIMM_SIZES = {"img_size": 16, "patch_size": 4, "embed_dim": 64, "depth": 2, "num_heads": 1}


def close(ours, theirs, tolerance=1e-5):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


def standardised(images, mean, std):
    return (images - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]


def exported(run, kind):
    notes = export(
        open_weights(str(run.folder)), kind, folder := run.folder.with_name(f"{kind}-{np.random.randint(2**31)}")
    )
    return folder, " ".join(notes)


def hugging_face_tokens(folder, pixels, patches):
    model, report = transformers.ViTMAEModel.from_pretrained(folder, mask_ratio=0.0, output_loading_info=True)
    assert not report["missing_keys"]
    return model(pixels, noise=torch.arange(float(patches)).expand(len(pixels), -1)).last_hidden_state


@pytest.mark.parametrize("objective", OBJECTIVES.values(), ids=OBJECTIVES)
def test_timm_export_loads_strictly_and_gives_our_features(shards, tmp_path, objective):
    run = Run(tmp_path, shards, *objective, "train.steps=2").here()
    folder, notes = exported(run, "timm")
    theirs, ours = timm.create_model(f"local-dir:{folder}", pretrained=True).eval(), mae.load(run.folder)
    theirs.load_state_dict(load_file(folder / "model.safetensors"), strict=True)
    pixels = standardised(IMAGES / 255, theirs.pretrained_cfg["mean"], theirs.pretrained_cfg["std"])
    close(ours.tokens(IMAGES), theirs.forward_features(pixels))
    close(ours(IMAGES), theirs(pixels))
    close(ours(IMAGES), mae.load(folder)(IMAGES), 0)
    assert "decoder" in notes and str(tmp_path.parent) not in "".join(
        path.read_text() for path in folder.glob("*.json")
    )


def test_hugging_face_export_gives_our_features_and_loss(unbroken):
    folder, notes = exported(unbroken, "hf")
    photographs = [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in IMAGES]
    pixels = transformers.AutoImageProcessor.from_pretrained(folder)(photographs, return_tensors="pt").pixel_values
    close(mae.load(unbroken.folder).tokens(IMAGES), hugging_face_tokens(folder, pixels, 16))
    seeds, theirs = torch.arange(3), transformers.ViTMAEForPreTraining.from_pretrained(folder)
    for source in (unbroken.folder, folder):
        close(
            mae.load(source, with_decoder=True)(IMAGES, seeds).loss,
            theirs(pixels, noise=mask_noise(seeds, 16).double()).loss,
        )
    assert not notes


def test_export_leaves_the_summary_head_out_and_probes_keep_the_pooling(shards, tmp_path):
    run = Run(tmp_path, shards, "objective.summary=0.3", "model.pool=mean", "train.steps=2").here()
    folder, notes = exported(run, "hf")
    assert "summary" in notes
    close(*(mae.load(source, with_decoder=True)(IMAGES, torch.arange(3)).loss for source in (run.folder, folder)))
    probe = Probe(tmp_path / "probe", shards, f"model.init={folder}").one_step()
    assert open_weights(str(probe.folder)).config.pool == "mean"


def test_raw_tile_and_the_export_alone_give_our_features(tmp_path):
    values = np.random.default_rng(0).integers(1, 9000, (5, 16, 32), "uint16")
    source = write_geotiff(tmp_path / "in/a.tif", values, names=["B1", "B2", "B3", "<b>|", "B5"])
    run = Run(tmp_path, source, "data.bands=[4,2]", "data.image_size=[16,32]", "train.steps=2").here()
    model, tile = mae.load(run.folder), torch.from_numpy(values).float()[None]
    close(model(model.preprocess(source / "a.tif")[None]), model(tile))

    folder, notes = exported(run, "hf")
    processor = json.loads((folder / "preprocessor_config.json").read_text())
    pixels = standardised(tile[:, [3, 1]], processor["image_mean"], processor["image_std"])
    close(model.tokens(tile), hugging_face_tokens(folder, pixels, 32))
    assert "decoder" in notes and not processor["do_rescale"]
    assert "| 0 | 4 | &#60;b&#62;&#124; |" in (folder / "README.md").read_text()
    folder, _ = exported(run, "timm")
    close(model(tile), timm.create_model(f"local-dir:{folder}", pretrained=True).eval()(pixels))
    with pytest.raises(UserError, match="take 2 bands, not 3"):
        mae.load(folder)(tile[:, :3])


def test_finetuned_head_reaches_timm(shards, unbroken, tmp_path):
    run = Finetune(tmp_path, shards, f"model.init={unbroken.folder}").here()
    folder, notes = exported(run, "timm")
    assert timm.create_model(f"local-dir:{folder}", pretrained=True).num_classes == 3 and not notes
    assert using.evaluate(str(folder), str(shards))["val/loss"] == pytest.approx(run.values("val/loss")[-1])
    assert "head" in exported(run, "hf")[1]


def test_what_a_format_cannot_hold_is_refused_and_nothing_is_overwritten(shards, unbroken, tmp_path):
    with pytest.raises(UserError, match="needs a class token"):
        exported(Run(tmp_path, shards, "model.class_token=false", "train.steps=1").here(), "hf")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    with pytest.raises(UserError, match="exists"):
        export(open_weights(str(unbroken.folder)), "timm", tmp_path)


@pytest.mark.parametrize("original_names", [True, False])
def test_freshly_saved_hugging_face_model_imports(tmp_path, original_names):
    theirs, seeds = peer_model(tiny_config()).eval(), torch.arange(3)
    theirs.save_pretrained(tmp_path, save_original_format=original_names)
    ours = mae.load(tmp_path, with_decoder=True)
    close(ours(IMAGES, seeds).loss, theirs(ours.bands(IMAGES), noise=mask_noise(seeds, 16).double()).loss)


def test_timm_vit_imports_and_has_no_decoder(shards, tmp_path, capsys):
    theirs = timm.create_model("vit_tiny_patch16_224", **TIMM_SIZES).eval()
    save_for_hf(theirs, tmp_path / "vit", safe_serialization=True)
    pixels = standardised(IMAGES / 255, theirs.pretrained_cfg["mean"], theirs.pretrained_cfg["std"])
    close(mae.load(tmp_path / "vit").tokens(IMAGES), theirs.forward_features(pixels))
    with pytest.raises(UserError, match="holds no decoder"):
        using.reconstruct(str(tmp_path / "vit"), [str(shards)], tmp_path / "out.png")
    Run(tmp_path, shards, f"model.init={tmp_path}/vit", "train.steps=1").here()
    output = capsys.readouterr().out
    assert "no mae decoder, so it starts at random" in output and "Leaving out the classifier" in output

    save_for_hf(
        timm.create_model("vit_tiny_patch16_224", init_values=0.1, **TIMM_SIZES),
        tmp_path / "odd",
        safe_serialization=True,
    )
    with pytest.raises(UserError, match=r"not a plain ViT.*ls1"):
        mae.load(tmp_path / "odd")


def test_papers_file_imports_and_its_code_never_runs(shards, tmp_path):
    sizes = [
        "model.width=64",
        "model.heads=1",
        "objective.decoder.width=32",
        "objective.decoder.heads=1",
        "objective.mask_ratio=0.75",
    ]
    run = Run(
        tmp_path, shards, *sizes, "train.steps=1", "data.mean=[0.485,0.456,0.406]", "data.std=[0.229,0.224,0.225]"
    ).here()
    weights, tensors = open_weights(str(run.folder)), {}
    for name, tensor in to_vit_layout(weights.tensors, weights.config).items():
        for ours, theirs in [
            ("encoder.", ""),
            ("patch_embed.", "patch_embed.proj."),
            ("decoder.mask", "mask"),
            ("decoder.head", "decoder.pred"),
            ("decoder.", "decoder_"),
        ]:
            name = name.replace(ours, theirs)
        tensors[name] = tensor
    torch.save({"model": tensors, "args": argparse.Namespace(norm_pix_loss=True), "epoch": 3}, tmp_path / "paper.pth")
    first, second = (
        mae.load(path, with_decoder=True)(IMAGES, torch.arange(3)) for path in (tmp_path / "paper.pth", run.folder)
    )
    close(first.loss, second.loss, 0)

    class Code:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"model": tensors, "args": Code()}, tmp_path / "code.pth")
    with pytest.raises(UserError, match="would run code"):
        mae.load(tmp_path / "code.pth")
    assert not (tmp_path / "ran").exists()


def test_resampling_positions_at_their_own_size_changes_nothing():
    table = torch.randn(12, 8)
    assert torch.equal(resampled(table, (3, 4), (3, 4)), table) and resampled(table, (3, 4), (4, 3)).shape == (12, 8)


def test_three_named_bands_get_their_own_colours_weights(unbroken, tmp_path):
    source = write_geotiff(tmp_path / "in/a.tif", np.ones((3, 16, 16), "uint16"), names=["B02", "B03", "B04"])
    run = Run(tmp_path, source, f"model.init={unbroken.folder}", "optim.base_lr=1e-12").one_step()
    ours, earlier = (each.tensors()["encoder.patch_embed.weight"].view(32, 16, 3) for each in (run, unbroken))
    close(ours, earlier.flip(2))


def test_continued_pretraining_adapts_to_size_and_bands_and_resumes_without_the_weights(unbroken, tmp_path, capsys):
    values = np.random.default_rng(0).integers(1, 9000, (4, 24, 32), "uint16")
    source = write_geotiff(tmp_path / "in/a.tif", values, names=["nir", "blue", "green", "red"])
    folder, _ = exported(unbroken, "hf")
    run = Run(
        tmp_path, source, f"model.init={folder}", "data.image_size=[24,32]", "model.width=64", "optim.base_lr=1e-12"
    )
    kernel = run.one_step().tensors()["encoder.patch_embed.weight"].view(32, 16, 4)
    earlier = unbroken.tensors()["encoder.patch_embed.weight"].view(32, 16, 3)
    close(kernel, 0.75 * torch.cat([earlier.mean(dim=2, keepdim=True), earlier.flip(2)], dim=2))
    output = capsys.readouterr().out
    for note in (
        "set model.width=32",
        "from 4×4 patches to 6×8",
        "blue, green, red keep",
        "decoder's output",
        "other statistics",
    ):
        assert note in output
    folder.rename(tmp_path / "gone")
    assert run.one_step().saved_steps() == [1, 2]
