"""Where a run's data came from, so that `evaluate` and `predict` read the same way and find its test rows."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from pyro_vbc.calibration.fresh_rows import collect_items
from pyro_vbc.data.examples import TRAIN_ONLY, Examples, FileLayout, ReadOptions
from pyro_vbc.data.labels import drop_unlabelled, merge_spellings
from pyro_vbc.data.readers import named, sources
from pyro_vbc.data.readers.compression import with_archive_names
from pyro_vbc.data.schema import Missing
from pyro_vbc.data.splits import hold_out, rows_that_may_be_held_out
from pyro_vbc.data.tables.schema import TableSchema
from pyro_vbc.errors import InputError, warn
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.store import format1
from pyro_vbc.store.private_paths import is_hidden
from pyro_vbc.tasks import task_of

ROLES_IN_OTHER_FILES = ("group", "rater", TRAIN_ONLY)
"""The columns of training that also count in a file of test rows or calibration rows."""
LEAST_TEST_ROWS = 10
"""If chosen rows leave fewer test rows than this, none are held out by default."""
_TEST_VALUES = 1 << 24
"""Evaluation holds several arrays of test rows × classes. By default none has more values than this."""


def absolute(source: str) -> str:
    """The absolute path, or `source` itself if it names a built-in data set and no file."""
    path = Path(source).expanduser()
    return source if source in named.NAMES and not path.exists() else str(path.resolve())


def short_name(source: str) -> str:
    """mnist for data/mnist.npz, and cifar100 for data/cifar100/test."""
    path = Path(absolute(source))
    if path.name in ("train", "test", "val") and path.parent.name:
        path = path.parent
    if path.is_dir():
        return path.name
    return path.name.split(".")[0] or "data"


def shown_name(source: str) -> str:
    """How a report names data: as the user did, but of an absolute path only the last two parts."""
    path = Path(with_archive_names(source)).expanduser()
    return Path(*path.relative_to(path.anchor).parts[-2:]).as_posix() if path.is_absolute() else source


@dataclass(frozen=True)
class Origin:
    data: str
    test_data: str | None
    test_size: float | None
    target: tuple[str, ...]
    tags: str | None
    ignore: tuple[str, ...]
    decimal: str | None
    held_out_digest: str | None = None
    """A hash of the test rows, if they were held out of `data`. It shows whether they have changed since."""
    extras: dict[str, str] = field(default_factory=dict)
    """The columns of the group, the time and the weight."""
    layout: FileLayout = field(default_factory=FileLayout)
    """What was found out about the training file. See `ReadOptions.training_layout`."""
    unlabelled: str | None = None
    calibration_data: str | None = None
    digests: dict[str, str] = field(default_factory=dict)
    """A hash of what was read from each source, by the source's flag. It shows what --resume must refuse."""

    @classmethod
    def of(cls, predictor: Predictor) -> "Origin | None":
        if not predictor.record.origin:
            return None
        saved = dict(predictor.record.origin)
        saved["target"] = tuple(saved["target"])
        saved["ignore"] = tuple(saved["ignore"])
        return cls(**saved)

    @property
    def sources(self) -> list[str]:
        """Every file and folder that training read."""
        image_folders = (self.layout.get("image_folder"), self.layout.get("test_image_folder"))
        paths = (self.data, self.test_data, self.unlabelled, self.calibration_data, *image_folders)
        return [path for path in paths if path]

    def again(self, source: str, reading: ReadOptions) -> ReadOptions:
        """`reading` with training's encoding and image folder, if `source` is one of the run's files."""
        path = absolute(source)
        folder = encoding = None
        if path == self.data:
            folder = self.layout.get("image_folder")
            encoding = self.layout.get("encoding")
        elif path == self.test_data:
            folder = self.layout.get("test_image_folder")
        return replace(
            reading,
            encoding=reading.encoding or encoding,
            image_folder=reading.image_folder or (Path(folder) if folder else None),
        )


