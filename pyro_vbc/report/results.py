"""Turns measurements into metrics.json, the report and the table on standard output."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pyro_vbc.data.examples import Examples, ReadOptions
from pyro_vbc.data.readers import sources
from pyro_vbc.evaluation import measure
from pyro_vbc.fit.leaks import leak_warning
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.report import cases, page, sections, subgroups
from pyro_vbc.report.typical import TypicalRows
from pyro_vbc.store import folder as store
from pyro_vbc.store.provenance import short_name, shown_name
from pyro_vbc.utils.files import to_json, write_whole
from pyro_vbc.utils.formatting import fraction, percent


@dataclass
class Findings:
    """All that one command has measured."""

    name: str
    """What the report calls the labelled data."""
    evaluation: measure.Evaluation | None = None
    unfamiliar: dict[str, measure.Outputs] = field(default_factory=dict)
    shift: dict[str, Any] | None = None
    trained_on: Examples | None = None
    candidates: page.Section | None = None
    """The candidate classes among rows without labels."""
    typical: TypicalRows | None = None

    def add_unfamiliar(
        self,
        predictor: Predictor,
        names: list[str],
        reading: ReadOptions,
        pick: Callable[[Examples], Examples] = lambda rows: rows,
    ) -> None:
        """Reads and predicts each named source of unfamiliar rows. `pick` chooses the rows to use."""
        short_names = [short_name(source) for source in names]
        for source, short in zip(names, short_names, strict=True):
            examples = sources.read_for_testing(source, replace(reading, labelled=False))
            rows = predictor.schema.encode(pick(examples).inputs)
            name = short if short_names.count(short) == 1 else shown_name(source)
            self.unfamiliar[name] = measure.predict(predictor, rows)

    def figures(self) -> dict[str, Any]:
        if self.evaluation is None:
            return {"test": {}, "ood": {}}
        familiar = self.evaluation.prediction
        ood = {name: measure.detection_figures(familiar, other) for name, other in self.unfamiliar.items()}
        figures = {"test": self.evaluation.figures, "classes": self.evaluation.classes, "ood": ood}
        if self.evaluation.subgroups:
            figures["subgroups"] = self.evaluation.subgroups
        if self.evaluation.drift:
            figures["drift_reasons"] = self.evaluation.drift
        if self.shift:
            figures["shift"] = self.shift
        return figures


def record(predictor: Predictor, folder: Path, findings: Findings, is_test_split: bool) -> dict[str, Any]:
    """Adds the findings to the report and, if they are of the run's own test rows, to metrics.json."""
    figures = findings.figures()
    if is_test_split:
        earlier = store.read_json(folder, store.METRICS) if (folder / store.METRICS).exists() else {}
        merged = earlier | figures | {"ood": earlier.get("ood", {}) | figures["ood"]}
        write_whole(folder / store.METRICS, to_json(merged).encode())
    new_sections: dict[str, page.Section] = {}
    if findings.evaluation:
        new_sections = sections.of_evaluation(predictor, findings.evaluation)
        for name, prediction in findings.unfamiliar.items():
            new_sections[f"ood {name}"] = sections.of_unfamiliar(
                predictor, name, findings.evaluation.prediction, prediction, figures["ood"][name]
            )
    if findings.typical:
        new_sections["typical"] = findings.typical.section()
    elif findings.trained_on:
        new_sections["labels"] = cases.doubtful_labels(predictor, findings.trained_on)
    if findings.candidates:
        new_sections["candidates"] = findings.candidates
    if findings.shift:
        new_sections["shift"] = sections.of_shift(findings.shift)
    leaks = predictor.record.leaks
    alert = leak_warning(leaks) if leaks else ""
    page.extend(
        folder, new_sections, sections.of_training(predictor), "" if is_test_split else findings.name, alert
    )
    return figures


def table(predictor: Predictor, figures: dict[str, Any]) -> str:
    """The main figures, as text for the terminal."""
    test = figures["test"]
    if not test:
        return "No test rows, so nothing was measured."
    task = predictor.task
    lines = [f"{test['rows']:,} test rows".ljust(24) + "calibrated       raw"]
    for name in (*task.headline, task.nll, "ece", "brier"):
        raw = f"{test[f'raw_{name}']:10.4f}" if f"raw_{name}" in test else ""
        lines.append(_line(name, test[name]) + raw)
    if predictor.plan.ranks:
        lines.append(_line("mean absolute error", test["mean_absolute_error"], "steps"))
        lines.append(_line("quadratic kappa", test["quadratic_kappa"]))
        lines.append(_line("ranked probability", test["ranked_probability_score"], "score"))
    if "majority_accuracy" in test:
        lines.append(_line("commonest class alone", test["majority_accuracy"]))
    lines.append(_line("90% sets", test["coverage_90"], f"coverage, {test['set_size_90']:.2f} labels a row"))
    stated_rate = test["stated_false_alarm_rate"]
    lines.append(_line("OOD false alarms", test["false_alarm_rate"], f"(stated {stated_rate:.3f})"))
    classes = figures["classes"]
    present = [name for name in classes if classes[name]["rows"]]
    if present:
        name = min(present, key=lambda name: classes[name]["recall"])
        worst = classes[name]
        lines.append(_line("lowest recall", worst["recall"], f"of {worst['rows']:,} rows of {name!r}"))
    if "cost" in test:
        lines.append(
            _line("mean cost", test["cost"], f"({test['cost_of_likeliest']:.4g} by the likeliest class)")
        )
    if "drift_reasons" in figures:
        errors = percent(test["accepted_error_at_2pct"])
        remark = f"of the rows, with {errors} errors; they have drifted, so 2% is not promised"
        lines.append(_line("automated", test["accepted_at_2pct"], remark))
    elif "accepted_at_2pct" in test:
        lines.append(_line("automated at 2% errors", test["accepted_at_2pct"], "of the rows"))
    for name, ood in figures["ood"].items():
        lines.append(_line(f"OOD {name}", ood["auroc"], f"AUROC, {percent(ood['flagged'])} flagged"))
    shift = figures.get("shift")
    if shift:
        main_metric = next(iter(shift))
        lines += [_line(f"corrupted {name}", shift[name]) for name in (main_metric, "ece")]
    if "subgroups" in figures:
        lines += subgroups.as_text(figures["subgroups"])
    return "\n".join(lines)


def drift_text(drift: dict[str, Any]) -> str:
    """The figures of a drift check, as text for the terminal."""
    verdict = f"have drifted: {'; '.join(drift['reasons'])}" if drift["drifted"] else "have not drifted"
    shares = sorted(drift["class_shares"].items(), key=lambda pair: -pair[1])[:10]
    lines = [
        f"These {drift['rows']:,} rows {verdict}.",
        _line("flagged as unfamiliar", drift["flagged"]),
        _line("of new kinds", drift["new_share"], "as estimated"),
        _line(
            "expected accuracy", drift["expected_accuracy"], "if inputs still mean the labels that they did"
        ),
        *(_line(f"predicted {name}", share) for name, share in shares),
        *(_line(f"column {name}", size, "effect size") for name, size in drift["columns"].items()),
    ]
    return "\n".join(lines)


def _line(name: str, value: float, remark: str = "") -> str:
    # A long name takes the figure's padding, so that the figures stay in one column.
    return f"{name} {fraction(value):>{max(0, 33 - len(name))}} {remark}".rstrip()
