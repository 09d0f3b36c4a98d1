"""Made-up data that the tests of several folders share."""

import numpy as np


def clusters(sizes, seed=0):
    y = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(sizes)), sizes))
    return (7 * np.eye(8)[y] + np.random.default_rng(seed).normal(size=(len(y), 8))).astype(np.float32), y
