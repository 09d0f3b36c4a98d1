"""Turns the flags for a file's layout into the options of the readers."""

from pathlib import Path

import numpy as np

from pyro_vbc.cli.arguments import FileFlags
from pyro_vbc.data.examples import ReadOptions
from pyro_vbc.data.readers.costs import read_costs
from pyro_vbc.errors import InputError
from pyro_vbc.predictor.terms import check_takes_costs
from pyro_vbc.tasks.base import Task


def read_options_from(args: FileFlags, target: tuple[str, ...] = ()) -> ReadOptions:
    if args.header and args.no_header:
        raise InputError("give either --header or --no-header")
    return ReadOptions(
        target,
        decimal=args.decimal,
        date_order=args.date_order or "",
        sheet=args.sheet,
        no_header=args.no_header,
        header=args.header,
        encoding=args.encoding,
        image_folder=args.images,
    )


def costs_from(path: Path | None, task: Task, decimal: str | None = None) -> np.ndarray | None:
    """[true class, answer], from the file that --costs names."""
    if path is None:
        return None
    check_takes_costs(task)
    return read_costs(path, task.names, decimal)
