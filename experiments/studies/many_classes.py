"""Both guides beside cross-entropy with more classes than latent dimensions (k = 64)."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from baselines.point import cross_entropy_settings
from runner import RESULTS_FOLDER, means, run_missing

from pyro_vbc import VBClassifier
from pyro_vbc.data.examples import ImageFiles, ReadOptions
from pyro_vbc.data.readers.sources import read_for_testing
from pyro_vbc.fit.screen import screen
from pyro_vbc.settings.config import Config
from pyro_vbc.store.provenance import short_name, split_off_test

RESULTS = RESULTS_FOLDER / "many-classes.json"


def main(data: str = "cifar100", encoder: str = "cnn", epochs: int = 15, results: Path = RESULTS) -> None:
    """The data's test part is split 80:20, so that the script needs no more than that part."""
    train, test, _ = split_off_test(screen(read_for_testing(data, ReadOptions()), Config()), 0.2, seed=0)
    assert test is not None
    x_train, x_test = (
        p.inputs.paths if isinstance(p.inputs, ImageFiles) else p.inputs for p in (train, test)
    )
    methods = {
        "cross-entropy": cross_entropy_settings(),
        "fvvc": {"guide": "fvvc"},
        "lvvc": {"guide": "lvvc"},
    }

    def measured(settings: dict[str, Any]) -> dict[str, float]:
        model = VBClassifier(encoder=encoder, latent_dim=64, epochs=epochs, mixup=0, augmix=0, **settings)
        nll = -np.mean(model.fit(x_train, train.labels).log_prob(x_test, test.labels))
        return {"accuracy": model.score(x_test, test.labels), "nll": float(nll)}

    case = f"{short_name(data)}, {encoder}, {epochs} epochs"
    jobs = {f"{case}/{name}": partial(measured, settings) for name, settings in methods.items()}
    print(means(run_missing(jobs, results)).round(4))
