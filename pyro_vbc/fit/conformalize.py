"""Sets the thresholds of the prediction sets, the OOD flag and the error bound from the conformal rows.

Only a few scores of each row stay in memory.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.data.rows import Rows
from pyro_vbc.fit.folds import Labelled
from pyro_vbc.predictor.cell_limits import NO_FAULT
from pyro_vbc.predictor.engine import Engine
from pyro_vbc.predictor.prediction import Prediction
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.predictor.promises import subgroups_of


class OutsideRows(NamedTuple):
    """Conformal rows that were not among the rows of the fit."""

    rows: Rows
    y: Tensor
    is_representative: Tensor
    """[N] booleans that mark one row of each group."""


@dataclass(frozen=True)
class Scores:
    """What is kept of a batch of held-out rows."""

    of_steps: dict[str, dict[str, Tensor]]
    """For each post-hoc step, its `scores_to_keep`."""
    label_probability: Tensor
    """[B], the probability of each row's label. Of a label set, that of its least probable yes or no."""
    positions: np.ndarray | None = None
    """[B], where the rows stand among those of the fit."""


def score_held_out(
    predictor: Predictor, engine: Engine, positions: np.ndarray, data: Labelled, conformal: bool = True
) -> list[Scores]:
    """Scores rows of the fit that `engine` did not train on.

    Without `conformal`, only their label probabilities are kept.
    """
    representatives = predictor.split.representatives
    is_representative = np.isin(positions, positions if representatives is None else representatives)
    encoded_rows = (data.rows.source or data.rows).subset(positions)
    batches = data.predicted_by(
        engine,
        positions,
        is_representative=torch.from_numpy(is_representative),
        odd_cells=_odd_cells(predictor, encoded_rows),
    )
    subgroups = subgroups_of(predictor, encoded_rows)
    return [
        _scores(predictor, batch, conformal, _part(subgroups, where), positions[where])
        for where, batch in batches
    ]


def score_outside(predictor: Predictor, outside: OutsideRows) -> list[Scores]:
    batches = predictor.predictions(
        outside.rows,
        y=outside.y,
        is_representative=outside.is_representative,
        odd_cells=_odd_cells(predictor, outside.rows),
    )
    subgroups = subgroups_of(predictor, outside.rows)
    return [_scores(predictor, batch, True, _part(subgroups, where)) for where, batch in batches]


def conformalize(predictor: Predictor, batches: list[Scores]) -> None:
    """Gives each post-hoc step its scores of all conformal rows, from which the step sets its thresholds."""
    for name, step in predictor.steps.items():
        by_batch = [batch.of_steps[name] for batch in batches]
        score_names = by_batch[0] if by_batch else ()
        step.take_scores({score: torch.cat([scores[score] for scores in by_batch]) for score in score_names})
        step.conformalize(predictor.task, predictor.config)


def label_quality(batches: Iterable[Scores], rows: int, device: torch.device) -> Tensor:
    """[rows], each label's probability where its row was held out, and NaN elsewhere."""
    quality = torch.full((rows,), torch.nan, device=device)
    for batch in batches:
        quality[batch.positions] = batch.label_probability
    return quality


def _part(subgroups: np.ndarray | None, where: slice) -> np.ndarray | None:
    return None if subgroups is None else subgroups[where]


def _scores(
    predictor: Predictor,
    batch: Prediction,
    conformal: bool,
    subgroups: np.ndarray | None,
    positions: np.ndarray | None = None,
) -> Scores:
    of_steps = {name: step.scores_to_keep(batch) for name, step in predictor.steps.items() if conformal}
    if subgroups is not None:
        codes = torch.from_numpy(subgroups).to(predictor.device)
        for name, scores in of_steps.items():
            scores |= predictor.steps[name].subgroups_to_keep(batch, codes)
    label_probability = 1 - predictor.task.expected_error(batch.probs, batch.labels).amax(1)
    return Scores(of_steps, label_probability, positions)


def _odd_cells(predictor: Predictor, rows: Rows) -> Tensor:
    """[N] booleans that mark the rows with a cell unlike any of its column in training."""
    return torch.from_numpy(predictor.cell_limits.faults(rows) != NO_FAULT)
