"""Every setting, with its default and its meaning. Defaults are the paper's ViT-B recipe.

`docs/settings.md` is generated from this file.
"""

import math
from dataclasses import dataclass, field
from typing import Literal

Precision = Literal["auto", "bf16", "fp16", "fp32"]
TaskName = Literal["pretrain", "probe", "finetune"]
Pool = Literal["cls", "mean"]
Error = Literal["squared", "absolute"]
PixelType = Literal["uint8", "uint16", "int16", "float32"]


@dataclass(frozen=True)
class DataConfig:
    train: str | None = None
    """A folder of images, a folder of shards, one shard, a glob or a brace pattern."""
    val: str | None = None
    """Held-out data, in the same forms. Unset: `holdout` samples of `train`."""
    holdout: int | None = None
    """Samples of `train` kept for validation when `val` is unset. Unset: 5%, at most 1,000, and none of under 128."""
    fraction: float = 1.0
    """Train on this share of the samples."""
    image_size: tuple[int, int] = (224, 224)
    """One number, or [height, width]."""
    bands: tuple[int | str, ...] | None = None
    """The bands that the encoder sees, by name or counted from 1: [B04, B03, B02] or [4, 3, 2]. Unset: all."""
    target_bands: tuple[int | str, ...] | None = None
    """The bands to predict. Unset: `bands`."""
    display_bands: tuple[int | str, ...] | None = None
    """The bands that pictures show as red, green and blue. Unset: true colour if it can be told, else the first."""
    mean: tuple[float, ...] | None = None
    """One for each of `bands`, then for each other target: from 0 to 1 for 8 bits, else as stored. Unset: measured."""
    std: tuple[float, ...] | None = None
    """As `mean`."""
    nodata: float | None = None
    """A value that marks gaps, beside NaN and the files' own tags and masks. Unset: -9999, -32768 or a shared tag."""
    file_bands: int | None = None
    """How many bands the files hold. Unset: read from the data."""
    band_names: tuple[str, ...] | None = None
    """The names of all the files' bands. Unset: read from the data."""
    dtype: PixelType | None = None
    """The type in which pixels travel to the device: uint8, uint16, int16 or float32. Unset: read from the data."""
    masked: bool | None = None
    """Send a mask of nodata with each image. Unset: for all but photographs."""
    windows: bool | None = None
    """Crop images at their own resolution where they are large enough. Unset: for all but photographs."""
    group_bands: bool = True
    """In a folder, take files such as `a_B01.tif` and `a_B02.tif` for the bands of one image."""
    labels: str | None = None
    """A CSV file of images and labels. Unset: a `labels.csv` or `metadata.csv` with the images, else their folders."""
    label_field: str | None = None
    """The CSV column or `.json` field that holds the label. Unset: `label`, `class` and the like."""
    classes: tuple[str, ...] | None = None
    """The classes of probing and fine-tuning, in order. Unset: read from the data."""
    crop_scale: tuple[float, float] = (0.2, 1.0)
    """The least and greatest share of an image's area that a training crop covers."""
    flip: bool = True
    """Mirror half of the training crops."""
    turns: bool = False
    """Give training crops random quarter turns, for imagery that has no up."""
    eval_crop: float = 0.875
    """The share of an image's side that the central evaluation crop covers."""
    max_unreadable: float = 0.2
    """The run stops when a greater share of the samples drawn cannot be decoded."""
    lanes: int | None = None
    """Spans of shards, each filling a fixed block of every batch. Unset: 1 for local data, up to 16 for remote."""
    window: int | None = None
    """Shards within which a lane shuffles; 0 means all. Unset: all for local data, up to 8 for remote."""
    cache_dir: str | None = None
    """Where each node keeps remote and compressed shards, unpacked. Unset: in the system's temporary folder."""
    cache_gb: float = 50
    """The limit on that cache."""
    workers: int | None = None
    """Loader processes for each rank. Unset: a GPU's share of the cores, at most 16; an eighth of them on a CPU."""

    @property
    def carried_bands(self) -> tuple[int, ...]:
        """The numbers of the bands in a batch: the inputs, then the other targets. Names must have been resolved."""
        inputs = tuple(map(int, self.bands or ()))
        return inputs + tuple(int(band) for band in self.target_bands or () if int(band) not in inputs)

    @property
    def predicted_bands(self) -> tuple[int | str, ...]:
        return self.target_bands or self.bands or ()

    @property
    def unit(self) -> int:
        """The stored value that is 1 on the scale of `mean` and `std`."""
        return 255 if self.dtype == "uint8" else 1

    def band_name(self, number: int | str) -> str:
        return self.band_names[int(number) - 1] if self.band_names else str(number)


