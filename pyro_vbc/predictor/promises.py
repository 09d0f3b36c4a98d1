"""The thresholds behind the sets and the error bound: for all rows together, or for each subgroup."""

import math

import numpy as np
import torch

from pyro_vbc.data.rows import Rows
from pyro_vbc.errors import InputError, listing, warn
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.stats.conformal import rows_needed


def subgroups_of(predictor: Predictor, rows: Rows) -> np.ndarray | None:
    """[N], the code of each row's subgroup. None if the predictor has no subgroups."""
    subgroups = predictor.schema.subgroups
    if subgroups is not None and rows.subgroups is None:
        raise InputError(
            f"the sets and the error bound depend on a row's {listing(subgroups.columns)}: "
            "give every column of the subgroups, even one that is not learnt from"
        )
    return rows.subgroups


def prediction_sets(
    predictor: Predictor,
    probs: np.ndarray,
    subgroups: np.ndarray | None,
    coverage: float,
    per_class: bool = True,
) -> np.ndarray:
    """[N, C] booleans, the sets for `probs` [N, C]. `subgroups` are the rows' codes [N]."""
    sets = predictor.steps.sets
    floors, caveat = sets.floors(predictor.task, coverage, per_class)
    if subgroups is not None:
        by_subgroup, caveat = subgroup_floors(predictor, coverage, per_class)
        floors = by_subgroup[subgroups]
    if caveat:
        warn(caveat)
    return sets.of(torch.from_numpy(probs), floors).numpy()


def subgroup_floors(predictor: Predictor, coverage: float, per_class: bool = True) -> tuple[np.ndarray, str]:
    """Floors [subgroups + 1, C], and a warning that may be empty.

    The last row is for an unseen subgroup, which gets the floors of all rows.
    """
    task, sets, subgroups = predictor.task, predictor.steps.sets, predictor.schema.subgroups
    assert subgroups is not None
    table = []
    small_cells = []
    for code, name in enumerate(subgroups.names):
        floors, small_classes = sets.floors_within(code, task, coverage, per_class)
        table.append(floors)
        if len(small_classes) == len(task.classes):
            small_cells.append(name)
        else:
            small_cells += [f"{task.names[label]} with {name}" for label in small_classes]
    table.append(sets.floors(task, coverage, per_class)[0])
    caveat = ""
    if small_cells:
        caveat = (
            f"there are too few conformal rows of {listing(small_cells, 5)}: coverage {coverage:g} needs "
            f"{rows_needed(coverage)} of each class in each subgroup, and may not hold for them"
        )
    return np.array(table, np.float32), caveat


def subgroup_levels(predictor: Predictor, max_error: float, coverage: float) -> np.ndarray:
    """[subgroups + 1], the expected loss below which a row of each subgroup is accepted.

    The last level is for an unseen subgroup, of which no row is accepted.
    """
    task, steps, subgroups = predictor.task, predictor.steps, predictor.schema.subgroups
    assert subgroups is not None
    levels = [steps.accept.level(steps, task, max_error, coverage, code) for code in range(len(subgroups))]
    return np.array([*levels, -math.inf], np.float32)
