"""Figures and curves for each class on its own."""

from typing import Any

import numpy as np

from pyro_vbc.data.rows import subsample_evenly

CURVE_CLASSES = 100
"""Only this many of the commonest classes get curves."""
CURVE_POINTS = 60


def class_figures(
    names: list[str],
    truth: np.ndarray,
    known: np.ndarray,
    chosen: np.ndarray,
    probs: np.ndarray,
    masks: dict[str, np.ndarray],
) -> dict[str, dict[str, Any]]:
    """Each class's figures, by the class's name. A share of zero rows is NaN.

    `truth`, `known` and `chosen` are booleans [N, C]: the true labels, the labels that are not unknown, and
    the predicted labels. Each of the `masks`, [N, C] or [N, 1], adds a figure of the same name: the share of
    a class's rows that the mask marks.
    """
    rows = truth.sum(0)
    true_positives = (truth & chosen).sum(0)
    with np.errstate(invalid="ignore"):
        columns = {
            "rows": rows,
            "missed": rows - true_positives,
            "precision": true_positives / (chosen & known).sum(0),
            "recall": true_positives / rows,
        }
        columns |= {name: (truth & mask).sum(0) / rows for name, mask in masks.items()}
    by_class = {
        name: {figure: values[c].item() for figure, values in columns.items()} for c, name in enumerate(names)
    }
    for c in np.argsort(-rows, kind="stable")[:CURVE_CLASSES]:
        if 0 < rows[c] < known[:, c].sum():
            by_class[names[c]] |= _curves(truth[known[:, c], c], probs[known[:, c], c])
    return by_class


def _curves(truth: np.ndarray, score: np.ndarray) -> dict[str, Any]:
    from sklearn.metrics import auc, precision_recall_curve, roc_curve

    fpr, tpr, _ = roc_curve(truth, score)
    precision, recall, _ = precision_recall_curve(truth, score, drop_intermediate=True)
    return {
        "roc_auc": float(auc(fpr, tpr)),
        "average_precision": float(-np.diff(recall) @ precision[:-1]),
        "roc": _thinned(false_positive_rate=fpr, true_positive_rate=tpr),
        "precision_recall": _thinned(recall=recall[::-1], precision=precision[::-1]),
    }


def _thinned(**axes: np.ndarray) -> dict[str, list[float]]:
    return {name: subsample_evenly(values, CURVE_POINTS).round(5).tolist() for name, values in axes.items()}
