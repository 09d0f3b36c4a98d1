from types import SimpleNamespace

import pytest
import torch
from sklearn.metrics import f1_score

from pyro_vbc.predictor.posthoc.thresholds import F1Curves, Thresholds, candidate_rules
from pyro_vbc.settings.config import Config


@pytest.mark.parametrize("level", [0.05, 0.4, 3.0])
@pytest.mark.parametrize("unknown_share", [0.0, 0.3])
def test_f1_curves_equal_scikit_learns_f1(level, unknown_share):
    probs = torch.rand(300, 6)
    probs[:, 5] = 0  # a label that is never true and never chosen
    y = (torch.rand(300, 6) < probs).float().masked_fill(torch.rand(300, 6) < unknown_share, torch.nan)
    factors, per_label = torch.rand(300) + 0.5, level * (torch.rand(6) + 0.5)
    chosen = (probs > (factors[:, None] * per_label).clamp(max=0.99)) & ~y.isnan()
    expected = [f1_score(y == 1, chosen, average=kind, zero_division=0) for kind in ("micro", "macro")]
    assert F1Curves(probs, factors, y).at(per_label) == pytest.approx(expected)


@pytest.mark.parametrize("signal", [0.3, 0.6, 1.0])
def test_the_chosen_thresholds_have_the_best_sum_of_micro_and_macro_f1(signal):
    frequencies = torch.tensor([0.5, 0.3, *[0.03] * 10])
    probs = (frequencies.logit() + signal * torch.randn(600, 12)).sigmoid()
    y = torch.bernoulli(probs)
    config = Config(threshold="per-label")
    step = Thresholds(config)
    step.slope = torch.zeros(1)
    fold = SimpleNamespace(
        probs=probs,
        labels=y,
        embedding=torch.zeros(600, 1),
        steps={step.name: step},
        network=SimpleNamespace(likelihood=SimpleNamespace(frequencies=frequencies)),
    )
    step.fit([fold], config)

    def both_f1(chosen):
        return sum(f1_score(y, chosen, average=kind, zero_division=0) for kind in ("micro", "macro"))

    best = max(both_f1(probs > rule.per_label(frequencies)) for rule in candidate_rules("per-label"))
    assert both_f1(step(fold)) == pytest.approx(best)
