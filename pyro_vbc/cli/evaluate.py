"""pyro-vbc evaluate"""

import errno
import io
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from pyro_vbc.cli.arguments import Evaluate, flat
from pyro_vbc.cli.paths import check_output, reading_of
from pyro_vbc.data.examples import Examples, Table
from pyro_vbc.data.labels import lacks_label
from pyro_vbc.data.rows import subsample_evenly
from pyro_vbc.errors import InputError, warn
from pyro_vbc.evaluation import draws, measure, shift
from pyro_vbc.evaluation.drift import drift
from pyro_vbc.fit.fresh_rows import fresh_rows
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.report import results
from pyro_vbc.store import folder as store
from pyro_vbc.store.provenance import Origin, reading_for, shown_name, test_examples, with_groups
from pyro_vbc.utils.files import InUse, locked, to_json, write_whole

NETCDF_ROWS = 1000
_NETCDF_VALUES = 100_000_000


def run(args: Evaluate) -> None:
    fitted = store.load(args.run, args.device, guide=args.guide, prior=args.prior)
    if args.corruption_rows is not None and args.corruption_rows < 1:
        raise InputError(f"--corruption-rows must be 1 or more, not {args.corruption_rows}")
    reading, origin = reading_for(fitted, reading_of(args, flat(args.target))), Origin.of(fitted)
    if args.netcdf:
        own_data = (origin.data, origin.test_data) if origin else ()
        check_output(args.netcdf, args.data, *own_data, *flat(args.ood), args.guide, args.prior)
    examples, own = test_examples(
        fitted, args.data, replace(with_groups(fitted, reading), may_lack_labels=not args.target)
    )
    if lacks_label(examples).all():
        return _check_drift(fitted, examples, args)
    if not (own and origin and origin.held_out_digest):  # the split kept copies of training rows out
        examples = fresh_rows([fitted], examples)
    findings = results.Findings(shown_name(args.data or (origin.data if origin else "data")))
    findings.add_unfamiliar(fitted, list(flat(args.ood)), reading)
    findings.evaluation = evaluation = measure.evaluate(fitted, examples)
    if args.corruptions_dir:
        findings.shift = shift.official(fitted, args.corruptions_dir, args.corruption_rows)
    elif args.corruptions:
        findings.shift = shift.generated(fitted, evaluation, args.corruption_rows)
    if args.netcdf:
        _save_netcdf(fitted, evaluation, args.netcdf)
    figures = findings.figures()
    print(to_json(figures) if args.json else results.table(fitted, figures) + "\n", end="", flush=True)
    try:
        with locked(args.run, wait=20):
            store.finish_saving(args.run)
            results.record(fitted, args.run, findings, own)
    except InUse:
        warn(f"{args.run} is being written by another command, so its report stays as it was")
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EROFS):
            raise
        warn(f"{args.run} is read-only, so its report stays as it was")
    else:
        print(f"Extended {args.run / store.REPORT}", file=sys.stderr)


def _check_drift(fitted: Predictor, examples: Examples, args: Evaluate) -> None:
    if args.ood or args.corruptions or args.corruptions_dir or args.netcdf:
        raise InputError(f"{examples.name} has no labels, which --ood, --corruptions and --netcdf need")
    hint = " If a column holds them, name it with --target." * isinstance(examples.inputs, Table)
    print(f"Found no labels in {examples.name}, so this is a drift check.{hint}", file=sys.stderr)
    found = drift(fitted, fitted.schema.encode(examples.inputs), examples.extras.get("group"))
    print(
        to_json({"test": {}, "ood": {}, "drift": found}) if args.json else results.drift_text(found) + "\n",
        end="",
    )


def _save_netcdf(fitted: Predictor, evaluation: measure.Evaluation, path: Path) -> None:
    draws_a_row = fitted.config.num_draws * (fitted.plan.dim + len(fitted.task.classes))
    chosen = subsample_evenly(
        np.arange(len(evaluation.y)), min(NETCDF_ROWS, _NETCDF_VALUES // draws_a_row + 1)
    )
    rows, y = evaluation.rows.subset(chosen), torch.from_numpy(evaluation.y[chosen])
    data = draws.inference_data(fitted, rows, y, fitted.config.num_draws, fitted.config.seed, chosen)
    tree = data.to_datatree() if hasattr(data, "to_datatree") else data
    # It is built in memory, because HDF5 crashes the interpreter when a disk fills up under it.
    tree.to_netcdf(buffer := io.BytesIO(), engine="h5netcdf")
    write_whole(path, buffer.getvalue())
