"""Whether z can carry the labels' correlation, if a guide q(z|x,y) sees the labels in training.

Prediction still draws from q(z|x). A KL term at full weight ties the two together, as in a conditional VAE.
"""

from functools import partial
from pathlib import Path
from typing import Any

import pyro
import torch
from runner import RESULTS_FOLDER, means, run_missing
from torch import Tensor, nn
from torch.distributions import Distribution, kl_divergence

from pyro_vbc.data.examples import Examples, ReadOptions
from pyro_vbc.data.readers.sources import read_for_training
from pyro_vbc.evaluation.measure import evaluate
from pyro_vbc.fit.fit import calibrated, fitting, trained
from pyro_vbc.fit.prepare import prepare
from pyro_vbc.fit.screen import screen
from pyro_vbc.inference.distributions import DiagonalNormal, diagonal_gaussian
from pyro_vbc.model import VariationalClassifier
from pyro_vbc.settings.config import Config

RESULTS = RESULTS_FOLDER / "label-guide.json"
CHAINS = {"chain": None, "independent": 1}


class SeesLabels(VariationalClassifier):
    """In training, the labels shift and rescale q(z|x). They start with no effect."""

    def __init__(self, network: VariationalClassifier, dim: int) -> None:
        super().__init__(network.encoder, network.q, network.prior, network.likelihood, network.kl_weight)
        self.num_rows = network.num_rows
        self.from_labels = nn.Linear(network.likelihood.num_classes, 2 * dim, bias=False)
        self.from_features = nn.Linear(dim, dim, bias=False)
        for layer in (self.from_labels, self.from_features):
            nn.init.zeros_(layer.weight)

    def model(self, x: Any, y: Any = None) -> Tensor | None:
        if self.training:
            batch = self._batch(x, y)
            pyro.factor("same_q", -kl_divergence(self._q_z(batch), super()._q_z(batch)).sum())
        return super().model(x, y)

    def _q_z(self, batch: Any) -> Distribution:
        q = super()._q_z(batch)
        moments = diagonal_gaussian(q)
        if not self.training or moments is None:
            return q
        loc, scale = moments
        shift, log_factor = self.from_labels(self.on_data_axis(batch.targets.y)).chunk(2, -1)
        # The shift should follow the labels' surprise, so it must know what the inputs predict.
        return DiagonalNormal(loc + scale * (shift + self.from_features(loc)), scale * torch.exp(log_factor))


def measured(train: Examples, test: Examples, config: Config, sees_labels: bool) -> dict[str, float]:
    with fitting(config):
        prepared = prepare(screen(train, config), config)
        engine = prepared.engine
        if sees_labels:
            engine.network = SeesLabels(engine.network, engine.plan.dim).to(engine.device)
        figures = evaluate(calibrated(trained(prepared)), test).figures
    return {name: figures[name] for name in ("p_at_1", "micro_f1", "macro_f1", "joint_nll")}


def main(data: Path, seeds: int = 3, results: Path = RESULTS) -> None:
    """
    Args:
        data: A folder with <set>-train.arff and <set>-test.arff. Every label must be known.
        seeds: Runs of each case.
        results: A JSON file that keeps each finished run. What it holds is not run again.
    """
    train, test = read_for_training(str(data), ReadOptions())
    assert test is not None
    jobs = {
        f"{data.name}, {chain}/{guide}/{seed}": partial(
            measured, train, test, Config(seed=seed, label_layers=layers), sees_labels
        )
        for seed in range(seeds)
        for chain, layers in CHAINS.items()
        for guide, sees_labels in (("q(z|x)", False), ("q(z|x,y)", True))
    }
    print(means(run_missing(jobs, results)).round(4))
