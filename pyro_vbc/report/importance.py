"""The report's section on which columns and words move the answers."""

from collections import defaultdict

import numpy as np
import pandas as pd

from pyro_vbc.data.rows import subsample_evenly
from pyro_vbc.data.tables.columns.text import Text
from pyro_vbc.data.tables.columns.tokens import Tokens
from pyro_vbc.data.tables.schema import TableSchema
from pyro_vbc.evaluation.measure import Evaluation
from pyro_vbc.predictor.explain import by_column, by_word, texts_in, words_of
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.report import plots
from pyro_vbc.report.page import Element, Section, figure, table, text

SHOWN = 15
_MAX_ROWS = 200
_LEAST_ROWS = 10
_VARIANTS = 100_000
"""How many variants of its rows a small table's model predicts for this section, in about a second."""
_TEXT_COST = 15
_BACKBONE_COST = 100
"""About how many times as long a variant takes with a text, and with a pretrained model."""


def section(predictor: Predictor, evaluation: Evaluation) -> Section | None:
    """None for images, and for a run that holds no background."""
    schema = predictor.schema
    if not isinstance(schema, TableSchema) or (schema.fields and not predictor.summary.background.is_fitted):
        return None
    variants = _affordable_variants(predictor, schema)
    blocks = [] if schema.only_text else _columns(predictor, schema, evaluation, variants)
    for column in schema.texts:
        blocks += _words(predictor, schema, evaluation, column, variants // len(schema.texts))
    return Section("What the answers rest on", blocks)


def _affordable_variants(predictor: Predictor, schema: TableSchema) -> int:
    cost = max(1, len(schema.fields) / 50, len(predictor.task.classes) / 20)
    if schema.texts:
        cost = max(cost, _TEXT_COST)
    if predictor.plan.frozen or any(isinstance(column, Tokens) for column in schema.texts):
        cost = max(cost, _BACKBONE_COST)
    return int(_VARIANTS / cost)


def _columns(
    predictor: Predictor, schema: TableSchema, evaluation: Evaluation, variants: int
) -> list[Element]:
    variants_of_row = 2 * max(1, len(predictor.summary.background.rows)) * len(schema.used)
    num_rows = min(_MAX_ROWS, variants // variants_of_row)
    if num_rows < _LEAST_ROWS:
        return [text("Ranking this table's columns would take long. Use explain, or predict --explain.")]
    positions = subsample_evenly(np.arange(len(evaluation.y)), num_rows)
    attributions = by_column(predictor, evaluation.rows.subset(positions), rough=True)
    likeliest = evaluation.prediction.probs[positions].argmax(1)
    effects = np.mean(
        [np.abs(one.values[:, label]) for one, label in zip(attributions, likeliest, strict=True)], 0
    )
    order = np.argsort(-effects, kind="stable")[:SHOWN]
    caption = (
        f"How far each column moves the probability of a row's likeliest label: the mean absolute Shapley "
        f"value over {len(positions)} test rows. This shows what the model uses, and not what causes a label."
    )
    if len(effects) > SHOWN:
        caption += f" The first {SHOWN} of {len(effects):,} columns are shown."
    names = [schema.used[position].name for position in order]
    return [figure(plots.ranked_bars(names, 100 * effects[order], "points of probability"), caption)]


def _words(
    predictor: Predictor, schema: TableSchema, evaluation: Evaluation, column: Text, variants: int
) -> list[Element]:
    texts = texts_in(schema, evaluation.examples.inputs, column)
    shuffled = np.random.default_rng(0).permutation(len(texts))
    # The labels take turns, or a rare label's words would hardly be seen.
    turns = pd.Series(shuffled).groupby(evaluation.prediction.probs[shuffled].argmax(1)).cumcount()
    candidates = shuffled[np.argsort(turns.to_numpy(), kind="stable")][:_MAX_ROWS]
    spent = np.cumsum([2 * len(words_of(texts[row])) for row in candidates])
    positions = candidates[: max(1, np.count_nonzero(spent <= variants))]
    rows = evaluation.rows.subset(positions)
    values_of_word: dict[str, list[np.ndarray]] = defaultdict(list)
    for attribution in by_word(predictor, rows, column, [texts[row] for row in positions], rough=True):
        for word, values in zip(attribution.names, attribution.values, strict=True):
            values_of_word[word.strip().lower().rstrip(".,;:!?")].append(values)
    # One use says little, and such a word may be a name or a phone number.
    totals = {word: np.sum(values, 0) for word, values in values_of_word.items() if word and len(values) > 1}
    if not totals:
        return [text(f"No word of {column.name!r} recurs in the test rows that were explained.")]
    words = sorted(totals, key=lambda word: -totals[word].max())[:SHOWN]
    effects = np.array([100 * totals[word].max() / len(positions) for word in words])
    lines = []
    for word in words:
        uses = len(values_of_word[word])
        favoured = predictor.task.names[totals[word].argmax()]
        lines.append([word[:60], favoured, f"{uses:,}", f"{100 * totals[word].max() / uses:+.1f}"])
    caption = (
        f"The words of {column.name!r} that raise a label's probability most, as a mean over "
        f"{len(positions)} test rows, spread over the labels. Words used only once are left out."
    )
    return [
        figure(plots.ranked_bars(words, effects, "points of probability"), caption),
        table(["word", "speaks for", "uses", "points a use"], lines),
    ]
