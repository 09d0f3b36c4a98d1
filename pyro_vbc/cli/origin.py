"""Where a run's data came from, so that `evaluate` and `predict` read the same way and find its test rows."""

import hashlib
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from pyro_vbc.data import named, sources
from pyro_vbc.data.examples import Examples, Reading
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
    held_out_digest: str | None = None
    """Of the labels, if the test rows were held out of `data`. The same split needs the same rows."""

    @classmethod
    def of(cls, run: Run) -> "Origin | None":
        saved = run.training.get("origin")
        return cls(**saved | {"target": tuple(saved["target"])}) if saved else None

    def attach(self, run: Run) -> None:
        run.training["origin"] = asdict(self)


def split_off_test(examples: Examples, share: float, seed: int) -> tuple[Examples, Examples | None, str]:
    """(training rows, test rows, a digest of the labels)."""
    examples = labelled_only(examples)
    y = LabelSchema.fit(examples).encode(examples).numpy()
    train, test = hold_out(np.arange(len(y)), y, round(share * len(y)), np.random.default_rng([seed, 1]))
    return examples[train], examples[test] if len(test) else None, hashlib.sha256(y.tobytes()).hexdigest()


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
        return sources.read_for_testing(data, reading), origin is None or not (
            origin.test_data or origin.test_size
        )
    if origin.held_out_digest is None:
        source = absolute(data) if data else origin.test_data or origin.data
        return sources.read_for_testing(source, reading), source == (origin.test_data or origin.data)
    whole, _ = sources.read_for_training(origin.data, reading)
    _, test, digest = split_off_test(whole, origin.test_size, run.config.seed)
    if digest != origin.held_out_digest or test is None:
        cause = (
            "has changed since training" if digest != origin.held_out_digest else "was all used for training"
        )
        raise InputError(
            f"{origin.data} {cause}, so it has no test rows to offer: name other rows with --data"
        )
    return test, True
