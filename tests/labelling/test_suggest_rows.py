import numpy as np
import pandas as pd
import pytest
from made_up import clusters

from pyro_vbc import DataWarning, InputError, VBClassifier


def test_a_first_batch_covers_rare_clusters_and_a_later_one_the_boundary(blobs, fitted):
    x, y = clusters([900, 50, 25, 25])
    batch = VBClassifier().suggest(pd.DataFrame(x, index=np.arange(1000) + 5000), 15)
    assert set(y[batch.index[batch.train_only] - 5000]) == {0, 1, 2, 3} and batch.train_only.sum() == 12

    pool = np.concatenate([blobs.x, blobs.x_test])
    batch = fitted.suggest(pool, 50)
    confidence = fitted.predict_proba(pool[batch.index]).max(1)
    assert batch.index.min() >= len(blobs.x) and batch.index.is_unique
    assert confidence[batch.train_only].mean() < confidence[~batch.train_only].mean() - 0.1
    with pytest.raises(InputError, match="only 1,500 of the rows have no label"):
        fitted.suggest(pool, 1501)


def label_in_rounds(x, truth, rounds, count, audit):
    """Whether each row was labelled, and whether it was chosen."""
    model = VBClassifier(members=2, epochs=3, device="cpu")
    is_labelled, is_chosen = np.zeros((2, len(x)), bool)
    for _ in range(rounds):
        batch = model.suggest(x, count, audit)
        assert len(batch) == count and not is_labelled[batch.index].any()
        is_labelled[batch.index] = True
        is_chosen[batch.index] = batch.train_only
        model.fit(x[is_labelled], truth[is_labelled], train_only=is_chosen[is_labelled])
    return is_labelled, is_chosen


def test_random_rows_are_as_hard_as_the_pool_after_the_hard_ones_were_chosen():
    x = np.random.default_rng(0).normal(size=(1500, 2))
    is_hard = abs(x[:, 0]) < 0.4
    is_labelled, is_chosen = label_in_rounds(x, x[:, 0] > 0, rounds=6, count=150, audit=0.3)
    assert is_hard[~is_labelled].mean() < is_hard.mean() - 0.1
    assert is_hard[is_labelled & ~is_chosen].mean() == pytest.approx(is_hard.mean(), abs=0.05)


def test_a_label_closes_one_copy_of_a_repeated_row():
    x = pd.DataFrame(np.random.default_rng(0).choice(["yes", "no"], (3000, 5), p=[0.2, 0.8])).add_prefix("c")
    is_ill = (x == "yes").sum(axis=1).to_numpy() > 1
    is_labelled, is_chosen = label_in_rounds(x, is_ill, rounds=4, count=100, audit=0.95)
    assert is_ill[is_labelled & ~is_chosen].mean() == pytest.approx(is_ill.mean(), abs=0.05)


def test_the_reserve_does_not_depend_on_the_seed_or_on_the_rows_order():
    x, _ = clusters([200, 200])
    order = np.random.default_rng(0).permutation(400)
    drawn = VBClassifier().suggest(x, 60, audit=1).index
    chosen = order[VBClassifier(random_state=5).suggest(x[order], 250, audit=0).index]
    assert not set(drawn) & set(chosen)


def test_rows_beyond_the_reserve_count_as_random_only_if_none_was_ever_chosen():
    x, y = clusters([100, 100])
    assert not label_in_rounds(x, y, rounds=2, count=100, audit=1)[1].any()
    batch = VBClassifier().suggest(x, 40, audit=0)
    model = VBClassifier(members=1, epochs=1).fit(x[batch.index], y[batch.index], train_only=batch.train_only)
    with pytest.warns(DataWarning, match="so the others are marked train_only"):
        rest = model.suggest(x, 160, audit=1)
    assert set(rest.index) == set(range(200)) - set(batch.index) and 30 < (~rest.train_only).sum() < 70


def test_no_two_chosen_rows_are_copies_while_others_remain():
    x, y = clusters([30, 30])
    pool = np.concatenate([np.repeat(x[:5], 60, 0), x[5:]]) + 0.25
    chosen = VBClassifier(epochs=2, members=1).fit(x, y).suggest(pool, 20, audit=0).index
    assert len(np.unique(pool[chosen], axis=0)) == 20
