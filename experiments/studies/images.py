"""The comparisons behind docs/results.md, sized for two CPU cores. Each writes one result file."""

import json
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, Literal

import paper
import tyro
from baselines.comparison import Comparison, runner
from runner import RESULTS_FOLDER, write_runs

from pyro_vbc.errors import InputError, listing

Study = Literal["shift", "fashion", "held-out", "mnist", "cifar10", "cifar10-full", "digits"]

LOSSES = ("ce", "sphereface", "rbf", "focal", "anchor", "opl", "lvvc-free", "lvvc", "fvvc-free", "fvvc")
SETTINGS = ("lvvc-kl0", "lvvc-kl1", "lvvc-learnt-scale", "lvvc-paper-objective", "lvvc-literal")
SAMPLERS = ("ce-raw", "ll-dropout", "laplace", "vbll", "ensemble")
PAPERS_FOUR = ("ce-raw", "ce", "lvvc", "fvvc")
_BASE = Comparison(corruption_rows=300)
_FASHION = replace(_BASE, data="fashion-mnist", epochs=1, ood=("mnist",), corruptions=True)
_CIFAR = replace(
    _BASE, data="cifar10", encoder="resnet20", seeds=1, ood=("cifar100", "mnist"), corruptions=True
)
STUDIES: dict[Study, list[Comparison]] = {
    "digits": [Comparison(methods=("ce", "lvvc", "fvvc"))],
    "shift": [
        replace(
            _FASHION,
            epochs=None,
            methods=(*PAPERS_FOUR, "label-smoothing", "distance", "members", "ensemble"),
        )
    ],
    "fashion": [
        replace(_FASHION, methods=(*LOSSES, *SETTINGS, *SAMPLERS)),
        replace(_FASHION, methods=("mc-dropout",), num_draws=10),
    ],
    "held-out": [
        replace(
            _FASHION,
            methods=("ce", "ensemble", "lvvc"),
            hold_out=("7", "8", "9"),
            ood=(),
            corruptions=False,
        )
    ],
    "mnist": [
        replace(
            _BASE,
            data="mnist",
            encoder="resnet20",
            epochs=1,
            train_rows=15_000,
            test_rows=4000,
            batch_size=32,
            seeds=1,
            methods=("ce", "lvvc-free", "lvvc", "fvvc-free", "fvvc"),
        )
    ],
    "cifar10": [replace(_CIFAR, epochs=30, methods=(*PAPERS_FOUR, "label-smoothing"))],
    "cifar10-full": [
        replace(
            paper.CIFAR,
            data="cifar10",
            encoder="resnet20",
            methods=("ce-raw", "ce", "lvvc-raw", "lvvc", "fvvc-raw", "fvvc"),
            ood=_CIFAR.ood,
            corruptions=True,
            corruption_rows=_CIFAR.corruption_rows,
        )
    ],
}
_PLOTS = {"mnist": ("angles", "classes"), "cifar10-full": ("curves", "angles")}


def _headline(figures: dict[str, Any]) -> dict[str, float | None]:
    test, shift = figures["test"], figures.get("shift", {})
    flat = {name: test[name] for name in ("accuracy", "top5_accuracy", "nll", "ece", "raw_nll", "raw_ece")}
    flat["predict_microseconds"] = figures["predict_microseconds"]
    flat |= {
        f"shift {name}": shift[name] for name in ("accuracy", "ece", "main_accuracy", "main_ece") if shift
    }
    for data, found in figures["ood"].items():
        flat |= {
            f"{data} {name}": one["auroc"] for name, one in {"default": found, **found["scores"]}.items()
        }
    return flat


def _kept(study: Study, figures: dict[str, Any]) -> dict[str, Any]:
    """Only what the page shows."""
    kept: dict[str, Any] = {"figures": _headline(figures)}
    kept["plots"] = {name: figures["plots"][name] for name in _PLOTS.get(study, ())}
    if study == "shift":
        each = figures["shift"]["corruptions"].items()
        levels = {kind: {name: found[name] for name in ("accuracy", "ece")} for kind, found in each}
        return _rounded(kept | {"shift": {"corruptions": levels}})
    return _rounded(kept)


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _rounded(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_rounded(inner) for inner in value]
    return round(value, 4) if isinstance(value, float) else value


def main(
    study: tyro.conf.Positional[Study],
    methods: tuple[str, ...] = (),
    seeds: tuple[int, ...] = (),
    out: Path = Path("runs/compare"),
    local: dict[str, str] | None = None,
    results: Path = RESULTS_FOLDER,
) -> None:
    """
    Args:
        study: Which to run. It resumes, and trains nothing twice.
        methods: Only these of the study's methods. Two commands may run different ones side by side.
        seeds: Only these of its seeds, which count from 0.
        out: Keeps the checkpoints.
        local: Pairs of a data set's name and a local copy of that name, to read in its place.
        results: The folder of the result file, which keeps each finished run. What it holds is not run again.
    """
    path = results / f"{study}.json"
    known = [method for asked in STUDIES[study] for method in asked.methods]
    if unknown := [method for method in methods if method not in known]:
        raise InputError(
            f"the study {study} has no {listing(unknown)}: choose from {listing(known, len(known))}"
        )
    results.mkdir(parents=True, exist_ok=True)

    def finished() -> dict[str, Any]:
        saved = json.loads(path.read_text()) if path.exists() else {}
        return {key: run for key, run in saved.items() if "/" in key}

    for asked in STUDIES[study]:
        run = runner(replace(asked.with_local_data(local or {}), out=out))
        for seed, method in product(seeds or range(asked.seeds), asked.methods):
            if method in (methods or known) and (key := f"{method}/{seed}") not in finished():
                runs = {key: _kept(study, run(method, seed))} | finished()
                order = sorted(runs, key=lambda name: (known.index(name.split("/")[0]), name))
                write_runs(path, {name: runs[name] for name in order})
