"""How much each column or word of a row moves its probabilities.

Cells are exchanged in rows that are already encoded, so nothing is parsed twice, and all variants of a row
pass the network as one batch. Only probabilities are read, so any encoder, guide and likelihood will do.
"""

import math
import re
from dataclasses import dataclass
from functools import partial
from itertools import compress

import numpy as np

from pyro_vbc.data.examples import Inputs, Table
from pyro_vbc.data.rows import Rows
from pyro_vbc.data.tables.cells import UNSPACED
from pyro_vbc.data.tables.columns.text import Text, cell_texts
from pyro_vbc.data.tables.schema import TableSchema
from pyro_vbc.errors import InputError
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.stats.shapley import Model, exact_values, sampled_values

MAX_EXACT = 8
"""With up to this many columns or words, every subset of them is tried."""
MAX_WORDS = 100
"""A longer text is cut into this many runs of words, or fewer."""
_VARIANTS_OF_ROW = 2000
_VARIANTS_OF_TEXT = 400
"""About how many variants are predicted where the values are estimated."""
_WORD = re.compile(rf"(?:[{UNSPACED}]|[^\s{UNSPACED}]+)\s*")


@dataclass(frozen=True)
class Attribution:
    """One row's probabilities, divided among its F columns or words."""

    names: list[str]
    """The columns that are learnt from, or the words with the spaces that follow them."""
    values: np.ndarray
    """[F, C]."""
    base: np.ndarray
    """[C], the probabilities with all F taken away. With the values, they add up to the row's."""


def explainable_schema(predictor: Predictor) -> TableSchema:
    """The predictor's schema. Raises InputError if its answers cannot be explained."""
    schema = predictor.schema
    if not isinstance(schema, TableSchema):
        raise InputError("only answers on tables and texts can be explained, and this model reads images")
    if schema.fields and not predictor.summary.background.is_fitted:
        raise InputError(
            "this run holds no summary of its rows to explain against: give it labelled rows, "
            "with recalibrate or pyro-vbc calibrate"
        )
    return schema


def by_column(predictor: Predictor, rows: Rows, rough: bool = False) -> list[Attribution]:
    """An absent column has a background row's cell, and an absent text is empty.

    A `rough` estimate takes the fewest variants. It is good enough for a mean over many rows.
    """
    schema = explainable_schema(predictor)
    names = [column.name for column in schema.used]
    owners = _owners(schema)
    fields = (
        predictor.summary.background.rows.cpu().numpy() if schema.fields else np.zeros((1, 0), np.float32)
    )
    background = np.hstack([fields, *(text.blank.repeat(len(fields), 0) for text in schema.texts)])
    absent = predictor.probs(Rows.of(background))
    base = absent.mean(0, dtype=float)

    def model(row: np.ndarray, chosen: np.ndarray, is_present: np.ndarray) -> np.ndarray:
        def fetch(variants: np.ndarray | slice) -> np.ndarray:
            return np.where(is_present[variants][:, owners], row, background[chosen[variants]])

        return predictor.probs(Rows(len(chosen), fetch))

    attributions = []
    for position, present in enumerate(predictor.probs(rows)):
        row = rows.take(slice(position, position + 1)).numpy()
        is_same = (row == background) | (np.isnan(row) & np.isnan(background))
        differs = np.zeros((len(background), len(names)), bool)
        background_rows, places = np.nonzero(~is_same)
        differs[background_rows, owners[places]] = True
        values = _values(partial(model, row), differs, absent, present, 0 if rough else _VARIANTS_OF_ROW)
        attributions.append(Attribution(names, values, base))
    return attributions


def by_word(
    predictor: Predictor, rows: Rows, column: Text, texts: list[str], rough: bool = False
) -> list[Attribution]:
    """An absent word is cut out of its text. `texts` are the rows' cells in `column`."""
    schema = explainable_schema(predictor)
    slots = _owners(schema) == schema.used.index(column)

    def model(row: np.ndarray, words: list[str], _: np.ndarray, is_present: np.ndarray) -> np.ndarray:
        variants = row.repeat(len(is_present), 0)
        shortened = ["".join(compress(words, is_kept)).strip() for is_kept in is_present]
        variants[:, slots] = column.encode_texts(shortened).toarray()
        return predictor.probs(Rows.of(variants))

    attributions = []
    for position, (text, present) in enumerate(zip(texts, predictor.probs(rows), strict=True)):
        row = rows.take(slice(position, position + 1)).numpy()
        words = words_of(text)
        without_text = row.copy()
        without_text[:, slots] = column.blank
        absent = predictor.probs(Rows.of(without_text))
        differs = np.ones((1, len(words)), bool)
        values = _values(
            partial(model, row, words), differs, absent, present, 0 if rough else _VARIANTS_OF_TEXT
        )
        attributions.append(Attribution(words, values, absent[0].astype(float)))
    return attributions


def texts_in(schema: TableSchema, inputs: Inputs, column: Text) -> list[str]:
    """The cells of a text column, as the network reads them."""
    table = Table(schema.cells_of(inputs, [column.name]))
    codes, texts = cell_texts(table, column.name)
    return [texts[code] for code in codes]


def words_of(text: str) -> list[str]:
    """Pieces that join up to the text again. An empty text has one empty piece."""
    words = _WORD.findall(text) or [""]
    run = math.ceil(len(words) / MAX_WORDS)
    return ["".join(words[start : start + run]) for start in range(0, len(words), run)]


def _values(
    model: Model, differs: np.ndarray, absent: np.ndarray, present: np.ndarray, variants: int
) -> np.ndarray:
    """[F, C]. With no `variants` to spend, each background row gets one pair of paths."""
    if variants and differs.shape[1] <= MAX_EXACT:
        return exact_values(model, differs, absent, present)
    pairs = max(1, round(variants / (2 * differs.size)))
    return sampled_values(model, differs, absent, present, pairs)


def _owners(schema: TableSchema) -> np.ndarray:
    """For each value of an encoded row, the position of its column in `schema.used`."""
    positions = {column.name: position for position, column in enumerate(schema.used)}
    of_slots = [text.name for text in schema.texts for _ in range(text.slots)]
    return np.array([positions[name] for name in (*schema.field_columns, *of_slots)])