def split_off_test(
    examples: Examples, share: float | None, seed: int
) -> tuple[Examples, Examples | None, np.ndarray]:
    """Splits screened examples into training rows and test rows.

    Also returns the test rows' positions among the labelled rows of their file.
    """
    task = task_of(examples)
    strata = task.strata(task.encode(examples)).numpy()
    rng = np.random.default_rng([seed, 1])
    metadata = examples.metadata
    rows = rows_that_may_be_held_out(len(strata), metadata)
    random_rows = metadata.random_rows(len(strata))
    if share is None:
        share = min(0.2, _TEST_VALUES / (len(task.classes) * max(len(rows), 1)))
        has_chosen_rows = len(random_rows) < len(strata)
        if has_chosen_rows and share * len(random_rows) < LEAST_TEST_ROWS:
            share = 0
    if not share or not len(rows):
        return examples, None, rows[:0]
    _, held_out = hold_out(rows, strata, round(share * len(rows)), rng, metadata)
    train = np.setdiff1d(np.arange(len(strata)), held_out)
    test = np.intersect1d(held_out, random_rows)
    if metadata.group is not None and not share / 2 <= len(held_out) / len(rows) <= 2 * share:
        warn(
            f"the groups differ so in size that {len(held_out):,} of the {len(rows):,} rows are test rows: "
            "try another --seed"
        )
    known = np.isin(strata[test], strata[train])
    if not known.all():
        warn(f"{(~known).sum()} test rows have classes that no training row has, and are left out")
        test = test[known]
    assert metadata.labelled_position is not None
    return examples[train], examples[test] if len(test) else None, metadata.labelled_position[test]


def read_options_for(predictor: Predictor, given: ReadOptions) -> ReadOptions:
    """How to read a new file: the options that the user has `given`, completed by those of training."""
    origin = Origin.of(predictor)
    schema, task = predictor.schema, predictor.task
    layout = origin.layout if origin else FileLayout()
    columns = schema.columns if isinstance(schema, TableSchema) else []
    trained_target = (origin.target or tuple(layout.get("target", ()))) if origin else task.target_columns
    target = given.target or trained_target
    if not target:
        target = ("label",) if given.no_header else ()
    tags = origin.tags if origin else None
    if not tags:
        tags = None if task.is_multiclass else "|"
    return replace(
        given,
        target=target,
        tags=tags,
        no_header=given.no_header or layout.get("no_header", False),
        expected=tuple(column.name for column in columns if column.learnt),
        inputs=tuple(column.name for column in columns),
        images=not columns,
        subgroups=tuple(schema.subgroups.columns) if schema.subgroups else (),
        classes=tuple(task.names),
        training_layout=layout,
    )


def with_run_columns(predictor: Predictor, reading: ReadOptions, *roles: str) -> ReadOptions:
    """`reading` with the run's columns of these roles, such as "group". A new file may lack them."""
    origin = Origin.of(predictor)
    columns = origin.extras if origin else {}
    return replace(reading, extras={role: columns[role] for role in roles if role in columns})


def test_examples(predictor: Predictor, data: str | None, reading: ReadOptions) -> tuple[Examples, bool]:
    """The rows to evaluate or recalibrate on, and whether they are the run's own test rows."""
    reading = with_run_columns(predictor, reading, *ROLES_IN_OTHER_FILES)
    origin = Origin.of(predictor)
    if origin is None or (data and absolute(data) not in (origin.data, origin.test_data)):
        if data is None:
            raise InputError("this run does not record any test rows: name labelled data with --data")
        return sources.read_for_testing(data, reading), False
    source = absolute(data) if data else origin.test_data or origin.data
    if is_hidden(source):
        raise InputError(
            "a run holds no paths, and where its data lies is known only to the user who trained it: "
            "name labelled data with --data"
        )
    if reading.sheet and reading.sheet != origin.layout.get("sheet"):  # other rows of the same workbook
        return sources.read_for_testing(source, reading), False
    reading = origin.again(source, replace(reading, decimal=reading.decimal or origin.decimal))
    if origin.held_out_digest is None:
        return sources.read_for_testing(source, reading), source == (origin.test_data or origin.data)
    whole, _ = sources.read_for_training(origin.data, replace(reading, ignore=origin.ignore))
    test = _held_out(predictor, origin, drop_unlabelled(whole))
    if test is None or not len(test):
        changed = "has changed since training, or was misread by an earlier release"
        cause = changed if test is None else "was all used for training"
        raise InputError(
            f"{origin.data} {cause}, so it has no test rows to offer: name other rows with --data"
        )
    return test, True


def _held_out(predictor: Predictor, origin: Origin, whole: Examples) -> Examples | None:
    """The rows that were held out for testing, or None if they have changed since training."""
    positions = predictor.split.test
    if positions is None:  # Format 1 saved no row numbers.
        y = task_of(whole).encode(whole).numpy()
        positions, digest = format1.test_rows(whole, y, origin.test_size or 0, predictor.config.seed)
        return whole[positions] if digest == origin.held_out_digest else None
    if not len(positions):
        return whole[positions]
    schema = predictor.schema
    try:
        test = whole[positions]
        if whole.metadata.rater is not None:
            items = collect_items(schema, merge_spellings(whole))
            test = items[np.isin(items.positions, test.positions)]
        digest = schema.digest(schema.encode(test.inputs, Missing()), predictor.task.encode(test))
        return test if digest == origin.held_out_digest else None
    except (IndexError, InputError):
        return None
