"""Where the source's rows lie, as small clusters. It shows where a batch crowds and training had few rows.

A new class that lies among the known ones looks ordinary row by row. Only its crowding gives it away.
"""

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.data.privacy import LEAST_ROWS
from pyro_vbc.data.schema import Schema
from pyro_vbc.inference.k_means import distinct_points, k_means, nearest_centre
from pyro_vbc.inference.ranks import column_quantiles, ranked
from pyro_vbc.predictor.posthoc.base import Step
from pyro_vbc.predictor.prediction import Prediction
from pyro_vbc.settings.config import Config
from pyro_vbc.settings.plan import Plan

LEAST_SOURCE_ROWS = 50
_MOST_DIMENSIONS = 128
_ROWS_PER_CLUSTER = 5
_RAREST = 0.01
"""A smaller p-value counts as this one, so that one wild row does not taint its neighbours."""


class Density(Step):
    """Its buffers are empty for too few random rows, for n-grams alone, and in runs of earlier formats."""

    name = "density"

    knots: Tensor
    ranks: Tensor
    """[E, knots] each: the quantiles of each feature, and their ranks."""
    axes: Tensor
    """[E, D], the principal axes of the ranks. It is empty if there are few features."""
    centres: Tensor
    """[clusters, D]."""
    shares: Tensor
    variances: Tensor
    surprises: Tensor
    """[clusters] each, of a cluster's rows: their share, squared distance from the centre and surprise."""
    is_of_output: Tensor
    """As `reads_learnt_features`."""
    skipped: Tensor
    """How many of the first low-level features are left out."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        for name in ("knots", "ranks", "axes", "centres"):
            self.register_buffer(name, torch.zeros(0, 0))
        for name in ("shares", "variances", "surprises"):
            self.register_buffer(name, torch.zeros(0))
        self.register_buffer("skipped", torch.tensor(0))
        self.register_buffer("is_of_output", torch.tensor(False))

    @property
    def is_fitted(self) -> bool:
        return bool(len(self.centres))

    def describe(self, source: Prediction, plan: Plan, schema: Schema) -> None:
        """Summarises a random sample of the source. With too few different rows, nothing is kept."""
        self.is_of_output.fill_(reads_learnt_features(plan))
        # These say how many of a text's n-grams are known, which is always more for a training text.
        self.skipped.fill_(len(getattr(schema, "texts", ())) if plan.encoder == "text" else 0)
        generator = torch.Generator().manual_seed(0)
        order = torch.randperm(len(source), generator=generator)
        features = self._features(source)[order]
        if not features.shape[1]:
            self.forget()
            return
        self.knots, self.ranks = column_quantiles(features)
        ranks = ranked(features, self.knots, self.ranks)
        self.axes = _principal_axes(ranks)
        points = self._projected(ranks)
        distinct, counts = distinct_points(points, generator)
        self.centres = k_means(distinct, counts, len(distinct) // _ROWS_PER_CLUSTER)
        if len(self.centres) < LEAST_ROWS:
            self.forget()
            return

        cluster = nearest_centre(points, self.centres)
        sizes = torch.bincount(cluster, minlength=len(self.centres))
        squares = (points - self.centres[cluster]).square().sum(1)
        scores = source.ood_score[order].cpu().numpy()
        row_surprises = points.new_tensor(surprise(scores, scores))
        self.shares = sizes / len(points)
        self.variances = torch.zeros_like(self.shares).index_add_(0, cluster, squares) / sizes.clamp(min=1)
        # One more row with the mean surprise, which is 1, steadies the smallest clusters.
        self.surprises = torch.ones_like(self.shares).index_add_(0, cluster, row_surprises) / (sizes + 1)

    def forget(self) -> None:
        for name, buffer in self.named_buffers():
            self.register_buffer(name, buffer.new_zeros((0,) * buffer.ndim))

    def forward(self, prediction: Prediction) -> Tensor:
        """[B, D], each row's place among the clusters. D is 0 if the step is not fitted."""
        if not self.is_fitted:
            return prediction.features.new_zeros(len(prediction), 0)
        return self._projected(ranked(self._features(prediction), self.knots, self.ranks))

    def _features(self, prediction: Prediction) -> Tensor:
        if self.is_of_output:
            return prediction.undated.features[0]
        return prediction.low_level_features[:, int(self.skipped) :]

    def _projected(self, ranks: Tensor) -> Tensor:
        return ranks @ self.axes if len(self.axes) else ranks.contiguous()


def reads_learnt_features(plan: Plan) -> bool:
    """Whether rows are compared by the encoder's output, and not by its low-level features.

    Those say little of pixels and of n-grams. But the output of a training row is unlike that of a new row,
    so only rows that were set aside can describe it, and an ensemble has none.
    """
    has_fixed_features = plan.frozen or plan.encoder.startswith(("tabular", "text:"))
    return plan.members == 1 and not has_fixed_features


def surprise(scores: np.ndarray, familiar_scores: np.ndarray) -> np.ndarray:
    """-log of each OOD score's p-value among the familiar scores. Scores within 0.01 count as ties."""
    lower = np.sort(familiar_scores).searchsorted(scores - 0.01)
    return -np.log(np.maximum(1 - lower / (len(familiar_scores) + 1), _RAREST))


def _principal_axes(points: Tensor) -> Tensor:
    if points.shape[1] <= _MOST_DIMENSIONS:
        return points.new_zeros(0, 0)
    from sklearn.utils.extmath import randomized_svd  # slow to import, and `predict` never needs it

    # With as many axes as rows, the axes would span the rows themselves.
    count = min(_MOST_DIMENSIONS, len(points) // _ROWS_PER_CLUSTER)
    axes = randomized_svd((points - points.mean(0)).cpu().numpy(), count, n_iter=2, random_state=0)[2]
    return points.new_tensor(axes.T.copy())
