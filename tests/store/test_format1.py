"""Format 1 saved no row numbers, so its runs depend on these rules giving these rows for ever."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pyro_vbc.data.examples import Examples, ImageFiles, Table
from pyro_vbc.store import format1

CLASSES = np.arange(50) ** 2 % 3
SETS = np.eye(3)[CLASSES]


@pytest.mark.parametrize(
    ("y", "settings", "validation", "conformal"),
    [
        (CLASSES, (None, None, True, 0), [], [0, 13, 16, 17, 20, 22, 29, 39, 45]),
        (CLASSES, (None, None, False, 1), [19, 30, 32, 33, 38], [5, 9, 13, 16, 17, 21, 36, 43, 44]),
        (CLASSES, (0.1, 4, True, 2), [12, 14, 19, 35, 40], [20, 28, 29, 39]),
        (SETS, (None, None, True, 0), [], [1, 3, 17, 19, 28, 33, 42, 45, 49]),
        (SETS, (None, None, False, 1), [0, 9, 34, 37, 39], [1, 2, 8, 13, 22, 27, 33, 42, 47]),
        (SETS, (0.1, 4, True, 2), [7, 11, 32, 33, 38], [10, 30, 34, 49]),
    ],
)
def test_the_split_rule_is_pinned(y, settings, validation, conformal):
    split = format1.split_rows(y, *settings)
    assert (split["validation"].tolist(), split["conformal"].tolist()) == (validation, conformal)


@pytest.mark.parametrize(
    ("inputs", "digest"),
    [
        (
            Table(pd.DataFrame({"a": pd.array([f"{i}.50" for i in range(10)], dtype="string[pyarrow]")})),
            "e6b0e9d3da4a9e9194f435525749197fa3901189216930f9bcda8f2b145d3d1f",
        ),
        (np.arange(20.0).reshape(10, 2), "1f1b13c727664b71bd4ddc392ba73689fb1dc45e14af63e1dc53f03f70e1e537"),
        (
            ImageFiles([Path(f"{i}.png") for i in range(10)]),
            "dc4d2ab2621177732bd0671e864edd144d11357233a2c76e9cad92bde2762c44",
        ),
    ],
)
def test_the_test_rows_and_their_digest_are_pinned(inputs, digest):
    test, found = format1.test_rows(Examples(inputs), np.arange(10) % 2, 0.3, 7)
    assert (test.tolist(), found) == ([1, 4, 5], digest)
