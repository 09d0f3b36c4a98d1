import pytest
import torch
from sklearn.metrics import f1_score

from pyro_vbc.predictor.posthoc.thresholds import F1Curves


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
