"""Splits the rows into training, validation and conformal rows, and into the members' folds.

Throughout, `strata` [N] are the integers to stratify by, which the task supplies.
The rows of one unit always stay together. With a time, the latest rows are held out.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from pyro_vbc.data.groups import random_row_per_unit
from pyro_vbc.data.metadata import Metadata
from pyro_vbc.errors import InputError

_NO_METADATA = Metadata()
NO_FOLD = -1
"""The fold of a row that trains every member."""


def _no_rows() -> np.ndarray:
    return np.zeros(0, int)


@dataclass(frozen=True)
class Split:
    """The role of each row. Unless a field says otherwise, it holds positions among the rows of the fit."""

    train: np.ndarray = field(default_factory=_no_rows)
    validation: np.ndarray = field(default_factory=_no_rows)
    conformal: np.ndarray = field(default_factory=_no_rows)
    representatives: np.ndarray | None = None
    """One random row of each unit. None if there are no groups and no duplicates."""
    chosen: np.ndarray | None = None
    """The rows that are no part of the random sample, if there are any.

    They train, unless a random row of their unit is held out. They are never scored as held-out rows.
    """
    source: np.ndarray | None = None
    """Each row's position in the user's data. None if no row was dropped."""
    weightless: np.ndarray | None = None
    """The positions in the user's data of the rows that were dropped for their weight of 0, if any."""
    fold: np.ndarray | None = None
    """For each training row, the member that leaves it out, or NO_FOLD. None if the members have no folds."""
    test: np.ndarray | None = None
    """The test rows that the command line held out, as positions among the file's labelled rows."""
    fold_order: np.ndarray | None = None
    """Each training row's place in the order of assignment to folds. `dealt_to` turns it into `fold`."""

    @property
    def is_known(self) -> bool:
        """False for a saved run that did not record its rows."""
        return len(self.train) > 0

    @property
    def num_rows(self) -> int:
        return len(self.train) + len(self.validation) + len(self.conformal)

    def at_random(self, rows: np.ndarray) -> np.ndarray:
        """Those of the rows that may calibrate the model or describe the source."""
        return rows if self.chosen is None else rows[~np.isin(rows, self.chosen)]

    def dealt_to(self, members: int) -> "Split":
        """Assigns the training rows to one fold for each member. A split without folds is unchanged."""
        if self.fold_order is None:
            return self
        return replace(
            self,
            fold=np.where(self.fold_order == NO_FOLD, NO_FOLD, self.fold_order % members),
            fold_order=None,
        )

    def of_member(self, index: int) -> "Split":
        """The training and validation rows of one member."""
        if self.fold is None:
            return self
        return Split(self.train[self.fold != index], self.train[self.fold == index])

    def arrays(self) -> dict[str, np.ndarray]:
        """The fields that are not None, by name."""
        return {name: rows for name, rows in vars(self).items() if rows is not None}


