"""What the report says in its own way for one class a row."""

from collections import Counter

import numpy as np

from pyro_vbc.evaluation.measure import Evaluation
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.report import plots
from pyro_vbc.report.page import Element, figure, table
from pyro_vbc.utils.formatting import percent

TRUTH, CALIBRATED, RISK, MAPPED = "the true class", "the top class", "error rate", "class"
ERROR, CLASS, ENTROPY_NOTE = "error rate", "class", ""
MATRIX_CLASSES = 20


def headline(predictor: Predictor, evaluation: Evaluation, rows: str) -> tuple[str, str]:
    """Sentences on how often it is right, and on its calibration."""
    f, commonest = evaluation.figures, predictor.task.names[np.bincount(evaluation.y).argmax()]
    accuracy = (
        f"The model is right on {percent(f['accuracy'])} of {rows}. Always guessing the commonest class, "
        f"{commonest!r}, is right on {percent(f['majority_accuracy'])}."
    )
    gap = (
        f"The model's confidence is off by {100 * f['ece']:.1f} points on average "
        f"({100 * f['raw_ece']:.1f} before calibration)."
    )
    return accuracy, gap


def map_order(commonest: np.ndarray) -> np.ndarray:
    return np.sort(commonest)


def errors(predictor: Predictor, evaluation: Evaluation) -> list[Element]:
    y, guess, names = evaluation.y, evaluation.prediction.decisions, predictor.task.names
    wrong = y != guess
    mistakes = Counter(zip(y[wrong].tolist(), guess[wrong].tolist(), strict=True))
    shown, caption = list(range(len(names))), "Test rows by true and predicted class."
    if len(names) > MATRIX_CLASSES:
        confused = [c for pair, _ in mistakes.most_common() for c in pair] + shown
        shown = list(dict.fromkeys(confused))[:MATRIX_CLASSES]
        caption += f" Only the {MATRIX_CLASSES} most confused of {len(names):,} classes are shown."
    counts = np.array([np.bincount(guess[y == c], minlength=len(names)) for c in shown])
    shares = (counts / counts.sum(1, keepdims=True).clip(1))[:, shown]
    drawn = plots.matrix(
        counts[:, shown], [names[c] for c in shown], "predicted", "true", "share of the true class", shares
    )
    pairs = [[names[true], names[other], rows] for (true, other), rows in mistakes.most_common(8)]
    return [figure(drawn, caption)] + [
        table(["true", "predicted", "rows"], pairs, "Commonest mistakes")
    ] * bool(pairs)
