"""Fits and measures several methods over several seeds, keeping whatever is finished."""

import hashlib
import json
import sys
import timeit
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from benchmarks.timing import clock_for

from baselines.methods import find_method, fit_method, has_latent, stored_name
from pyro_vbc.data.examples import Examples, ReadOptions
from pyro_vbc.data.readers import sources
from pyro_vbc.data.schema import Missing
from pyro_vbc.errors import InputError, listing
from pyro_vbc.evaluation import geometry, measure, shift
from pyro_vbc.fit.screen import screen
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.report.results import Findings
from pyro_vbc.settings.config import Config, Options, checked_config
from pyro_vbc.store.provenance import absolute, read_options_for, short_name, split_off_test
from pyro_vbc.utils.files import to_json, write_whole

CURVE_SHARES = np.linspace(0, 1, 101)
_ANGLE_ROWS, _ANGLE_CLASSES = 2000, 20
_TIMED_ROWS = 2000
_PAIRED = {"accuracy": "top-1", "nll": "NLL"}


@dataclass(kw_only=True)
class Comparison(Options):
    """Compare methods on one encoder, budget and split."""

    objective: Literal["elbo", "paper"] = "elbo"
    """As for pyro-vbc train."""
    prior: str = "orthogonal"
    """The prior of every method that names none."""
    members: int | None = 1
    """As for pyro-vbc train, but one unless you say otherwise, as in the paper."""
    data: str = "digits"
    """As for pyro-vbc train."""
    target: str | None = None
    """A table's label column."""
    methods: tuple[str, ...] = ("ce", "lvvc", "fvvc")
    """docs/results.md lists them. A .py file stands for the model with your own parts."""
    seeds: int = 3
    """Runs of each method."""
    encoder: str = "auto"
    """As for pyro-vbc train."""
    ensemble_size: int = 5
    """Networks in the ensemble."""
    ood: tuple[str, ...] = ()
    """Unfamiliar data."""
    hold_out: tuple[str, ...] = ()
    """Classes to leave out of training. Their test rows are then the unfamiliar set "held-out"."""
    corruptions: bool = False
    """Generate the 19 corruptions at 5 levels."""
    corruptions_dir: Path | None = None
    """Read the official CIFAR-10-C or CIFAR-100-C files."""
    corruption_rows: int | None = None
    """Images for each corruption and level."""
    train_rows: int | None = None
    """Fit on a fixed sample of this many rows."""
    test_rows: int | None = None
    """Measure on a fixed sample of this many test rows, and as many of each unfamiliar set."""
    out: Path = Path("runs/compare")
    """Keeps checkpoints and results. What it holds is not done again."""
    json: bool = False
    """Print JSON."""

    def with_local_data(self, copies: dict[str, str]) -> "Comparison":
        """The same comparison, with local copies in place of the data sets that they are named for."""
        data, *ood = (copies.get(name, name) for name in (self.data, *self.ood))
        return replace(self, data=data, ood=tuple(ood))


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str, sort_keys=True).encode()).hexdigest()[:8]


def _sample(examples: Examples, most: int | None) -> Examples:
    return examples[np.sort(np.random.default_rng(0).permutation(len(examples))[:most])] if most else examples


def _prediction_cost(run: Predictor, test: Examples) -> float:
    """Microseconds a row for the probabilities, at the best of three tries."""
    rows = run.schema.encode(_sample(test, _TIMED_ROWS).inputs, Missing())
    timer = timeit.Timer(lambda: run.probs(rows), timer=clock_for(run.device.type))
    return 1e6 * min(timer.repeat(3, number=1)) / len(rows)


