"""The report as an object that shows itself in a notebook."""

import html
import os
from dataclasses import dataclass
from pathlib import Path

from pyro_vbc.data.examples import Examples
from pyro_vbc.evaluation.measure import Evaluation
from pyro_vbc.fit.leaks import leak_warning
from pyro_vbc.labelling.discover import discover
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.report import cases, page, results, sections
from pyro_vbc.report.typical import TypicalRows
from pyro_vbc.utils.files import write_whole


@dataclass(frozen=True, repr=False)
class Report:
    """A self-contained page on a classifier and some labelled rows. Printed, it gives the main figures."""

    html: str
    summary: str

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the page to an HTML file."""
        write_whole(Path(path).expanduser(), self.html.encode(errors="backslashreplace"))

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and the notebook's apart.
        style = "width: 100%; height: 720px; border: 1px solid #dde1e6"
        content = html.escape(self.html)
        return f'<iframe sandbox title="pyro-vbc report" style="{style}" srcdoc="{content}"></iframe>'

    def __repr__(self) -> str:
        return self.summary


def report_on(predictor: Predictor, evaluation: Evaluation) -> Report:
    leaks = predictor.record.leaks
    chapters = {"": sections.of_evaluation(predictor, evaluation)}
    text = page.render(
        "VBClassifier", chapters, sections.of_training(predictor), leak_warning(leaks) if leaks else ""
    )
    return Report(text, results.table(predictor, results.Findings("", evaluation).figures()))


def report_on_unlabelled(predictor: Predictor, examples: Examples) -> Report:
    if not predictor.has_random_labels and predictor.task.is_multiclass:
        typical = TypicalRows.of(predictor, examples)
        chapters = {"": {"typical": typical.section()}}
        return Report(
            page.render("VBClassifier", chapters, sections.of_training(predictor), ""), typical.as_text()
        )
    rows = predictor.schema.encode(examples.inputs)
    section = cases.candidate_classes(predictor, examples, rows, discover(predictor, rows))
    text = page.render("VBClassifier", {"": {"candidates": section}}, sections.of_training(predictor), "")
    return Report(text, section.blocks[0]["text"])
