"""Metrics of label sets and of OOD detection. Rates are fractions of 1."""

import numpy as np

from pyro_vbc.stats import calibration


def f1(decisions: np.ndarray, y: np.ndarray, axis: int | None, empty: float = 0.0) -> np.ndarray:
    """F1 along an axis of `decisions` and `y` [N, C]. Unknown labels, which are NaN, are ignored.

    Where no label is true and none is predicted, the result is `empty`.
    """
    true = y == 1
    hits = np.count_nonzero(decisions & true, axis)
    sizes = np.count_nonzero(decisions & ~np.isnan(y), axis) + np.count_nonzero(true, axis)
    return np.where(sizes > 0, 2 * hits / np.maximum(sizes, 1), empty)


def f1_scores(decisions: np.ndarray, y: np.ndarray) -> dict[str, float]:
    """A label that neither occurs nor is predicted has an F1 of 0, as in scikit-learn."""
    return {"micro_f1": float(f1(decisions, y, None)), "macro_f1": float(f1(decisions, y, 0).mean())}


def label_set_metrics(probs: np.ndarray, decisions: np.ndarray, y: np.ndarray) -> dict[str, float]:
    known = ~np.isnan(y)
    top = np.argsort(np.where(known, -probs, 1), 1, kind="stable")[:, :10]
    hits = np.take_along_axis(y, top, 1) == 1
    wrong = known & (decisions != (y == 1))
    top_probs = np.take_along_axis(np.where(known, probs, 0), top[:, :5], 1)
    return {
        **{f"p_at_{k}": float(hits[:, :k].sum(1).mean() / k) for k in (1, 3, 5, 10)},
        **f1_scores(decisions, y),
        "sample_f1": float(f1(decisions, y, 1).mean()),
        "hamming_loss": float(wrong.sum() / known.sum()),
        "subset_accuracy": float((~wrong.any(1)).mean()),
        # Over all labels the many easy negatives would hide the errors on those that a user acts on.
        "ece_top5": calibration.ece(top_probs.ravel(), hits[:, :5].ravel()),
    }


def detection_metrics(familiar: np.ndarray, unfamiliar: np.ndarray) -> dict[str, float]:
    """How well OOD scores separate two groups of rows. The unfamiliar rows are the positives.

    fpr95 is the share of familiar rows that are flagged when 95% of the unfamiliar rows are.
    """
    from sklearn.metrics import average_precision_score, roc_auc_score

    truth = np.repeat([0, 1], [len(familiar), len(unfamiliar)])
    scores = np.nan_to_num(np.concatenate([familiar, unfamiliar]))
    return {
        "auroc": float(roc_auc_score(truth, scores)),
        "aupr": float(average_precision_score(truth, scores)),
        "fpr95": float((familiar >= np.sort(unfamiliar)[len(unfamiliar) // 20]).mean()),
    }


def ranked_probability_scores(probs: np.ndarray, y: np.ndarray, ranks: list[int]) -> np.ndarray:
    """[N], the mean squared gap between the predicted and the true cumulative distribution, from 0 to 1."""
    predicted = probs[:, np.argsort(ranks)].cumsum(1, dtype=float)
    true = np.array(ranks)[y][:, None] <= np.arange(len(ranks))
    return np.square(predicted - true)[:, :-1].mean(1)


def ordinal_metrics(probs: np.ndarray, y: np.ndarray, ranks: list[int]) -> dict[str, float]:
    """Metrics of ordered classes. The errors are those of the likeliest class, in steps of the order."""
    true = np.array(ranks)[y]
    predicted = np.array(ranks)[probs.argmax(1)]
    by_chance = true.var() + predicted.var() + (true.mean() - predicted.mean()) ** 2
    return {
        "mean_absolute_error": float(np.abs(true - predicted).mean()),
        "quadratic_kappa": float(1 - np.square(true - predicted).mean() / by_chance) if by_chance else np.nan,
        "ranked_probability_score": float(ranked_probability_scores(probs, y, ranks).mean()),
    }
