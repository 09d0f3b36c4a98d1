"""Turns measurements into metrics.json, the report and the table on standard output."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pyro_vbc.classifier import Classifier
from pyro_vbc.data.examples import Examples, Reading
from pyro_vbc.data.readers import sources
from pyro_vbc.evaluation import measure
from pyro_vbc.evaluation.origin import short_name
from pyro_vbc.files import to_json, write_whole
from pyro_vbc.report import page, sections
from pyro_vbc.store import folder as store


@dataclass
class Findings:
    name: str
    """What the report calls the labelled data."""
    evaluation: measure.Evaluation | None = None
    unfamiliar: dict[str, measure.Outputs] = field(default_factory=dict)
    shift: dict[str, Any] | None = None

    def add_unfamiliar(
        self,
        classifier: Classifier,
        names: list[str],
        reading: Reading,
        pick: Callable[[Examples], Examples] = lambda rows: rows,
    ) -> None:
        short = [short_name(name) for name in names]
        for source, name in zip(names, short, strict=True):
            examples = sources.read_for_testing(source, replace(reading, labelled=False))
            self.unfamiliar[name if short.count(name) == 1 else source] = measure.predict(
                classifier, classifier.schema.encode(pick(examples).inputs)
            )

    def figures(self) -> dict[str, Any]:
        if self.evaluation is None:
            return {"test": {}, "ood": {}}
        familiar = self.evaluation.prediction
        ood = {name: measure.detection_figures(familiar, other) for name, other in self.unfamiliar.items()}
        return {"test": self.evaluation.figures, "ood": ood} | ({"shift": self.shift} if self.shift else {})


def record(classifier: Classifier, folder: Path, findings: Findings, own: bool) -> dict[str, Any]:
    """Adds the findings to the report and, if they are of the run's `own` test rows, to metrics.json."""
    figures = findings.figures()
    if own:
        earlier = store.read_json(folder, store.METRICS) if (folder / store.METRICS).exists() else {}
        merged = earlier | figures | {"ood": earlier.get("ood", {}) | figures["ood"]}
        write_whole(folder / store.METRICS, to_json(merged).encode())
    new: dict[str, page.Section] = {}
    if findings.evaluation:
        new = sections.of_evaluation(classifier, findings.evaluation)
        for name, prediction in findings.unfamiliar.items():
            new[f"ood {name}"] = sections.of_unfamiliar(
                classifier, name, findings.evaluation.prediction, prediction, figures["ood"][name]
            )
    if findings.shift:
        new["shift"] = sections.of_shift(findings.shift)
    page.extend(folder, new, sections.of_training(classifier), chapter="" if own else findings.name)
    return figures


def table(classifier: Classifier, figures: dict[str, Any]) -> str:
    test = figures["test"]
    if not test:
        return "No test rows, so nothing was measured."
    task = classifier.task
    lines = [f"{test['rows']:,} test rows".ljust(24) + "calibrated       raw"]
    for name in (*task.headline, task.nll, "ece", "brier"):
        raw = f"{test[f'raw_{name}']:10.4f}" if f"raw_{name}" in test else ""
        lines.append(f"{name:<24}{test[name]:10.4f}{raw}")
    lines.append(
        f"{'90% sets':<24}{test['coverage_90']:10.4f} coverage, {test['set_size_90']:.2f} labels a row"
    )
    lines.append(
        f"{'OOD false alarms':<24}{test['false_alarm_rate']:10.4f} (stated "
        f"{test['stated_false_alarm_rate']:.3f})"
    )
    for name, ood in figures["ood"].items():
        lines.append(f"{'OOD ' + name:<23} {ood['auroc']:10.4f} AUROC, {ood['flagged']:.1%} flagged")
    if shift := figures.get("shift"):
        lines += [f"{'corrupted ' + name:<24}{shift[name]:10.4f}" for name in (next(iter(shift)), "ece")]
    return "\n".join(lines)
