"""Default settings on photos and on text, beside a linear model on the same inputs.

TrashNet is a folder of class folders. CLINC150 is clinc150_{train,val,test,oos_test}.csv, with the columns
`text` and `target`. Each case runs on one thread, in a process of its own so that its peak memory shows.
"""

import os
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import torch
from runner import RESULTS_FOLDER, means, run_missing
from scipy.stats import entropy
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_union
from sklearn.svm import LinearSVC
from threadpoolctl import threadpool_limits

from pyro_vbc import VBClassifier
from pyro_vbc.data.rows import Rows
from pyro_vbc.stats.calibration import ece
from pyro_vbc.stats.metrics import detection_metrics

RESULTS = RESULTS_FOLDER / "photos-and-text.json"
MINILM = "hf:sentence-transformers/all-MiniLM-L6-v2"
Figures = dict[str, float]


def trashnet(folder: Path, seed: int) -> Figures:
    """500 training photos of five classes, all their other photos as test rows, and `trash` as unfamiliar."""
    files = sorted(folder.glob("*/*.jpg"))
    known, unfamiliar = (
        [str(f) for f in files if (f.parent.name == "trash") == odd] for odd in (False, True)
    )
    labels = np.array([Path(file).parent.name for file in known])
    x_train, x, y_train, y = train_test_split(
        known, labels, train_size=500, stratify=labels, random_state=seed
    )
    return _measured(VBClassifier(random_state=seed, device="cpu"), x_train, y_train, x, y, unfamiliar)


def clinc(folder: Path, text_encoder: str | None, seed: int) -> Figures:
    train, test, unfamiliar = (
        pd.read_csv(folder / f"clinc150_{p}.csv") for p in ("train", "test", "oos_test")
    )
    encoder = "auto" if text_encoder else "text"
    model = VBClassifier(encoder=encoder, text_encoder=text_encoder, random_state=seed, device="cpu")
    return _measured(model, train[["text"]], train.target, test[["text"]], test.target, unfamiliar[["text"]])


def _measured(model: VBClassifier, x_train: Any, y_train: Any, x: Any, y: Any, unfamiliar: Any) -> Figures:
    torch.set_num_threads(1)
    threadpool_limits(1)
    start = time.process_time()
    fitted = model.fit(x_train, y_train)._predictor
    found = {"seconds": time.process_time() - start}
    found["gigabytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    # A backbone runs once, for our model and the linear one.
    seen, *parts = (_through_stem(model, part) for part in (x_train, x, unfamiliar))
    (probs, score), (odd_probs, odd_score) = (
        fitted.outputs(Rows.of(part, prepared=True), lambda batch: [batch.probs, batch.ood_score])
        for part in parts
    )
    right, truth = (
        model.classes_[probs.argmax(1)] == y,
        probs[np.arange(len(y)), model.classes_.searchsorted(y)],
    )
    found |= {
        "accuracy": right.mean(),
        "nll": -np.log(truth).mean(),
        "ece": ece(probs.max(1), np.asarray(right)),
    }
    found["auroc"] = detection_metrics(score, odd_score)["auroc"]
    found["entropy_auroc"] = detection_metrics(entropy(probs, axis=1), entropy(odd_probs, axis=1))["auroc"]
    found["false_alarms"], found["caught"] = ((s > model.ood_threshold_).mean() for s in (score, odd_score))
    if fitted.plan.encoder == "text":
        words, characters = {"ngram_range": (1, 2)}, {"analyzer": "char_wb", "ngram_range": (2, 5)}
        both = make_union(*(TfidfVectorizer(sublinear_tf=True, min_df=2, **o) for o in (words, characters)))
        seen, parts = (
            both.fit_transform(x_train.text),
            [both.transform(part.text) for part in (x, unfamiliar)],
        )
        linear = GridSearchCV(LinearSVC(), {"C": [0.3, 1, 3]}, cv=3).fit(seen, y_train)
        scores = [-linear.decision_function(part).max(1) for part in parts]
    else:
        size = np.linalg.norm(seen, axis=1).mean()
        seen, parts = seen / size, [part / size for part in parts]
        linear = GridSearchCV(LogisticRegression(max_iter=300), {"C": [3, 10, 30, 100, 300]}, cv=3).fit(
            seen, y_train
        )
        scores = [entropy(linear.predict_proba(part), axis=1) for part in parts]
    return found | {
        "linear_accuracy": linear.score(parts[0], y),
        "linear_auroc": detection_metrics(*scores)["auroc"],
    }


@torch.no_grad()
def _through_stem(model: VBClassifier, x: Any) -> np.ndarray:
    rows = model._rows(x)
    size = 8 if model._predictor.plan.frozen else 1024
    return torch.cat([model.module_.encoder.stem(batch) for batch in rows.batches(size)]).numpy()


def with_empty_cache(case: Callable[[int], Figures], seed: int) -> Figures:
    """Runs the case in a new process with an empty cache of features, so that the backbone's time counts."""
    with (
        TemporaryDirectory() as cache,
        ProcessPoolExecutor(1, get_context("spawn"), _use_cache, (cache,)) as pool,
    ):
        return pool.submit(case, seed).result()


def _use_cache(folder: str) -> None:
    os.environ["PYRO_VBC_DATA"] = folder


def main(
    photos: Path | None = None, text: Path | None = None, seeds: int = 3, results: Path = RESULTS
) -> None:
    """
    Args:
        photos: TrashNet's folder.
        text: The folder of CLINC150's files.
        seeds: Runs of each case. On TrashNet, the seed also draws the training photos.
        results: A JSON file that keeps each finished run. What it holds is not run again.
    """
    cases: dict[str, Callable[[int], Figures]] = (
        {"trashnet/auto": partial(trashnet, photos)} if photos else {}
    )
    if text:
        cases |= {"clinc/n-grams": partial(clinc, text, None), "clinc/minilm": partial(clinc, text, MINILM)}
    jobs = {
        f"{name}/{seed}": partial(with_empty_cache, case, seed)
        for seed in range(seeds)
        for name, case in cases.items()
    }
    print(means(run_missing(jobs, results)).T.round(3))
