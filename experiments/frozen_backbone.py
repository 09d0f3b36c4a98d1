"""A frozen backbone on a few images a class, beside logistic regression on the same features."""

import numpy as np
import torch
import tyro
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from pyro_vbc.analysis.calibration import ece
from pyro_vbc.config import Config
from pyro_vbc.data.examples import Examples, Reading
from pyro_vbc.data.readers.sources import read_for_training
from pyro_vbc.fit import fit


def main(data: str = "cifar10", per_class: int = 100, encoder: str = "timm:resnet18.a1_in1k") -> None:
    train, test = read_for_training(data, Reading())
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
    for name, probs in (
        ("pyro-vbc", ours),
        ("logistic regression", linear.predict_proba(test_features.numpy())),
    ):
        right = probs.argmax(1) == y
        print(f"{name}: accuracy {right.mean():.4f}, ECE {ece(probs.max(1), right):.4f}")


if __name__ == "__main__":
    tyro.cli(main)
