"""The commands. Each imports what it needs when it runs, so that `--help` and refusals are quick."""

import gc
import json
import os
import re
import sys
import time
from pathlib import Path
from typing import Annotated, Literal, cast, get_args

import typer

from mae.config.schema import DataConfig, TaskName
from mae.errors import RunError, require
from mae.files import user_path
from mae.redaction import redact_urls, with_variable_names

app = typer.Typer(
    help="Pretrain vision transformers as masked autoencoders.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigName = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file, or a preset such as demo or vit-b.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as data.train=photos/.")]
DataName = Annotated[str, typer.Argument(metavar="DATA", help="A folder, a shard, a glob, a brace pattern or a URL.")]
WeightsName = Annotated[
    str,
    typer.Argument(metavar="WEIGHTS", help="A run folder, checkpoint, export, Hugging Face folder or name, or .pth."),
]
_PATH_MISTAKES = (FileExistsError, FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError)
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


@app.command()
def pretrain(config: ConfigName, overrides: Overrides = None) -> None:
    """Pretrain an encoder. Running the same command again resumes."""
    run_training(config, overrides or [], "pretrain")


@app.command()
def probe(config: ConfigName, overrides: Overrides = None) -> None:
    """Score the frozen encoder of model.init=WEIGHTS with linear and attentive probes and k-NN."""
    run_training(config, overrides or [], "probe")


@app.command()
def finetune(config: ConfigName, overrides: Overrides = None) -> None:
    """Fine-tune the encoder of model.init=WEIGHTS as a classifier."""
    run_training(config, overrides or [], "finetune")


