from itertools import permutations

import numpy as np
import pytest

from pyro_vbc.stats.shapley import exact_values, sampled_values


def game(function, row, background):
    """The arguments that both estimators take."""

    def model(chosen, is_present):
        return function(np.where(is_present, row, background[chosen]))

    return model, row != background, function(background), function(row[None])[0]


def by_definition(function, row, background):
    """The mean gain of each feature over every order."""
    values = 0
    orders = list(permutations(range(len(row))))
    for order in orders:
        mixed = background.copy()
        gains = {}
        for feature in order:
            before = function(mixed).mean(0)
            mixed[:, feature] = row[feature]
            gains[feature] = function(mixed).mean(0) - before
        values += np.array([gains[feature] for feature in range(len(row))])
    return values / len(orders)


def tangled(x):
    return np.stack([np.sin(x.sum(1)) * x[:, 0], x[:, 1] * x[:, 2] * x[:, 3]], 1)


def test_exact_values_are_those_of_the_definition_and_sampled_ones_come_close():
    cells = np.random.default_rng(0).integers(3, size=(7, 5)).astype(float)  # many cells are equal
    row, background = cells[0], cells  # the row is also among the background rows
    expected = by_definition(tangled, row, background)
    np.testing.assert_allclose(exact_values(*game(tangled, row, background)), expected, atol=1e-12)
    sampled = sampled_values(*game(tangled, row, background), pairs=500)
    np.testing.assert_allclose(sampled, expected, atol=0.03)
    np.testing.assert_allclose(sampled.sum(0), expected.sum(0), atol=1e-12)


@pytest.mark.parametrize("features", [1, 40])
def test_one_pair_of_paths_is_exact_for_a_quadratic(features):
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(features, features))
    row, background = rng.normal(size=features), rng.normal(size=(3, features))
    values = sampled_values(
        *game(lambda x: ((x @ weights) * x).sum(1, keepdims=True), row, background), pairs=1
    )
    expected = ((row - background) * ((row + background) @ (weights + weights.T)) / 2).mean(0)
    np.testing.assert_allclose(values[:, 0], expected)
