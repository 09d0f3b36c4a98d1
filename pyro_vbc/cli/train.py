"""pyro-vbc train"""

import json
import sys
import warnings
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from pyro_vbc.calibration.fresh_rows import fresh_rows
from pyro_vbc.cli.arguments import Train, flat
from pyro_vbc.cli.outputs import check_run_folder
from pyro_vbc.cli.reading import read_options_from
from pyro_vbc.data.digests import digest_of
from pyro_vbc.data.examples import TRAIN_ONLY, Examples, ImageFiles, ReadOptions, column_names
from pyro_vbc.data.labels import drop_unlabelled
from pyro_vbc.data.readers import sources
from pyro_vbc.data.readers.class_lists import read_classes
from pyro_vbc.data.schema import Missing
from pyro_vbc.errors import DataWarning, InputError
from pyro_vbc.evaluation import measure
from pyro_vbc.features.backbones import default_backbone_settings
from pyro_vbc.fit.fit import Monitor, fit
from pyro_vbc.fit.from_names import starts_from_names
from pyro_vbc.fit.screen import screen
from pyro_vbc.plugins.custom import config_from
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.settings.config import Config
from pyro_vbc.store import folder as store
from pyro_vbc.store import private_paths
from pyro_vbc.store.provenance import (
    ROLES_IN_OTHER_FILES,
    Origin,
    absolute,
    read_options_for,
    short_name,
    split_off_test,
)
from pyro_vbc.training import distributed
from pyro_vbc.utils.devices import pick_device
from pyro_vbc.utils.files import InUse, locked, to_json


@dataclass(frozen=True)
class _Data:
    """Everything that the command reads."""

    train: Examples
    test: Examples | None
    held_out: np.ndarray | None
    """The positions of the test rows in --data, if the command held them out itself."""
    calibration: Examples | None
    origin: Origin


def run(args: Train) -> None:
    if args.test_size is not None and not 0 <= args.test_size < 1:
        raise InputError(f"--test-size is a share from 0 to below 1, not {args.test_size}")
    _config(args)  # refuses a bad setting before any folder is made
    with distributed.process_group(pick_device(args.device)), ExitStack() as locks:
        folder = _claim_folder_for_all_ranks(args, locks)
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


def _config(args: Train) -> Config:
    return config_from(asdict(args) | {"classes": args.classes and read_classes(args.classes)})


def _say(line: str) -> None:
    """Prints a line above the progress bar, from the first rank only."""
    if distributed.rank() == 0:
        tqdm.write(line, sys.stderr)


def _check_same_run(args: Train, folder: Path) -> None:
    """Refuses to --resume a finished run that had other settings or other data."""
    saved = private_paths.restored(store.read_json(folder, store.CONFIG))
    config = _config(args)
    used = saved.get("config", {})
    asked = config.to_json()
    if args.encoder == "auto" and args.text_encoder is None:
        asked |= default_backbone_settings(used)
    _check_same_values(folder, used, asked | {"device": used.get("device")})

    training = saved.get("training", {})
    if "origin" not in training:
        raise InputError(f"{folder} was not trained by this command: choose another --out")
    _check_same_values(folder, training["origin"], {"data": absolute(args.data)})
    with warnings.catch_warnings(action="ignore", category=DataWarning):  # training has warned of these rows
        data = _read(args, config)
    origin = asdict(data.origin)
    used_digests, digests = training["origin"].get("digests", {}), origin.pop("digests")
    del origin["layout"], origin["held_out_digest"]
    _check_same_values(folder, training["origin"], origin)
    weights = training.get("class_weight")
    _check_same_values(folder, {"class_weight": weights}, {"class_weight": args.class_weight})
    changed = [flag for flag, digest in digests.items() if used_digests.get(flag, digest) != digest]
    if changed or training.get("source_rows") not in (None, 0, data.train.total):
        flag = changed[0] if changed else "--data"
        raise InputError(
            f"{folder} finished with other rows in {flag}: choose another --out, or use --overwrite "
            "in place of --resume"
        )


def _check_same_values(folder: Path, used: dict[str, Any], asked: dict[str, Any]) -> None:
    # A round trip through JSON gives these values the types that the saved values have.
    for name, value in json.loads(to_json(asked)).items():
        if used.get(name, value) != value:
            raise InputError(
                f"{folder} finished with {name} {used[name]!r}, not {value!r}: choose another --out"
            )


def _claim_folder_for_all_ranks(args: Train, locks: ExitStack) -> Path:
    """The first rank claims the folder. Every rank then returns that folder, or raises the same refusal."""
    outcome: Path | Exception | None = None
    if distributed.rank() == 0:
        try:
            outcome = _claim_folder(args, locks)
        except (InputError, OSError) as error:
            outcome = error
    shared = distributed.from_first_rank(outcome)
    if isinstance(shared, Exception):
        raise shared
    assert shared is not None
    return shared


