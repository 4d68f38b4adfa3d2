"""Pretrain a masked autoencoder."""

from collections.abc import Callable

from mae.config.schema import Config
from mae.data.loader import EvaluationLoader, TrainingLoader
from mae.data.prepare import Data
from mae.engine.runtime import Runtime
from mae.engine.trainer import Job, Report
from mae.evaluation import pictures
from mae.evaluation.held_out import HeldOut
from mae.models.objectives import MaskedAutoencoder
from mae.recipes.session import run_session

_PICTURED_IMAGES = 6


def pretrain(config: Config) -> None:
    run_session(config, _assemble)


def _assemble(config: Config, data: Data, runtime: Runtime) -> tuple[MaskedAutoencoder, Job]:
    model = MaskedAutoencoder(config)
    split = runtime.split(config.train)
    training = TrainingLoader(data.train, config, split, runtime.device)
    evaluation = EvaluationLoader(data.val or data.train, config.data, split, runtime.device)
    held_out = HeldOut(evaluation, runtime.ranks)
    examples = runtime.ranks.from_first(lambda: evaluation.examples(_PICTURED_IMAGES)).to(runtime.device)
    caption = pictures.caption(model, "Held-out images" if data.val else "Training images")

    def evaluate(should_stop: Callable[[], bool]) -> Report | None:
        metrics = held_out.measure(model, should_stop) if data.val else {}
        if metrics is None:
            return None
        panels = pictures.reconstruct(model, **examples.inputs)
        return Report(metrics, {"reconstruction": pictures.draw(panels, caption, config.data)})

    return model, Job(training.batches, evaluate, data.fingerprint, model.flops_per_image())
