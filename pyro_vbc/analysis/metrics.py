"""The figures of metrics.json. Rates are fractions of 1, and likelihoods are in nats a row."""

import numpy as np
from sklearn.metrics import average_precision_score, roc_auc_score

from pyro_vbc.analysis import calibration
from pyro_vbc.analysis.prediction import Prediction

RISKS = (0.01, 0.05)


def confidence_and_loss(
    probs: np.ndarray, decisions: np.ndarray, y: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """What ranks rows for automation, and what a row costs: an error, or 1 - F1 for a label set."""
    if y.ndim == 1:
        return probs.max(1), (decisions != y).astype(float)
    return set_confidence(probs, decisions), 1 - _f1(decisions, y, axis=1, empty=1.0)


def set_confidence(probs: np.ndarray, decisions: np.ndarray) -> np.ndarray:
    """The mean probability of the chosen labels; with none chosen, the probability that all are off."""
    chosen = decisions.sum(1)
    return np.where(chosen > 0, (probs * decisions).sum(1) / np.maximum(chosen, 1), (1 - probs).prod(1))


def calibration_pairs(probs: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Confidence and outcome: of the top class, or of every known label."""
    if y.ndim == 1:
        return probs.max(1), probs.argmax(1) == y
    known = ~np.isnan(y)
    return probs[known], y[known] == 1


def calibration_metrics(probs: np.ndarray, y: np.ndarray, log_likelihood: np.ndarray) -> dict[str, float]:
    confidence, right = calibration_pairs(probs, y)
    return {
        "nll" if y.ndim == 1 else "joint_nll": -float(log_likelihood.mean(dtype=float)),
        "ece": calibration.ece(confidence, right),
        "ece_equal_mass": calibration.ece(confidence, right, equal_mass=True),
        "brier": calibration.brier(probs, y)
        if y.ndim == 1
        else float(np.square(confidence - right).mean(dtype=float)),
    }


def prediction_metrics(prediction: Prediction, y: np.ndarray) -> dict[str, float]:
    assert prediction.log_likelihood is not None
    probs, decisions = prediction.probs, prediction.decisions
    confidence, loss = confidence_and_loss(probs, decisions, y)
    if y.ndim == 1:
        rank = (probs > probs[np.arange(len(y)), y][:, None]).sum(1)
        figures = {"accuracy": float((decisions == y).mean()), "top5_accuracy": float((rank < 5).mean())}
        figures |= {
            f"automated_at_{r:.0%}"[:-1] + "pct": calibration.automation(confidence, loss, r)[0]
            for r in RISKS
        }
    else:
        figures = label_set_metrics(probs, decisions, y)
    return {
        **figures,
        **calibration_metrics(probs, y, prediction.log_likelihood),
        "aurc": calibration.aurc(confidence, loss),
        "entropy": float(prediction.expected_entropy.mean() + prediction.mutual_information.mean()),
        "expected_entropy": float(prediction.expected_entropy.mean()),
        "mutual_information": float(prediction.mutual_information.mean()),
    }


def _f1(decisions: np.ndarray, y: np.ndarray, axis: int | None, empty: float = 0.0) -> np.ndarray:
    """Unknown labels count neither way."""
    true = y == 1
    hits = np.count_nonzero(decisions & true, axis)
    sizes = np.count_nonzero(decisions & (y == y), axis) + np.count_nonzero(true, axis)
    return np.where(sizes > 0, 2 * hits / np.maximum(sizes, 1), empty)


def f1_scores(decisions: np.ndarray, y: np.ndarray) -> dict[str, float]:
    """A label that neither occurs nor is predicted has an F1 of 0, as in scikit-learn."""
    return {"micro_f1": float(_f1(decisions, y, None)), "macro_f1": float(_f1(decisions, y, 0).mean())}


def label_set_metrics(probs: np.ndarray, decisions: np.ndarray, y: np.ndarray) -> dict[str, float]:
    known = ~np.isnan(y)
    top = np.argsort(np.where(known, -probs, 1), 1, kind="stable")[:, :10]
    hits = np.take_along_axis(y, top, 1) == 1
    wrong = known & (decisions != (y == 1))
    top_probs = np.take_along_axis(np.where(known, probs, 0), top[:, :5], 1)
    return {
        **{f"p_at_{k}": float(hits[:, :k].sum(1).mean() / k) for k in (1, 3, 5, 10)},
        **f1_scores(decisions, y),
        "sample_f1": float(_f1(decisions, y, 1).mean()),
        "hamming_loss": float(wrong.sum() / known.sum()),
        "subset_accuracy": float((~wrong.any(1)).mean()),
        # Over all labels the many easy "no"s hide the error of the ones that a user would act on.
        "ece_top5": calibration.ece(top_probs.ravel(), hits[:, :5].ravel()),
    }


def detection_metrics(familiar: np.ndarray, unfamiliar: np.ndarray) -> dict[str, float]:
    """Unfamiliar rows are the positives: fpr95 is the share of familiar rows flagged when 95% of them are."""
    truth = np.repeat([0, 1], [len(familiar), len(unfamiliar)])
    scores = np.nan_to_num(np.concatenate([familiar, unfamiliar]))
    return {
        "auroc": float(roc_auc_score(truth, scores)),
        "aupr": float(average_precision_score(truth, scores)),
        "fpr95": float((familiar >= np.sort(unfamiliar)[len(unfamiliar) // 20]).mean()),
    }
