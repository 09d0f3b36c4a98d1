"""What the report says in its own way for label sets."""

import numpy as np

from pyro_vbc.analysis import calibration, plots
from pyro_vbc.classifier import Classifier
from pyro_vbc.evaluation.measure import Evaluation
from pyro_vbc.report.page import Element, figure, table, text

TRUTH, CALIBRATED, RISK = "all true labels", "every label", "1 − F1"
MAPPED = "label (the rarest listed one of each row)"
ENTROPY_NOTE = "For label sets it includes earlier layers' draws, and is summed over the labels."


def headline(evaluation: Evaluation, rows: str) -> tuple[str, str, list[str]]:
    """Sentences on how often it is right, on its calibration, and on what could be automated."""
    f, confidence, loss = evaluation.figures, evaluation.confidence, evaluation.loss
    accuracy = (
        f"On {rows}, the likeliest label is right {f['p_at_1']:.1%} of the time, "
        f"and micro-F1 is {f['micro_f1']:.1%}."
    )
    gap = (
        "The probabilities of each row's five likeliest labels are off by "
        f"{100 * f['ece_top5']:.1f} points on average."
    )
    half = 1 - calibration.risk_coverage(confidence, loss)[1][[(len(loss) - 1) // 2, -1]]
    automation = [
        f"Automating the more confident half of the rows gives a mean F1 of {half[0]:.1%}, "
        f"against {half[1]:.1%} for all."
    ]
    return accuracy, gap, automation


def map_order(commonest: np.ndarray) -> np.ndarray:
    return commonest[::-1]


def errors(classifier: Classifier, evaluation: Evaluation) -> list[Element]:
    y, on, f = evaluation.y, evaluation.prediction.decisions, evaluation.figures
    found, missed, false = (on & (y == 1)).sum(0), (~on & (y == 1)).sum(0), (on & (y == 0)).sum(0)
    f1, rows = 2 * found / (2 * found + missed + false).clip(1), found + missed
    titles = {f"p_at_{k}": f"P@{k}" for k in (1, 3, 5, 10)} | {
        f"{kind}_f1": f"{kind}-F1" for kind in ("micro", "macro", "sample")
    }
    titles |= {"hamming_loss": "Hamming loss", "subset_accuracy": "subset accuracy"}
    common = [
        [classifier.task.names[j], found[j], missed[j], false[j], float(f1[j])]
        for j in np.argsort(-rows)[:15]
    ]
    blocks = [
        table(list(titles.values()), [[f[name] for name in titles]]),
        text("Label sets have no confusion matrix, so each label's own errors stand in its place."),
        table(["label", "found", "missed", "false", "F1"], common, "Commonest labels"),
    ]
    if (rows > 0).sum() > len(common):
        blocks.append(
            figure(
                plots.label_quality(rows[rows > 0], f1[rows > 0]),
                "F1 of every label that occurs in the test rows.",
            )
        )
    return blocks
