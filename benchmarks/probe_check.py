"""scikit-learn's linear probe on mean-pooled features, to set beside `mae probe`'s.

python -m benchmarks.probe_check WEIGHTS TRAIN VAL
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from mae.config.schema import DataConfig
from mae.data.dataset import open_dataset
from mae.data.labels import read_labels
from mae.data.sources import find
from mae.ranks import Ranks
from mae.recipes.using import embed


def features_and_labels(weights: str, data: str) -> tuple[np.ndarray, np.ndarray]:
    with tempfile.TemporaryDirectory() as scratch:
        embed(weights, data, Path(scratch, "features.npz"), ["data.eval_crop=1"], pool="mean")
        features = np.load(Path(scratch, "features.npz"))["features"]
    return features, read_labels(open_dataset(find(data), DataConfig(), Ranks()).store, DataConfig()).codes


if __name__ == "__main__":
    train, val = (features_and_labels(sys.argv[1], data) for data in sys.argv[2:])
    probe = make_pipeline(StandardScaler(), LogisticRegression(max_iter=500)).fit(*train)
    print(f"top-1 {probe.score(*val):.4f}")
