"""pyro-vbc suggest"""

import sys
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pyro_vbc.cli.arguments import Suggest, flat
from pyro_vbc.cli.outputs import check_output_file
from pyro_vbc.cli.reading import read_options_from
from pyro_vbc.data.examples import TRAIN_ONLY, Examples, ImageFiles, ReadOptions, Table
from pyro_vbc.data.labels import lacks_label
from pyro_vbc.data.readers import sources
from pyro_vbc.data.rounds import path_from, write_round
from pyro_vbc.data.schema import Missing
from pyro_vbc.data.selection import mark_random_sample
from pyro_vbc.errors import DataWarning, InputError
from pyro_vbc.features.unlabelled import featurizer_for
from pyro_vbc.labelling.reserve import Labelled
from pyro_vbc.labelling.suggest import labelled_in_fit, suggest
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.settings.config import Config
from pyro_vbc.store import folder as store
from pyro_vbc.store.provenance import Origin, read_options_for, with_run_columns


def run(args: Suggest) -> None:
    predictor = store.load(args.run, args.device, **args.own_parts) if args.run else None
    if args.out.is_file():
        raise InputError(f"{args.out} exists, and may hold labels: choose another --out")
    check_output_file(args.out, args, predictor)
    options = read_options_from(args, flat(args.target))
    options = read_options_for(predictor, options) if predictor else options
    target = options.target or ("label",)

    pool = _open_rows(args.pool, replace(options, target=target))
    labelled = _labelled_rows(predictor, options) if predictor else None
    model = predictor or featurizer_for(pool.inputs, Config(device=args.device, seed=args.seed))
    positions, train_only = suggest(model, pool.inputs, args.count, args.audit, args.seed, labelled)

    columns = _columns(pool[positions], args.out.resolve().parent)
    columns |= {name: [""] * len(positions) for name in target}
    write_round(args.out, columns | {TRAIN_ONLY: train_only.astype(int).tolist()}, pool.layout.get("repeats"))
    print(
        f"Wrote {len(positions):,} rows to {args.out}: "
        f"{train_only.sum():,} chosen, {(~train_only).sum():,} at random.\n"
        f"Fill in {', '.join(map(repr, target))} for all of them, and leave {TRAIN_ONLY!r} as it is.",
        file=sys.stderr,
    )


def _open_rows(source: str, options: ReadOptions) -> Examples:
    """The rows of the pool that have no label. A table's label column is read as `train` reads it."""
    # The labels so far may be too few to pass for classes, as when all are of one class.
    options = replace(options, may_lack_labels=True, categorical=options.target)
    pool = sources.read_for_training(source, options)[0]
    inputs = pool.inputs
    has_files = isinstance(inputs, ImageFiles) and all(isinstance(path, Path) for path in inputs.paths)
    if not (has_files or isinstance(inputs, Table)):
        raise InputError(
            f"the rows of {source} do not fit in a CSV: give a table or a folder, or use Python's suggest"
        )
    if not pool.layout.get("target"):  # in a pool, the folders' names are not taken for labels
        return pool
    # Among tags, an empty cell means "no tag" in training. In a pool it has not been filled in yet.
    is_open = (np.asarray(pool.labels) != 1).all(1) if pool.tagged else lacks_label(pool)
    if not is_open.any():
        raise InputError(f"every row of {pool.name} has a label already")
    return pool[np.flatnonzero(is_open)]


def _labelled_rows(predictor: Predictor, options: ReadOptions) -> Labelled:
    """The rows of the fit, and those of the run's data that it has no hashes of, such as its test rows."""
    in_fit = labelled_in_fit(predictor)
    origin = Origin.of(predictor)
    if not origin or not Path(origin.data).exists():
        return in_fit
    options = with_run_columns(predictor, origin.again(origin.data, options), TRAIN_ONLY)
    with warnings.catch_warnings(action="ignore", category=DataWarning):  # training has warned of these rows
        examples = sources.read_for_training(origin.data, options)[0]
        examples = mark_random_sample(examples[np.flatnonzero(~lacks_label(examples))])
        hashes = predictor.schema.encode(examples.inputs, Missing()).hashes()
    random_rows = examples.metadata.random_rows(len(examples))
    in_data = Labelled(hashes[random_rows], np.delete(hashes, random_rows))
    # The data may have changed since the fit.
    return Labelled(
        *(np.append(now, then[~np.isin(then, hashes)]) for now, then in zip(in_data, in_fit, strict=True))
    )


def _columns(chosen: Examples, folder: Path) -> dict[str, list[Any]]:
    """The chosen rows' cells. Pictures are listed by their paths from the CSV's `folder`."""
    if isinstance(chosen.inputs, Table):
        return {name: cells.tolist() for name, cells in chosen.inputs.frame.items()}
    assert isinstance(chosen.inputs, ImageFiles)
    return {"image": [path_from(folder, str(path)) for path in chosen.inputs.paths]}