def hold_out(
    rows: np.ndarray,
    strata: np.ndarray,
    size: int,
    rng: np.random.Generator,
    metadata: Metadata = _NO_METADATA,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the remaining rows, and about `size` held-out rows in the proportions of the strata.

    The last unit of a stratum is never held out.
    """
    if metadata.time is not None and size:
        return _hold_out_latest(rows, size, metadata)
    row_units, unit_strata = _units(rows, strata, metadata)
    order = _shuffle_within_strata(unit_strata, rng)
    # Every unit but the first of its stratum may be held out.
    candidates = order[1:][unit_strata[order[1:]] == unit_strata[order[:-1]]]
    if len(candidates) + 1 == len(order):  # training needs two rows
        candidates = candidates[1:]
    num_held = round(size * len(order) / max(len(rows), 1))
    if size > 0:
        num_held = max(num_held, 1)
    num_held = min(num_held, len(candidates))
    # The candidates are sorted by stratum, so evenly spaced picks give each stratum its share.
    picks = ((np.arange(num_held) + rng.random()) * len(candidates) / max(num_held, 1)).astype(int)
    is_held = np.isin(row_units, candidates[picks])
    return rows[~is_held], rows[is_held]


def _hold_out_latest(rows: np.ndarray, size: int, metadata: Metadata) -> tuple[np.ndarray, np.ndarray]:
    """Returns the earlier rows, and about `size` later rows. Rows with the same time stay together."""
    assert metadata.time is not None
    row_times = metadata.time[rows]
    times, counts = np.unique(row_times, return_counts=True)
    if len(times) < 2:
        if metadata.group is not None:
            cause = "every group ends at the same time: leave out --time or --group"
        else:
            cause = "there are too few distinct times: use a finer --time"
        raise InputError(f"the latest rows cannot be held out, because {cause}")
    rows_up_to_time = counts.cumsum()[:-1]
    cutoff = times[np.abs(rows_up_to_time - (len(rows) - size)).argmin()]
    is_held = row_times > cutoff
    return rows[~is_held], rows[is_held]


def split_rows(
    strata: np.ndarray,
    val_size: float | None,
    conformal_size: float | None,
    is_ensemble: bool,
    seed: int,
    metadata: Metadata = _NO_METADATA,
    folds_can_conform: bool = True,
) -> Split:
    """Chooses the training, validation and conformal rows.

    By default an ensemble gets folds in place of validation rows. With `folds_can_conform`, the folds
    replace the conformal rows too.
    """
    random_rows = metadata.random_rows(len(strata))
    rows = rows_that_may_be_held_out(len(strata), metadata)
    split = Split()
    if len(random_rows) >= 2:
        sizes = (val_size, conformal_size, is_ensemble, seed)
        split = _split_all(strata[rows], *sizes, metadata[rows], folds_can_conform)
    if len(random_rows) == len(strata) > 1:
        return split
    chosen = np.setdiff1d(np.arange(len(strata)), random_rows)
    return replace(_among_all(split, rows[: split.num_rows], len(strata)), chosen=chosen)


def extended(split: Split, strata: np.ndarray, metadata: Metadata, members: int, seed: int) -> Split:
    """A split of some rows, extended to the rows that follow them. `strata` and `metadata` cover all.

    An added row takes the role of an earlier row of its unit. The others are held out as often as before.
    """
    num_old, num_rows = split.num_rows, len(strata)
    _, first_rows, unit_of_row = np.unique(metadata.units(num_rows), return_index=True, return_inverse=True)
    added = np.arange(num_old, num_rows)
    partners = first_rows[unit_of_row][added]
    is_linked = partners < num_old
    linked, partners, free = added[is_linked], partners[is_linked], added[~is_linked]

    has_folds = split.fold is not None
    val_share = None if has_folds else len(split.validation) / num_old
    conformal_share = len(split.conformal) / num_old
    of_free = split_rows(strata[free], val_share, conformal_share, has_folds, seed, metadata[free])
    of_free = of_free.dealt_to(members)

    def joined(old_rows: np.ndarray, free_rows: np.ndarray) -> np.ndarray:
        return np.concatenate([old_rows, free[free_rows], linked[np.isin(partners, old_rows)]])

    train = joined(split.train, of_free.train)
    fold = np.full(num_rows, NO_FOLD)
    fold[split.train] = NO_FOLD if split.fold is None else split.fold
    fold[free[of_free.train]] = NO_FOLD if of_free.fold is None else of_free.fold
    fold[linked] = fold[partners]
    chosen = np.setdiff1d(added, metadata.random_rows(num_rows))
    if split.chosen is not None:
        chosen = np.append(split.chosen, chosen)
    return Split(
        train,
        joined(split.validation, of_free.validation),
        joined(split.conformal, of_free.conformal),
        representatives=np.append(_representatives(split), free[_representatives(of_free)]),
        chosen=chosen if len(chosen) else None,
        weightless=split.weightless,
        fold=fold[train] if has_folds else None,
    )


def _representatives(split: Split) -> np.ndarray:
    return np.arange(split.num_rows) if split.representatives is None else split.representatives


def rows_that_may_be_held_out(num_rows: int, metadata: Metadata) -> np.ndarray:
    """The random rows, and the chosen rows that must stay with one of them."""
    units = metadata.units(num_rows)
    return np.flatnonzero(np.isin(units, units[metadata.random_rows(num_rows)]))


def _split_all(
    strata: np.ndarray,
    val_size: float | None,
    conformal_size: float | None,
    is_ensemble: bool,
    seed: int,
    metadata: Metadata,
    folds_can_conform: bool,
) -> Split:
    """`split_rows` for rows of which any may be held out."""
    rng = np.random.default_rng(seed)
    rows = np.arange(len(strata))
    has_folds = is_ensemble and val_size is None and len(rows) >= 4 and metadata.time is None

    default_size = min(len(rows) // 10, max(500, len(rows) // 20), 3000)
    # Nine rows are the fewest that give 90% sets.
    default_conformal_size = max(default_size, 9) if len(rows) >= 45 else default_size
    num_validation = _row_count(val_size, len(rows), 0 if has_folds else default_size)
    num_conformal = _row_count(
        conformal_size, len(rows), 0 if has_folds and folds_can_conform else default_conformal_size
    )
    if num_validation + num_conformal > len(rows) - 2:
        raise InputError(f"val_size and conformal_size leave too few of the {len(rows)} rows to train on")

    # The conformal rows are not stratified: sparing the rare classes would make them easier than new rows.
    if metadata.time is not None:
        split = _split_by_time(strata, num_validation, num_conformal, rng, metadata)
    else:
        train, conformal = hold_out(rows, np.zeros_like(strata), num_conformal, rng, metadata)
        train, validation = hold_out(train, strata, num_validation, rng, metadata)
        split = Split(train, validation, conformal)
    if has_folds:
        row_units, unit_strata = _units(split.train, strata, metadata)
        order = _shuffle_within_strata(unit_strata, np.random.default_rng([seed, 2]))
        split = replace(split, fold_order=order.argsort()[row_units])
    random_rows = metadata.random_rows(len(rows))
    representatives = random_rows[random_row_per_unit(metadata.units(len(rows))[random_rows], rng)]
    if len(representatives) < len(random_rows):
        split = replace(split, representatives=representatives)
    return split


def _among_all(split: Split, rows: np.ndarray, num_rows: int) -> Split:
    """The split of some `rows` as a split of all rows. The others train every member."""
    others = np.setdiff1d(np.arange(num_rows), rows)
    fold_order = split.fold_order
    return Split(
        train=np.concatenate([rows[split.train], others]),
        validation=rows[split.validation],
        conformal=rows[split.conformal],
        representatives=None if split.representatives is None else rows[split.representatives],
        fold_order=None if fold_order is None else np.append(fold_order, np.full(len(others), NO_FOLD)),
    )


def _row_count(size: float | None, num_rows: int, default: int) -> int:
    """A `size` below 1 is a fraction of the rows, and any other is a number of rows."""
    if size is None:
        return default
    return int(size) if size >= 1 else round(size * num_rows)


def _split_by_time(
    strata: np.ndarray, num_validation: int, num_conformal: int, rng: np.random.Generator, metadata: Metadata
) -> Split:
    """Training gets the earliest rows, validation the next, and conformal calibration the latest."""
    num_held = num_validation + num_conformal
    train, latest = hold_out(np.arange(len(strata)), strata, num_held, rng, metadata)
    if not num_validation:
        return Split(train, conformal=latest)
    if metadata.time is not None and len(np.unique(metadata.time[latest])) < 2:
        # The held-out rows share one time, so they are divided at random.
        metadata = replace(metadata, time=None)
    size = round(len(latest) * num_conformal / max(num_held, 1))
    validation, conformal = hold_out(latest, np.zeros_like(strata), size, rng, metadata)
    return Split(train, validation, conformal)


def _units(rows: np.ndarray, strata: np.ndarray, metadata: Metadata) -> tuple[np.ndarray, np.ndarray]:
    """Each row's unit, numbered from 0, and each unit's stratum, which is the rarest among its rows."""
    units = metadata.units(len(strata))[rows]
    rarest_first = np.bincount(strata)[strata[rows]].argsort(kind="stable")
    distinct_units, first_in_unit = np.unique(units[rarest_first], return_index=True)
    rarest_rows = rows[rarest_first[first_in_unit]]
    return np.searchsorted(distinct_units, units), strata[rarest_rows]


def _shuffle_within_strata(strata: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Positions sorted by stratum, in random order within each stratum."""
    order = rng.permutation(len(strata))
    return order[strata[order].argsort(kind="stable")]
