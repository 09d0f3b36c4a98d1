"""Each class's typical rows. Without random labels, they are the only way to judge a classifier."""

import warnings
from dataclasses import dataclass
from typing import Self

import numpy as np

from pyro_vbc.data.examples import Examples, Table
from pyro_vbc.data.rows import Rows, subsample_evenly
from pyro_vbc.data.tables.cells import as_text
from pyro_vbc.data.tables.schema import TableSchema
from pyro_vbc.errors import DataWarning, listing
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.report import cases, page
from pyro_vbc.utils.formatting import percent

NOTHING_CLAIMED = (
    "No labelled row was drawn at random, so no accuracy or coverage is known, and no row is automated."
)
_MOST_ROWS = 5000
_ROWS_A_CLASS = 3
_CLASSES_IN_REPORT = 200
_CLASSES_IN_TEXT = 20


@dataclass(frozen=True)
class TypicalRows:
    predictor: Predictor
    examples: Examples
    rows: Rows
    by_class: dict[str, np.ndarray]
    """The positions of the rows that are taken for each class, surest first. The commonest class is first."""

    @classmethod
    def of(cls, predictor: Predictor, examples: Examples) -> Self:
        examples = examples[subsample_evenly(np.arange(len(examples)), _MOST_ROWS)]
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            rows = predictor.schema.encode(examples.inputs)
        probs = predictor.probs(predictor.featurizer.backbone_features(rows))
        surest_first = np.argsort(-probs.max(1), kind="stable")
        likeliest = probs.argmax(1)[surest_first]
        commonest_first = np.argsort(-np.bincount(likeliest, minlength=probs.shape[1]), kind="stable")
        by_class = {
            predictor.task.names[label]: surest_first[likeliest == label] for label in commonest_first
        }
        return cls(predictor, examples, rows, by_class)

    def section(self) -> page.Section:
        shown = {name: own[:_ROWS_A_CLASS] for name, own in list(self.by_class.items())[:_CLASSES_IN_REPORT]}
        positions = np.concatenate(list(shown.values()))
        names = [name for name, own in shown.items() for _ in own]
        facts = {"taken for": names, "its share of the rows": list(map(self._share, names))}
        rows = cases.shown(self.predictor, self.examples[positions], self.rows.subset(positions), facts, "")
        advice = "If a class's rows look wrong, describe it better, or label a few of its rows."
        return page.Section("Typical rows", [page.text(NOTHING_CLAIMED, advice, self._without_rows()), rows])

    def as_text(self) -> str:
        lines = [NOTHING_CLAIMED, "Each class's share of the rows, and its most typical row:"]
        listed = [(name, own[0]) for name, own in self.by_class.items() if len(own)]
        for name, position in listed[:_CLASSES_IN_TEXT]:
            lines.append(f"{cases.cut(name, 24):<24} {self._share(name):>6}  {self._in_short(position)}")
        if len(listed) > _CLASSES_IN_TEXT:
            lines.append("The report has more classes.")
        return "\n".join(filter(None, [*lines, self._without_rows()]))

    def _share(self, name: str) -> str:
        return percent(len(self.by_class[name]) / len(self.examples))

    def _without_rows(self) -> str:
        empty = [name for name, own in self.by_class.items() if not len(own)]
        return f"No row is taken for {listing(empty, 5)}." if empty else ""

    def _in_short(self, position: int) -> str:
        """The row's text, or else the name of its file or its number."""
        schema, inputs = self.predictor.schema, self.examples.inputs
        if isinstance(schema, TableSchema) and schema.texts and isinstance(inputs, Table):
            name = schema.match(inputs)[schema.used.index(schema.texts[0])]
            return repr(cases.cut(as_text(inputs.frame[name].iloc[position]), 70))
        row_id = str(self.examples.ids[position])
        return f"row {row_id}" if row_id.isdigit() else row_id
