"""Decides a batch in memory, and checks it for drift."""

import numpy as np
import pandas as pd

from pyro_vbc.data.examples import Inputs
from pyro_vbc.data.malformed import encode_despite_faults
from pyro_vbc.data.schema import Missing, warn_of_missing_cells
from pyro_vbc.evaluation.drift import LEAST_ROWS_TO_WARN, DriftCheck
from pyro_vbc.predictor.decide import (
    as_frame,
    decide,
    gather_evidence,
    warn_if_nothing_can_be_accepted,
    warn_of_malformed_rows,
)
from pyro_vbc.predictor.predictor import Predictor


def answer(
    predictor: Predictor, inputs: Inputs, index: pd.Index, max_error: float, coverage: float
) -> tuple[pd.DataFrame, np.ndarray]:
    """The table of `VBClassifier.decide`, and the probabilities [N, C]."""
    missing = Missing()
    rows = encode_despite_faults(predictor.schema, inputs, missing)
    warn_of_missing_cells(missing)
    drift_check = DriftCheck(predictor)
    warn_if_nothing_can_be_accepted(predictor, max_error, coverage)
    frames, probs = [], []
    for positions, evidence in gather_evidence(predictor, rows, coverage):
        if len(rows) >= LEAST_ROWS_TO_WARN:
            batch = rows.subset(np.arange(positions.start, positions.stop))
            drift_check.add(batch, evidence.decisions, evidence.ood_score)
        verdicts = decide(predictor, evidence, max_error)
        frames.append(as_frame(predictor.task, evidence, verdicts, index[positions]))
        probs.append(evidence.probs)
    if rows.malformed is not None:
        warn_of_malformed_rows(list(filter(None, rows.malformed)))
    drift_check.warn_if_drifted()
    return frames[0] if len(frames) == 1 else pd.concat(frames), np.concatenate(probs)
