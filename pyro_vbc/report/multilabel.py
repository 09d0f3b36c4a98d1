"""What the report says in its own way for label sets."""

import numpy as np

from pyro_vbc.evaluation.measure import Evaluation
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.report import plots
from pyro_vbc.report.page import Element, figure, table, text
from pyro_vbc.utils.formatting import percent

TRUTH, CALIBRATED, RISK = "all true labels", "every label", "1 − F1"
ERROR, CLASS = "mean of 1 − Jaccard", "label"
MAPPED = "label (the rarest listed one of each row)"
ENTROPY_NOTE = "For label sets it includes earlier layers' draws, and is summed over the labels."


def headline(predictor: Predictor, evaluation: Evaluation, rows: str) -> tuple[str, str]:
    """Sentences on how often it is right, and on its calibration."""
    f, shares = evaluation.figures, (evaluation.y == 1).mean(0)
    accuracy = (
        f"On {rows}, the likeliest label is right {percent(f['p_at_1'])} of the time, and micro-F1 is "
        f"{percent(f['micro_f1'])}. Always guessing the commonest label, "
        f"{predictor.task.names[shares.argmax()]!r}, is right on {percent(shares.max())}. Giving no label "
        f"at all gets {percent(shares.mean())} of the labels wrong, and the model "
        f"{percent(f['hamming_loss'])}."
    )
    gap = (
        "The probabilities of each row's five likeliest labels are off by "
        f"{100 * f['ece_top5']:.1f} points on average."
    )
    return accuracy, gap


def map_order(commonest: np.ndarray) -> np.ndarray:
    return commonest[::-1]


def errors(predictor: Predictor, evaluation: Evaluation) -> list[Element]:
    y, on, f = evaluation.y, evaluation.prediction.decisions, evaluation.figures
    found, missed, false = (on & (y == 1)).sum(0), (~on & (y == 1)).sum(0), (on & (y == 0)).sum(0)
    f1, rows = 2 * found / (2 * found + missed + false).clip(1), found + missed
    titles = {f"p_at_{k}": f"P@{k}" for k in (1, 3, 5, 10)} | {
        f"{kind}_f1": f"{kind}-F1" for kind in ("micro", "macro", "sample")
    }
    titles |= {"hamming_loss": "Hamming loss", "subset_accuracy": "subset accuracy"}
    common = [
        [predictor.task.names[j], found[j], missed[j], false[j], float(f1[j])] for j in np.argsort(-rows)[:15]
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
