"""The commands' flags. tyro makes the parser and the help from these classes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from tyro import conf

from pyro_vbc.settings.config import Options

Names = conf.UseAppendAction[tuple[tuple[str, ...], ...]]
"""Both `--flag a b` and `--flag a --flag b`."""


def flat(names: Names) -> tuple[str, ...]:
    """The values of every use of a repeated flag, in one tuple."""
    return tuple(name for group in names for name in group)


Columns = Annotated[Names, conf.arg(metavar="COLUMN [COLUMN ...]")]


@dataclass(kw_only=True)
class FileFlags:
    """How to read a file. Every command that reads data takes these flags."""

    decimal: Literal[".", ","] | None = None
    """A table's decimal mark, where its numbers do not show it."""
    encoding: str | None = None
    """A text file's encoding, such as cp1251 or shift_jis, where the guess is wrong."""
    sheet: str | None = None
    """The sheet of a workbook."""
    no_header: conf.FlagCreatePairsOff[bool] = False
    """The table starts with a row of data. Its columns are called 1, 2 and so on, and match by position."""
    header: conf.FlagCreatePairsOff[bool] = False
    """The table has a header, even if it looks like a row of data or the training table had none."""
    images: Path | None = None
    """The folder of the pictures that a table lists."""
    date_order: Literal["day-first", "month-first", "year-first"] | None = None
    """How to read dates such as 03/04/2025, where they do not show it."""


@dataclass(kw_only=True)
class _ClassesAndColumns:
    classes: Annotated[Path | None, conf.arg(metavar="FILE")] = None
    """All classes: a name on each line, or a table with the columns class and description.
    For text and photos, --data then needs no labels."""
    ignore: Columns = ()
    """Columns to leave out."""
    numeric: Columns = ()
    """Columns of numbers, whatever they look like. Other text in them counts as empty."""
    categorical: Columns = ()
    """Columns of categories, whatever they look like. For the target: each cell is one class."""
    text: Columns = ()
    """Columns of free text."""


@dataclass(kw_only=True)
class _TrainInput:
    data: str = "digits"
    """A name (digits, mnist, fashion-mnist, cifar10, cifar100, svhn, imagenet), a folder or a file."""
    test_data: str | None = None
    """Test rows. By default the data's own test part, or else a share of it that is held out."""
    test_size: float | None = None
    """The share of the rows to hold out for testing.
    By default 0.2, or less of a huge set with many classes. 0 trains on all rows and measures nothing."""
    target: Columns = ()
    """A table's label column, or several yes/no columns."""
    tags: str | None = None
    """The separator, if each cell of the target lists several tags. The separator | needs no flag."""
    subgroups: Columns = ()
    """The sets and the error bound hold within each combination of these columns' values.
    Name a column under --ignore too if it must not be learnt from."""
    group: Annotated[str | None, conf.arg(metavar="COLUMN")] = None
    """Rows that share this column's value, such as a patient's, stay together in every split."""
    time: Annotated[str | None, conf.arg(metavar="COLUMN")] = None
    """Every split holds out the latest rows by this column."""
    weight: Annotated[str | None, conf.arg(metavar="COLUMN")] = None
    """The column that says how much each row counts in training."""
    rater: Annotated[str | None, conf.arg(metavar="COLUMN")] = None
    """Who gave each row's label. Rows with the same inputs are then several answers for one item."""
    train_only: Annotated[str | None, conf.arg(metavar="COLUMN")] = None
    """The yes/no column that marks chosen rows, which never calibrate. By default the column train_only."""
    unlabelled: Annotated[str | None, conf.arg(metavar="PATH")] = None
    """A file or folder of rows without labels, which are learnt from too."""
    calibration_data: str | None = None
    """Labelled rows for the prediction sets, the OOD flag and the error bound, and for nothing else."""
    class_weight: Literal["balanced"] | None = None
    """Weight each class by the inverse of its frequency."""
    out: Path | None = None
    """The run folder. By default a new one under runs/."""
    resume: conf.FlagCreatePairsOff[bool] = False
    """Continue from the folder's checkpoint. Give the same flags as at the start."""
    overwrite: conf.FlagCreatePairsOff[bool] = False
    """Replace the run that the folder holds."""


