"""Which classes of a set stop a row."""

import numpy as np
import pytest
import torch
from scipy import stats

from pyro_vbc.predictor.posthoc.accept import Accept
from pyro_vbc.predictor.protection import rival_floors


def conformal_rows(ill_probs, labels):
    accept = Accept(None)
    accept.expected_losses = torch.tensor(ill_probs, dtype=torch.float32)
    accept.rivals = torch.ones(len(labels), 1, dtype=torch.int16)
    accept.rival_probs = accept.expected_losses[:, None]
    accept.answers = accept.subgroups = torch.zeros(len(labels), dtype=torch.int16)
    accept.labels = torch.tensor(labels).short()
    return accept


def test_among_many_classes_only_the_rare_ones_stop_a_row():
    floors, shares = torch.full((2, 8), 0.01), torch.tensor([0.16] * 6 + [0.02] * 2)
    assert (rival_floors(floors, shares, Accept(None), 0.9)[0] < 1).tolist() == [False] * 6 + [True] * 2
    assert rival_floors(floors[:, 3:], shares[3:], Accept(None), 0.9).equal(floors[:, 3:])


@pytest.mark.parametrize("hidden", [3, 20])
def test_a_floor_that_stops_most_rows_is_raised_as_far_as_its_class_allows(hidden):
    """Of 30 ill rows, some look as healthy as the healthiest rows do."""
    ill = np.append(np.linspace(1e-4, 2e-4, hidden), np.full(30 - hidden, 0.4))
    probs, labels = np.append(np.linspace(1e-4, 0.1, 970), ill), np.repeat([0, 1], [970, 30])
    floors = torch.tensor([[0.9, 1e-4]] * 2)
    floor = float(rival_floors(floors, torch.tensor([0.97, 0.03]), conformal_rows(probs, labels), 0.9)[0, 1])
    if hidden == 3:
        assert (probs >= floor).mean() == pytest.approx(0.2, abs=0.002)
    else:
        assert (ill < floor).sum() == stats.binom.ppf(0.95, 30, 0.1)
