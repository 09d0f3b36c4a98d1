"""pyro-vbc predict"""

import csv
import io
import re
import sys
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import TextIO

import numpy as np

from pyro_vbc.classifier import Classifier
from pyro_vbc.cli.arguments import Predict
from pyro_vbc.data.readers import sources
from pyro_vbc.data.schema import Missing, warn_of
from pyro_vbc.errors import InputError
from pyro_vbc.evaluation.origin import reading_for
from pyro_vbc.files import check_writable, replacing
from pyro_vbc.store import folder as store

COLUMNS = ("id", "label", "confidence", "set", "ood_score", "ood")


def run(args: Predict) -> None:
    fitted = store.load(args.run, args.device, guide=args.guide, prior=args.prior)
    if args.out and args.out.resolve() == Path(args.input).resolve():
        raise InputError(f"--out would replace the input {args.input}: choose another file")
    with ExitStack() as stack:
        if args.out:
            check_writable(args.out)
            scratch = stack.enter_context(replacing(args.out))
            count = _write(fitted, args, stack.enter_context(scratch.open("w", encoding="utf-8", newline="")))
        else:
            if isinstance(sys.stdout, io.TextIOWrapper):
                sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
            _write(fitted, args, sys.stdout)
    if args.out:
        print(f"Wrote {count:,} rows to {args.out}", file=sys.stderr)


@lru_cache(4096)
def as_cell(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula. An apostrophe keeps it text."""
    text = text.encode(errors="backslashreplace").decode()  # a file name need not be valid Unicode
    return (
        f"'{text}" if re.match(r"[=+\-@\t\r]", text) and not re.fullmatch(r"[+-]?\d+(\.\d+)?", text) else text
    )


def _write(fitted: Classifier, args: Predict, file: TextIO) -> int:
    task, writer, missing, count = fitted.task, csv.writer(file, lineterminator="\n"), Missing(), 0
    for examples in sources.stream_for_prediction(args.input, reading_for(fitted, args.decimal)):
        for where, prediction in fitted.predictions(
            fitted.schema.encode(examples.inputs, missing), coverage=args.coverage
        ):
            probs, decisions, sets, score, flagged = (
                getattr(prediction, name).cpu().numpy()
                for name in ("probs", "decisions", "sets", "ood_score", "ood")
            )
            if not count:
                writer.writerow([*COLUMNS, *(f"p_{name}" for name in task.names)])
            writer.writerows(
                zip(
                    (as_cell(str(name)) for name in examples.ids[where]),
                    map(as_cell, task.texts(decisions)),
                    _numbers(task.confidence(probs, decisions)),
                    map(as_cell, task.joined(sets)),
                    _numbers(score),
                    flagged.astype(int),
                    *map(_numbers, probs.T),
                    strict=True,
                )
            )
            count += len(probs)
    warn_of(missing)
    return count


def _numbers(values: np.ndarray) -> "map[str]":
    return map("{:.7g}".format, values.tolist())