def _claim_folder(args: Train, locks: ExitStack) -> Path:
    """The run's folder, which no other command can write to until this one ends."""
    if args.resume and args.overwrite:
        raise InputError("--resume continues a run and --overwrite replaces it: give one of them")
    if args.overwrite and args.out is None:
        raise InputError("--overwrite needs --out, to say which run it may replace")
    folder = args.out or _default_folder(args)
    check_run_folder(folder, args)
    try:
        locks.enter_context(locked(folder))
    except InUse:
        if args.out or args.resume:
            raise
        return _claim_folder(args, locks)  # another command has just taken this name, so try the next
    if not (args.resume or args.overwrite):
        if (folder / store.CHECKPOINT).exists():
            raise InputError(f"{folder} holds an unfinished run: add --resume, or --overwrite to start again")
        if store.is_taken(folder):
            raise InputError(f"{folder} already holds a run: choose another --out, or add --overwrite")
    # A command that was killed while it wrote a checkpoint leaves such a file behind.
    for partial_file in folder.glob(f".{store.CHECKPOINT}*.partial"):
        partial_file.unlink()
    return folder


def _default_folder(args: Train) -> Path:
    """The first free name under runs/. With --resume, the latest unfinished run, or else the latest run."""
    base = f"{short_name(args.data)}-{Path(args.guide).stem}"
    existing: list[Path] = []
    for number in count(1):
        folder = Path("runs", base if number == 1 else f"{base}-{number}")
        if not folder.exists():
            break
        existing.append(folder)
    if not (args.resume and existing):
        return folder
    unfinished = [path for path in existing if (path / store.CHECKPOINT).exists()]
    return unfinished[-1] if unfinished else existing[-1]


def _extra_columns(args: Train) -> dict[str, str]:
    """The columns that --group, --time, --weight, --rater and --train-only name."""
    columns = {"group": args.group, "time": args.time, "weight": args.weight, "rater": args.rater}
    columns[TRAIN_ONLY] = args.train_only
    return {role: column for role, column in columns.items() if column}


def _read(args: Train, config: Config) -> _Data:
    train_options = replace(
        read_options_from(args, flat(args.target)),
        tags=args.tags,
        ignore=flat(args.ignore),
        # The labels so far may be too few to pass for classes, as when all are of one class.
        categorical=(*flat(args.categorical), *(flat(args.target) if args.classes else ())),
        may_lack_labels=bool(args.classes) and not args.target,
        extras=_extra_columns(args),
        subgroups=flat(args.subgroups),
    )
    train, test = sources.read_for_training(args.data, train_options)
    digests = {"--data": digest_of(train) + (digest_of(test) if test else "")}
    tag_separator = args.tags or ("|" if train.tagged else None)
    has_labels = not starts_from_names(train, config)
    if has_labels:
        train = screen(train, config)
    origin = Origin(
        data=absolute(args.data),
        test_data=args.test_data and absolute(args.test_data),
        test_size=args.test_size,
        target=train_options.target,
        tags=tag_separator,
        ignore=train_options.ignore,
        decimal=args.decimal,
        extras=train_options.extras,
        layout=train.layout,
        unlabelled=args.unlabelled and absolute(args.unlabelled),
        calibration_data=args.calibration_data and absolute(args.calibration_data),
    )
    other_options = _options_for_other_files(train_options, train, tag_separator)

    if args.unlabelled:
        pool_options = replace(other_options, labelled=False, extras={})
        pool = sources.read_for_training(args.unlabelled, pool_options)[0]
        train = replace(train, pools=(*train.pools, pool))
        digests["--unlabelled"] = digest_of(pool)
    calibration = None
    if args.calibration_data:
        is_used_already = absolute(args.calibration_data) in (origin.data, origin.test_data)
        if is_used_already or args.conformal_size is not None:
            raise InputError(
                "--calibration-data must be rows of their own: not --data or --test-data, "
                "and with no --conformal-size"
            )
        calibration = drop_unlabelled(_read_other_file(train, args.calibration_data, other_options))
        digests["--calibration-data"] = digest_of(calibration)
    if args.test_data:
        test = _read_other_file(train, args.test_data, other_options)
        digests["--test-data"] = digest_of(test)
        layout = origin.layout | {"test_image_folder": test.layout.get("image_folder")}
        origin = replace(origin, layout=layout)
    origin = replace(origin, digests=digests)

    # A data set's own test part is of no use if it has no labels.
    if test is None or (test.labels is None and not args.test_data):
        if not has_labels:
            return _Data(train, None, None, calibration, origin)
        train, test, held_out = split_off_test(train, args.test_size, args.seed)
        return _Data(train, test, held_out, calibration, origin)
    return _Data(train, drop_unlabelled(test), None, calibration, origin)


