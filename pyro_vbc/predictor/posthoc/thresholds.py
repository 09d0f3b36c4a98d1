"""From label probabilities to decisions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pyro_vbc.data.rows import subsample_evenly
from pyro_vbc.predictor.posthoc.base import Step
from pyro_vbc.predictor.prediction import Prediction
from pyro_vbc.settings.config import Config

_REGRESSION_ROWS = 4000
_REGRESSION_CELLS = 1 << 20
"""Where the regressed rule is only a candidate, it reads fewer rows if rows × labels would exceed this."""
_FEWEST_REGRESSION_ROWS = 1000
_HIGHEST_THRESHOLD = 0.99


class Rule(NamedTuple):
    """A label is on where its probability exceeds level · relative frequency^power · the row's factor."""

    kind: str
    level: float
    power: float = 0.0

    def per_label(self, frequencies: Tensor) -> Tensor:
        """[C], each label's threshold before the row's factor."""
        # The frequency of the label behind a positive that is picked at random.
        typical = frequencies.square().sum() / frequencies.sum()
        return self.level * (frequencies / typical) ** self.power


class Thresholds(Step):
    name = "thresholds"
    tasks = ("multilabel",)

    per_label: Tensor
    """[C], each label's threshold before the row's factor."""
    slope: Tensor
    intercept: Tensor
    """[k] and a scalar. A row's factor is linear in its embedding."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.register_buffer("per_label", torch.zeros(0))
        self.register_buffer("slope", torch.zeros(0))
        self.register_buffer("intercept", torch.ones(()))

    def observe(self, train: Prediction, config: Config) -> None:
        """ADIOS's rule: ridge regression of each training row's best threshold on its embedding."""
        from sklearn.linear_model import RidgeCV

        self.slope = torch.zeros_like(train.noise[0])
        if config.threshold in ("auto", "regressed"):
            members = len(train.features)
            few_draws = train.noise[: max(16 // members, 1) * members]
            max_rows = _REGRESSION_ROWS
            if config.threshold == "auto":
                affordable = _REGRESSION_CELLS // len(train.task.classes)
                max_rows = min(max_rows, max(_FEWEST_REGRESSION_ROWS, affordable))
            rows = subsample_evenly(np.arange(len(train)), max_rows)
            sample = replace(train[rows], noise=few_draws)
            best = best_row_thresholds(sample.probs.cpu(), sample.labels.cpu())
            ridge = RidgeCV(alphas=(1.0, 10.0, 100.0, 1e3, 1e4))
            ridge.fit(sample.embedding.cpu().double().numpy(), best)
            self.slope.copy_(torch.as_tensor(ridge.coef_))
            self.intercept.fill_(float(ridge.intercept_))

    def fit(self, validation: Sequence[Prediction], config: Config) -> dict[str, Any]:
        """Chooses the rule with the best sum of micro-F1 and macro-F1 on the validation rows."""
        probs = torch.cat([fold.probs for fold in validation])
        y = torch.cat([fold.labels for fold in validation])
        regressed_factors = torch.cat([fold.steps[self.name].row_factors(fold) for fold in validation])
        frequencies = validation[0].network.likelihood.frequencies

        regressed = F1Curves(probs, regressed_factors, y)
        plain = F1Curves(probs, torch.ones_like(regressed_factors), y)

        def score(rule: Rule) -> float:
            curves = regressed if rule.kind == "regressed" else plain
            return sum(curves.at(rule.per_label(frequencies)))

        best = _best_rule({rule: score(rule) for rule in candidate_rules(config.threshold)})
        for step in self.with_copies(validation):
            step.per_label = best.per_label(frequencies)
            if best.kind != "regressed":
                step.slope.zero_()
                step.intercept.fill_(1.0)
        return {"threshold": best._asdict()}

    def row_factors(self, prediction: Prediction) -> Tensor:
        return (prediction.embedding @ self.slope + self.intercept).clamp(min=0.01)

    def forward(self, prediction: Prediction) -> Tensor:
        return _above(prediction.probs, self.row_factors(prediction), self.per_label)


class F1Curves:
    """The F1 of `_above` at any thresholds. Each label's rows are sorted once, and then only searched."""

    def __init__(self, probs: Tensor, row_factors: Tensor, y: Tensor) -> None:
        """`probs` and `y` are [N, C]. Unknown labels, which are NaN, are ignored."""
        # A label is on at every threshold below this one.
        critical = (probs / row_factors[:, None]).masked_fill(probs > _HIGHEST_THRESHOLD, torch.inf)
        self.of_known = _sorted_columns(critical.masked_fill(y.isnan(), -torch.inf))
        self.of_true = _sorted_columns(critical.masked_fill(y != 1, -torch.inf))
        self.true_counts = (y == 1).sum(0).cpu()

    def at(self, per_label: Tensor) -> tuple[float, float]:
        """The micro and the macro F1 at thresholds [C]."""
        thresholds = per_label.cpu()[:, None]
        rows = self.of_known.shape[1]
        chosen = rows - torch.searchsorted(self.of_known, thresholds, right=True)[:, 0]
        hits = rows - torch.searchsorted(self.of_true, thresholds, right=True)[:, 0].double()
        sizes = chosen + self.true_counts
        return float(2 * hits.sum() / sizes.sum().clamp(min=1)), float((2 * hits / sizes.clamp(min=1)).mean())


def _sorted_columns(values: Tensor) -> Tensor:
    """[N, C] -> [C, N] on the CPU. NumPy sorts many times faster than torch."""
    return torch.from_numpy(np.sort(values.T.contiguous().cpu().numpy()))


def _best_rule(scores: dict[Rule, float]) -> Rule:
    """On easy rows many levels tie for the best score. The middle one has the most room on both sides."""
    best = max(scores, key=lambda rule: scores[rule])
    tied = [
        rule
        for rule, score in scores.items()
        if score == scores[best] and (rule.kind, rule.power) == (best.kind, best.power)
    ]
    return tied[len(tied) // 2]


def _above(probs: Tensor, row_factors: Tensor, per_label: Tensor) -> Tensor:
    return probs > (row_factors.unsqueeze(-1) * per_label).clamp(max=_HIGHEST_THRESHOLD)


def best_row_thresholds(probs: Tensor, y: Tensor) -> Tensor:
    """For each row, the cut between two of its probabilities that gives it the best F1."""
    ranked, order = probs.masked_fill(y.isnan(), 0).sort(1, descending=True)
    hits = y.nan_to_num().gather(1, order).cumsum(1)
    f1 = 2 * hits / (torch.arange(1, y.shape[1] + 1) + hits[:, -1:])
    chosen = torch.where(hits[:, -1] > 0, f1.argmax(1) + 1, 0).unsqueeze(1)
    # With 1 before the probabilities and 0 after them, a cut can also choose no label or all labels.
    edges = nn.functional.pad(nn.functional.pad(ranked, (1, 0), value=1.0), (0, 1))
    return ((edges.gather(1, chosen) + edges.gather(1, chosen + 1)) / 2).squeeze(1)


def candidate_rules(kind: str) -> Iterator[Rule]:
    """Per-label thresholds follow the label's frequency, because free ones would overfit rare labels."""
    levels = [step / 100 for step in range(60, 3, -2)]
    if kind in ("auto", "regressed"):
        yield from (Rule("regressed", step / 20) for step in range(24, 9, -1))
    if kind in ("auto", "global"):
        yield from (Rule("global", level) for level in levels)
    if kind in ("auto", "per-label"):
        yield from (Rule("per-label", level, power) for power in (0.1, 0.2, 0.3) for level in levels)
