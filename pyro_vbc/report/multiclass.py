"""The report's wording and error section for one class a row. multilabel.py defines the same names."""

from collections import Counter

import numpy as np

from pyro_vbc.evaluation.measure import Evaluation
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.report import plots
from pyro_vbc.report.page import Element, figure, table
from pyro_vbc.utils.formatting import percent

TRUTH = "the true class"
CALIBRATED = "the top class"
RISK = "error rate"
ERROR = "error rate"
CLASS = "class"
MAPPED = "class"
ENTROPY_NOTE = ""
MATRIX_CLASSES = 20


def headline(predictor: Predictor, evaluation: Evaluation, rows: str) -> tuple[str, str]:
    """Sentences on the model's accuracy, and on its calibration. `rows` names the test rows."""
    figures = evaluation.figures
    commonest = predictor.task.names[np.bincount(evaluation.y).argmax()]
    accuracy = (
        f"The model is right on {percent(figures['accuracy'])} of {rows}. Always guessing the commonest "
        f"class, {commonest!r}, is right on {percent(figures['majority_accuracy'])}."
    )
    if predictor.plan.ranks:
        accuracy += (
            f" On average it is off by {figures['mean_absolute_error']:.2f} steps in the classes' order. "
            f"Its quadratic kappa is {figures['quadratic_kappa']:.3f}, and its ranked probability score is "
            f"{figures['ranked_probability_score']:.4f}."
        )
    calibration = (
        f"The model's confidence is off by {100 * figures['ece']:.1f} points on average "
        f"({100 * figures['raw_ece']:.1f} before calibration)."
    )
    return accuracy, calibration


def map_order(commonest: np.ndarray) -> np.ndarray:
    """The order of the classes in the embedding map's legend."""
    return np.sort(commonest)


def errors(predictor: Predictor, evaluation: Evaluation) -> list[Element]:
    """The confusion matrix, and the commonest mistakes."""
    y = evaluation.y
    predicted = evaluation.prediction.decisions
    names = predictor.task.names
    wrong = y != predicted
    mistakes = Counter(zip(y[wrong].tolist(), predicted[wrong].tolist(), strict=True))
    shown = np.argsort(predictor.plan.ranks or range(len(names))).tolist()
    caption = "Test rows by true and predicted class."
    if len(names) > MATRIX_CLASSES:
        confused = [c for pair, _ in mistakes.most_common() for c in pair]
        shown = list(dict.fromkeys(confused + shown))[:MATRIX_CLASSES]
        caption += f" Only the {MATRIX_CLASSES} most confused of {len(names):,} classes are shown."
    counts = np.array([np.bincount(predicted[y == c], minlength=len(names)) for c in shown])
    shares = (counts / counts.sum(1, keepdims=True).clip(1))[:, shown]
    matrix = plots.matrix(
        counts[:, shown], [names[c] for c in shown], "predicted", "true", "share of the true class", shares
    )
    blocks = [figure(matrix, caption)]
    if mistakes:
        pairs = [[names[true], names[other], rows] for (true, other), rows in mistakes.most_common(8)]
        blocks.append(table(["true", "predicted", "rows"], pairs, "Commonest mistakes"))
    return blocks
