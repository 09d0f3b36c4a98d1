"""Chooses the rows to label next."""

import warnings
from dataclasses import replace
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.data.examples import Examples, Inputs, count
from pyro_vbc.data.rows import Rows, subsample_evenly
from pyro_vbc.data.schema import Missing
from pyro_vbc.data.tables.overrides import apply_column_overrides
from pyro_vbc.errors import DataWarning, InputError
from pyro_vbc.fit.default_backbones import with_backbone, with_sentence_model
from pyro_vbc.fit.fit import begin
from pyro_vbc.fit.screen import screen
from pyro_vbc.fit.stem_output import neighbour_view, through_any_backbone
from pyro_vbc.predictor.prediction import Prediction
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.settings.config import Config

_CANDIDATES_PER_ROW = 20
"""After a fit, each chosen row stands for this many of the most uncertain rows."""
_MOST_CLUSTERED = 20_000
_SCHEMA_ROWS = 2000


class Suggestion(NamedTuple):
    positions: np.ndarray
    train_only: np.ndarray
    """Marks the rows that were chosen. The others were drawn at random."""


def untrained_predictor(inputs: Inputs, config: Config) -> Predictor:
    """A predictor whose schema and stem are those that a fit with few labels would have."""
    sample = inputs[subsample_evenly(np.arange(count(inputs)), _SCHEMA_ROWS)]
    # The labels are placeholders. Nothing that is used of the predictor depends on them.
    examples = apply_column_overrides(Examples(sample, np.arange(count(sample)) % 2), config)
    config = with_sentence_model(with_backbone(config, examples.inputs), examples.inputs, labels_per_class=0)
    config = replace(config, members=1, val_size=0, conformal_size=0, class_weight=None, calibrate=False)
    config = replace(config, guide="fvvc", prior="free", likelihood="categorical", order=())
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        return begin(screen(examples, config), config).predictor


def suggest(
    predictor: Predictor, inputs: Inputs, size: int, audit: float, seed: int, labelled: Rows | None = None
) -> Suggestion:
    """`size` different rows, of which the share `audit` is drawn at random.

    Rows that the predictor was trained on are left out, and so are the `labelled` rows.
    """
    if not isinstance(size, Integral) or size < 1:
        raise InputError(f"count must be a whole number from 1, not {size!r}")
    if not isinstance(audit, Real) or not 0 <= audit <= 1:
        raise InputError(f"audit must be a share from 0 to 1, not {audit!r}")
    is_trained = bool(predictor.record.history)
    rows = predictor.schema.encode(inputs, Missing())
    hashes = rows.hashes()
    is_open = np.ones(len(rows), bool)
    if is_trained:
        is_open &= ~np.isin(hashes, predictor.row_hashes.cpu().numpy())
    if labelled is not None:
        is_open &= ~np.isin(hashes, labelled.hashes())
    if size > is_open.sum():
        raise InputError(f"count is {size:,}, and only {is_open.sum():,} of the rows have no label yet")
    # Each round of labelling leaves other rows open, and so draws other rows.
    rng = np.random.default_rng([seed, is_open.sum()])
    drawn, others = np.split(rng.permutation(np.flatnonzero(is_open)), [round(audit * size)])
    num_chosen = size - len(drawn)
    if not is_trained:
        others = others[: max(_MOST_CLUSTERED, 2 * num_chosen)]
    chosen = (
        others[_choose(predictor, rows.subset(others), num_chosen, is_trained, seed)]
        if num_chosen
        else others[:0]
    )
    positions = np.sort(np.concatenate([drawn, chosen]))
    return Suggestion(positions, np.isin(positions, chosen))


def _choose(predictor: Predictor, rows: Rows, size: int, is_trained: bool, seed: int) -> np.ndarray:
    """Rows that cover the pool or, after a fit, cover its most uncertain part."""
    rows = through_any_backbone(predictor, rows)
    candidates = np.arange(len(rows))
    if is_trained:
        (margins,) = predictor.outputs(rows, lambda batch: [_margin(batch)], ood=False)
        most = max(min(_CANDIDATES_PER_ROW * size, len(rows) // 4, _MOST_CLUSTERED), 2 * size)
        candidates = margins.argsort(kind="stable")[:most]
    return candidates[
        _cluster_representatives(neighbour_view(predictor, rows.subset(candidates)), size, seed)
    ]


@torch.no_grad()
def _margin(batch: Prediction) -> Tensor:
    """[B], how far the answer is from changing. It is taken at each member's mean of z, which is quick."""
    if not batch.task.is_multiclass:
        return (2 * batch.probs - 1).abs().amin(1)
    likelihood = batch.network.likelihood
    probs = (likelihood.logits(batch.member_embeddings) / likelihood.temperature).softmax(-1).mean(0)
    first, second = probs.topk(2).values.T
    return first - second


def _cluster_representatives(view: Tensor, size: int, seed: int) -> np.ndarray:
    """The row nearest to each of `size` k-means centres."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        clusters = KMeans(size, n_init=1, max_iter=20, random_state=seed).fit(view.numpy())
    distances = np.linalg.norm(view.numpy() - clusters.cluster_centers_[clusters.labels_], axis=1)
    nearest_first = distances.argsort(kind="stable")
    chosen = nearest_first[np.unique(clusters.labels_[nearest_first], return_index=True)[1]]
    # Repeated rows can leave clusters empty. The rows that the centres fit worst then make up the number.
    spare = nearest_first[::-1][~np.isin(nearest_first[::-1], chosen)]
    return np.concatenate([chosen, spare[: size - len(chosen)]])