class _Bench:
    """Reads the data, and makes the corruptions, once and only if something is left to measure."""

    def __init__(self, asked: Comparison) -> None:
        self.asked = asked
        self.parts: tuple[Examples, Examples] | None = None
        self.held_out: Examples | None = None
        self.cases: list[Any] = []

    def data(self) -> tuple[Examples, Examples]:
        if self.parts is None:
            target = (self.asked.target,) if self.asked.target else ()
            train, test = sources.read_for_training(self.asked.data, ReadOptions(target))
            if test is None:
                train, test, _ = split_off_test(screen(train, Config()), 0.2, seed=0)
            assert test is not None
            if self.asked.hold_out:
                self.held_out = _sample(test[self._is_held_out(test)], self.asked.test_rows)
                train, test = (part[~self._is_held_out(part)] for part in (train, test))
            self.parts = _sample(train, self.asked.train_rows), _sample(test, self.asked.test_rows)
        return self.parts

    def _is_held_out(self, examples: Examples) -> np.ndarray:
        names = np.asarray(examples.labels).astype(str)
        if missing := sorted(set(self.asked.hold_out) - set(names.flat)):
            raise InputError(
                f"--hold-out names {listing(missing)}, and the classes are {listing(np.unique(names))}"
            )
        return np.isin(names, self.asked.hold_out)

    def measure(self, method: str, run: Predictor) -> dict[str, Any]:
        asked, evaluation = self.asked, measure.evaluate(run, self.data()[1])
        findings, reading = Findings(asked.data, evaluation), read_options_for(run, ReadOptions())
        findings.add_unfamiliar(run, list(asked.ood), reading, lambda rows: _sample(rows, asked.test_rows))
        if self.held_out:
            findings.unfamiliar["held-out"] = measure.predict(run, run.schema.encode(self.held_out.inputs))
        if not has_latent(method):
            del evaluation.prediction.scores["prior_density"]
        if asked.corruptions_dir:
            findings.shift = shift.official(run, asked.corruptions_dir, asked.corruption_rows)
        elif asked.corruptions:
            self.cases = self.cases or list(shift.generated_cases(run, evaluation, asked.corruption_rows))
            findings.shift = shift.measure(run, self.cases, shift.GENERATED)
        curves = {
            name: {
                score: np.quantile(other.scores[score], CURVE_SHARES).round(5).tolist()
                for score in ("confidence", "entropy")
            }
            for name, other in findings.unfamiliar.items()
        }
        rows, names = (
            slice(None, None, len(evaluation.y) // _ANGLE_ROWS + 1),
            run.task.names[:_ANGLE_CLASSES],
        )
        embedding = evaluation.prediction.embedding[rows, : getattr(run.network.q, "dim", None)]
        angles = geometry.class_angles(embedding, evaluation.y[rows, None] == np.arange(len(names)))
        by_epoch = [epoch.get("val_accuracy") for epoch in run.record.history]
        by_epoch += [None] * (run.plan.epochs - len(by_epoch))
        return {name: part for name, part in findings.figures().items() if name != "classes"} | {
            "predict_microseconds": _prediction_cost(run, self.data()[1]),
            "plots": {
                "curves": curves,
                "angles": angles.round(2).tolist(),
                "classes": names,
                "by_epoch": by_epoch,
            },
        }


def compare(asked: Comparison) -> dict[str, dict[str, Any]]:
    """For each method, the `summary` of what `evaluate --json` gives, its cost and its "plots".

    Its "paired" figures are the differences from the first method.
    """
    run = runner(asked)
    runs = {method: [run(method, seed) for seed in range(asked.seeds)] for method in asked.methods}
    baseline = runs[asked.methods[0]]
    return {method: summary(own) | {"paired": _paired(own, baseline)} for method, own in runs.items()}


def _paired(runs: list[dict[str, Any]], baseline: list[dict[str, Any]]) -> dict[str, Any]:
    """The mean difference between runs of the same seed, and its standard error over the seeds."""
    figures = {}
    for name in _PAIRED:
        gaps = [own["test"][name] - other["test"][name] for own, other in zip(runs, baseline, strict=True)]
        spread = _spread(gaps)
        figures[name] = {"diff": float(np.mean(gaps)), "se": spread and spread / len(gaps) ** 0.5}
    return figures


def runner(asked: Comparison) -> Callable[[str, int], dict[str, Any]]:
    """A function from a method and a seed to that run's figures."""
    if asked.seeds < 1 or asked.ensemble_size < 1:
        raise InputError("--seeds and --ensemble-size must be 1 or more")
    for method in asked.methods:
        find_method(method)
    shared = {
        field.name: getattr(asked, field.name) for field in fields(Config) if hasattr(asked, field.name)
    }
    training = checked_config(shared | {"device": "auto"}).to_json() | {
        "data": absolute(asked.data),
        "target": asked.target,
    }
    training |= {name: value for name in ("hold_out", "train_rows") if (value := getattr(asked, name))}
    folder = asked.out / f"{short_name(asked.data)}-{_digest(training)}"
    measuring = [
        [absolute(name) for name in asked.ood],
        asked.corruptions,
        asked.corruptions_dir,
        asked.corruption_rows,
        asked.test_rows,
    ]
    bench = _Bench(asked)

    def run(method: str, seed: int) -> dict[str, Any]:
        key = _digest([*measuring, asked.ensemble_size * find_method(method).is_ensemble])
        path = folder / f"{stored_name(method)}-{seed}-{key}.json"
        if not path.exists():
            print(f"{method}, seed {seed}", file=sys.stderr)
            config = checked_config(shared | {"seed": seed})
            fitted = fit_method(method, bench.data()[0], config, folder, asked.ensemble_size)
            write_whole(path, to_json(bench.measure(method, fitted)).encode())
        return json.loads(path.read_text())

    return run


def summary(runs: list[dict[str, Any]]) -> dict[str, Any]:
    """The means over the runs, with their "spread"."""
    figures = [{name: value for name, value in run.items() if name != "plots"} for run in runs]
    return _across(runs, np.mean) | {"spread": _across(figures, _spread), "seeds": len(runs)}


def _spread(values: list[float]) -> float | None:
    return float(np.std(values, ddof=1)) if len(values) > 1 else None


def _across(runs: list[Any], reduce: Any) -> Any:
    """Reduces the numbers at each place of equally shaped JSON values."""
    first = runs[0]
    if isinstance(first, dict):
        return {name: _across([run[name] for run in runs], reduce) for name in first}
    if isinstance(first, list):
        return [_across(list(values), reduce) for values in zip(*runs, strict=True)]
    return first if isinstance(first, str) else None if None in runs else reduce(runs)


def markdown(found: dict[str, dict[str, Any]]) -> str:
    """Mean ± standard deviation over the seeds."""
    first = next(iter(found.values()))
    columns: dict[str, tuple[str, ...]] = {
        title: ("test", name)
        for title, name in (
            ("top-1", "accuracy"),
            ("top-5", "top5_accuracy"),
            ("NLL", "nll"),
            ("ECE", "ece"),
            ("raw ECE", "raw_ece"),
        )
    }
    if "shift" in first:
        columns |= {"shifted top-1": ("shift", "accuracy"), "shifted ECE": ("shift", "ece")}
    for name in first["ood"]:
        columns[f"{name}: entropy AUROC"] = ("ood", name, "scores", "entropy", "auroc")
        columns[f"{name}: default AUROC"] = ("ood", name, "auroc")

    def cell(figures: dict[str, Any], path: tuple[str, ...]) -> str:
        mean, spread = figures, figures["spread"]
        for key in path:
            mean, spread = mean[key], spread[key]
        return f"{mean:.4f}" + ("" if spread is None else f" ± {spread:.4f}")

    rows = [
        [method, *(cell(figures, path) for path in columns.values())] for method, figures in found.items()
    ]
    return markdown_table(["method", *columns], rows)


def paired_markdown(found: dict[str, dict[str, Any]]) -> str:
    """Mean difference from the first method ± its standard error."""
    first, *others = found

    def cell(gap: dict[str, Any]) -> str:
        return f"{gap['diff']:+.4f}" + ("" if gap["se"] is None else f" ± {gap['se']:.4f}")

    rows = [[method, *map(cell, found[method]["paired"].values())] for method in others]
    return markdown_table([f"difference from {first}, ± standard error", *_PAIRED.values()], rows)


def markdown_table(head: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])
