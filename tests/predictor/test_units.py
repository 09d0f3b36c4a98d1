"""Numbers in the wrong unit are never automated."""

import numpy as np
import pandas as pd
import pytest

from pyro_vbc import VBClassifier
from pyro_vbc.predictor.cell_limits import NO_FAULT, OTHER_UNIT

QUICK = {"epochs": 6, "members": 2, "device": "cpu"}


def measurements(kind, rng, rows=1400):
    y = rng.integers(2, size=rows)
    signal = 4 * y[:, None] + rng.normal(size=(rows, 6))
    columns = {
        "centred": signal - 2,
        "positive": 70 + 5 * signal,
        "sparse": np.exp(signal / 2) * (rng.random((rows, 6)) < 0.7),
        "counts": np.exp(signal / 2).round(),
    }
    return pd.DataFrame(columns[kind]).add_prefix("m"), y


@pytest.mark.parametrize("kind", ["centred", "positive", "sparse", "counts"])
def test_rows_in_another_unit_are_refused_and_clean_rows_are_not(kind):
    x, y = measurements(kind, np.random.default_rng(0))
    model = VBClassifier(**QUICK).fit(x[:800], y[:800])
    new = x[800:][x[800:].any(axis=1)]
    assert model.accept(new, 0.05).mean() > 0.8
    assert (model._predictor.summary.cell_limits.faults(model._rows(new)) != NO_FAULT).mean() < 0.01
    for factor in (1000, 100, 1 / 100, 1 / 1000):
        assert model.accept(new * factor, 0.05).mean() <= 0.01


def test_the_reason_names_the_column_or_the_unit():
    x, y = measurements("centred", np.random.default_rng(1))
    x["grams"] = np.random.default_rng(2).uniform(200, 900, len(x))
    model = VBClassifier(**QUICK).fit(x, y)
    limits = model._predictor.summary.cell_limits
    (in_kilos,) = set(limits.faults(model._rows(x.assign(grams=x.grams / 1000))))
    assert limits.describe(in_kilos) == "the column 'grams' is far outside its training range"
    shrunk = (x / 1000).assign(grams=x.grams)
    assert set(limits.faults(model._rows(shrunk))) == {OTHER_UNIT}
    assert "another unit" in limits.describe(OTHER_UNIT)


def test_a_wide_matrix_near_zero_keeps_its_clean_rows():
    x = np.random.default_rng(0).normal(size=(1100, 512)).clip(0)
    model = VBClassifier(epochs=1, members=1).fit(x[:100], np.arange(100) % 2)
    too_small = model._predictor.summary.cell_limits.magnitudes.are_too_small(
        model._rows(x[100:]).take(slice(None)).to(model._predictor.device)
    )
    assert too_small.any(1).float().mean() < 0.01


def test_a_run_of_format_7_refuses_a_column_in_another_unit(request):
    model = VBClassifier.load(request.config.rootpath / "tests/fixtures/format-7/recalibrated-table")
    row = {"width": 2.0, "weight": 45.0, "region": "north", "remark": "fine", "picked": "2024-03-01"}
    faults = model._predictor.summary.cell_limits.faults(model._rows([row, row | {"weight": 0.045}]))
    assert (faults == NO_FAULT).tolist() == [True, False]
