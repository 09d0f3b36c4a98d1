"""Splits the rows into training, validation and conformal rows, and into the members' folds.

`strata` are the task's. `extras` are the examples': no "unit" is ever cut, and with a "time" the latest
rows are the ones held out.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType

import numpy as np

from pyro_vbc.data.groups import one_of_each
from pyro_vbc.errors import InputError

Extras = Mapping[str, np.ndarray]
_NONE: Extras = MappingProxyType({})


def _no_rows() -> np.ndarray:
    return np.zeros(0, int)


@dataclass(frozen=True)
class Split:
    """Which rows do what. Unless a field says otherwise, it holds positions among the rows of the fit."""

    train: np.ndarray = field(default_factory=_no_rows)
    validation: np.ndarray = field(default_factory=_no_rows)
    conformal: np.ndarray = field(default_factory=_no_rows)
    representatives: np.ndarray | None = None
    """Where rows come in groups or have copies: one random row of each."""
    source: np.ndarray | None = None
    """Where some of the user's rows were left out: each row's position among the user's."""
    fold: np.ndarray | None = None
    """Where members have folds: for each training row, the member that leaves it out."""
    test: np.ndarray | None = None
    """Where the command line held out test rows: their positions among the file's labelled rows."""
    fold_order: np.ndarray | None = None
    """Until the number of members is known: each training row's turn when the folds are dealt."""

    @property
    def is_known(self) -> bool:
        """A saved run may not have recorded its rows."""
        return len(self.train) > 0

    def dealt_to(self, members: int) -> "Split":
        """The split with its folds, if it is to have any."""
        if self.fold_order is None:
            return self
        return replace(self, fold=self.fold_order % members, fold_order=None)

    def of_member(self, index: int) -> "Split":
        """A member's own training and validation rows."""
        if self.fold is None:
            return self
        return Split(self.train[self.fold != index], self.train[self.fold == index])

    def arrays(self) -> dict[str, np.ndarray]:
        """The fields that it has, by name."""
        return {name: rows for name, rows in vars(self).items() if rows is not None}


def hold_out(
    rows: np.ndarray, strata: np.ndarray, size: int, rng: np.random.Generator, extras: Extras = _NONE
) -> tuple[np.ndarray, np.ndarray]:
    """The rest, and about `size` rows in the strata's proportions. A stratum's last unit is never taken."""
    if "time" in extras and size:
        times, counts = np.unique(extras["time"][rows], return_counts=True)
        if len(times) < 2:
            cause = "every group ends at the same time: leave out --time or --group"
            cause = cause if "group" in extras else "there are too few distinct times: use a finer --time"
            raise InputError(f"the latest rows cannot be held out, because {cause}")
        held = extras["time"][rows] > times[np.abs(counts.cumsum()[:-1] - (len(rows) - size)).argmin()]
        return rows[~held], rows[held]
    unit, strata = _units(rows, strata, extras)
    order = _shuffled_within(strata, rng)
    spare = order[1:][strata[order[1:]] == strata[order[:-1]]]
    spare = spare[len(spare) + 1 == len(order) :]  # training needs two rows
    size = min(max(round(size * len(order) / max(len(rows), 1)), size > 0), len(spare))
    # Evenly spaced picks through units sorted by class give each class its share.
    held = np.isin(unit, spare[((np.arange(size) + rng.random()) * len(spare) / max(size, 1)).astype(int)])
    return rows[~held], rows[held]


def split_rows(
    strata: np.ndarray,
    val_size: float | None,
    conformal_size: float | None,
    several: bool,
    seed: int,
    extras: Extras = _NONE,
    folds_can_conform: bool = True,
) -> Split:
    """The positions of each kind of row. `several` members get folds in place of validation rows."""
    rng, rows = np.random.default_rng(seed), np.arange(len(strata))
    folds = several and val_size is None and len(rows) >= 4 and "time" not in extras

    def count(size: float | None, from_folds: bool, least: int = 0) -> int:
        if size is None:
            return 0 if from_folds else max(min(len(rows) // 10, max(500, len(rows) // 20), 3000), least)
        return int(size) if size >= 1 else round(size * len(rows))

    validating = count(val_size, folds)
    # Nine rows are the fewest that give 90% sets.
    conforming = count(conformal_size, folds and folds_can_conform, least=9 if len(rows) >= 45 else 0)
    if validating + conforming > len(rows) - 2:
        raise InputError(f"val_size and conformal_size leave too few of the {len(rows)} rows to train on")
    # The conformal rows ignore the classes: sparing the rare ones would make them easier than new rows.
    if "time" in extras:
        train, latest = hold_out(rows, strata, validating + conforming, rng, extras)
        if len(np.unique(extras["time"][latest])) < 2:  # they share the latest time
            extras = {name: values for name, values in extras.items() if name != "time"}
        size = round(len(latest) * conforming / max(validating + conforming, 1))
        validation, conformal = (
            hold_out(latest, 0 * strata, size, rng, extras) if validating else (rows[:0], latest)
        )
    else:
        train, conformal = hold_out(rows, 0 * strata, conforming, rng, extras)
        train, validation = hold_out(train, strata, validating, rng, extras)
    split = Split(train, validation, conformal)
    if folds:
        unit, unit_strata = _units(train, strata, extras)
        order = _shuffled_within(unit_strata, np.random.default_rng([seed, 2]))
        split = replace(split, fold_order=order.argsort()[unit])
    if "unit" in extras:
        representatives = one_of_each(extras["unit"], rng)
        if len(representatives) < len(rows):
            split = replace(split, representatives=representatives)
    return split


def _units(rows: np.ndarray, strata: np.ndarray, extras: Extras) -> tuple[np.ndarray, np.ndarray]:
    """Each row's unit, numbered from 0, and each unit's stratum, which is the rarest among its rows."""
    units = extras["unit"][rows] if "unit" in extras else rows
    order = np.bincount(strata)[strata[rows]].argsort(kind="stable")
    names, rarest = np.unique(units[order], return_index=True)
    return np.searchsorted(names, units), strata[rows[order[rarest]]]


def _shuffled_within(strata: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    order = rng.permutation(len(strata))
    return order[strata[order].argsort(kind="stable")]
