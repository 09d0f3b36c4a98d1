"""Learning from unlabelled rows."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from made_up import clusters
from pyro import poutine
from pyro.infer import RenyiELBO
from sklearn.datasets import load_digits

from pyro_vbc import DataWarning, VBClassifier
from pyro_vbc.data.readers.memory import as_examples
from pyro_vbc.data.targets import Beliefs, Targets
from pyro_vbc.features.neighbours import neighbour_graph
from pyro_vbc.fit import beliefs, pool
from pyro_vbc.fit.fit import trained
from pyro_vbc.fit.prepare import prepare
from pyro_vbc.fit.screen import screen
from pyro_vbc.inference.elbo import PaperELBO
from pyro_vbc.settings.config import Config
from pyro_vbc.training.svi import SVIStep

pytestmark = pytest.mark.usefixtures("short_rounds")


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
    np.testing.assert_allclose(beliefs.prior_shares(rng.multinomial(750, equal)), equal, rtol=0.25)
    np.testing.assert_allclose(beliefs.prior_shares(rng.multinomial(2000, skewed)), skewed, atol=0.02)
    np.testing.assert_allclose(beliefs.prior_shares(np.zeros(4, int)), 0.25)


def test_two_classes_keep_the_shares_that_the_pool_shows_however_much_the_members_differ():
    by_member = np.array([[0.95, 0.05], [0.5, 0.5], [0.7, 0.3]])
    np.testing.assert_allclose(beliefs.inferred_shares(by_member, np.array([0.5, 0.5])), by_member)


def test_a_pool_that_does_harm_leaves_the_supervised_model(monkeypatch):
    x, y = clusters([80, 80, 80, 80])
    few = first_of_each_class(y, 20)
    alone = VBClassifier(members=2).fit(x[pd.notna(few)], y[pd.notna(few)])
    monkeypatch.setattr(pool, "with_shares", lambda probs, shares: np.roll(probs, 1, axis=1))
    with pytest.warns(DataWarning, match="240 unlabelled rows did not help"):
        model = VBClassifier(members=2).fit(x, few)
    np.testing.assert_allclose(model.transform(x), alone.transform(x), atol=1e-5)


def test_no_held_out_label_reaches_a_members_beliefs(monkeypatch):
    x, y = clusters([40, 40, 40])
    config = Config(members=3, epochs=2, device="cpu")
    fit = trained(prepare(screen(as_examples(x[:30], y[:30]), config), config))
    data = replace(fit.data, pool=fit.featurizer.features(fit.featurizer.schema.encode(x[30:])))
    graph = neighbour_graph(torch.nn.functional.normalize(torch.from_numpy(x), dim=1))
    monkeypatch.setattr(pool, "with_shares", lambda probs, shares: probs)  # the shares count all labels
    before, _ = pool._e_step(fit.engine, data, graph, 0.7, None)
    held_out = data.split.of_member(0).validation
    data.y[held_out] = (data.y[held_out] + 1) % 3
    after, _ = pool._e_step(fit.engine, data, graph, 0.7, None)
    assert before[0].probs.equal(after[0].probs) and not before[1].probs.allclose(after[1].probs)


def test_the_class_is_a_latent_only_where_the_label_is_missing(network):
    net, x = network(), torch.randn(3, 5)
    targets = Targets(torch.tensor([2, -1, -1]), beliefs=Beliefs.joined(1, [Beliefs.of(torch.eye(3)[:2])]))
    guide = poutine.trace(net.guide).get_trace(x, targets)
    model = poutine.trace(poutine.replay(net.model, guide)).get_trace(x, targets)
    model.compute_log_prob()
    assert model.nodes["y"]["value"].tolist() == [2, 0, 1]
    expected = net.likelihood.frequencies[:2].log().tolist()
    assert model.nodes["y_latent"]["log_prob"].tolist() == pytest.approx([0, *expected])


@pytest.mark.parametrize(
    ("objective", "kind", "particles"),
    [("paper", PaperELBO, 3), (RenyiELBO(num_particles=2, vectorize_particles=True), RenyiELBO, 2)],
)
def test_the_rounds_keep_the_objective_and_call_the_callbacks(monkeypatch, objective, kind, particles):
    x, y = clusters([40, 40, 40])
    step, used, epochs = SVIStep.step, set(), []

    def watched(self, *batch):
        used.add((type(self.elbo), self.elbo.num_particles))
        return step(self, *batch)

    monkeypatch.setattr(SVIStep, "step", watched)
    model = VBClassifier(members=2, objective=objective, num_particles=3, callbacks=[epochs.append])
    model.fit(x, first_of_each_class(y, 8))
    assert used == {(kind, particles)} and model.score(x, y) > 0.9
    assert [epoch for epoch in epochs if "pool_round" not in epoch] == model.history_
    assert {epoch.get("pool_round") for epoch in epochs} == {None, 1, 2, 3}
    assert all("val_nll" in epoch for epoch in epochs)


@pytest.mark.parametrize("settings", [{"members": 1, "val_size": 0, "conformal_size": 0}, {"members": 2}])
def test_chosen_rows_say_nothing_of_the_class_shares(monkeypatch, settings):
    x, truth = clusters([120, 120])
    place = pd.Series(truth).groupby(truth).cumcount().to_numpy()
    is_chosen = (truth == 1) & (place >= 20) & (place < 80)
    counts = []
    monkeypatch.setattr(
        pool, "prior_shares", lambda of: counts.append(of.tolist()) or beliefs.prior_shares(of)
    )
    y = np.where((place < 20) | is_chosen, truth, None)
    VBClassifier(epochs=1, **settings).fit(x, y, train_only=is_chosen)
    assert counts == [[20, 20]] * 3


def test_rescaled_beliefs_have_the_shares():
    probs = np.random.default_rng(0).dirichlet(np.ones(3), 500).astype(np.float32)
    found = beliefs.with_shares(probs, np.array([0.6, 0.3, 0.1]))
    np.testing.assert_allclose(found.mean(0), [0.6, 0.3, 0.1], atol=1e-3)


def test_minus_one_stays_a_class_and_the_message_says_how_to_mark_a_row():
    x, y = clusters([60, 15, 15])
    with pytest.warns(DataWarning, match="give None or NaN"):
        assert -1 in VBClassifier(members=1, epochs=1).fit(x, y - 1).classes_
