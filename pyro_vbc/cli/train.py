"""pyro-vbc train"""

import json
import sys
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path

import numpy as np
from tqdm import tqdm

from pyro_vbc.cli.arguments import Train, flat
from pyro_vbc.cli.paths import reading_of
from pyro_vbc.data.examples import Examples, ImageFiles, ReadOptions, column_names
from pyro_vbc.data.labels import drop_unlabelled
from pyro_vbc.data.readers import sources
from pyro_vbc.data.tables.overrides import apply_column_overrides
from pyro_vbc.errors import InputError, warn
from pyro_vbc.evaluation import measure
from pyro_vbc.fit.fit import begin, finish, outside_rows
from pyro_vbc.fit.fresh_rows import fresh_rows
from pyro_vbc.fit.photo_backbone import BACKBONE
from pyro_vbc.plugins.custom import config_from
from pyro_vbc.settings.config import Config
from pyro_vbc.store import folder as store
from pyro_vbc.store import private_paths
from pyro_vbc.store.provenance import Origin, absolute, reading_for, short_name, split_off_test
from pyro_vbc.training import distributed
from pyro_vbc.utils.devices import pick_device
from pyro_vbc.utils.files import InUse, locked, to_json


def run(args: Train) -> None:
    if args.test_size is not None and not 0 <= args.test_size < 1:
        raise InputError(f"--test-size is a share from 0 to below 1, not {args.test_size}")
    config_from(asdict(args))
    with distributed.process_group(pick_device(args.device)), ExitStack() as locks:
        try:
            claimed: Path | Exception | None = None if distributed.rank() else _claim_folder(args, locks)
        except (InputError, OSError) as error:
            claimed = error
        # All ranks agree on the folder, and on any refusal.
        if isinstance(folder := distributed.from_first_rank(claimed), Exception):
            raise folder
        checkpoint = folder / store.CHECKPOINT
        if args.resume and store.is_taken(folder) and not checkpoint.exists():
            _check_same_run(args, folder)
            _say(f"{folder} has finished already")
            return
        try:
            _train(args, folder)
        except (KeyboardInterrupt, OSError) as error:
            if checkpoint.exists():
                error.add_note(f"- to continue, repeat the command with --resume --out {folder}")
            raise


def _say(line: str) -> None:
    if distributed.rank() == 0:
        tqdm.write(line, sys.stderr)


def _check_same_run(args: Train, folder: Path) -> None:
    saved = private_paths.restored(store.read_json(folder, store.CONFIG))
    origin = saved.get("training", {}).get("origin", {})
    had = saved.get("config", {}) | {"data": origin.get("data"), "columns": origin.get("extras", {})}
    asked = json.loads(to_json(config_from(asdict(args)).to_json()))
    asked |= {"data": absolute(args.data), "columns": _extras(args)}
    if args.encoder == "auto" and had.get("encoder") == BACKBONE:
        asked |= {"encoder": BACKBONE, "freeze": True}
    for name, value in asked.items():
        if name != "device" and had.get(name, value) != value:
            raise InputError(
                f"{folder} finished with {name} {had[name]!r}, not {value!r}: choose another --out"
            )


def _claim_folder(args: Train, locks: ExitStack) -> Path:
    """The run's folder, which no other command can write to until this one ends."""
    if args.resume and args.overwrite:
        raise InputError("--resume continues a run and --overwrite replaces it: give one of them")
    if args.out is None:
        if args.overwrite:
            raise InputError("--overwrite needs --out, to say which run it may replace")
        folder = _default_folder(args)
    elif (folder := args.out).exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and a run is a folder: choose another --out")
    try:
        locks.enter_context(locked(folder))
    except InUse:
        if args.out or args.resume:
            raise
        return _claim_folder(args, locks)
    if not (args.resume or args.overwrite):
        if (folder / store.CHECKPOINT).exists():
            raise InputError(f"{folder} holds an unfinished run: add --resume, or --overwrite to start again")
        if store.is_taken(folder):
            raise InputError(f"{folder} already holds a run: choose another --out, or add --overwrite")
    for left_by_a_kill in folder.glob(f".{store.CHECKPOINT}*.partial"):
        left_by_a_kill.unlink()
    return folder


def _default_folder(args: Train) -> Path:
    base = f"{short_name(args.data)}-{Path(args.guide).stem}"
    earlier: list[Path] = []
    for number in count(1):
        folder = Path("runs", base if number == 1 else f"{base}-{number}")
        if not folder.exists():
            break
        earlier.append(folder)
    unfinished = [path for path in earlier if (path / store.CHECKPOINT).exists()]
    return (unfinished or earlier)[-1] if earlier and args.resume else folder


def _extras(args: Train) -> dict[str, str]:
    return {role: column for role in ("group", "time", "weight") if (column := getattr(args, role))}


