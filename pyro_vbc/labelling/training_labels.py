"""What a fit found out about its training labels, for each row that the user gave."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from pyro_vbc.predictor.predictor import Predictor


def label_quality(predictor: Predictor) -> np.ndarray:
    """The held-out probability of each row's label, with NaN for the rows that were dropped or not scored."""
    quality = predictor.labels.quality.cpu().numpy()
    positions = _positions_in_fit(predictor)
    return (
        np.where(positions >= 0, quality[positions], np.nan)
        if len(quality)
        else np.full(len(positions), np.nan)
    )


def inferred_labels(predictor: Predictor) -> np.ndarray:
    """Each row's likeliest true class. If any row took no part in the fit, that row has None."""
    positions = _positions_in_fit(predictor)
    labels = predictor.task.array[predictor.labels.true_classes.cpu().numpy()[positions]]
    return (
        labels if (positions >= 0).all() else np.where(positions >= 0, labels.astype(object), np.array(None))
    )


def _positions_in_fit(predictor: Predictor) -> np.ndarray:
    """For each row that the user gave, its position among the rows of the fit, or -1."""
    if len(predictor.labels.items):
        return predictor.labels.items.cpu().numpy()
    record, source = predictor.record, predictor.split.source
    if source is None:
        return np.arange(record.source_rows or record.rows.total)
    positions = np.full(record.source_rows, -1)
    positions[source] = np.arange(len(source))
    return positions


@torch.no_grad()
def rater_confusion(predictor: Predictor) -> dict[Any, pd.DataFrame]:
    """The posterior mean of each rater's confusion matrix, [true class, answer]."""
    draws = [part.log_confusion() for part in predictor.network.likelihood.each_draw()]
    matrices = torch.stack([draw.softmax(-1) for draw in draws if draw is not None]).mean(0).double()
    true, answers = (pd.Index(predictor.task.classes, name=name) for name in ("true class", "answer"))
    return {
        rater: pd.DataFrame(matrix, true, answers)
        for rater, matrix in zip(predictor.plan.raters or ["all"], matrices.cpu().numpy(), strict=True)
    }
