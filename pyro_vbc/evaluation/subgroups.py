"""Figures for each subgroup on its own, with intervals."""

from typing import Any

import numpy as np
import scipy

from pyro_vbc.data.examples import Examples
from pyro_vbc.data.rows import Rows
from pyro_vbc.data.subgroups import UNSEEN, Subgroups
from pyro_vbc.predictor.predictor import Predictor

CONFIDENCE = 0.95
NEVER_SEEN = "never seen"


def rows_by_subgroup(predictor: Predictor, examples: Examples, rows: Rows) -> dict[str, np.ndarray]:
    """Booleans [N] for each subgroup that has rows.

    The subgroups are those of the examples' kept columns, or else the predictor's own.
    """
    subgroups, codes = predictor.schema.subgroups, rows.subgroups
    if examples.kept is not None:
        subgroups = Subgroups.fit(examples.kept)
        codes = subgroups.encode(examples.kept)
    if subgroups is None or codes is None:
        return {}
    names = dict(enumerate(subgroups.names)) | {UNSEEN: NEVER_SEEN}
    return {name: codes == code for code, name in names.items() if code in codes}


def subgroup_figures(
    is_member: np.ndarray,
    names: list[str],
    truth: np.ndarray,
    sets: np.ndarray,
    loss: np.ndarray,
    accepted: dict[float, np.ndarray],
) -> dict[str, Any]:
    """The figures of the rows that `is_member` [N] marks.

    `truth` and `sets` are booleans [N, C], `loss` [N] is what the error bound is on, and `accepted` has
    booleans [N] for each bound.
    """
    truth, sets, loss = truth[is_member], sets[is_member], loss[is_member]
    figures: dict[str, Any] = {
        "rows": len(loss),
        "accuracy": share(loss == 0),
        "coverage_90": share((sets | ~truth).all(1)),
        "class_coverage_90": {names[c]: share(sets[truth[:, c], c]) for c in np.flatnonzero(truth.any(0))},
    }
    for bound, is_accepted in accepted.items():
        suffix = f"at_{100 * bound:.0f}pct"
        figures[f"accepted_{suffix}"] = share(is_accepted[is_member])
        figures[f"accepted_error_{suffix}"] = share(loss[is_accepted[is_member]])
    return figures


def share(outcomes: np.ndarray) -> dict[str, float]:
    """The mean of outcomes [n] from 0 to 1, with its Clopper–Pearson interval. The mean of none is NaN."""
    rows = len(outcomes)
    total = float(outcomes.sum(dtype=float))
    tail = (1 - CONFIDENCE) / 2
    low = scipy.special.betaincinv(total, rows - total + 1, tail) if total > 0 else 0.0
    high = scipy.special.betaincinv(total + 1, rows - total, 1 - tail) if total < rows else 1.0
    return {"value": total / rows if rows else np.nan, "low": float(low), "high": float(high), "rows": rows}
