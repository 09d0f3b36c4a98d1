import numpy as np
import pytest
from sklearn.metrics import mutual_info_score

from pyro_vbc.likelihoods.partition import _Entropies, layers_from, markov_blanket_order


def test_information_equals_scikit_learns():
    y = (np.random.default_rng(0).random((333, 3)) < [0.2, 0.5, 0.7]).astype(float)
    y[:, 0] = np.maximum(y[:, 0], y[:, 1] * y[:, 2])
    got = _Entropies(y).information(np.array([0]), np.array([[1, 2]]))
    np.testing.assert_allclose(got, mutual_info_score(y[:, 0], 2 * y[:, 1] + y[:, 2]))


@pytest.mark.parametrize("seed", range(3))
def test_planted_parents_land_in_the_first_layer(seed):
    rng = np.random.default_rng(seed)
    parents = rng.random((4000, 9)) < 0.2
    children = parents.reshape(-1, 3, 3).any(2) ^ (rng.random((4000, 3)) < 0.02)
    shuffle = rng.permutation(12)
    order = shuffle[markov_blanket_order(np.hstack([parents, children])[:, shuffle].astype(float))]
    assert sorted(order[9:]) == [9, 10, 11]


def test_odd_labels_still_give_an_order():
    y = np.array([[0, 1, np.nan, 1], [0, 1, np.nan, 0], [0, 1, np.nan, 1]])
    assert sorted(markov_blanket_order(y)) == [0, 1, 2, 3]
    assert layers_from(np.array([1, 0]), 5) == [[1], [0]]