@dataclass(kw_only=True)
class ModelFlags(Options, _ClassesAndColumns):
    guide: str = "lvvc"
    """q(z|x): lvvc, fvvc, distance, lowrank, or a .py file of your own."""
    prior: str = "orthogonal"
    """p(z|y): orthogonal, jl, free, simplex, mixture, described, or a .py file of your own."""
    likelihood: str = "categorical"
    """p(y|x,z): categorical, ordinal, noisy, or a .py file of your own."""
    order: Annotated[tuple[str, ...], conf.arg(metavar="CLASS [CLASS ...]")] = ()
    """The classes from lowest to highest. The ordinal likelihood needs it unless they are numbers."""
    objective: Literal["elbo", "paper"] = "elbo"
    """elbo is Pyro's Trace_ELBO. paper is the log of the mean probability, with the analytic KL."""
    encoder: str = "auto"
    """auto, tabular, text, mlp, cnn, fast-cnn (or -wide), resnet20 (or 56, 110, 34), timm:NAME or hf:NAME."""
    partition: str = "learnt"
    """Multi-label: learnt, random, or a text file with one label a line and a blank line between layers."""
    seed: int = 0
    """Seeds the split, the initial weights and the noise."""


@dataclass(kw_only=True)
class Train(ModelFlags, FileFlags, _TrainInput):
    """Train a classifier, measure it, and save it with a report."""


@dataclass(kw_only=True)
class _OwnParts:
    guide: Path | None = None
    """The .py file of the run's guide, if that was your own. A run holds no code."""
    prior: Path | None = None
    """The .py file of the run's prior, if that was your own."""
    likelihood: Path | None = None
    """The .py file of the run's likelihood, if that was your own."""

    @property
    def own_parts(self) -> dict[str, Path | None]:
        return {"guide": self.guide, "prior": self.prior, "likelihood": self.likelihood}


@dataclass
class _SavedRun(_OwnParts):
    run: conf.Positional[Path]
    """The run folder."""


@dataclass(kw_only=True)
class _RunOnData(FileFlags, _SavedRun):
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""


@dataclass
class Predict(_RunOnData):
    """Write a CSV row of probabilities, a prediction set and an OOD flag for each input."""

    input: conf.Positional[str]
    """A table, an image, a folder of images, an .npz or an ARFF file."""
    out: Path | None = None
    """The CSV file. By default standard output."""
    coverage: float = 0.9
    """How often the prediction set should hold the truth, within each class."""
    max_error: float | None = None
    """Mark the rows to automate, with at most this error rate among them, and give the others a reason."""
    costs: Path | None = None
    """Choose the cheapest label, by a table with a row for each true class and a column for each answer."""
    capacity: float | None = None
    """In place of --max-error: send people this share of the rows, those with the highest expected cost."""
    check_batch: bool = True
    """Look for drift and for new kinds of rows, and accept fewer rows if the batch has changed."""
    keep: Columns = ()
    """Columns of the input, such as an ID, to copy to the end of each row."""
    unusual_columns: bool = False
    """Add a column that names a flagged table row's unusual columns."""
    explain: Annotated[int | None, conf.arg(metavar="N")] = None
    """Add a column with the N columns or words that speak most for each row's label."""


@dataclass
class Evaluate(_RunOnData):
    """Measure a run on test rows, unfamiliar data and corrupted images, and extend its report."""

    data: str | None = None
    """By default the run's own test rows. Data without labels gets a drift check."""
    ood: Annotated[Names, conf.arg(metavar="NAME|PATH [NAME|PATH ...]")] = ()
    """Unfamiliar data that the OOD score should tell apart."""
    corruptions: bool = False
    """Measure under 19 corruptions at 5 levels, made on the spot (needs the corruptions extra)."""
    corruptions_dir: Path | None = None
    """Read the corruptions from the official CIFAR-10-C or CIFAR-100-C files in this folder."""
    corruption_rows: int | None = None
    """Images for each corruption and level. By default 500, or all that the official files hold."""
    netcdf: Path | None = None
    """Save ArviZ draws for up to 1,000 test rows to this file."""
    target: Columns = ()
    """A table's label columns, if they are not the ones in training."""
    subgroups: Columns = ()
    """Measure each combination of these columns' values on its own. By default the run's own subgroups."""
    costs: Path | None = None
    """Measure the mean cost, and what is automated, with these costs. The run's report stays as it is."""
    fail_on_drift: bool = False
    """Check the rows for drift even if they have labels, and exit with status 3 if they have drifted."""
    json: bool = False
    """Print JSON in the shape of metrics.json."""


