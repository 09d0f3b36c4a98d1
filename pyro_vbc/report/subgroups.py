"""The subgroups' figures as a table, for the report and for the terminal."""

from typing import Any

from pyro_vbc.errors import listing
from pyro_vbc.evaluation.measure import Evaluation
from pyro_vbc.evaluation.subgroups import CONFIDENCE
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.report.page import Section, table, text
from pyro_vbc.utils.formatting import percent

Figures = dict[str, dict[str, Any]]
"""The figures of each subgroup, by its name."""

_TITLES = {
    "accuracy": "accuracy",
    "coverage_90": "in its 90% set",
    "accepted_at_2pct": "automated at 2% errors",
    "accepted_error_at_2pct": "errors among those",
}


def section(predictor: Predictor, evaluation: Evaluation) -> Section:
    own = predictor.schema.subgroups
    if own is None:
        promise = "This run's promises hold over all rows. Train with --subgroups to keep them within each."
    else:
        promise = f"This run keeps its sets and its error bound within each value of {listing(own.columns)}."
    by_name = evaluation.subgroups
    titles = _titles(by_name)
    overview = [
        [name, f"{figures['rows']:,}", *(_cell(figures[metric]) for metric in titles)]
        for name, figures in by_name.items()
    ]
    worst = []
    for name, figures in by_name.items():
        if figures["class_coverage_90"]:
            label, coverage = _least_covered(figures)
            worst.append([name, label, f"{coverage['rows']:,}", _cell(coverage)])
    return Section(
        "Subgroups",
        [
            text(promise, f"In brackets are {CONFIDENCE:.0%} intervals."),
            table(["", "test rows", *titles.values()], overview),
            table(["", "class", "test rows", "in its 90% set"], worst, "The class that is covered least"),
        ],
    )


def as_text(by_name: Figures) -> list[str]:
    """Lines for the terminal."""
    lines = []
    for name, figures in by_name.items():
        lines += ["", f"{name}: {figures['rows']:,} rows, with {CONFIDENCE:.0%} intervals"]
        for metric, title in _titles(by_name).items():
            lines.append(f"  {title:<24}{_with_interval(figures[metric])}")
        if figures["class_coverage_90"]:
            label, coverage = _least_covered(figures)
            rows = f"{coverage['rows']:,} rows of {label!r}"
            lines.append(f"  {'class covered least':<24}{_with_interval(coverage)} of {rows}")
    return lines


def _titles(by_name: Figures) -> dict[str, str]:
    """A run without an error bound has no figures on automation."""
    first = next(iter(by_name.values()))
    return {metric: title for metric, title in _TITLES.items() if metric in first}


def _least_covered(figures: dict[str, Any]) -> tuple[str, dict[str, float]]:
    return min(figures["class_coverage_90"].items(), key=lambda pair: pair[1]["value"])


def _cell(share: dict[str, float]) -> str:
    """A word joiner keeps a browser from breaking the line inside the interval."""
    return _with_interval(share).replace("–", "–\u2060")


def _with_interval(share: dict[str, float]) -> str:
    if not share["rows"]:
        return "–"
    return f"{percent(share['value'])} ({100 * share['low']:.1f}–{100 * share['high']:.1f})"
