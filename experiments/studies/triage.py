"""How many rows people label until all are answered, with `Triage` and with a model that is trained once.

The true labels play the people. The backbones' features are cached, so only the first case pays for them.
"""

import resource
import time
import warnings
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from runner import RESULTS_FOLDER, means, run_missing
from scipy import stats
from sklearn.linear_model import LogisticRegression

from pyro_vbc import DataWarning, Triage, VBClassifier
from pyro_vbc.data.readers.memory import as_inputs
from pyro_vbc.features.backbones import with_default_backbones
from pyro_vbc.features.neighbours import neighbour_view
from pyro_vbc.features.unlabelled import featurizer_for
from pyro_vbc.triage.ledger import PASSED, Ledger
from studies.few_labels import clinc

RESULTS = RESULTS_FOLDER / "triage.json"
MAX_ERROR = 0.05
ROWS = 10_000
Figures = dict[str, float]


class Job(NamedTuple):
    x: Any
    y: np.ndarray
    classes: list[Any] | None
    """The names that are known at the start."""


def texts(data: Path, late_classes: int, has_names: bool, parts: tuple[str, ...], seed: int) -> Job:
    """CLINC150. Some intents first come halfway, and their names are not known before."""
    rng = np.random.default_rng(seed)
    x, y = (np.concatenate([clinc(data, part)[column] for part in parts]).astype(object) for column in (0, 1))
    late = rng.choice(np.unique(y), late_classes, replace=False)
    half = min(ROWS, len(y)) // 2
    first = rng.permutation(np.flatnonzero(~np.isin(y, late)))[:half]
    rows = np.append(first, rng.permutation(np.setdiff1d(np.arange(len(y)), first))[:half])
    return Job(
        pd.DataFrame({"text": x[rows]}), y[rows], np.setdiff1d(y, late).tolist() if has_names else None
    )


def table(path: Path, seed: int) -> Job:
    frame = pd.read_csv(path).sample(ROWS, random_state=seed, ignore_index=True)
    return Job(frame.drop(columns="target"), frame["target"].to_numpy(), None)


def fashion(seed: int) -> Job:
    from pyro_vbc.data.readers.named import read_named

    examples = read_named("fashion-mnist", "train")
    assert examples is not None
    examples = examples[np.random.default_rng(seed).permutation(len(examples))[:ROWS]]
    return Job(examples.inputs, np.asarray(examples.labels), None)


def photos(folder: Path, seed: int) -> Job:
    paths = np.random.default_rng(seed).permutation(np.array(sorted(folder.glob("*/*.jpg")), object))
    y = np.array([path.parent.name for path in paths], object)
    return Job(paths, y, np.unique(y).tolist())


def played(work: Triage, x: Any, y: np.ndarray, batch_rows: int) -> list[float]:
    """Finishes each batch before the next is added. Returns the CPU time of each round."""
    seconds = []
    for start in range(0, len(y), batch_rows):
        work.add(x[start : start + batch_rows])
        while True:
            before = time.process_time()
            todo = work.ask(200)
            if not len(todo):
                break
            with warnings.catch_warnings(action="ignore", category=DataWarning):
                work.tell(pd.Series(y[todo.index], todo.index))
            seconds.append(time.process_time() - before)
    return seconds


def release_errors(work: Triage, y: np.ndarray) -> pd.Series:
    """The true error rate of each release."""
    with Ledger.of(work.path) as ledger:
        released = ledger.rows[ledger.is_released]
        is_wrong = pd.Series(ledger.labels_of(released["guess"]) != y[released.index], released.index)
    return is_wrong.groupby(released["audit"]).mean()


def triage(job: Job, batch_rows: int, seed: int) -> Figures:
    with TemporaryDirectory() as folder:
        work = Triage(folder, VBClassifier(classes=job.classes, random_state=seed, device="cpu"), MAX_ERROR)
        seconds = played(work, job.x, job.y, batch_rows)
        answers, errors = work.answers(), release_errors(work, job.y)
        with Ledger.of(work.path) as ledger:
            audited, failed = (ledger.rows["bet"] > 0).sum(), (ledger.audits["outcome"] != PASSED).sum()
    by_model = (answers["source"] == "model").to_numpy()
    return {
        "people": (~by_model).sum(),
        "audited": audited,
        "errors": (answers["label"] != job.y).sum() / max(by_model.sum(), 1),
        "releases": len(errors),
        "over the bound": (errors > MAX_ERROR).sum(),
        "failed audits": failed,
        "rounds": len(seconds),
        "seconds": sum(seconds),
    }


