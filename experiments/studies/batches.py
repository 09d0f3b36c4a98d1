"""How `decide` spends its error budget, and what it does with a batch that has changed.

Every fit has the default settings. The comparison of capacities needs the `peers` extra.
"""

import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from runner import RESULTS_FOLDER, means, run_missing
from scipy import stats
from sklearn.datasets import load_digits

from pyro_vbc import DataWarning, VBClassifier
from studies.photos_and_text import MINILM
from studies.safety import MAX_ERROR, Figures, fitted
from studies.tables import catboost, split

RESULTS = RESULTS_FOLDER / "batches.json"
BATCH_SIZES = (100, 1000, 10_000)
UNSEEN_SHARE = 0.1
UNSEEN_CLASSES: dict[str, tuple[Any, ...]] = {
    "segment": ("foliage", "window", "path"),
    "digits": (3, 5, 8),
    "clinc150": (0, 5),
}
"""For CLINC150, every tenth intent from this position on. The settings were chosen on other classes."""
TRAINING_ROWS = {"segment": 1080, "digits": 700, "clinc150": 6750}
BUDGET_TABLES = (
    *("adult", "mammography", "online_shoppers", "page_blocks", "phoneme"),
    *("segment", "sick", "spambase", "telco_churn", "wine_quality"),
)
"""The tables with over 2,000 rows."""
CAPACITY = 0.03


