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

from pyro_vbc.analysis.profile import MAX_FIELDS
from pyro_vbc.classifier import Classifier
from pyro_vbc.cli.arguments import Predict, flat
from pyro_vbc.cli.paths import check_output, reading_of
from pyro_vbc.data.cells import as_text
from pyro_vbc.data.readers import sources
from pyro_vbc.data.readers.costs import read_costs
from pyro_vbc.data.schema import Missing, warn_of
from pyro_vbc.errors import InputError, listing
from pyro_vbc.evaluation.origin import Origin, reading_for
from pyro_vbc.files import replacing
from pyro_vbc.prediction import Prediction
from pyro_vbc.report.numbers import percent
from pyro_vbc.store import folder as store


def run(args: Predict) -> None:
    fitted = store.load(args.run, args.device, guide=args.guide, prior=args.prior)
    if args.out:
        check_output(args.out, args.input, args.costs, args.images, args.guide, args.prior)
    if args.costs and fitted.plan.layers:
        raise InputError("--costs needs a model of one class a row, and this one predicts label sets")
    if args.unusual_columns and not len(fitted.profile.marks):
        raise InputError(
            f"--unusual-columns needs a table of at most {MAX_FIELDS:,} columns; "
            "a run of format 1 or 2 needs pyro-vbc calibrate first"
        )
    costs = read_costs(args.costs, fitted.task.names, args.decimal) if args.costs else None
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
    fitted: Classifier, args: Predict, costs: np.ndarray | None, file: TextIO
) -> tuple[Counter[str], Counter[str]]:
    """Returns how many rows were written, flagged and accepted, and how often each column was unusual."""
    writer, missing = csv.writer(file, lineterminator="\n"), Missing()
    counts, unusual = Counter[str](), Counter[str]()
    reading = replace(reading_for(fitted, reading_of(args)), keep=tuple(dict.fromkeys(flat(args.keep))))
    reading = origin.again(args.input, reading) if (origin := Origin.of(fitted)) else reading
    for examples in sources.stream_for_prediction(args.input, reading):
        if reading.keep and examples.kept is None:
            raise InputError(f"--keep names columns, and {args.input} is no table")
        rows = fitted.schema.encode(examples.inputs, missing)
        for where, prediction in fitted.predictions(rows, coverage=args.coverage, max_error=args.max_error):
            columns: dict[str, Any] = {"id": [as_cell(str(name)) for name in examples.ids[where]]}
            columns |= _answers(prediction, costs)
            flagged, odd = np.flatnonzero(columns["ood"]), dict[int, list[str]]()
            if len(flagged) and len(fitted.profile.marks):
                found = fitted.profile.unusual(rows.take(flagged + where.start))
                odd = dict(zip(flagged.tolist(), found, strict=True))
            if args.unusual_columns:
                columns["unusual_columns"] = [
                    as_cell("|".join(odd.get(row, ()))) for row in range(len(prediction))
                ]
            for name, cells in () if examples.kept is None else examples.kept.iloc[where].items():
                header = as_cell(f"input_{name}" if name in columns else name)
                columns[header] = [as_cell(as_text(cell)) for cell in cells]
            if not counts:
                writer.writerow(columns)
            writer.writerows(zip(*columns.values(), strict=True))
            accepted = sum(columns["accept"]) if args.max_error else 0
            counts.update(rows=len(prediction), ood=len(flagged), accept=accepted)
            unusual.update(name for names in odd.values() for name in names)
    warn_of(missing)
    return counts, unusual


def _answers(prediction: Prediction, costs: np.ndarray | None) -> dict[str, Any]:
    task, names = prediction.task, ("probs", "decisions", "sets", "ood_score", "ood")
    probs, likeliest, sets, score, flagged = (getattr(prediction, name).cpu().numpy() for name in names)
    decisions = likeliest if costs is None else (probs @ costs).argmin(1)
    columns = {
        "label": map(as_cell, task.texts(decisions)),
        "confidence": _numbers(task.confidence(probs, decisions)),
        "set": map(as_cell, task.joined(sets)),
        "ood_score": _numbers(score),
        "ood": flagged.astype(int).tolist(),
        **{f"p_{name}": _numbers(own) for name, own in zip(task.names, probs.T, strict=True)},
    }
    if prediction.max_error is not None:
        # The bound is for the likeliest label, so a row whose cheapest label is another goes to a person.
        agreed = (decisions == likeliest).reshape(len(probs), -1).all(1)
        columns["accept"] = (prediction.accepted.cpu().numpy() & agreed).astype(int).tolist()
    return columns


def _numbers(values: np.ndarray) -> "map[str]":
    return map("{:.7g}".format, values.tolist())