@dataclass(frozen=True)
class ModelConfig:
    init: str | None = None
    """Weights to start from, which fix the sizes: a run, checkpoint, export, Hugging Face model or `.pth`."""
    patch_size: int = 16
    """The side of a patch, in pixels."""
    width: int = 768
    """The encoder's token size."""
    depth: int = 12
    """Encoder blocks."""
    heads: int = 12
    """Attention heads in each encoder block."""
    class_token: bool = True
    """Put a class token before the patches."""
    positions: Literal["sincos", "learned"] = "sincos"
    """sincos, which is fixed, or learned."""
    position_temperature: float = 10_000.0
    """The ratio of the longest sincos wave to the shortest. At the paper's, most hardly change across an image."""
    dropout: float = 0.0
    """After attention and within the MLPs."""
    drop_path: float = 0.0
    """Stochastic depth at the encoder's last block; it rises from zero at the first."""
    norm_eps: float = 1e-6
    """LayerNorm's epsilon."""
    pool: Pool = "cls"
    """What stands for an image: cls or mean. With no class token it is the mean."""


@dataclass(frozen=True)
class DecoderConfig:
    width: int = 512
    """The decoder's token size."""
    depth: int = 8
    """Decoder blocks."""
    heads: int = 16
    """Attention heads in each decoder block."""
    locality: float = 0.0
    """For crossmae: each head favours one side of the patch to predict, by this many logits a patch of distance."""
    zero_head: bool = False
    """Start the layer that gives pixels at zero, not at random."""


@dataclass(frozen=True)
class ObjectiveConfig:
    name: Literal["mae", "crossmae", "simmim"] = "mae"
    """mae, crossmae or simmim. The last has a linear head in place of `decoder`."""
    mask_ratio: float = 0.75
    """The share of patches hidden from the encoder."""
    mask_block: int | None = None
    """Hide squares of this many pixels a side. Unset: single patches."""
    predict_ratio: float | None = None
    """The share of all patches that training predicts, for mae and crossmae. Unset: all hidden ones."""
    error: Error = "squared"
    """squared or absolute."""
    norm_pix: bool = True
    """Predict each patch normalised by its own mean and variance."""
    summary: float = 0.0
    """The weight of a second loss: an image's feature, by `model.pool`, predicts its coarse levels and edges."""
    decoder: DecoderConfig = field(default_factory=DecoderConfig)


@dataclass(frozen=True)
class OptimConfig:
    name: Literal["adamw", "muon", "lars"] = "adamw"
    """adamw, muon or lars. Muon takes the linear layers' weights, and leaves the rest to AdamW at the same rate."""
    base_lr: float = 1.5e-4
    """The peak learning rate is `base_lr` × batch size / 256."""
    betas: tuple[float, float] = (0.9, 0.95)
    """Decay rates of AdamW's two moments. The first is also the momentum of Muon and LARS."""
    muon_iterations: int = 5
    """Newton-Schulz iterations in each of Muon's steps. Fewer are cheaper, which tells only on small batches."""
    whitening: float = 0.0
    """For Muon, from 0 to 1: how far the patch embedding's updates favour fine detail and contrasts between bands."""
    weight_decay: float = 0.05
    """On everything but biases and norms."""
    warmup: float = 0.05
    """The share of the run over which the rate climbs."""
    cooldown: float | None = None
    """Hold the peak rate, and take it to zero in a line over this last share of the run. Unset: a cosine throughout."""
    clip: float | None = None
    """The greatest gradient norm. Unset: no clipping."""
    max_skipped: int = 25
    """The run stops after this many non-finite steps in a row."""


