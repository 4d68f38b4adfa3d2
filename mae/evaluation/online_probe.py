"""A cheap probe during pretraining, beside the same probe on a random encoder."""

import torch

from mae.config.schema import Config
from mae.data.loader import EvaluationLoader
from mae.data.prepare import Data, with_labels
from mae.engine.runtime import Runtime
from mae.evaluation.accuracy import ridge_top1
from mae.evaluation.held_out import HeldOut, Pause
from mae.models.backbone import Backbone


class OnlineProbe:
    def __init__(self, config: Config, data: Data, runtime: Runtime) -> None:
        self.config, self.device = config, runtime.device
        data, split = with_labels(data, runtime.ranks), runtime.split(config.train)
        self.passes = [
            HeldOut(
                EvaluationLoader(part.at_most(config.probe.online_samples), data.config, split, self.device),
                runtime.ranks,
            )
            for part in (data.train, data.val or data.train)
        ]
        self._random_score: float | None = None

    def measure(self, model: Backbone, pause: Pause) -> dict[str, float]:
        if self._random_score is None:
            torch.default_generator.manual_seed(self.config.train.seed)  # each step of training seeds it anew
            self._random_score = self._score(Backbone(self.config).to(self.device).eval(), pause)
        return {"val/probe_top1": self._score(model, pause), "val/probe_top1_random": self._random_score}

    def _score(self, model: Backbone, pause: Pause) -> float:
        train, test = (each.features(model, pause, "mean") for each in self.passes)
        return ridge_top1(train, test)
