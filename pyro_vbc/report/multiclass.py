"""What the report says in its own way for one class a row."""

from collections import Counter

import numpy as np

from pyro_vbc.analysis import calibration, plots
from pyro_vbc.classifier import Classifier
from pyro_vbc.evaluation.measure import Evaluation
from pyro_vbc.report.page import Element, figure, table
from pyro_vbc.tasks.multiclass import RISKS

TRUTH, CALIBRATED, RISK, MAPPED = "the true class", "the top class", "error rate", "class"
ENTROPY_NOTE = ""
MATRIX_CLASSES = 20


def headline(evaluation: Evaluation, rows: str) -> tuple[str, str, list[str]]:
    """Sentences on how often it is right, on its calibration, and on what could be automated."""
    f, confidence, loss = evaluation.figures, evaluation.confidence, evaluation.loss
    accuracy = f"The model is right on {f['accuracy']:.1%} of {rows}."
    gap = (
        f"Its confidence is off by {100 * f['ece']:.1f} points on average "
        f"({100 * f['raw_ece']:.1f} before calibration)."
    )
    steps = [(risk, *calibration.automation(confidence, loss, risk)) for risk in RISKS]
    steps = steps[:1] if steps[0][1] == 1 else [step for step in steps if step[1] >= 0.01]
    automation = [
        f"Acting only on a confidence of {floor:.1%} or more would have automated "
        f"{share:.0%} of these rows "
        f"with at most {risk:.0%} errors."
        if share < 1
        else f"Automating every row gives at most {risk:.0%} errors."
        for risk, share, floor in steps
    ] or [f"No confidence level keeps the errors within {RISKS[-1]:.0%}, so little can be automated."]
    return accuracy, gap, automation


def map_order(commonest: np.ndarray) -> np.ndarray:
    return np.sort(commonest)


def errors(classifier: Classifier, evaluation: Evaluation) -> list[Element]:
    y, guess, names = evaluation.y, evaluation.prediction.decisions, classifier.task.names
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
