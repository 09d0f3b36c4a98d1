"""pyro-vbc predict"""

import csv
import io
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd
import torch

from pyro_vbc.cli.arguments import Predict, flat
from pyro_vbc.cli.outputs import check_output_file
from pyro_vbc.cli.reading import costs_from, read_options_from
from pyro_vbc.cli.windows import window_rows, windows
from pyro_vbc.data.examples import Examples, Inputs, ReadOptions
from pyro_vbc.data.readers import sources
from pyro_vbc.data.rounds import as_cell
from pyro_vbc.data.rows import Rows
from pyro_vbc.data.tables.cells import as_text
from pyro_vbc.errors import InputError, MalformedRows, listing
from pyro_vbc.evaluation.explanation import main_reasons
from pyro_vbc.predictor.batch import Batch, probability_columns
from pyro_vbc.predictor.column_profile import MAX_FIELDS
from pyro_vbc.predictor.explain import explainable_schema
from pyro_vbc.predictor.policy import Gate
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.predictor.terms import Terms
from pyro_vbc.predictor.verdicts import Verdicts
from pyro_vbc.store import folder as store
from pyro_vbc.store.provenance import Origin, read_options_for, with_run_columns
from pyro_vbc.tasks.base import Task
from pyro_vbc.utils.files import replacing
from pyro_vbc.utils.formatting import percent

_Columns = dict[str, Iterable[object]]
"""From a header to its cells, for one batch of rows."""


@dataclass
class _Totals:
    """What the CSV holds so far, for the closing summary."""

    rows: int = 0
    flagged: int = 0
    accepted: int = 0
    unusual_columns: Counter[str] = field(default_factory=Counter)
    """For each column, the number of flagged rows in which it was unusual."""

    def add(self, verdicts: Verdicts, unusual: list[list[str]]) -> None:
        self.rows += len(verdicts.ood)
        self.flagged += int(verdicts.ood.sum())
        self.accepted += int(verdicts.accept.sum())
        self.unusual_columns.update(name for names in unusual for name in names)


def run(args: Predict) -> None:
    predictor = store.load(args.run, args.device, **args.own_parts)
    _check_flags(predictor, args)
    costs = costs_from(args.costs, predictor.task, args.decimal)
    batch = Batch(predictor, Terms(args.max_error, args.coverage, costs, args.capacity, args.check_batch))
    try:
        with _open_output(args.out) as file:
            totals = _write_csv(batch, args, file)
    except MalformedRows as error:
        raise InputError(
            f"{error}. With --max-error, such a row gets a reason and the others get answers"
        ) from error
    print(_summary(totals, batch, args), file=sys.stderr)


def _check_flags(predictor: Predictor, args: Predict) -> None:
    if args.out:
        check_output_file(args.out, args, predictor)
    if args.capacity is not None and args.max_error is not None:
        raise InputError("--capacity replaces the error bound: give it or --max-error, and not both")
    if args.explain is not None:
        if args.explain < 1:
            raise InputError(f"--explain must be 1 or more, not {args.explain}")
        explainable_schema(predictor)
    if args.unusual_columns and not len(predictor.summary.profile.marks):
        raise InputError(
            f"--unusual-columns needs a table of at most {MAX_FIELDS:,} columns; "
            "a run from an early release needs pyro-vbc calibrate first"
        )


@contextmanager
def _open_output(path: Path | None) -> Iterator[TextIO]:
    """A UTF-8 file that takes the place of `path` once it is complete, or else standard output."""
    if path is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
        yield sys.stdout
    else:
        with replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
            yield file


def _summary(totals: _Totals, batch: Batch, args: Predict) -> str:
    lines = []
    if args.out:
        lines.append(f"Wrote {totals.rows:,} rows to {args.out}")
    accepted = f"Accepted {totals.accepted:,} rows ({percent(totals.accepted / totals.rows)})"
    if args.capacity is not None:
        lines.append(f"{accepted}, and no error rate is promised for them")
    elif args.max_error is not None and batch.drifted_rows:
        lines.append(f"{accepted}. The batch has changed, so no error rate is promised for them")
    elif args.max_error is not None:
        lines.append(f"{accepted} at an error rate of at most {args.max_error:g}")
    flagged_share = percent(totals.flagged / totals.rows)
    flagged = f"Flagged {totals.flagged:,} of {totals.rows:,} rows ({flagged_share}) as unfamiliar"
    if totals.unusual_columns:
        commonest = [name for name, _ in totals.unusual_columns.most_common(3)]
        flagged += f"; most often unusual: {listing(commonest)}"
    return "\n".join([*lines, flagged])


def _read_options(predictor: Predictor, terms: Terms, args: Predict) -> ReadOptions:
    """How to read the input, by the flags and by what the run knows of its training file."""
    options = read_options_for(predictor, read_options_from(args))
    options = replace(options, keep=tuple(dict.fromkeys(flat(args.keep))))
    # A list of images is read whole, so it has no way to mark a line.
    options = replace(options, keeps_malformed=terms.accepts_rows and not options.images)
    options = with_run_columns(predictor, options, "group")
    origin = Origin.of(predictor)
    return origin.again(args.input, options) if origin else options


