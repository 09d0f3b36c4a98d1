"""Splits the rows into training, validation and conformal rows. `strata` are the task's."""

import numpy as np

from pyro_vbc.errors import InputError

FOLDS = 3
FOLDS_UP_TO = 3000
"""With no more rows than this, a cheap model is cross-validated and gives up no rows for validation."""


def hold_out(
    rows: np.ndarray, strata: np.ndarray, size: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The rest, and up to `size` rows in the strata's proportions. A stratum's last row is never taken."""
    order = rng.permutation(rows)
    order = order[strata[order].argsort(kind="stable")]
    spare = order[1:][strata[order[1:]] == strata[order[:-1]]]
    spare = spare[len(spare) + 1 == len(order) :]  # training needs two rows
    size = min(size, len(spare))
    # Evenly spaced picks through rows sorted by class give each class its share.
    held = spare[((np.arange(size) + rng.random()) * len(spare) / max(size, 1)).astype(int)]
    return np.setdiff1d(rows, held), np.sort(held)


def split_rows(
    strata: np.ndarray, val_size: float | None, conformal_size: float | None, cheap: bool, seed: int
) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
    """The positions of each kind of row, and the validation rows of any cross-validation folds."""
    rng, total = np.random.default_rng(seed), len(strata)

    def rows_for(size: float | None, least: int = 0) -> int:
        if size is None:
            return max(min(total // 10, max(500, total // 20), 3000), least)
        return int(size) if size >= 1 else round(size * total)

    if rows_for(val_size) + rows_for(conformal_size) > total - 2:
        raise InputError(f"val_size and conformal_size leave too few of the {total} rows to train on")
    # Nine rows are the fewest that give 90% sets.
    train, conformal = hold_out(np.arange(total), strata, rows_for(conformal_size, 9 * (total >= 45)), rng)
    if cheap and val_size is None and 4 * FOLDS <= len(train) <= FOLDS_UP_TO:
        order = rng.permutation(train)
        order = order[strata[order].argsort(kind="stable")]
        folds = [np.sort(order[i::FOLDS]) for i in range(FOLDS)]
        return {"train": train, "validation": train[:0], "conformal": conformal}, folds
    train, validation = hold_out(train, strata, rows_for(val_size), rng)
    return {"train": train, "validation": validation, "conformal": conformal}, []
