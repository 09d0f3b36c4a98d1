"""Where a run's data came from, so that `evaluate` and `predict` read the same way and find its test rows."""

import hashlib
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from pyro_vbc.data import named, sources
from pyro_vbc.data.examples import Examples, Reading, Table
from pyro_vbc.data.labels import LabelSchema, labelled_only
from pyro_vbc.data.table_schema import TableSchema
from pyro_vbc.errors import InputError
from pyro_vbc.runs.run import Run
from pyro_vbc.training.split import hold_out


def absolute(source: str) -> str:
    path = Path(source).expanduser()
    return source if source in named.NAMES and not path.exists() else str(path.resolve())


def short_name(source: str) -> str:
    """mnist for data/mnist.npz, and cifar100 for data/cifar100/test."""
    path = Path(absolute(source))
    if path.name in ("train", "test", "val") and path.parent.name:
        path = path.parent
    return path.name if path.is_dir() else path.name.split(".")[0] or "data"


@dataclass(frozen=True)
class Origin:
    data: str
    test_data: str | None
    test_size: float
    target: tuple[str, ...]
    tags: str | None
    ignore: tuple[str, ...]
    decimal: str | None
    held_out_digest: str | None = None
    """Of the test rows, if they were held out of `data`. Changed data would give other rows."""

    @classmethod
    def of(cls, run: Run) -> "Origin | None":
        saved = run.training.get("origin")
        return cls(**saved | {name: tuple(saved[name]) for name in ("target", "ignore")}) if saved else None

    def attach(self, run: Run) -> None:
        run.training["origin"] = asdict(self)


def split_off_test(examples: Examples, share: float, seed: int) -> tuple[Examples, Examples | None, str]:
    """(training rows, test rows, a digest of the test rows)."""
    examples = labelled_only(examples)
    y = LabelSchema.fit(examples).encode(examples).numpy()
    train, test = hold_out(np.arange(len(y)), y, round(share * len(y)), np.random.default_rng([seed, 1]))
    return examples[train], examples[test] if len(test) else None, _digest(examples[test], y[test])


def _digest(examples: Examples, y: np.ndarray) -> str:
    inputs = examples.inputs
    if isinstance(inputs, Table):
        content = pd.util.hash_pandas_object(inputs.frame.iloc[:, :100].astype(str), index=False).to_numpy()
    else:
        content = inputs if isinstance(inputs, np.ndarray) else examples.ids.astype(str)
    return hashlib.sha256(content.tobytes() + y.tobytes()).hexdigest()


def reading_for(run: Run, decimal: str | None, target: tuple[str, ...] = ()) -> Reading:
    origin, inputs, labels = Origin.of(run), run.schema.inputs, run.schema.labels
    if not target and origin:
        target = origin.target
    elif not target and labels.multilabel and labels.dtype[1] != "i":
        target = tuple(labels.names)
    return Reading(
        target=target,
        tags=origin.tags if origin else None,
        decimal=decimal,
        expected=tuple(column.name for column in inputs.used) if isinstance(inputs, TableSchema) else (),
        images=not isinstance(inputs, TableSchema),
    )


def test_examples(run: Run, data: str | None, reading: Reading) -> tuple[Examples, bool]:
    """The rows to evaluate on, and whether they are the run's own test rows."""
    origin = Origin.of(run)
    if origin is None or (data and absolute(data) not in (origin.data, origin.test_data)):
        if data is None:
            raise InputError("this run does not record any test rows: name labelled data with --data")
        return sources.read_for_testing(data, reading), False
    reading = replace(reading, decimal=reading.decimal or origin.decimal)
    if origin.held_out_digest is None:
        source = absolute(data) if data else origin.test_data or origin.data
        return sources.read_for_testing(source, reading), source == (origin.test_data or origin.data)
    whole, _ = sources.read_for_training(origin.data, replace(reading, ignore=origin.ignore))
    _, test, digest = split_off_test(whole, origin.test_size, run.config.seed)
    if digest != origin.held_out_digest or test is None:
        cause = (
            "has changed since training" if digest != origin.held_out_digest else "was all used for training"
        )
        raise InputError(
            f"{origin.data} {cause}, so it has no test rows to offer: name other rows with --data"
        )
    return test, True