@dataclass
class Calibrate(_RunOnData):
    """Renew a run's calibration, sets, flag and error bound from new labelled rows. The weights stay."""

    data: str
    """Labelled rows that the run was not trained on."""
    out: Path
    """The folder of the new run."""
    false_alarm_rate: float | None = None
    """Share of familiar inputs that the OOD flag may mark. By default the run's own."""
    target: Columns = ()
    """A table's label columns, if they are not the ones in training."""


@dataclass
class Suggest(FileFlags, _OwnParts):
    """Choose the rows to label next, and write them to a CSV that can be filled in and trained on."""

    pool: conf.Positional[str]
    """A table, or a folder of images or texts."""
    count: int
    """How many rows to write."""
    out: Path
    """The CSV file, which must not exist yet."""
    run: Path | None = None
    """The latest run, whose least sure rows are chosen. Without it, the chosen rows cover the pool."""
    audit: float = 0.2
    """The share that is drawn at random. Only those rows can calibrate and test."""
    target: Columns = ()
    """The name of the label column. By default the run's, or else label."""
    seed: int = 0
    """Seeds the random share and the clustering."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""


@dataclass
class Export(_SavedRun):
    """Write a model for ONNX runtimes, or for MLflow's server, its registry and Spark."""

    onnx: Annotated[Path | None, conf.arg(metavar="FILE")] = None
    """The ONNX file to write. It runs without Pyro or torch."""
    mlflow: Annotated[Path | None, conf.arg(metavar="DIR")] = None
    """The new folder for an MLflow model, which answers with the columns of `decide`."""
    coverage: float | None = None
    """The coverage of the prediction sets. By default 0.9. For ONNX, this flag adds the output `set`."""
    max_error: float | None = None
    """The error rate among accepted rows. By default 0.02. For ONNX, this flag adds the output `accept`."""
    costs: Path | None = None
    """Answer with the cheapest label, by a table of costs as `predict` takes it."""


@dataclass
class Check:
    """Test a guide, a prior or a likelihood against the contract that all of them keep."""

    part: conf.Positional[str]
    """A .py file, or a name."""


@dataclass
class _Work:
    work: conf.Positional[Path]
    """The work folder."""


@dataclass
class TriageAdd(ModelFlags, FileFlags, _Work):
    """Add rows that need an answer. The first call makes the folder, and settles the model's flags."""

    data: conf.Positional[str]
    """A table, or a folder of images or texts."""
    target: Annotated[str | None, conf.arg(metavar="COLUMN")] = None
    """The column of the labels that some rows have already. For class folders, give the word folder."""
    max_error: float | None = None
    """The largest share of the model's answers that may be wrong. By default 0.05."""
    run: Path | None = None
    """A run to start from, in place of the model's flags."""


@dataclass
class TriageAsk(_OwnParts, _Work):
    """Write the rows that people should label next."""

    out: Path
    """A new .csv file, or a new .json file of tasks for Label Studio."""
    count: int = 200
    """The most rows to write."""


@dataclass
class TriageTell(_Work):
    """Read people's labels."""

    file: conf.Positional[Path]
    """A table from ask or answers with its labels filled in, or Label Studio's export."""


@dataclass
class TriageStatus(_Work):
    """Say where the work stands, and write its report."""


@dataclass
class TriageAnswers(_Work):
    """Write every row with its label, and with who gave that label."""

    out: Path
    """A new .csv file."""


INPUT_FLAGS = (
    *("data", "test_data", "unlabelled", "calibration_data", "input", "pool", "images", "costs", "ood"),
    *("corruptions_dir", "guide", "prior", "likelihood", "partition", "classes"),
)
"""The flags of all commands that may name a file or a folder to read."""

COMMANDS: dict[str, type] = {
    flags.__name__.lower(): flags for flags in (Train, Predict, Evaluate, Calibrate, Suggest, Export, Check)
}
COMMANDS |= {
    f"triage {flags.__name__.removeprefix('Triage').lower()}": flags
    for flags in (TriageAdd, TriageAsk, TriageTell, TriageStatus, TriageAnswers)
}
