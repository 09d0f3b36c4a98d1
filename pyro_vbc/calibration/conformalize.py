"""Sets the thresholds of the prediction sets, the OOD flag and the error bound from the conformal rows.

Only a few scores of each row stay in memory.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.calibration.held_out import HeldOut, Roles
from pyro_vbc.predictor.cell_limits import CellLimits
from pyro_vbc.predictor.engine import Engine
from pyro_vbc.predictor.labelled import LabelledPrediction


def conformalize(engine: Engine, held_out: Roles, cell_limits: CellLimits) -> Tensor:
    """Gives each post-hoc step its scores of all conformal rows, from which the step sets its thresholds.

    The same pass rates the labels: it returns `Calibration.label_quality`.
    """
    data = held_out.validation[0].data
    label_quality = torch.full((len(data),), torch.nan, device=engine.device)
    scores: dict[str, dict[str, list[Tensor]]] = {name: defaultdict(list) for name in engine.steps}
    for rows in dict.fromkeys([*held_out.validation, *held_out.conformal]):
        for positions, batch in _scorable(rows):
            if rows in held_out.conformal:
                faults = cell_limits.faults(rows.data.encoded_rows.subset(positions))
                batch.cell_faults = torch.from_numpy(faults).to(engine.device)
                for name, step in engine.steps.items():
                    for score, values in step.scores_to_keep(batch).items():
                        scores[name][score].append(values)
            if rows.data is data:
                label_quality[positions] = _label_probability(batch)
    for name, step in engine.steps.items():
        step.take_scores({score: torch.cat(parts) for score, parts in scores[name].items()})
        step.conformalize(engine.task, engine.config)
    return label_quality


def _scorable(rows: HeldOut) -> Iterator[tuple[np.ndarray, LabelledPrediction]]:
    """The rows' predictions, apart from those of a class that their fold holds all training rows of."""
    strata = rows.engine.task.strata(rows.data.y).numpy()
    learnt = np.unique(strata[rows.trained_on] if len(rows.trained_on) else strata)
    for positions, batch in rows.predict_all():
        kept = np.flatnonzero(np.isin(strata[positions], learnt))
        if len(kept):
            yield positions[kept], batch if len(kept) == len(batch) else batch[kept]


def _label_probability(batch: LabelledPrediction) -> Tensor:
    """[B], the probability of each row's label. Of a label set, that of its least probable yes or no."""
    return 1 - batch.task.expected_error(batch.probs, batch.labels).amax(1)
