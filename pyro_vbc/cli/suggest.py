"""pyro-vbc suggest"""

import csv
import os
import re
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pyro_vbc.cli.arguments import Suggest, flat
from pyro_vbc.cli.paths import check_output, read_options_from
from pyro_vbc.cli.predict import as_cell
from pyro_vbc.data.examples import TRAIN_ONLY, Examples, ImageFiles, Inputs, ReadOptions, Table
from pyro_vbc.data.labels import lacks_label
from pyro_vbc.data.readers import sources
from pyro_vbc.data.rows import Rows
from pyro_vbc.data.schema import Missing
from pyro_vbc.data.tables.cells import as_text
from pyro_vbc.errors import DataWarning, InputError
from pyro_vbc.fit.suggest import suggest, untrained_predictor
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.settings.config import Config
from pyro_vbc.store import folder as store
from pyro_vbc.store.provenance import Origin, read_options_for
from pyro_vbc.utils.files import replacing

_AMOUNT = re.compile(r"[+-]\W{0,2}\d[^(|!=]*")
"""A signed amount such as -1,5 or -$20. It is no formula, and must be read back as a number."""


def run(args: Suggest) -> None:
    check_output(args.out)
    if args.out.exists():
        raise InputError(f"{args.out} exists, and may hold labels: choose another --out")
    predictor = store.load(args.run, args.device, **args.own_parts) if args.run else None
    options = read_options_from(args, flat(args.target))
    options = read_options_for(predictor, options) if predictor else options
    target = options.target or ("label",)

    pool = _without_labelled_rows(_read_pool(args.pool, options), target)
    inputs = _as_read_back(pool.inputs, args.pool)
    labelled = _labelled_rows(predictor, options) if predictor else None
    predictor = predictor or untrained_predictor(inputs, Config(device=args.device, seed=args.seed))
    positions, train_only = suggest(predictor, inputs, args.count, args.audit, args.seed, labelled)

    columns = _columns(pool[positions], args.out.resolve().parent)
    columns |= {name: [""] * len(positions) for name in target} | {
        TRAIN_ONLY: train_only.astype(int).tolist()
    }
    with replacing(args.out) as scratch, scratch.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(
            [map(as_cell, columns), *zip(*columns.values(), strict=True)]
        )
    print(
        f"Wrote {len(positions):,} rows to {args.out}: "
        f"{train_only.sum():,} chosen, {(~train_only).sum():,} at random.\n"
        f"Fill in {', '.join(map(repr, target))} for all of them, and leave {TRAIN_ONLY!r} as it is.",
        file=sys.stderr,
    )


def _read_pool(source: str, options: ReadOptions) -> Examples:
    return sources.read_for_training(source, replace(options, labelled=False))[0]


def _without_labelled_rows(pool: Examples, target: tuple[str, ...]) -> Examples:
    """A table may have its label columns already. They are dropped, with the rows that are filled in."""
    table = pool.inputs
    if not isinstance(table, Table):
        return pool
    present = [name for name in target if name in table.frame]
    is_open = np.ones(len(pool), bool)
    for name in present:
        is_open &= lacks_label(replace(pool, labels=table.frame[name].to_numpy()))
    if not is_open.any():
        raise InputError(f"every row of {pool.name} has a label already")
    pool = replace(pool, inputs=replace(table, frame=table.frame.drop(columns=present)))
    return pool[np.flatnonzero(is_open)]


def _escaped(cell: object) -> object:
    return as_cell(cell) if isinstance(cell, str) and not _AMOUNT.fullmatch(cell) else cell


def _as_read_back(inputs: Inputs, source: str) -> Inputs:
    """The rows as `train` will read them from the CSV, so that a later round knows them as labelled."""
    if isinstance(inputs, Table):
        frame = inputs.frame.copy()
        for name in filter(lambda name: pd.api.types.is_string_dtype(frame[name].dtype), list(frame)):
            frame[name] = frame[name].map(_escaped)
        return replace(inputs, frame=frame)
    if isinstance(inputs, ImageFiles) and all(isinstance(path, Path) for path in inputs.paths):
        return inputs
    raise InputError(
        f"the rows of {source} do not fit in a CSV: give a table or a folder, or use Python's suggest"
    )


def _labelled_rows(predictor: Predictor, options: ReadOptions) -> Rows | None:
    """The labelled rows of the run's data. They include its test rows, of which the run keeps no hashes."""
    origin = Origin.of(predictor)
    if not origin or not Path(origin.data).exists():
        return None
    with warnings.catch_warnings(action="ignore", category=DataWarning):  # training has warned of these rows
        examples = sources.read_for_training(origin.data, origin.again(origin.data, options))[0]
        return predictor.schema.encode(examples[np.flatnonzero(~lacks_label(examples))].inputs, Missing())


def _columns(chosen: Examples, folder: Path) -> dict[str, list[Any]]:
    """The chosen rows' cells. Pictures are listed by their paths from the CSV's `folder`."""
    if isinstance(chosen.inputs, Table):
        return {
            name: [_escaped(as_text(cell)) for cell in cells] for name, cells in chosen.inputs.frame.items()
        }
    assert isinstance(chosen.inputs, ImageFiles)
    paths = [
        Path(os.path.relpath(os.path.abspath(str(path)), folder)).as_posix() for path in chosen.inputs.paths
    ]
    return {"image": [path if as_cell(path) == path else f"./{path}" for path in paths]}
