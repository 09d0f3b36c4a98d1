"""Chooses the rows to label next."""

from numbers import Integral, Real
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_vbc.data.examples import Inputs
from pyro_vbc.data.rows import Rows
from pyro_vbc.data.schema import Missing
from pyro_vbc.errors import InputError, warn
from pyro_vbc.features.featurizer import Featurizer
from pyro_vbc.features.neighbours import neighbour_view
from pyro_vbc.labelling.choosing import covering, covering_least_sure
from pyro_vbc.labelling.reserve import Labelled, drawn_from, open_rows
from pyro_vbc.predictor.prediction import Prediction
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.predictor.shortfall import USUAL_BOUNDS, lacking_at_usual_bounds, shortfall_note
from pyro_vbc.stats.risk_control import rows_without_mistake


class Suggestion(NamedTuple):
    positions: np.ndarray
    train_only: np.ndarray
    """Marks the rows that were chosen. The others were drawn at random."""


def labelled_in_fit(predictor: Predictor) -> Labelled:
    summary = predictor.summary
    remembered, repeated, chosen = (
        hashes.cpu().numpy() for hashes in (summary.hashes, summary.repeated_hashes, summary.chosen_hashes)
    )
    single = np.setdiff1d(remembered, np.append(repeated, chosen))
    return Labelled(np.append(single, repeated), chosen)


def suggest(
    model: Predictor | Featurizer,
    inputs: Inputs,
    size: int,
    audit: float,
    seed: int,
    labelled: Labelled | None = None,
) -> Suggestion:
    """`size` different rows, of which the share `audit` is drawn at random.

    The `labelled` rows are left out. By default, those are the rows that the model was fitted on.
    """
    if not isinstance(size, Integral) or size < 1:
        raise InputError(f"count must be a whole number from 1, not {size!r}")
    if not isinstance(audit, Real) or not 0 <= audit <= 1:
        raise InputError(f"audit must be a share from 0 to 1, not {audit!r}")
    if labelled is None:
        no_rows = np.zeros(0, np.int64)
        labelled = labelled_in_fit(model) if isinstance(model, Predictor) else Labelled(no_rows, no_rows)
    rows = model.schema.encode(inputs, Missing())
    hashes = rows.hashes()
    reserved, others = open_rows(inputs, hashes, labelled)
    num_open = len(reserved) + len(others)
    if size > num_open:
        raise InputError(f"count is {size:,}, and only {num_open:,} of the rows have no label yet")

    # A copy of a labelled row would teach nothing, and neither would a second copy of a chosen one.
    is_new = ~np.isin(hashes[others], np.concatenate(labelled)) & ~pd.Series(hashes[others]).duplicated()
    candidates = others[is_new.to_numpy()]
    num_chosen = min(size - round(audit * size), len(candidates))
    # Each round of labelling leaves other rows open, and so draws other rows.
    rng = np.random.default_rng([seed, num_open])
    drawn = drawn_from(reserved, hashes, size - num_chosen, rng)
    beyond_reserve = drawn_from(others, hashes, size - num_chosen - len(drawn), rng)
    candidates = rng.permutation(np.setdiff1d(candidates, beyond_reserve))
    chosen = candidates[_choose(model, rows.subset(candidates), min(num_chosen, len(candidates)), seed)]
    missing = size - len(drawn) - len(beyond_reserve) - len(chosen)
    chosen = np.append(chosen, np.setdiff1d(others, np.append(chosen, beyond_reserve))[:missing])
    if len(beyond_reserve) and len(labelled.chosen):
        warn(
            f"only {len(drawn):,} more rows can be drawn from the pool as it was before any were chosen, "
            "so the others are marked train_only"
        )
        chosen = np.append(chosen, beyond_reserve)
    positions = np.unique(np.concatenate([drawn, beyond_reserve, chosen]))
    _warn_of_few_random_rows(model, labelled, len(positions) - len(chosen))
    return Suggestion(positions, np.isin(positions, chosen))


def _warn_of_few_random_rows(model: Predictor | Featurizer, labelled: Labelled, num_drawn: int) -> None:
    if isinstance(model, Predictor):
        lacking = lacking_at_usual_bounds(model)
    else:
        lacking = {bound: rows_without_mistake(bound) - len(labelled.at_random) for bound in USUAL_BOUNDS}
    note = shortfall_note({bound: count - num_drawn for bound, count in lacking.items()})
    if note:
        warn(f"even with this round, {note}; a higher audit draws more")


def _choose(model: Predictor | Featurizer, rows: Rows, size: int, seed: int) -> np.ndarray:
    """Positions of shuffled rows that cover them all or, after a fit, cover their most uncertain part."""
    if not size:
        return np.zeros(0, int)
    featurizer = model if isinstance(model, Featurizer) else model.featurizer
    if isinstance(model, Predictor):
        rows = featurizer.backbone_features(rows)

    def view(positions: np.ndarray) -> Tensor:
        return neighbour_view(featurizer, featurizer.backbone_features(rows.subset(positions)))

    if isinstance(model, Featurizer):
        return covering(view, np.arange(len(rows)), size, seed)
    (margins,) = model.outputs(rows, lambda batch: [_margin(batch)], ood=False)
    return covering_least_sure(view, margins.argsort(kind="stable"), size, seed)


@torch.no_grad()
def _margin(batch: Prediction) -> Tensor:
    """[B], how far the answer is from changing."""
    if not batch.task.is_multiclass:
        return (2 * batch.probs - 1).abs().amin(1)
    first, second = batch.probs_at_means.topk(2).values.T
    return first - second
