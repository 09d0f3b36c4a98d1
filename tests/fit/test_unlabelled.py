"""Learning from unlabelled rows, choosing rows to label, and new classes."""

import numpy as np
import pandas as pd
import pytest
import torch
from pyro import poutine
from sklearn.datasets import load_digits

from pyro_vbc import DataWarning, InputError, VBClassifier
from pyro_vbc.features.cache import BackboneCache
from pyro_vbc.fit import infer_labels, unlabelled
from pyro_vbc.inference import beliefs

pytestmark = pytest.mark.usefixtures("short_rounds")


def clusters(sizes, seed=0):
    y = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(sizes)), sizes))
    return (7 * np.eye(8)[y] + np.random.default_rng(seed).normal(size=(len(y), 8))).astype(np.float32), y


def first_of_each_class(y, count):
    return np.where(pd.Series(y).groupby(y).cumcount() < count, y, None)


def test_unlabelled_rows_raise_the_accuracy_and_are_saved_in_the_record():
    x, y = load_digits(return_X_y=True)
    few = first_of_each_class(y, 3)
    alone = VBClassifier(members=4).fit(x[pd.notna(few)], y[pd.notna(few)])
    model = VBClassifier(members=4).fit(x, few)
    assert model.score(x, y) > alone.score(x, y) + 0.02
    model.save("run")
    record = VBClassifier.load("run")._predictor.record
    assert (record.pool.rows, record.rows.total) == (1767, 30)


def test_a_skewed_pool_is_not_forced_to_equal_shares():
    x, y = clusters([700, 70, 30])
    x = x[:, :3]  # the other columns are noise, and would decide who is whose neighbour
    # Without validation rows, the pool is always kept.
    model = VBClassifier(members=4, val_size=0).fit(x, first_of_each_class(y, 6))
    assert model._predictor.record.pool.helped and model.score(x, y) > 0.97
    np.testing.assert_allclose(model.module_.likelihood.frequencies, np.bincount(y) / len(y), atol=0.08)


def test_few_random_labels_give_nearly_equal_prior_shares_and_many_give_their_own():
    rng = np.random.default_rng(0)
    equal, skewed = np.full(150, 1 / 150), np.array([0.8, 0.15, 0.05])
    np.testing.assert_allclose(infer_labels.prior_shares(rng.multinomial(750, equal)), equal, rtol=0.25)
    np.testing.assert_allclose(infer_labels.prior_shares(rng.multinomial(2000, skewed)), skewed, atol=0.02)
    np.testing.assert_allclose(infer_labels.prior_shares(np.zeros(4, int)), 0.25)


def test_two_classes_keep_the_shares_that_the_pool_shows_however_much_the_members_differ():
    by_member = np.array([[0.95, 0.05], [0.5, 0.5], [0.7, 0.3]])
    np.testing.assert_allclose(infer_labels.inferred_shares(by_member, np.array([0.5, 0.5])), by_member)


def test_a_pool_that_does_harm_leaves_the_supervised_model(monkeypatch):
    x, y = clusters([80, 80, 80, 80])
    few = first_of_each_class(y, 20)
    alone = VBClassifier(members=2).fit(x[pd.notna(few)], y[pd.notna(few)])
    monkeypatch.setattr(unlabelled, "with_shares", lambda probs, shares: np.roll(probs, 1, axis=1))
    with pytest.warns(DataWarning, match="240 unlabelled rows did not help"):
        model = VBClassifier(members=2).fit(x, few)
    np.testing.assert_allclose(model.transform(x), alone.transform(x), atol=1e-5)


def test_no_held_out_label_reaches_a_members_beliefs():
    x, y = clusters([40, 40, 40])
    model = VBClassifier(members=3, epochs=2).fit(x[:30], y[:30])
    predictor, rows = model._predictor, model._rows(x)
    graph = infer_labels.neighbour_graph(torch.nn.functional.normalize(torch.from_numpy(x), dim=1))
    labels = torch.from_numpy(y[:30].copy())
    before = unlabelled._smoothed_by_member(predictor, rows, labels, graph)
    held_out = predictor.split.of_member(0).validation
    labels[held_out] = (labels[held_out] + 1) % 3
    after = unlabelled._smoothed_by_member(predictor, rows, labels, graph)
    assert np.array_equal(before[0], after[0]) and not np.allclose(before[1], after[1])


