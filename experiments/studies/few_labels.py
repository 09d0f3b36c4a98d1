"""Learning from few labels and many unlabelled rows, choosing the rows to label, and finding new classes.

The backbones' features are cached, so only the first case pays for them. The peers get the same features.
"""

import resource
import time
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from runner import RESULTS_FOLDER, means, run_missing
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.semi_supervised import LabelSpreading, SelfTrainingClassifier

from pyro_vbc import VBClassifier
from pyro_vbc.data.readers.memory import as_inputs
from pyro_vbc.features.backbones import SENTENCE_MODELS
from pyro_vbc.features.neighbours import neighbour_view
from pyro_vbc.features.unlabelled import featurizer_for
from pyro_vbc.settings.config import Config

RESULTS = RESULTS_FOLDER / "few-labels.json"
ROUND_SIZES = (300, 150, 150, 150)
MAX_ERROR = 0.05
Part = tuple[list[Any], np.ndarray]
"""Inputs and their classes."""


@cache
def clinc(data: Path, part: str) -> Part:
    frame = pd.read_csv(data / "text" / f"clinc150_{part}.csv")
    return frame["text"].tolist(), frame["target"].to_numpy(object)


def take(part: Part, rows: np.ndarray) -> Part:
    return [part[0][row] for row in rows], part[1][rows]


def few_a_class(case: str, source: Path, seed: int, count: int = 5) -> tuple[Part, Part, Part]:
    """The training, validation and test rows. An unlabelled training row has the class None."""
    rng = np.random.default_rng(seed)
    if case == "trashnet":
        paths = sorted(source.glob("*/*.jpg"))
        photos = (paths, np.array([path.parent.name for path in paths], object))
        rest, test_rows = train_test_split(
            np.arange(len(paths)), test_size=700, random_state=0, stratify=photos[1]
        )
        train, validation, test = (take(photos, rows) for rows in (rest[300:], rest[:300], test_rows))
    else:
        train, validation, test = (clinc(source, part) for part in ("train", "val", "test"))
    inputs, classes = take(train, rng.permutation(len(train[1])))
    rank = pd.Series(classes).groupby(classes).cumcount().to_numpy()
    labels = np.where(rank < count, classes, np.array(None))
    if case != "skewed":
        return (inputs, labels), validation, test
    sizes = dict(zip(np.unique(classes), rng.permutation(np.geomspace(17, 100, 150).round()), strict=True))
    inputs, labels = take((inputs, labels), np.flatnonzero(rank < pd.Series(classes).map(sizes)))
    out_of_scope = clinc(source, "oos_test")[0]
    return (inputs + out_of_scope, np.append(labels, np.full(len(out_of_scope), None))), validation, test


def scores(model: VBClassifier, test: Part) -> dict[str, float]:
    """As from `predict_proba`, with the test rows' features taken from the cache."""
    probs = model._predictor.probs(model._predictor.featurizer.features(model._rows(test[0])))
    return {
        "accuracy": np.mean(model.classes_[probs.argmax(1)] == test[1]),
        "confidence": probs.max(1).mean(),
    }


def ours(case: str, source: Path, with_pool: bool, seed: int) -> dict[str, float]:
    train, _, test = few_a_class(case, source, seed)
    train = train if with_pool else take(train, np.flatnonzero(pd.notna(train[1])))
    return scores(VBClassifier(random_state=seed, device="cpu").fit(*train), test)


def peers(case: str, source: Path, seed: int) -> dict[str, float]:
    """The accuracy of each peer, at its best setting on validation rows that ours never sees."""
    parts = few_a_class(case, source, seed)
    inputs = [as_inputs(part[0]) for part in parts]
    reader = featurizer_for(inputs[0], Config(device="cpu"))
    view = neighbour_view(reader, *(reader.features(reader.schema.encode(part)) for part in inputs)).numpy()
    x, x_validation, x_test = np.split(view, np.cumsum([len(part[1]) for part in parts[:2]]))
    y, names = pd.factorize(parts[0][1])

    def best(models: list[Any]) -> Any:
        return max(models, key=lambda model: np.mean(names[model.predict(x_validation)] == parts[1][1]))

    linear = best([LogisticRegression(C=c, max_iter=300).fit(x[y >= 0], y[y >= 0]) for c in (1, 10, 100)])
    spreading = [LabelSpreading("knn", n_neighbors=k, alpha=0.8).fit(x, y) for k in (7, 15)]
    self_training = [
        SelfTrainingClassifier(LogisticRegression(C=30, max_iter=60), threshold, max_iter=3).fit(x, y)
        for threshold in (0.3, 0.7)
    ]
    models = {"linear": linear, "spreading": best(spreading), "self_training": best(self_training)}
    return {name: np.mean(names[model.predict(x_test)] == parts[2][1]) for name, model in models.items()}


