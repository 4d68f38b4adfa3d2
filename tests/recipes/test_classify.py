import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler

from mae.config.keys import with_settings
from mae.config.loader import load_config
from mae.errors import UserError
from mae.evaluation.accuracy import knn_top1, ridge_top1
from mae.models.classifiers import Classifier
from mae.recipes import using
from tests.support import (
    DDP,
    POISONED,
    Finetune,
    Probe,
    Run,
    assert_identical,
    encoded,
    picture,
    poisoned_folder,
    write_folder,
    write_geotiff,
)


def write_classes(folder, count, first=0):
    """Three overlapping classes: each tints a random picture a little."""
    for number in range(first, first + count):
        pixels = picture(number) // 2
        pixels[..., 2] = np.random.default_rng(number).integers(128)
        pixels[..., number % 3] += 45
        (folder / "abc"[number % 3]).mkdir(parents=True, exist_ok=True)
        (folder / "abc"[number % 3] / f"{number}.png").write_bytes(encoded(pixels))
    return folder


@pytest.fixture(scope="module")
def classes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classes")
    write_classes(folder / "val", 301, first=1000)
    return write_classes(folder / "train", 300)


@pytest.fixture
def settings(classes, unbroken):
    return [f"data.val={classes.parent}/val", f"model.init={unbroken.folder}"]


def test_probe_leaves_the_encoder_alone_and_agrees_with_scikit_learn(classes, settings, unbroken, tmp_path):
    plain = ["data.crop_scale=[1,1]", "data.flip=false", "data.eval_crop=1", "model.pool=mean"]
    run = Probe(
        tmp_path, classes, *settings, *plain, "train.batch_size=100", "train.steps=60", "optim.base_lr=10"
    ).here()
    before = {
        name: tensor for name, tensor in unbroken.tensors().items() if name.startswith("encoder") and "/" not in name
    }
    torch.testing.assert_close({name: run.tensors()[name] for name in before}, before, rtol=0, atol=0)

    sets = []
    for split in ("train", "val"):
        using.embed(str(run.folder), f"{classes.parent}/{split}", tmp_path / f"{split}.npz")
        with np.load(tmp_path / f"{split}.npz") as file:
            sets.append((file["features"], [key[0] for key in file["keys"]]))
    scaler, row = StandardScaler().fit(sets[0][0]), run.rows()[-1]
    train, val = ((scaler.transform(features), labels) for features, labels in sets)
    assert row["val/top1"] == pytest.approx(LogisticRegression(max_iter=999).fit(*train).score(*val), abs=0.03)
    assert min(row["val/top1"], row["val/attentive_top1"], row["val/knn_top1"]) > 0.5
    assert row["val/top1"] == max(row[f"val/linear_x{rate}/top1"] for rate in (0.3, 1, 3, 10, 30))
    assert using.evaluate(str(run.folder), f"{classes.parent}/val")["val/top1"] == pytest.approx(row["val/top1"])


def test_knn_and_ridge_equal_scikit_learns():
    torch.manual_seed(0)
    labels = torch.randint(5, (900,))
    features = torch.randn(900, 16) * torch.rand(16) + torch.randn(5, 16)[labels] * 0.2 + 9
    ours = (features[:600], labels[:600]), (features[600:], labels[600:])
    scaler = StandardScaler().fit(features[:600])
    train, test = ((scaler.transform(part), classes) for part, classes in ours)
    knn = KNeighborsClassifier(20, metric="cosine", weights=lambda distance: np.exp((1 - distance) / 0.07))
    assert knn_top1(*ours, 20) == pytest.approx(knn.fit(*train).score(*test))
    assert ridge_top1(*ours) == pytest.approx(RidgeClassifier(alpha=6).fit(*train).score(*test))


def test_finetuning_learns(classes, settings, tmp_path):
    gentle = ["data.crop_scale=[0.8,1]", "finetune.rand_augment=null", "train.steps=100", "train.batch_size=16"]
    assert Finetune(tmp_path, classes, *settings, *gentle, "optim.base_lr=0.1").here().values("val/top1")[-1] > 0.55


@pytest.mark.parametrize("kind", [Probe, Finetune])
def test_resumes_bitwise_with_other_workers(kind, classes, settings, tmp_path):
    run = kind(tmp_path / "a", classes, *settings).one_step().here("data.workers=1")
    assert_identical(run, kind(tmp_path / "b", classes, *settings).here())


