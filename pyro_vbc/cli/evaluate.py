"""pyro-vbc evaluate"""

import errno
import io
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pyro_vbc.calibration.fresh_rows import fresh_rows
from pyro_vbc.cli.arguments import Evaluate, flat
from pyro_vbc.cli.outputs import check_output_file
from pyro_vbc.cli.reading import costs_from, read_options_from
from pyro_vbc.data.examples import Examples, Table
from pyro_vbc.data.labels import lacks_label
from pyro_vbc.data.rows import subsample_evenly
from pyro_vbc.errors import DriftFound, InputError, warn
from pyro_vbc.evaluation import draws, measure, shift
from pyro_vbc.evaluation.drift import drift
from pyro_vbc.labelling.discover import NO_CANDIDATE, discover
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.report import cases, results
from pyro_vbc.store import folder as store
from pyro_vbc.store.provenance import Origin, read_options_for, shown_name, test_examples
from pyro_vbc.utils.files import InUse, locked, to_json, write_whole

NETCDF_ROWS = 1000
_NETCDF_VALUES = 100_000_000
"""The NetCDF file gets fewer rows if their draws would hold more numbers than about this."""


def run(args: Evaluate) -> None:
    identity = store.identity(args.run)
    predictor = store.load(args.run, args.device, **args.own_parts)
    if args.corruption_rows is not None and args.corruption_rows < 1:
        raise InputError(f"--corruption-rows must be 1 or more, not {args.corruption_rows}")
    read_options = read_options_for(predictor, read_options_from(args, flat(args.target)))
    origin = Origin.of(predictor)
    costs = costs_from(args.costs, predictor.task, args.decimal)
    if args.netcdf:
        check_output_file(args.netcdf, args, predictor)

    test_options = replace(read_options, may_lack_labels=not args.target)
    test_options = replace(test_options, keep=tuple(dict.fromkeys(flat(args.subgroups))))
    examples, is_test_split = test_examples(predictor, args.data, test_options)
    if args.subgroups and examples.kept is None:
        raise InputError(f"--subgroups names columns, and {examples.name} is no table")
    if lacks_label(examples).all():
        _check_drift(predictor, identity, examples, args)
        return
    # Rows that have no label yet count towards drift too.
    drift_figures = _drift(predictor, examples) if args.fail_on_drift else None
    # Rows that `train` held out need no check, because its split kept copies of training rows out of them.
    was_held_out = is_test_split and origin and origin.held_out_digest
    if not was_held_out:
        examples = fresh_rows([predictor], examples)

    data_name = args.data or (origin.data if origin else "data")
    findings = results.Findings(shown_name(data_name))
    findings.add_unfamiliar(predictor, list(flat(args.ood)), read_options)
    evaluation = measure.evaluate(predictor, examples, costs=costs)
    findings.evaluation = evaluation
    if args.corruptions_dir:
        findings.shift = shift.official(predictor, args.corruptions_dir, args.corruption_rows)
    elif args.corruptions:
        findings.shift = shift.generated(predictor, evaluation, args.corruption_rows)
    if args.netcdf:
        _save_netcdf(predictor, evaluation, args.netcdf)

    figures = findings.figures()
    if drift_figures:
        figures["drift"] = drift_figures
    if args.json:
        print(to_json(figures), end="", flush=True)
    else:
        print(results.table(predictor, figures), flush=True)
        if drift_figures:
            print(f"\n{results.drift_text(drift_figures)}", flush=True)
    if costs is None:  # the run's own report and metrics are without costs
        _extend_report(predictor, identity, args.run, findings, is_test_split)
    if drift_figures:
        _fail_if_drifted(drift_figures)


def _extend_report(
    predictor: Predictor, identity: object, folder: Path, findings: results.Findings, is_test_split: bool
) -> None:
    """Adds the findings to the run's folder. `identity` is the folder's when the predictor was loaded.

    A folder that is busy, is read-only or now holds another run gets only a warning.
    """
    try:
        with locked(folder, wait=20):
            store.finish_saving(folder)
            if not store.is_taken(folder) or store.identity(folder) != identity:
                warn(f"the run in {folder} was replaced meanwhile, so these figures are not added to it")
                return
            results.record(predictor, folder, findings, is_test_split)
    except InUse:
        warn(f"{folder} is being written by another command, so its report stays as it was")
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EROFS):
            raise
        warn(f"{folder} is read-only, so its report stays as it was")
    else:
        print(f"Extended {folder / store.REPORT}", file=sys.stderr)


def _check_drift(predictor: Predictor, identity: object, examples: Examples, args: Evaluate) -> None:
    """What the command does for rows without labels."""
    if args.ood or args.corruptions or args.corruptions_dir or args.netcdf:
        raise InputError(f"{examples.name} has no labels, which --ood, --corruptions and --netcdf need")
    if args.subgroups or args.costs:
        flag = "--subgroups" if args.subgroups else "--costs"
        raise InputError(f"{examples.name} has no labels, which {flag} needs")
    notice = f"Found no labels in {examples.name}, so this is a drift check."
    if isinstance(examples.inputs, Table):
        notice += " If a column holds them, name it with --target."
    print(notice, file=sys.stderr)
    rows = predictor.schema.encode(examples.inputs)
    features = predictor.featurizer.backbone_features(rows)
    figures = drift(predictor, features, examples.metadata.group)
    if args.json:
        print(to_json({"test": {}, "ood": {}, "drift": figures}), end="")
    else:
        print(results.drift_text(figures))
    candidates = discover(predictor, features)
    if (candidates != NO_CANDIDATE).any():
        section = cases.candidate_classes(predictor, examples, rows, candidates)
        print("Some unfamiliar rows form groups, which may be new classes.", file=sys.stderr)
        findings = results.Findings(shown_name(examples.name), candidates=section)
        _extend_report(predictor, identity, args.run, findings, is_test_split=False)
    if args.fail_on_drift:
        _fail_if_drifted(figures)


def _drift(predictor: Predictor, examples: Examples) -> dict[str, Any]:
    return drift(predictor, predictor.schema.encode(examples.inputs), examples.metadata.group)


def _fail_if_drifted(figures: dict[str, Any]) -> None:
    if figures["drifted"]:
        raise DriftFound(f"the rows have drifted: {'; '.join(figures['reasons'])}")


def _save_netcdf(predictor: Predictor, evaluation: measure.Evaluation, path: Path) -> None:
    """Saves ArviZ draws for an evenly spaced sample of the test rows."""
    config = predictor.config
    values_per_row = 2 * config.num_draws * (predictor.plan.dim + len(predictor.task.classes))
    max_rows = min(NETCDF_ROWS, _NETCDF_VALUES // values_per_row + 1)
    positions = subsample_evenly(np.arange(len(evaluation.y)), max_rows)
    rows = evaluation.rows.subset(positions)
    y = torch.from_numpy(evaluation.y[positions])
    data = draws.inference_data(predictor, rows, y, config.num_draws, config.seed, positions)
    tree = data.to_datatree() if hasattr(data, "to_datatree") else data  # ArviZ 1 gives a tree already
    # The file is built in memory, because HDF5 crashes the interpreter when a disk fills up under it.
    buffer = io.BytesIO()
    tree.to_netcdf(buffer, engine="h5netcdf")
    write_whole(path, buffer.getvalue())