def _options_for_other_files(
    train_options: ReadOptions, train: Examples, tag_separator: str | None
) -> ReadOptions:
    """How to read the test and calibration files, which must have the training file's columns."""
    columns = column_names(train.inputs)
    return replace(
        train_options,
        target=train_options.target or tuple(train.layout.get("target", ())),
        tags=tag_separator,
        ignore=(),
        extras={role: name for role, name in train_options.extras.items() if role in ROLES_IN_OTHER_FILES},
        sheet=None,
        encoding=None,
        expected=columns,
        inputs=columns,
        images=not columns,
        training_layout=train.layout,
    )


def _read_other_file(train: Examples, source: str, options: ReadOptions) -> Examples:
    """Reads test or calibration rows.

    A second list of images may have a folder of its own, even one with the same file names.
    So the folder of --images serves it only if that gives it pictures of its own.
    """
    if options.image_folder is not None and isinstance(train.inputs, ImageFiles):
        with suppress(InputError):
            examples = sources.read_for_testing(source, options)
            paths = set(getattr(examples.inputs, "paths", ()))
            if len(paths.intersection(train.inputs.paths)) < len(paths) / 2:
                return examples
    return sources.read_for_testing(source, replace(options, image_folder=None))


def _train(args: Train, folder: Path) -> None:
    """Reads the data, fits, saves the run and reports on it."""
    config = _config(args)
    checkpoint = folder / store.CHECKPOINT
    data = _read(args, config)
    train = data.train
    if "image_column" in train.layout and isinstance(train.inputs, ImageFiles):
        _say(f"pictures: those that {train.layout['image_column']!r} gives, such as {train.inputs.paths[0]}")
    if "detected_encoding" in train.layout:
        _say(f"encoding: {train.layout['detected_encoding']}, as detected; --encoding overrules that")
    if args.resume:
        _say(f"resuming {folder}" if checkpoint.exists() else f"{folder} has no checkpoint: starting afresh")
    is_first_rank = distributed.rank() == 0
    monitor = Monitor(_say if is_first_rank else None, checkpoint=checkpoint, resumes=not args.overwrite)
    predictor = fit(train, config, monitor, data.calibration, data.test)
    if not is_first_rank:
        return

    predictor = _with_origin(predictor, data)
    store.save(predictor, folder, overwrite=True)
    table = _write_report(predictor, args, folder, data)
    # Last of all: while the checkpoint is there, --resume finishes whatever is missing.
    checkpoint.unlink(missing_ok=True)
    print(table)
    if data.test is None and args.test_size is None and predictor.has_random_labels:
        print("Too few rows were drawn at random to spare any for a test: evaluate the run on other rows.")
    print(f"\nSaved in {folder}. Open {folder / store.REPORT} for the report.")


def _with_origin(predictor: Predictor, data: _Data) -> Predictor:
    """The predictor, with what `evaluate` needs to find its data and its test rows again."""
    origin, split = data.origin, predictor.split
    if data.held_out is not None:
        digest = ""
        if data.test is not None:
            rows = predictor.schema.encode(data.test.inputs, Missing())
            digest = predictor.schema.digest(rows, predictor.task.encode(data.test))
        origin = replace(origin, held_out_digest=digest)
        split = replace(split, test=data.held_out)
    record = replace(predictor.record, origin=asdict(origin))
    return Predictor(predictor, predictor.summary, predictor.labels, split, record)


def _write_report(predictor: Predictor, args: Train, folder: Path, data: _Data) -> str:
    """Measures the test rows, writes the metrics and the report, and returns a table of the figures."""
    # The report's plots are slow to import, and a refusal should not wait for them.
    from pyro_vbc.report import results
    from pyro_vbc.report.typical import TypicalRows

    findings = results.Findings(short_name(args.test_data or args.data), trained_on=data.train)
    if not predictor.has_random_labels and predictor.task.is_multiclass:
        findings.typical = TypicalRows.of(predictor, max([data.train, *data.train.pools], key=len))
    if data.test is not None:
        test = data.test if data.held_out is not None else fresh_rows([predictor], data.test)
        findings.evaluation = measure.evaluate(predictor, test)
        if data.origin.data == "digits":
            findings.add_unfamiliar(predictor, ["photo-patches"], read_options_for(predictor, ReadOptions()))
    figures = results.record(predictor, folder, findings, is_test_split=True)
    if findings.typical and not findings.evaluation:
        return findings.typical.as_text()
    return results.table(predictor, figures)
