"""Which rows train, which choose, and which are kept apart."""

from dataclasses import dataclass

import numpy as np

from pyro_vbc.errors import InputError

FOLDS = 3
FOLDS_UP_TO = 3000
"""With no more rows than this, a cheap model is cross-validated and gives up no rows for validation."""


@dataclass(frozen=True)
class Split:
    train: np.ndarray
    val: np.ndarray
    conformal: np.ndarray
    folds: list[np.ndarray]
    """The held-out rows of each cross-validation fold. Together they are the training rows."""


def hold_out(
    rows: np.ndarray, y: np.ndarray, size: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """(the rest, up to `size` rows): by class where there are classes, and never a class's last row."""
    order = rng.permutation(rows)
    if y.ndim == 1:
        order = order[y[order].argsort(kind="stable")]
        spare = order[1:][y[order[1:]] == y[order[:-1]]]
    else:
        spare = order[2:]
    size = min(size, len(spare))
    # Evenly spaced picks through rows sorted by class give each class its share.
    held = spare[((np.arange(size) + rng.random()) * len(spare) / max(size, 1)).astype(int)]
    return np.setdiff1d(rows, held), np.sort(held)


def split_rows(
    y: np.ndarray, val_size: float | None, conformal_size: float | None, cheap: bool, seed: int
) -> Split:
    rng, total = np.random.default_rng(seed), len(y)

    def rows_for(size: float | None, least: int = 0) -> int:
        if size is None:
            return max(min(total // 10, max(500, total // 20), 3000), least)
        return int(size) if size >= 1 else round(size * total)

    if rows_for(val_size) + rows_for(conformal_size) > total - 2:
        raise InputError(f"val_size and conformal_size leave too few of the {total} rows to train on")
    # Nine rows are the fewest that give 90% sets.
    train, conformal = hold_out(np.arange(total), y, rows_for(conformal_size, 9 * (total >= 45)), rng)
    if cheap and val_size is None and 4 * FOLDS <= len(train) <= FOLDS_UP_TO:
        order = rng.permutation(train)
        order = order[y[order].argsort(kind="stable")] if y.ndim == 1 else order
        return Split(train, train[:0], conformal, [np.sort(order[i::FOLDS]) for i in range(FOLDS)])
    train, val = hold_out(train, y, rows_for(val_size), rng)
    return Split(train, val, conformal, [])
