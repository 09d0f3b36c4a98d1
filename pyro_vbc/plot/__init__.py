"""The report's pictures, each drawn on one Matplotlib axis."""

from typing import Any

from matplotlib.axes import Axes

from pyro_vbc.errors import InputError
from pyro_vbc.estimator import VBClassifier
from pyro_vbc.evaluation import measure
from pyro_vbc.report import plots, sections
from pyro_vbc.utils.devices import in_float32

__all__ = ["class_angles", "embeddings", "ood_curves", "reliability"]


def reliability(clf: VBClassifier, X: Any, y: Any = None, ax: Axes | None = None) -> Axes:
    """Draw the share of right answers against the confidence, before and after calibration.

    Parameters
    ----------
    clf : VBClassifier
        A fitted classifier.
    X : table, array, texts or images
        Held-out rows.
    y : array-like of shape (n_samples,) or (n_samples, n_classes), default=None
        Their labels.
    ax : matplotlib.axes.Axes, default=None
        Where to draw. By default, a new pyplot figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axis that was drawn on.
    """
    evaluation = clf._evaluation(X, y)
    outputs = evaluation.prediction
    assert outputs.raw_probs is not None
    calibrated = clf._predictor.task.calibration_pairs(outputs.probs, evaluation.y)
    raw = clf._predictor.task.calibration_pairs(outputs.raw_probs, evaluation.y)
    ax = _or_new(ax)
    plots.draw_reliability(ax, calibrated, raw)
    return ax


@in_float32()
def ood_curves(clf: VBClassifier, X: Any, ood: Any, ax: Axes | None = None, score: str = "ood_score") -> Axes:
    """Draw how well a score tells familiar rows from unfamiliar ones.

    Parameters
    ----------
    clf : VBClassifier
        A fitted classifier.
    X : table, array, texts or images
        Held-out rows.
    ood : table, array, texts or images
        Unfamiliar rows.
    ax : matplotlib.axes.Axes, default=None
        Where to draw. By default, a new pyplot figure.
    score : {'ood_score', 'confidence', 'entropy'}, default='ood_score'
        'ood_score' gives two histograms and the flag's threshold. The others give cumulative curves.

    Returns
    -------
    matplotlib.axes.Axes
        The axis that was drawn on.
    """
    if score not in ("ood_score", "confidence", "entropy"):
        raise InputError(f"score must be 'ood_score', 'confidence' or 'entropy', not {score!r}")
    both = [clf._rows(X), clf._rows(ood)]
    familiar, unfamiliar = (measure.predict(clf._predictor, rows) for rows in both)
    ax = _or_new(ax)
    if score == "ood_score":
        plots.draw_ood_scores(ax, familiar.ood_score, unfamiliar.ood_score, clf.ood_threshold_)
    else:
        plots.draw_ood_curves(ax, familiar.scores, unfamiliar.scores, score)
        ax.legend(frameon=False)
    return ax


def class_angles(clf: VBClassifier, X: Any, y: Any = None, ax: Axes | None = None) -> Axes:
    """Draw the mean angle between the embeddings of each pair of classes, for up to 20 classes.

    Parameters
    ----------
    clf : VBClassifier
        A fitted classifier.
    X : table, array, texts or images
        Held-out rows.
    y : array-like of shape (n_samples,) or (n_samples, n_classes), default=None
        Their labels.
    ax : matplotlib.axes.Axes, default=None
        Where to draw. By default, a new pyplot figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axis that was drawn on.
    """
    evaluation = clf._evaluation(X, y)
    ax = _or_new(ax)
    plots.draw_matrix(ax, *sections.angles_between_classes(clf._predictor, evaluation), "degrees")
    return ax


def embeddings(clf: VBClassifier, X: Any, y: Any = None, ax: Axes | None = None) -> Axes:
    """Draw a t-SNE map of up to 1,000 embeddings, with a colour for each of the ten commonest classes.

    Parameters
    ----------
    clf : VBClassifier
        A fitted classifier.
    X : table, array, texts or images
        Held-out rows.
    y : array-like of shape (n_samples,) or (n_samples, n_classes), default=None
        Their labels.
    ax : matplotlib.axes.Axes, default=None
        Where to draw. By default, a new pyplot figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axis that was drawn on.
    """
    evaluation = clf._evaluation(X, y)
    ax = _or_new(ax)
    plots.draw_embeddings(ax, *sections.map_of_embeddings(clf._predictor, evaluation))
    return ax


def _or_new(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1]
