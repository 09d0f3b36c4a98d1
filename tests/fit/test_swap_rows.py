"""A swap on more rows than the first fit had."""

import numpy as np
import pandas as pd
import pytest
import torch
from made_up import clusters

from pyro_vbc import InputError, VBClassifier

pytestmark = pytest.mark.usefixtures("short_rounds")
QUICK = {"members": 3, "epochs": 2, "device": "cpu"}


def test_new_classes_are_found_shown_and_added():
    x, y = clusters([150, 150, 150, 40, 40])
    order = (y > 2).argsort(kind="stable")
    x, y = x[order], y[order]
    model = VBClassifier(members=4).fit(x[:450], y[:450])
    x_new, y_new = clusters([150, 150, 150, 40, 40], seed=1)
    candidates = model.discover(x_new)
    assert sorted(pd.Series(y_new).groupby(candidates).median().drop(-1)) == [3, 4]
    assert "Candidate 1: " in model.report(x_new).html
    assert (model.discover(x_new[y_new < 3]) == -1).mean() > 0.97

    grown = model.swap(x, y)
    grown.save("run")
    assert VBClassifier.load("run").score(x_new, y_new) > 0.9 and len(model.classes_) == 3
    # A member's encoder has still never seen the rows that validate it.
    assert np.array_equal(grown._predictor.split.fold[:450], model._predictor.split.fold)


@pytest.mark.parametrize("frozen", [False, True])
def test_rows_of_the_pool_become_a_class_and_the_old_rows_keep_their_roles(frozen):
    x, truth = clusters([80, 80, 80])
    rng = np.random.default_rng(0)
    y = np.where((truth < 2) & (rng.random(len(x)) < 0.7), truth, np.nan)
    settings = {"encoder": torch.nn.Linear(x.shape[1], 16), "freeze": True} if frozen else {}
    weights, is_chosen = rng.uniform(1, 3, len(x)), rng.random(len(x)) < 0.5
    model = VBClassifier(members=4, **settings).fit(x, y, sample_weight=weights, train_only=is_chosen)
    grown = model.swap(x, np.where(truth == 2, truth, y))
    assert grown.score(*clusters([50, 50, 50], seed=1)) > 0.9

    old, new = model._predictor, grown._predictor
    num_old = old.split.num_rows
    assert np.array_equal(new.split.source, np.append(old.split.source, np.flatnonzero(truth == 2)))
    assert np.array_equal(new.split.train[:num_old], old.split.train)
    assert np.array_equal(new.split.fold[:num_old], old.split.fold)
    assert torch.allclose(new.labels.weights[:num_old], old.labels.weights)
    assert np.isnan(grown.label_quality_[is_chosen & (truth < 2)]).all()


def test_rows_of_weight_zero_stay_out_whenever_a_class_is_added():
    x, truth = clusters([60, 60, 30, 30])
    is_labelled = (truth < 2) & (np.arange(len(x)) % 3 > 0)
    weightless = np.flatnonzero(is_labelled)[::5]
    weights = np.where(np.isin(np.arange(len(x)), weightless), 0, 1)
    VBClassifier(members=3).fit(x, np.where(is_labelled, truth, np.nan), sample_weight=weights).save("run")
    model = VBClassifier.load("run")
    for new_class in (2, 3):
        is_labelled |= truth == new_class
        model = model.swap(x, np.where(is_labelled, truth, np.nan))
        assert set(model._predictor.split.source) == set(np.flatnonzero(is_labelled)) - set(weightless)


def test_labels_that_were_filled_in_are_used():
    x, y = clusters([70, 70])
    model = VBClassifier(**QUICK).fit(x, np.where(np.arange(140) < 40, y, None))
    swapped = model.swap(x, y, epochs=2, train_only=np.arange(140) >= 120)
    assert swapped._predictor.record.rows.train == 140
    assert np.isfinite(swapped.label_quality_).tolist() == [True] * 120 + [False] * 20


def test_unlabelled_rows_of_weight_zero_stay_out_when_they_get_a_label():
    x, y = clusters([50, 50, 50])
    weights = np.arange(150) % 5 > 0
    model = VBClassifier(**QUICK).fit(x, np.where(y < 2, y, None), sample_weight=weights)
    assert np.array_equal(np.isfinite(model.swap(x, y, epochs=2).label_quality_), weights)


@pytest.mark.parametrize("settings", [{}, {"val_size": 0.2, "conformal_size": 0.2}])
def test_added_rows_join_their_groups_and_need_them(settings):
    x, y = clusters([100, 100])
    groups = np.append(np.arange(160) // 4, np.arange(40) + 20)  # half the added rows are of new groups
    model = VBClassifier(**QUICK, **settings).fit(x[:160], y[:160], groups=groups[:160])
    for rows in (slice(None), slice(10, 150)):
        with pytest.raises(InputError, match="pass groups= to swap too"):
            model.swap(x[rows], y[rows])

    split = model.swap(x, y, groups=groups, epochs=2)._predictor.split
    role = np.full(200, np.nan)
    role[split.train] = 0 if split.fold is None else split.fold
    role[split.validation], role[split.conformal] = -2, -3
    assert np.isfinite(role).all() and pd.Series(role).groupby(groups).nunique().max() == 1
    assert sorted(groups[split.representatives]) == list(range(60))
    assert np.array_equal(split.train[split.train < 160], model._predictor.split.train)