def test_the_class_is_a_latent_only_where_the_label_is_missing(network):
    net, x = network(), torch.randn(3, 5)
    packed = torch.cat([beliefs.from_labels(torch.tensor([2]), 3), beliefs.from_probs(torch.eye(3)[:2])])
    y, q = beliefs.labels_and_beliefs(packed, 3)
    guide = poutine.trace(net.guide).get_trace(x, y, None, q)
    model = poutine.trace(poutine.replay(net.model, guide)).get_trace(x, y, None, q)
    model.compute_log_prob()
    assert model.nodes["y"]["value"].tolist() == [2, 0, 1]
    expected = net.likelihood.frequencies[:2].log().tolist()
    assert model.nodes["y_latent"]["log_prob"].tolist() == pytest.approx([0, *expected])


def test_rescaled_beliefs_have_the_shares():
    probs = np.random.default_rng(0).dirichlet(np.ones(3), 500).astype(np.float32)
    found = infer_labels.with_shares(probs, np.array([0.6, 0.3, 0.1]))
    np.testing.assert_allclose(found.mean(0), [0.6, 0.3, 0.1], atol=1e-3)


def test_minus_one_stays_a_class_and_the_message_says_how_to_mark_a_row():
    x, y = clusters([60, 15, 15])
    with pytest.warns(DataWarning, match="give None or NaN"):
        assert -1 in VBClassifier(members=1, epochs=1).fit(x, y - 1).classes_


@pytest.mark.parametrize("members", [1, 3])
def test_chosen_rows_train_every_member_and_never_calibrate(members):
    x, y = clusters([60, 60, 60])
    is_chosen = np.arange(180) % 3 == 0
    frame = pd.DataFrame(x).add_prefix("c").assign(train_only=is_chosen)
    model = VBClassifier(members=members, epochs=1, conformal_size=20).fit(frame, y)
    split = model._predictor.split
    assert "train_only" not in model.feature_names_in_ and not is_chosen[split.conformal].any()
    for index in range(members):
        assert set(np.flatnonzero(is_chosen)) <= set(split.of_member(index).train)
        assert len(split.of_member(index).validation)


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
    assert VBClassifier.load("run").score(x_new, y_new) > 0.93 and len(model.classes_) == 3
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
    assert torch.allclose(new.sample_weight[:num_old], old.sample_weight)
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


def test_a_fit_with_groups_takes_no_new_class():
    x, y = clusters([40, 40, 40])
    model = VBClassifier(members=1, epochs=1).fit(x[y < 2], y[y < 2], groups=np.arange(80) // 4)
    with pytest.raises(InputError, match="does not know the new rows' groups"):
        model.swap(x, y)


def test_the_cache_encodes_a_row_once_and_tells_backbones_apart():
    backbone, seen = torch.nn.Linear(4, 2).requires_grad_(False), []

    def through(batch):
        cache = BackboneCache(backbone, "mean")
        found = cache.through(lambda rows: seen.append(len(rows)) or backbone(rows.flatten(1)), batch)
        cache.close()
        return found

    x = torch.randn(5, 2, 2)
    through(x[:3])
    assert torch.allclose(through(x), backbone(x.flatten(1))) and seen == [3, 2]
    backbone.weight += 1
    assert torch.allclose(through(x), backbone(x.flatten(1))) and seen == [3, 2, 5]


def test_ten_labelled_sentences_are_text_and_not_ten_categories(notes):
    few = notes.drop_duplicates("note").groupby("topic").head(3)[:10]
    model = VBClassifier(encoder="text", members=1, epochs=1).fit(few.note.tolist(), few.topic)
    assert len(model._predictor.schema.texts) == 1


def test_text_with_few_labels_takes_the_sentence_model(notes, language_model, monkeypatch):
    name = f"hf:{language_model}"
    monkeypatch.setattr("pyro_vbc.features.backbones.SENTENCE_MODELS", (name, name))
    few = VBClassifier(members=1, epochs=1).fit(notes.note[:60].tolist(), notes.topic[:60])
    many = VBClassifier(members=1, epochs=1).fit(notes.note.tolist(), notes.topic)
    assert (few._predictor.config.text_encoder, many._predictor.config.text_encoder) == (name, None)
    grown = few.swap(notes.note[:70].tolist(), [*notes.topic[:60], *["other"] * 10])
    assert "other" in grown.classes_ and grown._predictor.config.text_encoder == name
