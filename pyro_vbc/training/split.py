"""Splits the rows into training, validation and conformal rows. `strata` are the task's."""

import numpy as np

from pyro_vbc.errors import InputError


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
    strata: np.ndarray, val_size: float | None, conformal_size: float | None, several: bool, seed: int
) -> dict[str, np.ndarray]:
    """The positions of each kind of row. `several` members have folds, and need no others."""
    if has_folds(len(strata), val_size, several):
        val_size, conformal_size = 0, conformal_size or 0
    rng, total = np.random.default_rng(seed), len(strata)

    def rows_for(size: float | None, least: int = 0) -> int:
        if size is None:
            return max(min(total // 10, max(500, total // 20), 3000), least)
        return int(size) if size >= 1 else round(size * total)

    if rows_for(val_size) + rows_for(conformal_size) > total - 2:
        raise InputError(f"val_size and conformal_size leave too few of the {total} rows to train on")
    # Nine rows are the fewest that give 90% sets.
    train, conformal = hold_out(np.arange(total), strata, rows_for(conformal_size, 9 * (total >= 45)), rng)
    train, validation = hold_out(train, strata, rows_for(val_size), rng)
    return {"train": train, "validation": validation, "conformal": conformal}


def has_folds(rows: int, val_size: float | None, several: bool) -> bool:
    return several and val_size is None and rows >= 4


def assign_folds(strata: np.ndarray, members: int, seed: int) -> np.ndarray:
    """[N], the member that validates each row. The rows of a stratum are dealt out in turn."""
    order = np.random.default_rng([seed, 2]).permutation(len(strata))
    return order[strata[order].argsort(kind="stable")].argsort() % members
