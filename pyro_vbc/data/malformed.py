"""Encodes a batch in which some rows cannot be read, so that the other rows still get their answers."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from pyro_vbc.data.examples import Inputs, Table, count
from pyro_vbc.data.images.schema import ImageSchema
from pyro_vbc.data.readers.compression import with_archive_names
from pyro_vbc.data.rows import Rows
from pyro_vbc.data.schema import Missing, Schema
from pyro_vbc.data.subgroups import UNSEEN
from pyro_vbc.data.tables.schema import TableSchema
from pyro_vbc.errors import InputError, MalformedRows


def encode_despite_faults(schema: Schema, inputs: Inputs, missing: Missing) -> Rows:
    """Like `schema.encode`, but a malformed row is encoded as a blank row, and `Rows.malformed` says why.

    A fault of the whole batch, such as an absent column, still raises InputError.
    """
    if not (isinstance(inputs, Table) and inputs.malformed):
        with suppress(MalformedRows):
            rows = _encode_all_or_none(schema, inputs, missing)
            return _with_blanks_for_broken_files(schema, rows) if rows.on_disk else rows
    problems = _problems_of_lines(inputs)
    while len(readable := np.flatnonzero(problems == "")):
        try:
            return _with_blank_rows(schema, _encode_all_or_none(schema, inputs[readable], missing), problems)
        except MalformedRows as fault:
            problems[readable[fault.rows]] = fault.problem
    return _with_blank_rows(schema, None, problems)


def _encode_all_or_none(schema: Schema, inputs: Inputs, missing: Missing) -> Rows:
    """An attempt that fails adds nothing to `missing`, or its empty cells would be counted twice."""
    counts = Missing()
    rows = schema.encode(inputs, counts)
    missing.update(counts)
    return rows


def _problems_of_lines(inputs: Inputs) -> np.ndarray:
    """[N] texts: what the file's reader found wrong with each row."""
    if isinstance(inputs, Table) and inputs.malformed:
        return np.array([inputs.malformed.get(line, "") for line in inputs.frame.index], object)
    return np.full(count(inputs), "", object)


def _blank_row(schema: Schema) -> np.ndarray:
    """One encoded row of empty cells, or one black image."""
    if isinstance(schema, ImageSchema):
        return np.zeros((1, *schema.shape), np.uint8)
    assert isinstance(schema, TableSchema)
    fields = np.full((1, len(schema.fields)), np.nan, np.float32)
    return np.hstack([fields, *(text.blank for text in schema.texts)])


def _with_blank_rows(schema: Schema, readable: Rows | None, problems: np.ndarray) -> Rows:
    """All N rows, from the `readable` ones and a text [N] that is empty for each of those."""
    is_readable = problems == ""
    position_among_readable = is_readable.cumsum() - 1
    blank = _blank_row(schema)

    def fetch(indices: np.ndarray | slice) -> np.ndarray:
        is_present = is_readable[indices]
        batch = blank.repeat(len(is_present), 0)
        if readable is not None and is_present.any():
            batch[is_present] = readable.fetch(position_among_readable[indices][is_present])
        return batch

    subgroups = None
    readable_subgroups = np.zeros(0, np.int16) if readable is None else readable.subgroups
    if schema.subgroups is not None and readable_subgroups is not None:
        subgroups = np.full(len(problems), UNSEEN, np.int16)
        subgroups[is_readable] = readable_subgroups
    return Rows(len(problems), fetch, subgroups=subgroups, malformed=problems)


def _with_blanks_for_broken_files(schema: Schema, rows: Rows) -> Rows:
    """Files are decoded a batch at a time, so `Rows.malformed` is filled in as the rows are fetched."""
    problems = np.full(len(rows), "", object)
    positions = np.arange(len(rows))

    def fetch_one(position: int) -> np.ndarray:
        try:
            return rows.fetch(positions[position : position + 1])
        except InputError as error:
            if not isinstance(schema, ImageSchema):
                raise
            problems[position] = with_archive_names(str(error))
            return _blank_row(schema)

    def fetch(indices: np.ndarray | slice) -> np.ndarray:
        try:
            return rows.fetch(indices)
        except InputError:
            return np.concatenate([fetch_one(position) for position in positions[indices]])

    return replace(rows, fetch=fetch, malformed=problems)
