"""Both guides beside cross-entropy with more classes than latent dimensions (k = 64)."""

import numpy as np
import tyro
from baselines.point import cross_entropy_settings

from pyro_vbc import VBClassifier
from pyro_vbc.data.examples import ImageFiles, Reading
from pyro_vbc.data.readers.sources import read_for_testing
from pyro_vbc.evaluation.origin import split_off_test


def main(data: str = "cifar100", encoder: str = "cnn", epochs: int = 15) -> None:
    """The data's test part is split 80:20, so that the script needs no more than that part."""
    train, test, _ = split_off_test(read_for_testing(data, Reading()), 0.2, seed=0)
    assert test is not None
    x_train, x_test = (
        p.inputs.paths if isinstance(p.inputs, ImageFiles) else p.inputs for p in (train, test)
    )
    methods = {
        "cross-entropy": cross_entropy_settings(),
        "fvvc": {"guide": "fvvc"},
        "lvvc": {"guide": "lvvc"},
    }
    for name, settings in methods.items():
        model = VBClassifier(
            encoder=encoder, latent_dim=64, epochs=epochs, mixup=0, augmix=0, **settings
        ).fit(x_train, train.labels)
        nll = -np.mean(model.log_prob(x_test, test.labels))
        print(f"{name}: accuracy {model.score(x_test, test.labels):.4f}, NLL {nll:.3f}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
