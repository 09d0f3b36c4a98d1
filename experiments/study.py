"""The comparisons behind docs/results.md, sized for two CPU cores. Each writes one result file."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import tyro
from baselines.comparison import Comparison, compare

from pyro_vbc.cli import guarded
from pyro_vbc.errors import InputError, listing
from pyro_vbc.files import write_whole

RESULTS = Path(__file__).parent / "results"
Study = Literal["shift", "fashion", "held-out", "mnist", "cifar10", "cifar10-short", "digits"]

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
    "shift": [replace(_FASHION, epochs=None, methods=(*PAPERS_FOUR, "distance", "members", "ensemble"))],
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
    "cifar10": [replace(_CIFAR, epochs=30, methods=PAPERS_FOUR)],
    "cifar10-short": [replace(_CIFAR, epochs=3, methods=("ce-raw", "ce", "fvvc", "lvvc"))],
}
_PLOTS = {"mnist": ("angles", "classes"), "cifar10": ("curves",), "cifar10-short": ("curves",)}


def _headline(figures: dict[str, Any]) -> dict[str, float | None]:
    test, shift = figures["test"], figures.get("shift", {})
    flat = {name: test[name] for name in ("accuracy", "top5_accuracy", "nll", "ece", "raw_nll", "raw_ece")}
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
    kept: dict[str, Any] = {"mean": _headline(figures), "spread": _headline(figures["spread"])}
    kept |= {name: figures[name] for name in ("seeds", "predict_microseconds")}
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
    out: Path = Path("runs/compare"),
    local: dict[str, str] | None = None,
    results: Path = RESULTS,
) -> None:
    """
    Args:
        study: Which to run. It resumes, and trains nothing twice.
        methods: Only these of the study's methods. Two commands may run different ones side by side.
        out: Keeps the checkpoints.
        local: Pairs of a data set's name and a local copy of that name, to read in its place.
        results: The folder of the result file, in which each method's line is replaced when it finishes.
    """
    paths, path = local or {}, results / f"{study}.json"
    parts = {method: asked for asked in STUDIES[study] for method in asked.methods}
    if unknown := [method for method in methods if method not in parts]:
        raise InputError(
            f"the study {study} has no {listing(unknown)}: choose from {listing(parts, len(parts))}"
        )
    results.mkdir(parents=True, exist_ok=True)
    for method in methods or parts:
        asked = parts[method]
        data, *ood = (paths.get(name, name) for name in (asked.data, *asked.ood))
        figures = compare(replace(asked, methods=(method,), data=data, ood=tuple(ood), out=out))[method]
        found = (json.loads(path.read_text()) if path.exists() else {}) | {method: _kept(study, figures)}
        lines = [f"{json.dumps(name)}: {json.dumps(found[name])}" for name in parts if name in found]
        write_whole(path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())


if __name__ == "__main__":
    sys.exit(guarded(lambda: tyro.cli(main)))