def _write_csv(batch: Batch, args: Predict, file: TextIO) -> _Totals:
    """Reads, decides and writes a window at a time."""
    predictor = batch.predictor
    writer = csv.writer(file, lineterminator="\n")
    totals = _Totals()
    pieces = sources.stream_for_prediction(args.input, _read_options(predictor, batch.terms, args))
    for window in windows(pieces, window_rows(predictor)):
        if args.keep and window[0].kept is None:
            raise InputError(f"--keep names columns, and {args.input} is no table")
        for examples, rows, verdicts in _decided(batch, window):
            is_sound = verdicts.failed_gate != Gate.WELL_FORMED
            unusual = _unusual_in_flagged(predictor, rows, verdicts.ood & is_sound)
            columns = _standard_columns(predictor.task, examples.ids, verdicts)
            _add_requested_columns(columns, verdicts, unusual, examples.kept, batch.terms, args)
            if args.explain is not None:
                header = "label_explanation" if "explanation" in columns else "explanation"
                columns[header] = _explanations(predictor, examples.inputs, rows, verdicts, args.explain)
            if batch.terms.accepts_rows or args.costs:
                header = "label_expected_cost" if "expected_cost" in columns else "expected_cost"
                columns[header] = _number_cells(verdicts.expected_cost)
            if totals.rows == 0:
                writer.writerow(columns.keys())
            writer.writerows(zip(*columns.values(), strict=True))
            totals.add(verdicts, unusual)
    batch.finish()
    return totals


def _decided(batch: Batch, window: list[Examples]) -> Iterator[tuple[Examples, Rows, Verdicts]]:
    """Decides the window as a whole, and hands it out a few rows at a time, since their text is bulky."""
    groups = [piece.metadata.group for piece in window if piece.metadata.group is not None]
    rows, verdicts = batch.decide(
        [piece.inputs for piece in window], np.concatenate(groups) if groups else None
    )
    size = batch.predictor.batch_rows(rows)
    first_row = 0
    for piece in window:
        for start in range(0, len(piece), size):
            positions = np.arange(start, min(start + size, len(piece)))
            yield piece[positions], rows.subset(first_row + positions), verdicts[first_row + positions]
        first_row += len(piece)


def _explanations(
    predictor: Predictor, inputs: Inputs, rows: Rows, verdicts: Verdicts, count: int
) -> np.ndarray:
    """[B] cells with each row's main reasons. A malformed row has none."""
    cells = np.full(len(rows), "", object)
    sound = np.flatnonzero(verdicts.failed_gate != Gate.WELL_FORMED)
    if len(sound):
        chosen = predictor.task.indicators(torch.from_numpy(verdicts.decisions[sound])).numpy()
        cells[sound] = list(
            map(as_cell, main_reasons(predictor, inputs[sound], rows.subset(sound), chosen, count))
        )
    return cells


def _unusual_in_flagged(predictor: Predictor, rows: Rows, is_flagged: np.ndarray) -> list[list[str]]:
    """The unusual columns of each row. A row that is not flagged has none."""
    unusual: list[list[str]] = [[] for _ in is_flagged]
    flagged = np.flatnonzero(is_flagged)
    if len(flagged) and len(predictor.summary.profile.marks):
        for row, names in zip(flagged, predictor.summary.profile.unusual(rows.take(flagged)), strict=True):
            unusual[row] = names
    return unusual


def _standard_columns(task: Task, ids: Iterable[object], verdicts: Verdicts) -> _Columns:
    """The columns that every CSV has."""
    columns: _Columns = {
        "id": [as_cell(str(row_id)) for row_id in ids],
        "label": map(as_cell, task.texts(verdicts.decisions)),
        "confidence": _number_cells(verdicts.confidence),
        "set": map(as_cell, task.format_sets(verdicts.sets)),
        "ood_score": _number_cells(verdicts.ood_score),
        "ood": verdicts.ood.astype(int).tolist(),
    }
    for header, probs in zip(probability_columns(task), verdicts.probs.T, strict=True):
        columns[header] = _number_cells(probs)
    return columns


def _add_requested_columns(
    columns: _Columns,
    verdicts: Verdicts,
    unusual: list[list[str]],
    kept: pd.DataFrame | None,
    terms: Terms,
    args: Predict,
) -> None:
    """Appends the columns that the flags ask for. A name that is already taken gets a prefix."""
    if terms.accepts_rows:
        columns["accept"] = verdicts.accept.astype(int).tolist()
    if args.unusual_columns:
        columns["unusual_columns"] = [as_cell("|".join(names)) for names in unusual]
    if kept is not None:
        for name, cells in kept.items():
            header = as_cell(f"input_{name}" if name in columns else name)
            columns[header] = [as_cell(as_text(cell)) for cell in cells]
    if terms.accepts_rows:
        header = "accept_reason" if "reason" in columns else "reason"
        columns[header] = map(as_cell, verdicts.reason)


def _number_cells(values: np.ndarray) -> Iterator[str]:
    return map("{:.7g}".format, values.tolist())