def shuffled_table(path: Path, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    table = pd.read_csv(path)
    table = table[table.groupby("target").target.transform("size") >= 10].sample(frac=1, random_state=seed)
    return table.drop(columns="target"), table.target.to_numpy()


def outcome(answers: pd.DataFrame, y: np.ndarray, bound: float) -> Figures:
    accepted = answers.accept.to_numpy()
    rows, errors = int(accepted.sum()), int((answers.label.to_numpy() != y)[accepted].sum())
    return {
        "accepted": accepted.mean(),
        "errors": errors / max(rows, 1),
        "within": errors <= bound * rows,
        # Broken means more errors than the bound would give in 95% of such batches.
        "kept": stats.binom.sf(errors - 1, rows, bound) > 0.05,
    }


def prefixed(prefix: str, figures: Figures) -> Figures:
    return {f"{prefix} {name}": value for name, value in figures.items()}


def with_unseen_classes(
    data: Path, source: str, unseen: Any, seed: int
) -> tuple[Any, np.ndarray, np.ndarray]:
    """Shuffled rows, their labels, and booleans that mark the rows of the unseen classes."""
    if source == "segment":
        x, y = shuffled_table(data / "tables" / "segment.csv", seed)
        return x, y, y == unseen
    if source == "digits":
        x, y = load_digits(return_X_y=True, as_frame=True)
        table = x.assign(target=y)
    else:
        table = pd.concat(
            pd.read_csv(data / "text" / f"clinc150_{part}.csv") for part in ("train", "val", "test")
        )
        unseen = np.unique(table.target)[unseen::10]
    table = table.sample(frac=1, random_state=seed)
    return table.drop(columns="target"), table.target.to_numpy(), np.isin(table.target, unseen)


def new_kinds(data: Path, source: str, unseen: Any, seed: int) -> Figures:
    """A batch that is larger than the rows that are left over repeats some of them."""
    x, y, is_unseen = with_unseen_classes(data, source, unseen, seed)
    train, familiar = np.split(np.flatnonzero(~is_unseen), [TRAINING_ROWS[source]])
    model = fitted(x.iloc[train], y[train], seed, text_encoder=MINILM if source == "clinc150" else None)
    # Every split predicts the same texts, so their embeddings go into the cache.
    model._predictor.featurizer.backbone_features(model._rows(x))
    rng = np.random.default_rng(seed)
    figures: Figures = {}
    for size in BATCH_SIZES:
        num_unseen = round(UNSEEN_SHARE * size)
        measured = []
        for _ in range(10 if size == 100 else 1):
            parts = ((np.flatnonzero(is_unseen), num_unseen), (familiar, size - num_unseen))
            rows = np.concatenate([np.resize(rng.permutation(part), count) for part, count in parts])
            measured.append(on_mixed_batch(model, x.iloc[rows], y[rows], num_unseen, size == 1000))
        figures |= prefixed(str(size), pd.DataFrame(measured).mean().to_dict())
    return figures


def on_mixed_batch(model: VBClassifier, x: Any, y: np.ndarray, num_unseen: int, in_full: bool) -> Figures:
    figures: Figures = {}
    for name, check in {"checked": True, "alone": False}.items():
        if check or in_full:
            answers = model.decide(x, MAX_ERROR, check_batch=check)
            shares = {
                "unseen": answers.accept[:num_unseen].mean(),
                "familiar": answers.accept[num_unseen:].mean(),
            }
            figures |= prefixed(name, outcome(answers, y, MAX_ERROR) | shares)
    if in_full:
        figures["new_share"] = model.drift(x)["new_share"]
    return figures


def with_shares(y: np.ndarray, shares: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Up to 2,000 positions with these shares of the classes. A row comes at most about three times."""
    counts = np.bincount(y)
    size = min(2000, int((3 * counts / shares).min()))
    parts = (
        np.resize(rng.permutation(np.flatnonzero(y == c)), round(size * s)) for c, s in enumerate(shares)
    )
    return rng.permutation(np.concatenate(list(parts)))


def moved_shares(path: Path, seed: int) -> Figures:
    x_train, x, y_train, y = split(path, seed, for_trees=False)
    model = fitted(x_train, y_train, seed)
    rng = np.random.default_rng(seed)
    usual = np.bincount(y) / len(y)
    rarest = usual.argmin()
    # A class of over a third cannot become three times as common, and gets 90%.
    share = min(3 * usual[rarest], 0.9)
    tripled = np.where(np.arange(len(usual)) == rarest, share, usual * (1 - share) / (1 - usual[rarest]))
    figures = prefixed("usual", outcome(model.decide(x, MAX_ERROR), y, MAX_ERROR))
    for name, shares in {"tripled": tripled, "equal": np.full(len(usual), 1 / len(usual))}.items():
        rows = with_shares(y, shares, rng)
        for how, check in {"checked": True, "alone": False}.items():
            answers = model.decide(x.iloc[rows], MAX_ERROR, check_batch=check)
            figures |= prefixed(f"{name} {how}", outcome(answers, y[rows], MAX_ERROR))
    return figures | on_usual_batches(model, x, rng)


def on_usual_batches(model: VBClassifier, x: pd.DataFrame, rng: np.random.Generator) -> Figures:
    """How often the check changes a decision on rows from the training source."""
    figures: Figures = {}
    for size, repeats in ((100, 10), (1000, 4), (10_000, 1)):
        changed = []
        for _ in range(repeats):
            batch = x.iloc[rng.permutation(len(x))[:size]]
            checked, alone = (model.decide(batch, MAX_ERROR, check_batch=on).accept for on in (True, False))
            changed.append(not checked.equals(alone))
        figures[f"{size} changed"] = float(np.mean(changed))
    return figures


def time_of_check(path: Path, seed: int) -> Figures:
    """The CPU time of `decide` over that without the check, as the median over several batches."""
    x_train, x, y_train, _ = split(path, seed, for_trees=False)
    model = fitted(x_train, y_train, seed)
    rng = np.random.default_rng(seed)

    def seconds(batch: pd.DataFrame, check: bool) -> float:
        start = time.process_time()
        model.decide(batch, MAX_ERROR, check_batch=check)
        return time.process_time() - start

    figures: Figures = {}
    for size in BATCH_SIZES:
        batches = (x.iloc[rng.permutation(len(x))[:size]] for _ in range(7))
        figures[str(size)] = np.median([seconds(batch, True) / seconds(batch, False) for batch in batches])
    return figures


def budget(path: Path, seed: int) -> Figures:
    """1,000 rows train and 500 are conformal rows. Hindsight sets a threshold on the test rows' labels."""
    x, y = shuffled_table(path, seed)
    model = fitted(x[:1500], y[:1500], seed, conformal_size=500)
    x, y = x[1500:11_500], y[1500:11_500]
    figures: Figures = {}
    for bound in (0.05, 0.02):
        answers = model.decide(x, bound)
        is_wrong = (answers.label.to_numpy() != y)[np.argsort(-answers.confidence.to_numpy(), kind="stable")]
        counts = np.arange(1, len(y) + 1)
        hindsight = counts[is_wrong.cumsum() <= bound * counts].max(initial=0) / len(y)
        figures |= prefixed(str(bound), outcome(answers, y, bound) | {"hindsight": hindsight})
    return figures


def cancers(path: Path, seed: int) -> Figures:
    """A cancer is recalled unless it is accepted as healthy."""
    x, y = shuffled_table(path, seed)
    y = y == pd.Series(y).value_counts().idxmin()
    model = fitted(x[:1500], y[:1500], seed)
    peer_probs = catboost(x[:1500], y[:1500], seed).predict_proba(x[1500:])[:, 1]
    x, y = x[1500:], y[1500:]

    def missed(answers: pd.DataFrame) -> float:
        return float((answers.accept & ~answers.label)[y].mean())

    def is_top(scores: np.ndarray) -> np.ndarray:
        return stats.rankdata(-scores, "ordinal") <= CAPACITY * len(scores)

    bounded = model.decide(x, 0.02)
    peer_doubts = np.minimum(peer_probs, 1 - peer_probs)
    return {
        "reviewed": 1 - bounded.accept.mean(),
        "missed": missed(bounded),
        "capacity recall": 1 - missed(model.decide(x, capacity=CAPACITY)),
        "top recall": is_top(model.predict_proba(x)[:, 1])[y].mean(),
        "catboost capacity recall": (is_top(peer_doubts) | (peer_probs > 0.5))[y].mean(),
        "catboost top recall": is_top(peer_probs)[y].mean(),
    }


def main(data: Path, only: tuple[str, ...] = (), splits: int = 5, results: Path = RESULTS) -> None:
    """
    Args:
        data: A folder with tables/*.csv and text/clinc150_*.csv.
        only: Run just the cases whose names in the output start with one of these.
        splits: Splits of each, with the seeds 0, 1 and so on. The cancers get four times as many.
        results: A JSON file that keeps each finished fit. What it holds is not run again.
    """
    warnings.simplefilter("ignore", DataWarning)
    tables = data / "tables"
    cases: dict[str, Callable[[int], Figures]] = {
        "cancers/mammography": partial(cancers, tables / "mammography.csv"),
        **{f"budget/{name}": partial(budget, tables / f"{name}.csv") for name in BUDGET_TABLES},
        **{f"shares/{path.stem}": partial(moved_shares, path) for path in sorted(tables.glob("*.csv"))},
        **{f"time/{path.stem}": partial(time_of_check, path) for path in sorted(tables.glob("*.csv"))},
        **{
            f"new/{source}-{unseen}": partial(new_kinds, data, source, unseen)
            for source, choices in UNSEEN_CLASSES.items()
            for unseen in choices
        },
    }
    jobs = {
        f"{name}/{seed}": partial(case, seed)
        for name, case in cases.items()
        if not only or name.startswith(only)
        for seed in range(4 * splits if name.startswith("cancers") else splits)
    }
    for name, figures in means(run_missing(jobs, results)).iterrows():
        print(name, figures.dropna().round(3).to_dict())