@dataclass(frozen=True)
class TrainConfig:
    batch_size: int = 4096
    """Images in one optimizer step, over all ranks."""
    micro_batch_size: int = 128
    """The most images that one rank runs at once. Accumulation is derived from it."""
    epochs: float = 800
    """The length of the run; may be fractional."""
    steps: int | None = None
    """The length of the run in optimizer steps. Wins over `epochs`."""
    precision: Precision = "auto"
    """bf16, fp16 or fp32. auto: the launcher's choice, else bf16 where it is native, fp16 on older GPUs, or fp32."""
    compile: bool = True
    """Use `torch.compile`, on CUDA and CPU."""
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass: much less memory, for about a third more work."""
    deterministic: bool = False
    """Use deterministic kernels only, which a bitwise resume on a GPU needs. CPU kernels always are."""
    seed: int = 0
    """Decides the initial weights, the order of samples, crops and masks."""


@dataclass(frozen=True)
class ProbeConfig:
    rates: tuple[float, ...] = (0.3, 1.0, 3.0, 10.0, 30.0)
    """`mae probe` trains a linear and an attentive head at each of these multiples of the learning rate."""
    whiten: bool = True
    """Decorrelate the features for the linear heads, which then converge in a few epochs. The paper does not."""
    neighbours: int = 20
    """How many vote in k-NN."""
    knn_samples: int = 200_000
    """The most training samples that k-NN searches."""
    online: bool = False
    """At each evaluation during pretraining, fit a cheap linear probe. It needs labels."""
    online_samples: int = 5000
    """The most samples that it is fitted on, and scored on."""


@dataclass(frozen=True)
class FinetuneConfig:
    layer_decay: float = 0.65
    """Each layer's learning rate is this share of the next one's."""
    smoothing: float = 0.1
    """Label smoothing."""
    rand_augment: str | None = "rand-m9-mstd0.5-inc1"
    """timm's RandAugment policy, for 8-bit photographs."""
    mixup: float = 0.8
    """Mixup's alpha; 0 is off."""
    cutmix: float = 1.0
    """CutMix's alpha; 0 is off."""
    erasing: float = 0.25
    """The chance that a random rectangle becomes noise."""


@dataclass(frozen=True)
class RunConfig:
    dir: str | None = None
    """The run folder. Unset: `runs/` and the name of the preset or file."""
    log_every: int = 20
    """Steps between rows of training metrics."""
    eval_every: int = 2000
    """Steps between held-out losses and pictures. The last step always has them; 0 means no others."""
    max_minutes: float | None = None
    """Save and stop after this long. The same command goes on from there."""
    stall_minutes: float = 15
    """End the job when a rank has finished no step for this long. It must cover compiling."""


@dataclass(frozen=True)
class CheckpointConfig:
    every_steps: int | None = None
    """Save at multiples of this step."""
    every_minutes: float | None = 15
    """Save when this long has passed since the last save."""
    keep: int = 2
    """How many of the newest checkpoints stay."""
    buffer_gb: float = 8
    """Host memory for state that waits to be written. Training pauses for the part that does not fit."""


@dataclass(frozen=True)
class WandbConfig:
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """online, offline or disabled. auto: `WANDB_MODE` if set, else online with a key and offline without."""
    project: str = "mae"
    """The W&B project."""
    entity: str | None = None
    """The W&B team or user. Unset: the key's default."""
    name: str | None = None
    """The run's name in W&B. Unset: the run folder's name."""
    log_weights: bool = False
    """Log the final weights as an artifact."""


@dataclass(frozen=True)
class Config:
    task: TaskName = "pretrain"
    """pretrain, probe or finetune. The commands of those names set it."""
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    probe: ProbeConfig = field(default_factory=ProbeConfig)
    finetune: FinetuneConfig = field(default_factory=FinetuneConfig)
    run: RunConfig = field(default_factory=RunConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)

    @property
    def grid(self) -> tuple[int, int]:
        """Patches down and across an image."""
        height, width = self.data.image_size
        return height // self.model.patch_size, width // self.model.patch_size

    @property
    def patch_count(self) -> int:
        return math.prod(self.grid)

    @property
    def block_side(self) -> int:
        """Patches along the side of a square that is hidden as one."""
        return (self.objective.mask_block or self.model.patch_size) // self.model.patch_size

    @property
    def visible_patches(self) -> int:
        return int(self.patch_count // self.block_side**2 * (1 - self.objective.mask_ratio)) * self.block_side**2

    @property
    def predicted_patches(self) -> int:
        hidden, ratio = self.patch_count - self.visible_patches, self.objective.predict_ratio
        return hidden if ratio is None else min(hidden, max(1, round(self.patch_count * ratio)))

    @property
    def pool(self) -> Pool:
        return self.model.pool if self.model.class_token else "mean"
