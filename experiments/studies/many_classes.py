"""Both guides beside the losses without a latent, with more classes than latent dimensions (k = 64)."""

from functools import partial
from pathlib import Path

from baselines.methods import fit_method
from runner import RESULTS_FOLDER, means, run_missing

from pyro_vbc.data.examples import ReadOptions
from pyro_vbc.data.readers.sources import read_for_testing
from pyro_vbc.evaluation.measure import evaluate
from pyro_vbc.fit.screen import screen
from pyro_vbc.settings.config import Config
from pyro_vbc.store.provenance import short_name, split_off_test

RESULTS = RESULTS_FOLDER / "many-classes.json"


def main(
    data: str = "cifar100",
    encoder: str = "cnn",
    epochs: int = 15,
    methods: tuple[str, ...] = ("ce", "ce-random-head", "label-smoothing", "lvvc", "fvvc"),
    seeds: int = 3,
    out: Path = Path("runs/many-classes"),
    results: Path = RESULTS,
) -> None:
    """The data's test part is split 80:20, so that the script needs no more than that part.

    Args:
        methods: As in compare.py.
        out: Keeps the checkpoints.
        results: A JSON file that keeps each finished run. What it holds is not run again.
    """
    train, test, _ = split_off_test(screen(read_for_testing(data, ReadOptions()), Config()), 0.2, seed=0)
    case = f"{short_name(data)}, {encoder}, {epochs} epochs"

    def measured(method: str, seed: int) -> dict[str, float]:
        assert test is not None
        config = Config(encoder=encoder, latent_dim=64, epochs=epochs, mixup=0, augmix=0, seed=seed)
        figures = evaluate(fit_method(method, train, config, out / case), test).figures
        return {name: figures[name] for name in ("accuracy", "nll")}

    jobs = {
        f"{case}/{method}/{seed}": partial(measured, method, seed)
        for seed in range(seeds)
        for method in methods
    }
    print(means(run_missing(jobs, results)).round(4))