def rounds(data: Path, seed: int) -> dict[str, float]:
    """The accuracy after each round of `suggest`, and how the promises hold after the last."""
    (texts, classes), test = clinc(data, "train"), clinc(data, "test")
    labels, train_only = np.full(len(texts), None), np.zeros(len(texts), bool)
    model = VBClassifier(random_state=seed, device="cpu")
    found = {}
    for size in ROUND_SIZES:
        batch = model.suggest(texts, size)
        labels[batch.index], train_only[batch.index] = classes[batch.index], batch["train_only"]
        model.fit(texts, labels, train_only=train_only)
        found[str(pd.notna(labels).sum())] = scores(model, test)["accuracy"]
    answers = model.decide(test[0], max_error=MAX_ERROR, coverage=0.9)
    is_wrong = (answers["label"] != test[1]).to_numpy()
    return found | {
        "coverage": np.mean(
            [truth in members for truth, members in zip(test[1], answers["set"], strict=True)]
        ),
        "set_size": answers["set"].map(len).mean(),
        "automated": answers["accept"].mean(),
        "errors": (is_wrong & answers["accept"]).sum() / max(answers["accept"].sum(), 1),
    }


def at_random(data: Path, with_pool: bool, seed: int) -> dict[str, float]:
    """The accuracy with the labels of some random rows."""
    texts, classes = clinc(data, "train")
    places = np.random.default_rng(seed).permutation(len(texts))
    found = {}
    for size in (300, 750) if with_pool else (300, 750, 1500, 3000):
        train = (texts, np.where(places < size, classes, np.array(None)))
        train = train if with_pool else take(train, np.flatnonzero(places < size))
        model = VBClassifier(random_state=seed, device="cpu").fit(*train)
        found[str(size)] = scores(model, clinc(data, "test"))["accuracy"]
    return found


def new_classes(data: Path, seed: int) -> dict[str, float]:
    """Ten intents are held out of a training set with 30 rows a class. The batch is the validation file."""
    rng = np.random.default_rng(seed)
    train, batch, test = (clinc(data, part) for part in ("train", "val", "test"))
    train = take(train, np.flatnonzero(pd.Series(train[1]).groupby(train[1]).cumcount() < 30))
    held_out = rng.choice(np.unique(train[1]), 10, replace=False)
    is_new = np.isin(train[1], held_out)
    old = take(train, np.flatnonzero(~is_new))
    model = VBClassifier(random_state=seed, device="cpu").fit(*old)
    candidates = model.discover(batch[0])
    commonest = [
        pd.Series(batch[1][candidates == c]).value_counts(normalize=True) for c in range(candidates.max() + 1)
    ]
    grown = model.swap(*take(train, is_new.argsort(kind="stable")))
    old_test, new_test = (
        take(test, np.flatnonzero(np.isin(test[1], held_out) == new)) for new in (False, True)
    )
    return {
        "candidates": len(commonest),
        "found": len({shares.index[0] for shares in commonest if shares.iloc[0] > 0.5} & set(held_out)),
        "old_before": scores(model, old_test)["accuracy"],
        "old_after": scores(grown, old_test)["accuracy"],
        "new_after": scores(grown, new_test)["accuracy"],
    }


def one_round(data: Path, copies: int) -> dict[str, float]:
    """A fit and a `suggest`, with cached features. The larger pool repeats the smaller one."""
    texts, labels = few_a_class("even", data, 0)[0]
    unlabelled = [text for text, label in zip(texts, labels, strict=True) if label is None]
    extra = (unlabelled * 2 * copies)[: (copies - 1) * len(texts)]
    VBClassifier(epochs=1, members=1, device="cpu").fit(texts[:300], np.arange(300) % 10)  # for the imports
    start = time.process_time()
    model = VBClassifier(text_encoder=SENTENCE_MODELS[0], device="cpu").fit(
        texts + extra, [*labels, *[None] * len(extra)]
    )
    model.suggest(texts + extra, 150)
    return {
        "cpu_s": time.process_time() - start,
        "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
    }


def main(
    data: Path,
    trashnet: Path | None = None,
    seeds: int = 3,
    only: tuple[str, ...] = (),
    results: Path = RESULTS,
) -> None:
    """
    Args:
        data: The folder that holds text/.
        trashnet: TrashNet's class folders.
        seeds: Runs of each method, with the seeds 0, 1 and so on.
        only: Run just the cases whose names start with one of these.
        results: A JSON file that keeps each finished case. What it holds is not run again.
    """
    sources = {"even": data, "skewed": data} | ({"trashnet": trashnet} if trashnet else {})
    jobs = {}
    for seed in range(seeds):
        for case, source in sources.items():
            jobs[f"{case}/with pool/{seed}"] = partial(ours, case, source, True, seed)
            jobs[f"{case}/without/{seed}"] = partial(ours, case, source, False, seed)
            jobs[f"{case}/peers/{seed}"] = partial(peers, case, source, seed)
        jobs[f"rounds/chosen/{seed}"] = partial(rounds, data, seed)
        jobs[f"rounds/random/{seed}"] = partial(at_random, data, False, seed)
        jobs[f"rounds/random with pool/{seed}"] = partial(at_random, data, True, seed)
        jobs[f"new classes/ours/{seed}"] = partial(new_classes, data, seed)
    jobs |= {f"time/{copies}/0": partial(one_round, data, copies) for copies in (1, 10)}
    chosen = {name: job for name, job in jobs.items() if name.startswith(only or "")}
    print(means(run_missing(chosen, results)).round(4).to_string())