@app.command()
def evaluate(weights: WeightsName, data: DataName, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Held-out metrics: the loss under fixed masks, or a classifier's accuracy."""
    from mae.console import messages_to_stderr
    from mae.recipes import using

    with messages_to_stderr():
        metrics = using.evaluate(weights, data, overrides or [])
    print(json.dumps(metrics) if as_json else "\n".join(f"{name:<28}{value:.4f}" for name, value in metrics.items()))


@app.command()
def reconstruct(
    weights: WeightsName,
    images: Annotated[list[str], typer.Argument(metavar="IMAGE... [KEY=VALUE]...")],
    out: Annotated[Path, typer.Option(help="A new PNG file.")],
    mask_ratio: Annotated[float | None, typer.Option(help="By default, that of training.")] = None,
) -> None:
    """Draw what the model makes of images with patches hidden."""
    out = _new_file(out, ".png")

    from mae.recipes import using

    overrides = [word for word in images if re.match(r"\w+\.[\w.]+=", word) and not Path(word).exists()]
    ratio = [] if mask_ratio is None else [f"objective.mask_ratio={mask_ratio}"]
    using.reconstruct(weights, [word for word in images if word not in overrides], out, overrides + ratio)
    print(f"Wrote {out}")


@app.command()
def embed(
    weights: WeightsName,
    data: DataName,
    out: Annotated[Path, typer.Option(help="A new .npz file, for the arrays `keys` and `features`.")],
    overrides: Overrides = None,
    pool: Annotated[Literal["cls", "mean"] | None, typer.Option(help="By default, the weights' own.")] = None,
) -> None:
    """Write every sample's features."""
    out = _new_file(out, ".npz")

    from mae.recipes import using

    print(f"Wrote the features of {using.embed(weights, data, out, overrides or [], pool):,} samples to {out}")


@app.command()
def export(
    weights: WeightsName,
    kind: Annotated[Literal["timm", "hf"], typer.Option("--format")],
    out: Annotated[Path, typer.Option(help="A new folder.")],
) -> None:
    """Write weights for timm or Hugging Face, with their statistics and a model card."""
    from mae.interop.export import export
    from mae.interop.opening import open_weights

    print(*export(open_weights(weights), kind, user_path(str(out))), f"Wrote {out}", sep="\n")


@app.command()
def pack(
    folder: Annotated[str, typer.Argument(help="Images, labelled by their top-level subfolders or by a CSV, or not.")],
    out_dir: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    overrides: Overrides = None,
    max_side: Annotated[int | None, typer.Option(min=1, help="Shrink larger photographs to this long side.")] = None,
    quality: Annotated[int | None, typer.Option(min=1, max=100, help="Re-encode photographs as JPEG.")] = None,
) -> None:
    """Pack images into shuffled WebDataset shards. Their bytes are kept unless an option says otherwise."""
    from mae.console import say
    from mae.data.pack import pack

    packed = pack(
        folder,
        user_path(str(out_dir)),
        max_side,
        quality,
        _data_settings(overrides, "labels", "label_field", "group_bands"),
    )
    for line in packed.left_out:
        say(f"Left out {line}")
    say(f"Packed {packed.samples:,} images into {packed.shards:,} shards in {out_dir}.")


@app.command()
def index(data: DataName, overrides: Overrides = None) -> None:
    """Build the shard index now, rather than on first use."""
    from mae.console import say
    from mae.data.dataset import open_dataset
    from mae.data.sources import find
    from mae.ranks import Ranks

    source = find(data)
    samples = len(open_dataset(source, _data_settings(overrides, "cache_dir", "cache_gb", "group_bands"), Ranks()))
    say(
        f"{samples:,} samples in {len(source.shards):,} shards."
        if source.shards
        else f"{samples:,} images; no index needed."
    )


@app.command()
def inspect(
    data: DataName,
    overrides: Overrides = None,
    as_json: AsJson = False,
    config: Annotated[str, typer.Option(help="The preset or file whose crops and bands to use.")] = "vit-b",
    sheet: Annotated[Path | None, typer.Option(help="Where to put the contact sheet, a PNG.")] = None,
) -> None:
    """Read every sample, and show counts, sizes, bands, statistics, classes, nodata and unreadable files."""
    from mae.config.loader import load_config
    from mae.console import messages_to_stderr, say

    settings = load_config(config, overrides or [])
    sheet = sheet and _new_file(sheet, ".png")

    from mae.recipes import inspection

    with messages_to_stderr():
        facts = inspection.inspect(data, settings, sheet)
    say(json.dumps(facts) if as_json else inspection.summary(facts))
    require(not facts["refusal"], facts["refusal"])


@app.command()
def download(
    name: Annotated[str, typer.Argument(help="cifar100")],
    out_dir: Annotated[Path, typer.Argument(help="A new folder, which will hold train/ and test/.")],
) -> None:
    """Fetch a public data set as shards."""
    require(name == "cifar100", f"There is no download named {name}. The only one is cifar100.")

    from mae.data.cifar import download_cifar100

    download_cifar100(user_path(str(out_dir)))
    print(f"Use data.train={out_dir}/train data.val={out_dir}/test")


@app.command()
def dashboard(
    project: Annotated[str, typer.Option(help="The W&B project.")] = "mae",
    entity: Annotated[str | None, typer.Option(help="The W&B team or user. By default, your key's.")] = None,
) -> None:
    """Create a W&B workspace with sections for learning, speed, health and pictures."""
    from mae.engine.dashboard import create_dashboard

    print(create_dashboard(project, entity))


def main() -> None:
    _run(app)


def train() -> None:
    """`train.py`: CONFIG says which task it is for, unless the task's name comes before it."""
    script = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

    @script.command()
    def from_config(config: ConfigName, overrides: Overrides = None) -> None:
        """Pretrain, probe or fine-tune, on any number of processes. Running the same command again resumes."""
        words = overrides or []
        if config in get_args(TaskName) and words and "=" not in words[0]:
            run_training(words[0], words[1:], cast(TaskName, config))
        else:
            run_training(config, words, None)

    _run(script)


def run_training(source: str, overrides: list[str], task: TaskName | None) -> None:
    from mae.config.loader import from_settings, read_settings

    settings = read_settings(source, overrides, task)
    if settings.get("model.init"):
        from mae.recipes.initial import config_from_weights

        config = config_from_weights(settings)
    else:
        config = from_settings(settings)

    from mae.recipes.session import train

    train(config)


def _new_file(path: Path, suffix: str) -> Path:
    path = user_path(str(path))
    require(not path.exists(), f"{path} exists. Remove it, or choose another name.")
    require(path.suffix.lower() == suffix, f"{path} will be a {suffix} file, so its name must end in that.")
    return path


def _data_settings(overrides: list[str] | None, *used: str) -> DataConfig:
    from mae.config.loader import load_config, parse_overrides

    idle = parse_overrides(overrides or []).keys() - {f"data.{name}" for name in used}
    require(not idle, f"This command does not use {', '.join(sorted(idle))}. It takes data.{', data.'.join(used)}.")
    return load_config("vit-b", overrides or []).data


def _run(commands: typer.Typer) -> None:
    gc.set_threshold(700, 10, 1000)  # importing torch sets off full collections, which take a second and free nothing
    try:
        commands()
    except (RunError, OSError) as error:
        if int(os.environ.get("LOCAL_RANK", 0)):
            time.sleep(3)  # if the first rank fails in the same way, the launcher ends this one before it repeats it
        print(f"Error: {redact_urls(with_variable_names(str(error)))}", file=sys.stderr)
        is_mistake = isinstance(error, _PATH_MISTAKES)
        sys.exit(error.exit_status if isinstance(error, RunError) else 2 if is_mistake else 1)
    finally:
        gc.freeze()  # and so would exiting
