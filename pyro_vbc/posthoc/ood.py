"""The default OOD score. It is fitted on familiar rows alone.

Each part fails somewhere. Entropy and the direction of the features find unseen classes, and miss inputs
in the wrong unit; the two raw distances find those, and say little about unseen classes. So each part
becomes a surprise, -log of its p-value among validation rows. The first two are averaged, and the other
two add only what exceeds a p-value of 0.1.
"""

import math

import torch
from torch import Tensor, nn

from pyro_vbc.analysis.conformal import alarm_level, class_alarm_level
from pyro_vbc.config import Config
from pyro_vbc.errors import warn
from pyro_vbc.mahalanobis import Mahalanobis
from pyro_vbc.posthoc.base import Step
from pyro_vbc.prediction import Prediction
from pyro_vbc.tasks.base import Task

PARTS = ("entropy", "direction", "distance", "input_distance")
_TAIL_SHARES = (1.0, 0.8, 0.6, 0.4, 0.3, 0.2, 0.1, 0.05, 0.02)
_QUIET = -math.log(0.1)


class Detector(Step):
    name, outputs = "ood", ("ood_parts", "ood_score", "ood")

    quantiles: Tensor
    surprises: Tensor
    familiar_scores: Tensor
    """[n], the conformal rows' scores."""
    strata: Tensor
    """[n], their classes. It is empty in runs of formats 1 and 2."""
    threshold: Tensor
    """A row with a higher score is flagged."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.direction, self.distance, self.input_distance = Mahalanobis(), Mahalanobis(), Mahalanobis()
        self.register_buffer("quantiles", torch.zeros(len(PARTS), len(_TAIL_SHARES)))
        self.register_buffer("surprises", -torch.tensor(_TAIL_SHARES).log())
        self.register_buffer("familiar_scores", torch.zeros(0))
        self.register_buffer("strata", torch.zeros(0, dtype=torch.int16))
        self.register_buffer("threshold", torch.tensor(math.inf))

    def observe(self, train: Prediction, config: Config) -> None:
        features, groups = _features(train), train.task.strata(train.labels)
        self.direction.fit(nn.functional.normalize(features, dim=-1), groups)
        self.distance.fit(features, groups)
        self.input_distance.fit(train.early, groups)

    def fit(self, validation: list[Prediction], config: Config) -> None:
        # Each fold's rows are measured from the training rows of that fold.
        parts = torch.cat([fold.steps[self.name].parts(fold) for fold in validation])  # type: ignore[operator]
        for step in self.with_copies(validation):
            step.fit_surprise(parts)

    def keeps(self, conformal: Prediction) -> dict[str, Tensor]:
        return {
            "familiar_scores": conformal.ood_score,
            "strata": conformal.task.strata(conformal.labels).short(),
        }

    def conform(self, task: Task, config: Config) -> None:
        rows, rate = len(self.familiar_scores), config.false_alarm_rate
        if (rows + 1) * rate < 1 - 1e-9:
            effect = f"raises false alarms for about 1 row in {rows + 1}" if rows else "is never raised"
            warn(f"only {rows} conformal rows: too few for a rate of {rate:g}, so the OOD flag {effect}")
        self.threshold.fill_(self.level(task, config)[0])

    def level(self, task: Task, config: Config) -> tuple[float, list[int]]:
        """The threshold, and the classes that have too few rows for a rate of their own."""
        scores, strata = self.familiar_scores.cpu().numpy(), self.strata.cpu().numpy()
        return class_alarm_level(scores, strata, len(task.classes), config.false_alarm_rate)

    def stated_rate(self, config: Config) -> float:
        """The share of familiar rows that the flag is expected to mark, at most."""
        return alarm_level(self.familiar_scores.cpu().numpy(), config.false_alarm_rate)[1]

    def forward(self, prediction: Prediction) -> tuple[Tensor, ...]:
        score = self.score(parts := self.parts(prediction))
        return parts, score, score > self.threshold

    def fit_surprise(self, parts: Tensor) -> None:
        """From the `parts` of validation rows."""
        quantiles = parts.quantile(1 - parts.new_tensor(_TAIL_SHARES), dim=0).T
        # Tied rows would make the map a step, and the score would then hang on rounding errors.
        least = 1e-3 * quantiles.abs().amax(1, keepdim=True).clamp(min=1e-2)
        steps = quantiles.diff(dim=1).maximum(least)
        self.quantiles.copy_(torch.cat([quantiles[:, :1], steps], 1).cumsum(1))

    def parts(self, prediction: Prediction) -> Tensor:
        """[B, 4], in the order of PARTS. Members have the mean of their distances."""
        features = _features(prediction)
        both = torch.stack(
            [self.direction(nn.functional.normalize(features, dim=-1)), self.distance(features)]
        )
        direction, distance = both if features.ndim == 2 else both.mean(1)
        return torch.stack(
            [prediction.entropy, direction, distance, self.input_distance(prediction.early)], 1
        )

    def score(self, parts: Tensor) -> Tensor:
        """[B, 4] -> [B]. Piecewise linear between the quantiles, with an exponential tail beyond them."""
        q, s = self.quantiles, self.surprises
        passed = ((parts.unsqueeze(-1) - q[:, :-1]) / (q[:, 1:] - q[:, :-1])).clamp(0, 1)
        tail_slope = (s[-1] - s[-4]) / (q[:, -1] - q[:, -4])
        surprise = passed @ (s[1:] - s[:-1]) + (parts - q[:, -1]).relu() * tail_slope
        return surprise[:, :2].mean(1) + (surprise[:, 2:] - _QUIET).relu().sum(1)


def _features(prediction: Prediction) -> Tensor:
    """[B, k], or [M, B, k] of several members. Columns beyond the guide's size are left out."""
    features = prediction.features[..., : getattr(prediction.network.q, "dim", None)]
    return features[0] if len(features) == 1 else features