def train_once(job: Job, seed: int) -> Figures:
    """Logistic regression learns the first rows. A binomial test on 400 more sets its threshold.

    The figures are for several training sizes. The results page shows the one that is best over the seeds.
    """
    inputs = as_inputs(job.x)
    config = with_default_backbones(VBClassifier(classes=job.classes, device="cpu")._config(), inputs)
    featurizer = featurizer_for(inputs, config)
    x = neighbour_view(featurizer, featurizer.backbone_features(featurizer.schema.encode(inputs))).numpy()
    x, y = (x - x.mean(0)) / x.std(0).mean() / x.shape[1] ** 0.5, job.y
    figures: Figures = {}
    for size in (size for size in (250, 500, 1000, 2000, 3000) if size + 400 < len(y)):
        checked, rest = slice(size, size + 400), slice(size + 400, None)
        models = [LogisticRegression(C=c, max_iter=300).fit(x[:size], y[:size]) for c in (3, 30, 300)]
        model = max(models, key=lambda model: model.score(x[checked], y[checked]))
        confidence, is_wrong = model.predict_proba(x).max(1), model.predict(x) != y
        is_accepted = confidence[rest] >= _threshold(confidence[checked], is_wrong[checked])
        errors = is_wrong[rest][is_accepted].sum() / max(is_accepted.sum(), 1)
        figures |= {f"people {size}": len(y) - is_accepted.sum(), f"errors {size}": errors}
    return figures


def _threshold(confidence: np.ndarray, is_wrong: np.ndarray) -> float:
    """The lowest that passes the binomial test. Trying them all is not paid for, which favours it."""
    order = np.argsort(-confidence)
    p_values = stats.binom.cdf(is_wrong[order].cumsum(), np.arange(1, len(order) + 1), MAX_ERROR)
    return confidence[order][p_values <= 0.1].min(initial=np.inf)


def round_time(data: Path, copies: int) -> Figures:
    """The third round on a pile of texts, when their features are kept and a model has been fitted."""
    job = texts(data, 0, True, ("train",), 0)
    x, y = pd.concat([job.x] * copies, ignore_index=True), np.tile(job.y, copies)
    with TemporaryDirectory() as folder:
        work = Triage(folder, VBClassifier(classes=job.classes, device="cpu"), MAX_ERROR)
        work.add(x)
        for _ in range(3):
            start = time.process_time()
            todo = work.ask(200)
            work.tell(pd.Series(y[todo.index], todo.index))
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return {"seconds": time.process_time() - start, "gigabytes": gigabytes}


def main(
    data: Path,
    trashnet: Path | None = None,
    seeds: int = 3,
    only: tuple[str, ...] = (),
    results: Path = RESULTS,
) -> None:
    """
    Args:
        data: The folder that holds text/ and tables/.
        trashnet: TrashNet's class folders.
        seeds: Runs of each case, with the seeds 0, 1 and so on.
        only: Run just the cases whose names start with one of these.
        results: A JSON file that keeps each finished case. What it holds is not run again.
    """
    cases: dict[str, tuple[Any, tuple[int, ...]]] = {
        "clinc pile": (partial(texts, data, 0, True, ("train",)), (ROWS,)),
        "clinc pile without names": (partial(texts, data, 0, False, ("train",)), (ROWS,)),
        "clinc stream": (partial(texts, data, 15, True, ("train",)), (2000, 500)),
        "adult": (partial(table, data / "tables" / "adult.csv"), (ROWS,)),
        "fashion": (fashion, (ROWS,)),
    }
    if trashnet:
        cases["trashnet"] = (partial(photos, trashnet), (ROWS,))
    jobs = {f"time/{copies}/0": partial(round_time, data, copies) for copies in (1, 10)}
    for seed in range(seeds):
        for name, (make, batch_sizes) in cases.items():
            if name != "clinc pile without names":  # logistic regression never reads the names
                jobs[f"{name}/train once/{seed}"] = partial(_on_job, train_once, make, seed)
            for size in batch_sizes:
                jobs[f"{name}/{size}/{seed}"] = partial(_on_job, partial(triage, batch_rows=size), make, seed)
    chosen = {name: job for name, job in jobs.items() if name.startswith(only or "")}
    print(means(run_missing(chosen, results)).round(4).to_string())


def _on_job(method: Any, make: Any, seed: int) -> Figures:
    return method(make(seed), seed=seed)
