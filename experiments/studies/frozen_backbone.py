"""A frozen backbone on a few images a class, beside logistic regression on the same features."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from runner import RESULTS_FOLDER, means, run_missing
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from pyro_vbc.data.examples import Examples, ReadOptions
from pyro_vbc.data.readers.sources import read_for_training
from pyro_vbc.fit.fit import fit
from pyro_vbc.settings.config import Config
from pyro_vbc.stats.calibration import ece
from pyro_vbc.store.provenance import short_name

RESULTS = RESULTS_FOLDER / "frozen-backbone.json"


def measured(data: str, per_class: int, encoder: str) -> dict[str, float]:
    train, test = read_for_training(data, ReadOptions())
    assert test is not None and train.labels is not None
    # At random: files sort by name, and a class's first hundred are all of a few kinds.
    train = train[np.random.default_rng(0).permutation(len(train))]
    labels = np.asarray(train.labels)
    train = train[np.concatenate([np.flatnonzero(labels == c)[:per_class] for c in np.unique(labels)])]
    run = fit(train, Config(encoder=encoder, freeze=True, device="cpu"))
    assert run is not None

    @torch.no_grad()
    def features(examples: Examples) -> torch.Tensor:
        return torch.cat([run.network.encoder.stem(x) for x in run.schema.encode(examples.inputs).batches(4)])

    # The test images pass the backbone once, for both methods.
    test_features, y = features(test), run.task.encode(test).numpy()
    linear = make_pipeline(StandardScaler(), LogisticRegressionCV(scoring="neg_log_loss", max_iter=500))
    linear.fit(features(train).numpy(), run.task.encode(train).numpy())
    ours = run(test_features, prepared=True).probs.numpy()
    found: dict[str, float] = {}
    for name, probs in (("", ours), ("linear_", linear.predict_proba(test_features.numpy()))):
        right = probs.argmax(1) == y
        found |= {f"{name}accuracy": right.mean(), f"{name}ece": ece(probs.max(1), right)}
    return found


def main(
    data: str = "cifar10",
    per_class: int = 100,
    encoder: str = "timm:resnet18.a1_in1k",
    results: Path = RESULTS,
) -> None:
    """
    Args:
        data: An image set with a test part.
        per_class: Training images of each class.
        encoder: The backbone.
        results: A JSON file that keeps each finished run. What it holds is not run again.
    """
    job = partial(measured, data, per_class, encoder)
    print(means(run_missing({f"{short_name(data)}, {per_class} a class/{encoder}": job}, results)).T.round(4))
