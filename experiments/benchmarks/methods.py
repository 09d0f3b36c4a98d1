"""Each method of the Python interface, with its peer. A function takes the rows of a call."""

import tempfile
from functools import partial

import numpy as np
import pandas as pd
from scipy.stats import ks_2samp
from sklearn.cluster import HDBSCAN, KMeans
from sklearn.ensemble import IsolationForest
from studies.tables import catboost

from benchmarks.contest import MAX_ERROR, Contest, Pair
from pyro_vbc import Triage, VBClassifier

_SUGGESTED = 100
_FIRST_LABELS = 300


def fit(contest: Contest, _: int) -> Pair:
    return contest.fit, contest.fit_trees


def swap(contest: Contest, _: int) -> Pair:
    return partial(contest.model.swap, contest.x, contest.y, guide="fvvc"), contest.fit_trees


def predict_proba(contest: Contest, rows: int) -> Pair:
    x, for_trees, _ = contest.rows(rows)
    trees = partial(contest.trees.predict_proba, for_trees, thread_count=1)
    return partial(contest.model.predict_proba, x), trees


def decide(contest: Contest, rows: int) -> Pair:
    return partial(contest.model.decide, contest.rows(rows)[0], MAX_ERROR), predict_proba(contest, rows)[1]


def predict_set(contest: Contest, rows: int) -> Pair:
    from crepes import WrapClassifier

    x, for_trees, _ = contest.rows(rows)
    peer = WrapClassifier(contest.trees)
    peer.calibrate(contest.x_test_for_trees, contest.y_test, class_cond=True)
    sets = partial(peer.predict_set, for_trees, confidence=0.9, smoothing=False, labels=False)
    return partial(contest.model.predict_set, x), sets


def recalibrate(contest: Contest, _: int) -> Pair:
    from crepes import WrapClassifier

    peer = WrapClassifier(contest.trees)
    ours = partial(contest.model.recalibrate, contest.x_test, contest.y_test)
    return ours, partial(peer.calibrate, contest.x_test_for_trees, contest.y_test, class_cond=True)


def uncertainty(contest: Contest, rows: int) -> Pair:
    x, for_trees, _ = contest.rows(rows)
    peer = partial(contest.trees.virtual_ensembles_predict, for_trees, "TotalUncertainty", thread_count=1)
    return partial(contest.model.uncertainty, x), peer


def ood_score(contest: Contest, rows: int) -> Pair:
    x, for_trees, _ = contest.rows(rows)
    forest = IsolationForest(random_state=0).fit(contest.scaled(contest.x_for_trees))
    return partial(contest.model.ood_score, x), partial(forest.score_samples, contest.scaled(for_trees))


def drift(contest: Contest, rows: int) -> Pair:
    x, for_trees, _ = contest.rows(rows)
    peer = partial(ks_2samp, contest.scaled(contest.x_for_trees), contest.scaled(for_trees), method="asymp")
    return partial(contest.model.drift, x), peer


def explain(contest: Contest, rows: int) -> Pair:
    from catboost import Pool

    x, for_trees, _ = contest.rows(rows)
    pool = Pool(for_trees, cat_features=contest.trees.get_cat_feature_indices())
    peer = partial(contest.trees.get_feature_importance, pool, "ShapValues", thread_count=1)
    return partial(contest.model.explain, x), peer


def suggest(contest: Contest, rows: int) -> Pair:
    """The peer takes k-means of the rows with the smallest margins."""
    x, for_trees, _ = contest.rows(rows)
    points, trees = contest.scaled(for_trees), contest.trees

    def peer() -> np.ndarray:
        probs = np.sort(trees.predict_proba(for_trees, thread_count=1))
        least_sure = (probs[:, -1] - probs[:, -2]).argsort()[: 10 * _SUGGESTED]
        return KMeans(_SUGGESTED, random_state=0).fit_transform(points[least_sure]).argmin(0)

    return partial(contest.model.suggest, x, _SUGGESTED), peer


def discover(contest: Contest, rows: int) -> Pair:
    """The peer clusters the tenth of the rows that an isolation forest finds least familiar."""
    x, for_trees, _ = contest.rows(rows)
    points = contest.scaled(for_trees)
    forest = IsolationForest(random_state=0).fit(contest.scaled(contest.x_for_trees))

    def peer() -> np.ndarray:
        return HDBSCAN(copy=True).fit_predict(points[forest.score_samples(points).argsort()[: rows // 10]])

    return partial(contest.model.discover, x), peer


def triage_round(contest: Contest, rows: int) -> Pair:
    """Both learn from the first labels, and score the whole pile."""
    x, for_trees, y = contest.rows(rows)

    def ours() -> pd.DataFrame:
        work = Triage(tempfile.mkdtemp(dir=contest.folder), VBClassifier(device="cpu"), MAX_ERROR)
        work.add(x, [*y[:_FIRST_LABELS], *[None] * (rows - _FIRST_LABELS)])
        return work.ask()

    def peer() -> np.ndarray:
        trees = catboost(for_trees[:_FIRST_LABELS], y[:_FIRST_LABELS], seed=0)
        return trees.predict_proba(for_trees, thread_count=1)

    return ours, peer


def report(contest: Contest, _: int) -> Pair:
    """Nothing else writes such a report, so it stands beside the peer's fit."""
    model = contest.model
    return lambda: model.report(contest.x_test, contest.y_test)._repr_html_(), contest.fit_trees


def load(contest: Contest, _: int) -> Pair:
    from catboost import CatBoostClassifier

    trees_file = contest.trees_file
    return partial(VBClassifier.load, contest.run, "cpu"), lambda: CatBoostClassifier().load_model(trees_file)
