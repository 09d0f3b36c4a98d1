"""Explanations in the forms that people read: a `shap.Explanation`, and a line of text for each row."""

from typing import Any

import numpy as np
import pandas as pd

from pyro_vbc.data.examples import Inputs
from pyro_vbc.data.rows import Rows
from pyro_vbc.data.tables.cells import as_text
from pyro_vbc.data.tables.columns.text import Text
from pyro_vbc.data.tables.schema import TableSchema
from pyro_vbc.errors import InputError, import_extra, listing
from pyro_vbc.predictor.explain import Attribution, by_column, by_word, explainable_schema, texts_in
from pyro_vbc.predictor.predictor import Predictor

LEAST_REASON = 0.0005
"""A value below this would be printed as +0.000, and is no reason."""
_WORDS_OF_COLUMN = 3
_CELL_CHARACTERS = 40
_EMPTY = "(empty)"


def explanation(predictor: Predictor, inputs: Inputs, words: str | None = None) -> Any:
    """The `shap.Explanation` of the columns, or of the words of the text column that `words` names."""
    shap = import_extra("shap", "explain", "explain")
    schema = explainable_schema(predictor)
    text_name = schema.only_text if words is None else words
    rows = schema.encode(inputs)
    if words is None and not text_name:
        attributions = by_column(predictor, rows)
        parts = _of_columns(schema, inputs, attributions)
    else:
        column = _text_column(schema, text_name)
        attributions = by_word(predictor, rows, column, texts_in(schema, inputs, column))
        parts = _of_words(attributions)
    base_values = np.stack([attribution.base for attribution in attributions])
    return shap.Explanation(base_values=base_values, output_names=predictor.task.names, **parts)


def _text_column(schema: TableSchema, name: str) -> Text:
    for column in schema.texts:
        if column.name == name:
            return column
    names = listing(column.name for column in schema.texts) or "none"
    raise InputError(f"words must name a column of free text, not {name!r}; the model has {names}")


def _of_columns(schema: TableSchema, inputs: Inputs, attributions: list[Attribution]) -> dict[str, Any]:
    """A column that is not learnt from has the value 0."""
    names = [column.name for column in schema.columns]
    learnt = np.stack([attribution.values for attribution in attributions])
    values = np.zeros((len(learnt), len(names), learnt.shape[2]))
    values[:, [column.learnt for column in schema.columns]] = learnt
    cells = schema.cells_of(inputs, names).reindex(columns=names)
    if all(dtype.kind in "iuf" for dtype in cells.dtypes):
        data = cells.to_numpy(float, na_value=np.nan)
    else:
        data = np.column_stack([_for_plots(cells[name]) for name in names])
    return {"values": values, "data": data, "feature_names": names}


def _for_plots(cells: pd.Series) -> np.ndarray:
    """[N] objects. shap's plots take a column of numbers or a column of texts, but not of both."""
    if all(isinstance(cell, int | float | np.number) for cell in cells.dropna()):
        return cells.to_numpy(object, na_value=np.nan)
    return np.array([as_text(cell) or _EMPTY for cell in cells], object)


def _of_words(attributions: list[Attribution]) -> dict[str, Any]:
    """Texts differ in length, so each gets an array of its own, as from shap's explainers."""
    values = np.empty(len(attributions), object)
    for position, attribution in enumerate(attributions):
        values[position] = attribution.values
    return {
        "values": values,
        "data": tuple(np.array(attribution.names, object) for attribution in attributions),
        "feature_names": [[word.strip() for word in attribution.names] for attribution in attributions],
    }


def main_reasons(
    predictor: Predictor, inputs: Inputs, rows: Rows, chosen: np.ndarray, count: int
) -> list[str]:
    """For each row, the `count` columns or words that raised the probability of its answer most, as text.

    `chosen` [N, C] marks each row's label or labels. Of several labels, the probabilities are summed.
    """
    schema = explainable_schema(predictor)
    texts = {column.name: (column, texts_in(schema, inputs, column)) for column in schema.texts}

    def strongest_words(name: str, row: int, most: int) -> list[tuple[str, float]]:
        column, cells = texts[name]
        (attribution,) = by_word(predictor, rows.subset(np.array([row])), column, [cells[row]])
        return [(_quoted(word), value) for word, value in _strongest(attribution, chosen[row], most)]

    if schema.only_text:
        return [_joined(strongest_words(schema.only_text, row, count)) for row in range(len(rows))]
    cells = schema.cells_of(inputs, [column.name for column in schema.used])
    lines = []
    for row, attribution in enumerate(by_column(predictor, rows)):
        reasons = []
        for name, value in _strongest(attribution, chosen[row], count):
            words = strongest_words(name, row, _WORDS_OF_COLUMN) if name in texts else []
            if words:
                reasons.append((f"{name} has {', '.join(word for word, _ in words)}", value))
            else:
                reasons.append((f"{name} = {_shortened(cells[name].iloc[row]) or _EMPTY}", value))
        lines.append(_joined(reasons))
    return lines


def _strongest(attribution: Attribution, is_chosen: np.ndarray, count: int) -> list[tuple[str, float]]:
    # For a label set with no label, the reasons are what lowered the labels' probabilities.
    support = attribution.values[:, is_chosen].sum(1) if is_chosen.any() else -attribution.values.sum(1)
    order = np.argsort(-support, kind="stable")[:count]
    return [(attribution.names[i], float(support[i])) for i in order if support[i] >= LEAST_REASON]


def _joined(reasons: list[tuple[str, float]]) -> str:
    return "; ".join(f"{reason} ({value:+.3f})" for reason, value in reasons)


def _quoted(word: str) -> str:
    return f'"{_shortened(word)}"'


def _shortened(cell: Any) -> str:
    is_fraction = isinstance(cell, float | np.floating) and np.isfinite(cell) and cell % 1
    text = f"{cell:.6g}" if is_fraction else " ".join(as_text(cell).split())
    return text if len(text) <= _CELL_CHARACTERS else text[: _CELL_CHARACTERS - 1] + "…"