@pytest.mark.slow
def test_two_ranks_count_every_sample_once_and_probe_resumes_bitwise(classes, settings, tmp_path):
    run = Probe(tmp_path / "a", classes, *settings, "checkpoint.keep=9", "run.eval_every=4").launch(launcher=DDP)
    alone = using.evaluate(str(run.folder), f"{classes.parent}/val")
    assert {name: run.rows()[-1][name] for name in alone} == pytest.approx(alone, abs=1e-5)
    assert 301 * run.values("val/knn_top1")[-1] == pytest.approx(round(301 * run.values("val/knn_top1")[-1]))
    assert_identical(run.copy_to(tmp_path / "b").rewind_to(5).launch(launcher=DDP), run)


def test_layer_decay_is_the_papers():
    facts = {"data.bands": (1,), "data.mean": (0.0,), "data.std": (1.0,), "data.classes": ("a", "b")}
    with torch.device("meta"):
        model = Classifier(with_settings(load_config("finetune"), facts))
    groups = {id(parameter): group for group in model.parameter_groups(0.05) for parameter in group["params"]}
    found = {
        name: (groups[id(each)]["lr_scale"], groups[id(each)]["weight_decay"])
        for name, each in model.named_parameters()
    }
    assert found["encoder.pos_embed"] == (0.65**13, 0) and found["encoder.blocks.0.attn.qkv.weight"] == (0.65**12, 0.05)
    assert found["encoder.blocks.11.mlp.fc1.bias"] == (0.65, 0) and found["head.weight"] == (1, 0.05)


def test_finetuning_takes_other_bands_with_nodata(unbroken, tmp_path, capsys):
    for number in range(8):
        values = np.full((5, 16, 16), 100 + 50 * (number % 2), "uint16") * np.tri(16, dtype="uint16")
        write_geotiff(tmp_path / f"in/{number % 2}/{number}.tif", values, nodata=0)
    run = Finetune(
        tmp_path, tmp_path / "in", f"model.init={unbroken.folder}", "optim.base_lr=0.1", "train.batch_size=7"
    ).here()
    assert run.values("val/top1") == [1] and "from 3 bands to 5" in capsys.readouterr().out


def test_online_probe_stands_beside_a_random_encoders_and_leaves_training_unchanged(shards, unbroken, tmp_path):
    run = Run(tmp_path, shards, "probe.online=true", "probe.online_samples=40").here()
    torch.testing.assert_close(run.tensors(), unbroken.tensors(), rtol=0, atol=0)
    assert len(run.values("val/probe_top1")) == 3 and len(set(run.values("val/probe_top1_random"))) == 1


def test_missing_and_unknown_labels_are_refused(classes, settings, tmp_path):
    with pytest.raises(UserError, match="has no labels"):
        Probe(tmp_path, write_folder(tmp_path / "flat", 4), *settings).here()
    write_folder(tmp_path / "val/a", 1), write_folder(tmp_path / "val/zebra", 1)
    with pytest.raises(UserError, match="classes that training does not: zebra"):
        Probe(tmp_path, classes, *settings, f"data.val={tmp_path}/val").here()


def test_a_pretraining_preset_lends_a_probe_its_data_and_encoder():
    config = load_config("cifar100", ["train.epochs=3"], task="probe")
    assert (config.task, config.model.width, config.data.image_size, config.optim.name) == (
        "probe",
        256,
        (56, 56),
        "lars",
    )
    assert config.train.epochs == 3 and config.run.dir.endswith("runs/cifar100-probe")


def test_probe_of_a_run_that_goes_on_resumes_and_survives_non_finite_steps(tmp_path):
    images = tmp_path / "in"
    poisoned_folder(images)
    (images / "labels.csv").write_text("".join(f"{number}.npy,{'ab'[number % 2]}\n" for number in range(16)))
    source = Run(tmp_path / "source", images, *POISONED).one_step()
    run = Probe(tmp_path / "probe", images, f"model.init={source.folder}").one_step()
    source.one_step()
    assert run.here().values("train/skipped_steps")[-1] > 0
    assert all(tensor.isfinite().all() for tensor in run.tensors().values())
