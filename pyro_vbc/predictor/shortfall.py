"""Says why a run can accept no row, and how many more random labels it needs."""

import math
from itertools import compress

from pyro_vbc.errors import listing, warn
from pyro_vbc.predictor.policy import Policy
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.stats.risk_control import rows_without_mistake

USUAL_BOUNDS = (0.05, 0.02)


def labels_lacking(predictor: Predictor, policy: Policy, max_error: float) -> int:
    """About how many more random labels it takes until enough conformal rows pass the policy's gates."""
    accept, record = predictor.steps.accept, predictor.record
    needed = rows_without_mistake(max_error)
    passing = int(accept.passing_rows(policy.with_levels(None)).sum())
    if passing >= needed or len(accept.losses) >= 2 * needed:
        return 0  # it is then the model that falls short
    chosen = predictor.split.chosen
    random_labels = record.rows.total - (0 if chosen is None else len(chosen))
    if record.recalibrated:
        random_labels = record.recalibrated.rows
    # Not every label becomes a conformal row, and not every conformal row passes. More will as it learns.
    labels_per_row = max(1, random_labels / max(passing, len(accept.losses) / 2, 1))
    return math.ceil((needed - passing) * labels_per_row)


def lacking_at_usual_bounds(predictor: Predictor) -> dict[float, int]:
    policy = predictor.quiet_policy()
    return {bound: labels_lacking(predictor, policy, bound) for bound in USUAL_BOUNDS}


def shortfall_note(lacking: dict[float, int]) -> str:
    """A sentence on the random labels that each bound still lacks. It is empty if none lacks any."""
    parts = [f"about {count:,} more at {bound:.0%} errors" for bound, count in lacking.items() if count > 0]
    if not parts:
        return ""
    return f"too few labels were drawn at random to automate any row: that takes {', and '.join(parts)}"


def warn_if_nothing_can_be_accepted(predictor: Predictor, policy: Policy, max_error: float) -> None:
    lacks_bound = policy.levels[:-1].isneginf().tolist()
    if not any(lacks_bound):
        return
    subgroups, accept = predictor.schema.subgroups, predictor.steps.accept
    shortfall = (
        f"do not show an error rate within {max_error:g}, which takes {rows_without_mistake(max_error):,} "
        "rows even without a mistake; allow more errors, or label"
    )
    if subgroups is not None:
        names = listing(compress(subgroups.names, lacks_bound), 5)
        warn(f"no row of {names} can be accepted: the conformal rows there {shortfall} more rows")
        return
    lacking = labels_lacking(predictor, policy, max_error)
    if len(accept.losses):
        passing = int(accept.passing_rows(policy.with_levels(None)).sum())
        more = f"about {lacking:,} more rows, drawn at random" if lacking else "more rows"
        warn(f"no row can be accepted: the {passing:,} conformal rows that pass the gates {shortfall} {more}")
    else:
        warn(
            "no row can be accepted, because this run has no error bound: give it at least "
            f"{rows_without_mistake(max_error):,} new labelled rows, drawn at random, "
            "with recalibrate or pyro-vbc calibrate"
        )
