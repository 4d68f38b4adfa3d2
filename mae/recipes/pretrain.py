"""Pretrain a masked autoencoder."""

from mae.config.schema import Config
from mae.data.loader import EvaluationLoader
from mae.data.prepare import Data
from mae.engine.runtime import Runtime
from mae.engine.trainer import Evaluate, Report
from mae.evaluation import pictures
from mae.evaluation.held_out import HeldOut, Pause
from mae.evaluation.online_probe import OnlineProbe
from mae.models.objectives import MaskedAutoencoder
from mae.recipes.initial import Load

_PICTURED_IMAGES = 6


def assemble(config: Config, data: Data, runtime: Runtime, load: Load) -> tuple[MaskedAutoencoder, Evaluate]:
    model = MaskedAutoencoder(config)
    load(model)
    loader = EvaluationLoader(data.val or data.train, config.data, runtime.split(config.train), runtime.device)
    held_out = HeldOut(loader, runtime.ranks)
    probe = OnlineProbe(config, data, runtime) if config.probe.online else None
    examples = runtime.ranks.from_first(lambda: loader.examples(_PICTURED_IMAGES)).to(runtime.device)
    caption = pictures.caption(model, "Held-out images" if data.val else "Training images")

    def evaluate(_step: int, pause: Pause) -> Report:
        metrics = (held_out.measure(model, pause) if data.val else {}) | (probe.measure(model, pause) if probe else {})
        panels = pictures.reconstruct(model, **examples.inputs)
        return Report(metrics, {"reconstruction": pictures.draw(panels, caption, config.data)})

    return model, evaluate