def _read(
    args: Train, config: Config
) -> tuple[Examples, Examples | None, np.ndarray | None, Examples | None, Origin]:
    """Training rows, test rows, their positions if held out here, calibration rows, and the origin."""
    reading = replace(
        reading_of(args, flat(args.target)),
        tags=args.tags,
        ignore=flat(args.ignore),
        categorical=flat(args.categorical),
        extras=_extras(args),
    )
    train, test = sources.read_for_training(args.data, reading)
    train, tags = apply_column_overrides(train, config), args.tags or ("|" if train.tagged else None)
    files = absolute(args.data), args.test_data and absolute(args.test_data)
    origin = Origin(*files, args.test_size, reading.target, tags, reading.ignore, args.decimal)
    origin = replace(origin, extras=reading.extras, layout=train.layout)
    columns = column_names(train.inputs)
    reading = replace(
        reading,
        target=reading.target or tuple(train.layout.get("target", ())),
        tags=tags,
        ignore=(),
        extras={"group": args.group} if args.group else {},
        sheet=None,
        encoding=None,
        expected=columns,
        inputs=columns,
        images=not columns,
        trained=train.layout,
    )
    calibration = None
    if args.calibration_data:
        if absolute(args.calibration_data) in files or args.conformal_size is not None:
            raise InputError(
                "--calibration-data must be rows of their own: not --data or --test-data, "
                "and with no --conformal-size"
            )
        calibration = drop_unlabelled(_read_beside(train, args.calibration_data, reading))
    if args.test_data:
        test = _read_beside(train, args.test_data, reading)
        origin = replace(
            origin, layout=origin.layout | {"test_image_folder": test.layout.get("image_folder")}
        )
    if test is None or (test.labels is None and not args.test_data):
        return *split_off_test(train, args.test_size, args.seed), calibration, origin
    return train, drop_unlabelled(test), None, calibration, origin


def _read_beside(train: Examples, source: str, reading: ReadOptions) -> Examples:
    """A second list of images may have a folder of its own, even one with the same file names."""
    if reading.image_folder is None or not isinstance(train.inputs, ImageFiles):
        return sources.read_for_testing(source, reading)
    found: list[Examples] = []
    with suppress(InputError):
        found.append(sources.read_for_testing(source, reading))
    if found and set(train.inputs.paths).isdisjoint(getattr(found[0].inputs, "paths", ())):
        return found[0]
    beside = sources.read_for_testing(source, replace(reading, image_folder=None))
    if isinstance(beside.inputs, ImageFiles) or not found:
        return beside
    warn(f"{source} lists pictures of the training rows; --images may name the folder above both sets")
    return found[0]


def _prepare_checkpoint(args: Train, checkpoint: Path) -> None:
    """Removes the checkpoint that --overwrite replaces, or says what --resume finds."""
    if args.overwrite and distributed.rank() == 0:
        checkpoint.unlink(missing_ok=True)
    distributed.from_first_rank(None)  # no rank may read it before it is gone
    if args.resume and checkpoint.exists():
        _say(f"resuming {checkpoint.parent}")
    elif args.resume:
        _say(f"{checkpoint.parent} has no checkpoint: starting afresh")


def _train(args: Train, folder: Path) -> None:
    config, checkpoint = config_from(asdict(args)), folder / store.CHECKPOINT
    train, test, held_out, calibration, origin = _read(args, config)
    if "image_column" in train.layout and isinstance(train.inputs, ImageFiles):
        _say(f"pictures: those that {train.layout['image_column']!r} gives, such as {train.inputs.paths[0]}")
    log = _say if distributed.rank() == 0 else None
    prepared = begin(train, config, progress=log is not None, own_conformal=calibration is None)

    # A fault in the calibration rows or the test rows must show before training.
    predictor, outside, test_rows = prepared.predictor, None, None
    if calibration is not None:
        outside = outside_rows(predictor, calibration, None if held_out is None else test)
    if test is not None:
        test = fresh_rows([predictor], test) if held_out is None else test
        test_labels = predictor.task.encode(test)
        test_rows = predictor.schema.encode(test.inputs, check_first=True)
    _prepare_checkpoint(args, checkpoint)

    fitted = finish(prepared, checkpoint, outside, log)
    if fitted is None:
        return
    if held_out is not None:
        fitted.split = replace(fitted.split, test=held_out)
        digest = "" if test_rows is None else fitted.schema.digest(test_rows, test_labels)
        origin = replace(origin, held_out_digest=digest)
    fitted.record = replace(fitted.record, origin=asdict(origin))
    store.save(fitted, folder, overwrite=True)
    from pyro_vbc.report import (
        results,  # its plots are slow to import, and a refusal should not wait for them
    )

    findings = results.Findings(short_name(args.test_data or args.data), trained_on=train)
    if test is not None:
        findings.evaluation = measure.evaluate(fitted, test, test_rows)
        if origin.data == "digits":
            findings.add_unfamiliar(fitted, ["photo-patches"], reading_for(fitted, ReadOptions()))
    figures = results.record(fitted, folder, findings, own=True)
    # Last of all: while the checkpoint is there, --resume finishes whatever is missing.
    checkpoint.unlink(missing_ok=True)
    print(results.table(fitted, figures))
    print(f"\nSaved in {folder}. Open {folder / store.REPORT} for the report.")
