import pytest

from mae.config.loader import load_config, preset_names, to_yaml
from mae.errors import UserError


@pytest.mark.parametrize("preset", preset_names())
def test_preset_survives_a_round_trip(preset, tmp_path):
    config = load_config(preset, ["wandb.name=null?", "wandb.project=007", "data.mean=[1e-5, 2]"])
    (tmp_path / "saved.yaml").write_text(to_yaml(config))
    assert load_config(str(tmp_path / "saved.yaml")) == config


def test_file_builds_on_another_and_overrides_win(tmp_path):
    (tmp_path / "team.yaml").write_text("base: vit-l\ntrain: {batch_size: 512, seed: 3}\n")
    (tmp_path / "mine.yaml").write_text("base: team.yaml\ntrain:\n  seed: 4\ndata:\n  # image_size: 96\n")
    config = load_config(str(tmp_path / "mine.yaml"), ["model.depth=2", "data.image_size=[32,64]"])
    assert (config.model.width, config.train.batch_size, config.train.seed) == (1024, 512, 4)
    assert (config.model.depth, config.data.image_size) == (2, (32, 64))
    assert config.run.dir.endswith("runs/mine")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_file_as_editors_save_it(encoding, tmp_path):
    text = "optim:\r\n  base_lr: 1e-4\r\ntrain:\r\n  compile: no\r\n  seed: 010\r\nwandb:\r\n  name: no\r\n"
    (tmp_path / "a.yaml").write_bytes(text.encode(encoding))
    config = load_config(str(tmp_path / "a.yaml"))
    assert (config.optim.base_lr, config.train.compile, config.train.seed, config.wandb.name) == (1e-4, False, 10, "no")


@pytest.mark.parametrize("text", ["${oc.env:HOME}", r"a\${b}", "{a,b}.tar", "1e-3", "x: #y", "a=b"])
def test_text_stays_text(text):
    assert load_config("demo", [f"wandb.name={text}"]).wandb.name == text


def test_steps_win_over_epochs_unless_epochs_come_later():
    assert load_config("demo", ["train.epochs=2", "train.steps=7"]).train.steps == 7
    assert load_config("demo", ["train.epochs=2"]).train.steps is None


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.batchsize=4", "Did you mean train.batch_size"),
        ("trian.epochs=4", "Did you mean train.epochs"),
        ("model.mask_ratio=0.5", "Did you mean objective.mask_ratio"),
        ("train.steps=many", "train.steps cannot be 'many'"),
        ("train.precision=bf8", "train.precision cannot be"),
        ("data.image_size=[1,2,3]", "data.image_size cannot be"),
        ("objective.mask_ratio=75", "above 0 and below 1"),
        ("objective.mask_ratio=0.999", "leaves 0 of 196"),
        ("optim.base_lr=nan", "must be finite"),
        ("optim.warmup=40", "a share"),
        ("train.batch_size=0", "above 0"),
        ("data.image_size=100", "multiple of model.patch_size"),
        ("model.heads=7", "multiple of 4 and of model.heads"),
        ("train.steps", "Expected key=value"),
    ],
)
def test_mistake_is_named(override, message):
    with pytest.raises(UserError, match=message):
        load_config("vit-b", [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  seed: 1\n  seed: 2\n", "line 3.*seed is given twice"),
        ("train:\n\tseed: 1\n", "line 2"),
        ("- a\n", "key: value"),
        ("base: a.yaml\n", "builds on itself"),
        ("base: vit-z\n", "neither a YAML file nor a preset"),
    ],
)
def test_bad_file_is_named(text, message, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(str(tmp_path / "a.yaml"))


def test_whole_numbers_as_people_write_them():
    assert [load_config("demo", [f"train.steps={text}"]).train.steps for text in ("1e5", "1.5e3", "10_000")] == [
        100_000,
        1500,
        10_000,
    ]
