"""The report's wording and error section for label sets. multiclass.py defines the same names."""

import numpy as np

from pyro_vbc.evaluation.measure import Evaluation
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.report import plots
from pyro_vbc.report.page import Element, figure, table, text
from pyro_vbc.utils.formatting import percent

TRUTH = "all true labels"
CALIBRATED = "every label"
RISK = "1 − F1"
ERROR = "mean of 1 − Jaccard"
CLASS = "label"
MAPPED = "label (the rarest listed one of each row)"
ENTROPY_NOTE = "For label sets it includes earlier layers' draws, and is summed over the labels."
_METRIC_TITLES = {
    "p_at_1": "P@1",
    "p_at_3": "P@3",
    "p_at_5": "P@5",
    "p_at_10": "P@10",
    "micro_f1": "micro-F1",
    "macro_f1": "macro-F1",
    "sample_f1": "sample-F1",
    "hamming_loss": "Hamming loss",
    "subset_accuracy": "subset accuracy",
}


def headline(predictor: Predictor, evaluation: Evaluation, rows: str) -> tuple[str, str]:
    """Sentences on the model's accuracy, and on its calibration. `rows` names the test rows."""
    figures = evaluation.figures
    frequencies = (evaluation.y == 1).mean(0)
    commonest = predictor.task.names[frequencies.argmax()]
    accuracy = (
        f"On {rows}, the likeliest label is right {percent(figures['p_at_1'])} of the time, "
        f"and micro-F1 is {percent(figures['micro_f1'])}. "
        f"Always guessing the commonest label, {commonest!r}, is right on {percent(frequencies.max())}. "
        f"Giving no label at all gets {percent(frequencies.mean())} of the labels wrong, "
        f"and the model {percent(figures['hamming_loss'])}."
    )
    calibration = (
        "The probabilities of each row's five likeliest labels are off by "
        f"{100 * figures['ece_top5']:.1f} points on average."
    )
    return accuracy, calibration


def map_order(commonest: np.ndarray) -> np.ndarray:
    """Rarest first, because the embedding map colours a row by the first of these labels that it has."""
    return commonest[::-1]


def errors(predictor: Predictor, evaluation: Evaluation) -> list[Element]:
    """The label-set metrics, and each label's errors."""
    y = evaluation.y
    chosen = evaluation.prediction.decisions
    true_positives = (chosen & (y == 1)).sum(0)
    false_negatives = (~chosen & (y == 1)).sum(0)
    false_positives = (chosen & (y == 0)).sum(0)
    f1 = 2 * true_positives / (2 * true_positives + false_negatives + false_positives).clip(1)
    support = true_positives + false_negatives
    commonest = [
        [predictor.task.names[c], true_positives[c], false_negatives[c], false_positives[c], float(f1[c])]
        for c in np.argsort(-support)[:15]
    ]
    blocks = [
        table(list(_METRIC_TITLES.values()), [[evaluation.figures[name] for name in _METRIC_TITLES]]),
        text("Label sets have no confusion matrix, so each label's own errors stand in its place."),
        table(["label", "found", "missed", "false", "F1"], commonest, "Commonest labels"),
    ]
    occurs = support > 0
    if occurs.sum() > len(commonest):
        plot = plots.label_quality(support[occurs], f1[occurs])
        blocks.append(figure(plot, "F1 of every label that occurs in the test rows."))
    return blocks
