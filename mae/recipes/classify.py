"""Probe a frozen encoder, or fine-tune it."""

from mae.config.schema import Config
from mae.data.dataset import Dataset
from mae.data.loader import EvaluationLoader
from mae.data.prepare import Data
from mae.engine.runtime import Runtime
from mae.engine.trainer import Evaluate, Report
from mae.errors import require
from mae.evaluation.accuracy import best_heads, knn_top1
from mae.evaluation.held_out import HeldOut, Pause
from mae.models.classifiers import Classifier, Probes
from mae.recipes.initial import Load

_WHITENING_SAMPLES = 8192


def assemble_probes(config: Config, data: Data, runtime: Runtime, load: Load) -> tuple[Probes, Evaluate]:
    require(
        runtime.split(config.train).micro_size > 1, "BatchNorm needs two images on each rank. Raise train.batch_size."
    )
    model, held_out = Probes(config), _pass_over(data.val or data.train, config, runtime)
    bank = _pass_over(data.train.at_most(config.probe.knn_samples), config, runtime)
    load(model)
    if config.probe.whiten and not model.standardize.num_batches_tracked:  # else its heads have learned already
        sample = _pass_over(data.train.at_most(_WHITENING_SAMPLES), config, runtime)
        features, _ = sample.features(model.to(runtime.device), lambda: None, config.pool)
        features = features[features.isfinite().all(dim=1)]
        if len(features) >= 4 * config.model.width:  # with fewer, it would magnify chance
            model.whiten(features)

    def evaluate(step: int, pause: Pause) -> Report:
        metrics = best_heads(held_out.measure(model, pause))
        if step == config.train.steps:  # once is enough: the encoder does not change
            known, unknown = (each.features(model, pause, config.pool) for each in (bank, held_out))
            metrics["val/knn_top1"] = knn_top1(known, unknown, config.probe.neighbours)
        return Report(metrics, {})

    return model, evaluate


def assemble_classifier(config: Config, data: Data, runtime: Runtime, load: Load) -> tuple[Classifier, Evaluate]:
    model, held_out = Classifier(config), _pass_over(data.val or data.train, config, runtime)
    load(model)
    return model, lambda _step, pause: Report(held_out.measure(model, pause), {})


def _pass_over(dataset: Dataset, config: Config, runtime: Runtime) -> HeldOut:
    return HeldOut(EvaluationLoader(dataset, config.data, runtime.split(config.train), runtime.device), runtime.ranks)
