"""pyro-vbc predict"""

import csv
import io
import re
import sys
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache
from typing import Any, TextIO

import numpy as np
import pandas as pd

from pyro_vbc.cli.arguments import Predict, flat
from pyro_vbc.cli.paths import check_output, reading_of
from pyro_vbc.data.readers import sources
from pyro_vbc.data.readers.costs import read_costs
from pyro_vbc.data.rows import Rows
from pyro_vbc.data.schema import Missing, warn_of
from pyro_vbc.data.tables.cells import as_text
from pyro_vbc.errors import InputError, listing
from pyro_vbc.evaluation.drift import DriftCheck
from pyro_vbc.predictor.column_profile import MAX_FIELDS
from pyro_vbc.predictor.decide import (
    Evidence,
    Verdicts,
    decide,
    gather_evidence,
    warn_if_nothing_can_be_accepted,
)
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.store import folder as store
from pyro_vbc.store.provenance import Origin, reading_for, with_groups
from pyro_vbc.tasks.base import Task
from pyro_vbc.utils.files import replacing
from pyro_vbc.utils.formatting import percent


def run(args: Predict) -> None:
    fitted = store.load(args.run, args.device, guide=args.guide, prior=args.prior)
    if args.out:
        check_output(args.out, args.input, args.costs, args.images, args.guide, args.prior)
    if args.costs and fitted.plan.layers:
        raise InputError("--costs needs a model of one class a row, and this one predicts label sets")
    if args.unusual_columns and not len(fitted.profile.marks):
        raise InputError(
            f"--unusual-columns needs a table of at most {MAX_FIELDS:,} columns; "
            "a run from an early release needs pyro-vbc calibrate first"
        )
    costs = read_costs(args.costs, fitted.task.names, args.decimal) if args.costs else None
    if args.max_error is not None:
        warn_if_nothing_can_be_accepted(fitted, args.max_error, args.coverage)
    with ExitStack() as stack:
        file: TextIO = sys.stdout
        if args.out:
            scratch = stack.enter_context(replacing(args.out))
            file = stack.enter_context(scratch.open("w", encoding="utf-8", newline=""))
        elif isinstance(file, io.TextIOWrapper):
            file.reconfigure(encoding="utf-8", errors="backslashreplace")
        counts, unusual = _write(fitted, args, costs, file)
    rows, closing = counts["rows"], []
    closing += [f"Wrote {rows:,} rows to {args.out}"] * bool(args.out)
    if args.max_error is not None:
        closing.append(
            f"Accepted {counts['accept']:,} rows ({percent(counts['accept'] / rows)}) "
            f"at an error rate of at most {args.max_error:g}"
        )
    named = f"; most often unusual: {listing(name for name, _ in unusual.most_common(3))}" * bool(unusual)
    closing.append(
        f"Flagged {counts['ood']:,} of {rows:,} rows ({percent(counts['ood'] / rows)}) as unfamiliar{named}"
    )
    print("\n".join(closing), file=sys.stderr)


@lru_cache(4096)
def as_cell(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula. An apostrophe keeps it text."""
    text = text.encode(errors="backslashreplace").decode()  # a file name need not be valid Unicode
    return (
        f"'{text}" if re.match(r"[=+\-@\t\r]", text) and not re.fullmatch(r"[+-]?\d+(\.\d+)?", text) else text
    )


def _write(
    fitted: Predictor, args: Predict, costs: np.ndarray | None, file: TextIO
) -> tuple[Counter[str], Counter[str]]:
    """Returns how many rows were written, flagged and accepted, and how often each column was unusual."""
    writer, missing = csv.writer(file, lineterminator="\n"), Missing()
    counts, unusual, drift_check = Counter[str](), Counter[str](), DriftCheck(fitted)
    reading = replace(reading_for(fitted, reading_of(args)), keep=tuple(dict.fromkeys(flat(args.keep))))
    reading = with_groups(fitted, reading)
    reading = origin.again(args.input, reading) if (origin := Origin.of(fitted)) else reading
    # Without --max-error the CSV has no column that depends on the bound.
    max_error = 0.02 if args.max_error is None else args.max_error
    for examples in sources.stream_for_prediction(args.input, reading):
        if reading.keep and examples.kept is None:
            raise InputError(f"--keep names columns, and {args.input} is no table")
        rows, groups = fitted.schema.encode(examples.inputs, missing), examples.extras.get("group")
        for where, evidence in gather_evidence(fitted, rows, args.coverage):
            batch = rows.subset(np.arange(where.start, where.stop))
            verdicts = decide(fitted, evidence, max_error, costs)
            odd = _unusual_in_flagged(fitted, batch, evidence.ood)
            kept = None if examples.kept is None else examples.kept.iloc[where]
            columns = {"id": [as_cell(str(name)) for name in examples.ids[where]]}
            columns = _columns(columns | _answers(fitted.task, evidence, verdicts), verdicts, odd, kept, args)
            if not counts:
                writer.writerow(columns)
            writer.writerows(zip(*columns.values(), strict=True))
            counts.update(rows=len(batch), ood=int(evidence.ood.sum()), accept=int(verdicts.accept.sum()))
            unusual.update(name for names in odd for name in names)
            drift_check.add(
                batch, evidence.decisions, evidence.ood_score, None if groups is None else groups[where]
            )
    warn_of(missing)
    drift_check.warn_if_drifted()
    return counts, unusual


def _unusual_in_flagged(fitted: Predictor, rows: Rows, is_flagged: np.ndarray) -> list[list[str]]:
    """The unusual columns of each row. A row that is not flagged has none."""
    names: list[list[str]] = [[] for _ in is_flagged]
    flagged = np.flatnonzero(is_flagged)
    if len(flagged) and len(fitted.profile.marks):
        for row, found in zip(flagged, fitted.profile.unusual(rows.take(flagged)), strict=True):
            names[row] = found
    return names


def _answers(task: Task, evidence: Evidence, verdicts: Verdicts) -> dict[str, Any]:
    """The columns that every CSV has."""
    return {
        "label": map(as_cell, task.texts(verdicts.decisions)),
        "confidence": _numbers(verdicts.confidence),
        "set": map(as_cell, task.joined(evidence.sets)),
        "ood_score": _numbers(evidence.ood_score),
        "ood": evidence.ood.astype(int).tolist(),
        **{f"p_{name}": _numbers(probs) for name, probs in zip(task.names, evidence.probs.T, strict=True)},
    }


def _columns(
    answers: dict[str, Any],
    verdicts: Verdicts,
    unusual: list[list[str]],
    kept: pd.DataFrame | None,
    args: Predict,
) -> dict[str, Any]:
    """The answers, followed by the columns that the flags ask for."""
    columns = dict(answers)
    if args.max_error is not None:
        columns["accept"] = verdicts.accept.astype(int).tolist()
    if args.unusual_columns:
        columns["unusual_columns"] = [as_cell("|".join(names)) for names in unusual]
    for name, cells in () if kept is None else kept.items():
        header = as_cell(f"input_{name}" if name in columns else name)
        columns[header] = [as_cell(as_text(cell)) for cell in cells]
    if args.max_error is not None:
        columns["accept_reason" if "reason" in columns else "reason"] = verdicts.reason
    return columns


def _numbers(values: np.ndarray) -> "map[str]":
    return map("{:.7g}".format, values.tolist())
