"""pyro-vbc predict"""

import csv
import io
import re
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TextIO

import numpy as np

from pyro_vbc.analysis.conformal import probability_floor
from pyro_vbc.analysis.metrics import set_confidence
from pyro_vbc.cli.arguments import Predict
from pyro_vbc.cli.origin import reading_for
from pyro_vbc.data import sources
from pyro_vbc.data.table_schema import Oddities
from pyro_vbc.errors import InputError
from pyro_vbc.files import check_writable, replacing
from pyro_vbc.runs import store
from pyro_vbc.runs.parts import Parts
from pyro_vbc.runs.run import Run

COLUMNS = ("id", "label", "confidence", "set", "ood_score", "ood")


def run(args: Predict) -> None:
    fitted = store.load(args.run, args.device, Parts.passed_in(args.guide, args.prior))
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


def as_cell(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula. An apostrophe keeps it text."""
    text = text.encode(errors="backslashreplace").decode()  # a file name need not be valid Unicode
    return (
        f"'{text}" if re.match(r"[=+\-@\t\r]", text) and not re.fullmatch(r"[+-]?\d+(\.\d+)?", text) else text
    )


def _write(fitted: Run, args: Predict, file: TextIO) -> int:
    floor, level = probability_floor(fitted.state.conformity.cpu().numpy(), args.coverage), fitted.alarm[0]
    names, multilabel = fitted.schema.labels.names, fitted.schema.labels.multilabel
    single = np.array([as_cell(name) for name in names], dtype=object)
    listed = np.array([name.replace("|", "\\|") for name in names], dtype=object)

    def joined(chosen: np.ndarray) -> list[str]:
        return [as_cell("|".join(listed[row])) for row in chosen]

    writer, oddities, count = csv.writer(file, lineterminator="\n"), Oddities(), 0
    for examples in sources.stream_for_prediction(args.input, reading_for(fitted, args.decimal)):
        for rows, probs, decisions, score in fitted.answers(fitted.schema.encode(examples.inputs, oddities)):
            if not count:
                writer.writerow([*COLUMNS, *(f"p_{name}" for name in names)])
            confidence = set_confidence(probs, decisions) if multilabel else probs.max(1)
            writer.writerows(
                zip(
                    (as_cell(str(name)) for name in examples.ids[rows]),
                    joined(decisions) if multilabel else single[decisions],
                    _numbers(confidence),
                    joined(probs >= floor),
                    _numbers(score),
                    (score > level).astype(int),
                    *map(_numbers, probs.T),
                    strict=True,
                )
            )
            count += len(probs)
    oddities.report()
    return count


def _numbers(values: np.ndarray) -> "map[str]":
    return map("{:.7g}".format, values.tolist())
