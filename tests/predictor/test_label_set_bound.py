"""The error bound of label sets rests only on rows that can be accepted."""

import warnings

import numpy as np

from pyro_vbc import VBClassifier


def mostly_without_labels(rows, rng):
    """70% of the rows plainly have no label. The others show one label, which is missing for 8% of them."""
    x = rng.normal(size=(rows, 4)).astype(np.float32)
    y = np.zeros((rows, 3))
    marked = np.flatnonzero(rng.random(rows) < 0.3)
    label = rng.integers(3, size=len(marked))
    x[marked, label] += 9
    y[marked, label] = rng.random(len(marked)) > 0.08
    return x, y


def test_easy_rows_without_a_label_do_not_hide_the_errors_of_accepted_rows():
    rng = np.random.default_rng(0)
    x, y = mostly_without_labels(6000, rng)
    clf = VBClassifier(epochs=8, members=1, device="cpu", num_draws=16, conformal_size=2000, val_size=500)
    new_x, _ = mostly_without_labels(2000, rng)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        clf.fit(x, y)
        assert not clf.accept(new_x, max_error=0.04).any()
        assert clf.accept(new_x, max_error=0.2).mean() > 0.2
