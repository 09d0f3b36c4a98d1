from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from pyro import poutine
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

from pyro_vbc import InputError, VBClassifier
from pyro_vbc.predictor.posthoc.thresholds import best_row_thresholds
from pyro_vbc.predictor.prediction import Prediction, through_predictive
from pyro_vbc.tasks.multilabel import Multilabel

LAYERS = [[3, 0], [4], [1, 2]]
SETS = torch.tensor(list(product([0.0, 1.0], repeat=5)))
NAN = float("nan")


def joint(net, z):
    """p(y|x) for all 32 label sets, by enumeration, from draws z [S, 1, k]."""
    chain = net.likelihood
    return chain.log_prob(chain.logits(z.expand(-1, 32, -1), SETS) / chain.temperature, SETS).exp().mean(0)


def test_log_likelihood_is_the_sum_in_proposition_1(network):
    net, x, y = network(layers=[[3, 0], [1, 2]]), torch.randn(6, 5), torch.randint(2, (6, 4)).float()
    trace = poutine.trace(net.model).get_trace(x, y)
    z, chain = trace.nodes["z"]["value"].squeeze(1), net.likelihood
    g1, g2 = y[:, [3, 0]], y[:, [1, 2]]
    first = cross_entropy(chain.head(z)[:, :2], g1, reduction="sum")
    second = cross_entropy(chain.head(z)[:, 2:] + g1 @ chain.links.T, g2, reduction="sum")
    torch.testing.assert_close(-trace.log_prob_sum(lambda name, _: name.startswith("y_")), first + second)
    plates = [(frame.name, frame.dim) for frame in trace.nodes["y_1"]["cond_indep_stack"]]
    assert sorted(plates) == [("data", -2), ("labels_1", -1)]


@pytest.mark.parametrize("seed", range(6))
def test_one_masked_product_equals_the_walk_through_the_layers_sites(network, seed):
    rng = np.random.default_rng(seed)
    cuts = range(1, 9) if seed == 0 else np.sort(rng.choice(np.arange(1, 9), seed, replace=False))
    layers = [part.tolist() for part in np.split(rng.permutation(9), cuts)]
    net, z, y = network(layers=layers), torch.randn(6, 1, 4), torch.randint(2, (6, 9)).float()
    model, x = poutine.condition(net.model, {"z": z}), torch.zeros(6, 5)
    # Without labels the model walks from site to site, also if the sites are then conditioned.
    walking = poutine.condition(model, {f"y_{number}": y[:, layer] for number, layer in enumerate(layers)})
    found = []
    for trace in (poutine.trace(model).get_trace(x, y), poutine.trace(walking).get_trace(x)):
        value = trace.log_prob_sum(lambda name, _: name.startswith("y_"))
        found.append((value, torch.autograd.grad(value, list(net.likelihood.parameters()))))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def test_by_default_the_links_learn_labels_that_exclude_each_other(tags):
    y = np.c_[tags.y[:, :3], 1 - tags.y[:, 0]]
    model = VBClassifier(members=2, device="cpu").fit(tags.x[:300], y[:300])
    assert len(model.layers_) == 4
    assert model.predict_proba(tags.x_test, known={0: 1})[:, 3].mean() < 0.03


@pytest.mark.parametrize("soft", [False, True])
@torch.no_grad()
def test_joint_marginals_conditionals_and_draws_match_enumeration(network, soft):
    draws = 40_000
    net = network(layers=LAYERS, soft=soft, draws=draws)
    chain, features = net.likelihood, torch.randn(1, 4)
    chain.temperature.fill_(1.3)
    prediction = Prediction(
        net, Multilabel(list(range(5)), "i"), {}, torch.randn(draws, 4), 0, features[None], features
    )
    z = prediction.draws()
    exact = joint(net, z)
    torch.testing.assert_close(exact.sum(), torch.tensor(1.0))
    torch.testing.assert_close(prediction.probs[0], exact @ SETS, atol=0.005, rtol=0)

    labels = chain.sampled_labels(through_predictive(net, z, 0)[1])
    seen = (labels == SETS.bool()).all(-1).float().mean(0)
    torch.testing.assert_close(seen, exact, atol=0.01, rtol=0)

    for known in ([NAN, 1, NAN, NAN, NAN], [1, NAN, 0, NAN, NAN], [NAN, NAN, NAN, NAN, 1], [NAN] * 5):
        known = torch.tensor([known])
        weights = exact * ((known == SETS) | known.isnan()).all(1)
        got = chain.condition(z, known, torch.rand(draws, 1, 3))
        torch.testing.assert_close(got[0], weights @ SETS / weights.sum(), atol=0.015, rtol=0)
        torch.testing.assert_close(
            replace(prediction, y=known).log_likelihood[0], weights.sum().log(), atol=0.03, rtol=0
        )


def test_an_unknown_label_is_masked_and_feeds_on_as_its_probability(network):
    net, x = network(layers=[[0], [1, 2]]), torch.randn(2, 5)
    y, chain = torch.tensor([[NAN, 1, 0], [1, NAN, 1]]), net.likelihood
    trace = poutine.trace(net.model).get_trace(x, y)
    trace.compute_log_prob()
    z = trace.nodes["z"]["value"].squeeze(1)
    assert trace.nodes["y_0"]["log_prob"][0, 0] == 0 and trace.nodes["y_1"]["log_prob"][1, 0] == 0
    expected = chain.head(z[0])[1:] + chain.links @ chain.head(z[0])[:1].sigmoid()
    torch.testing.assert_close(trace.nodes["y_1"]["fn"].logits[0], expected)
    filled = torch.cat([chain.head(net.posterior(x).mean[0, 0])[:1].sigmoid(), y[0, 1:]])
    torch.testing.assert_close(trace.nodes["z"]["fn"].mean[0, 0], net.prior(filled).mean)
    trace.log_prob_sum().backward()
    assert all(p.grad.isfinite().all() for p in net.parameters() if p.grad is not None)


def test_best_row_thresholds_beat_every_other_cut():
    probs, y = torch.rand(50, 6), (torch.rand(50, 6) < 0.4).float()

    def f1(cuts):
        on = probs > cuts[:, None]
        sizes = on.sum(1) + y.sum(1)
        return torch.where(sizes > 0, 2 * (on * y).sum(1) / sizes, 1.0)

    best = torch.stack([f1(cut) for cut in [*probs.T, torch.zeros(50)]]).amax(0)
    torch.testing.assert_close(f1(best_row_thresholds(probs, y)), best)


def test_evidence_on_a_later_layer_informs_an_earlier_one(chained, tags):
    x = tags.x_test[:20]
    assert 0.25 < chained.predict_proba(x)[:, 0].mean() < 0.55
    assert chained.predict_proba(x, known={3: 1})[:, 0].mean() > 0.8
    assert chained.predict_proba(x, known={3: 0})[:, 0].mean() < 0.15
    assert (chained.predict(x, known={3: 1})[:, [0, 3]] == 1).all()
    with pytest.raises(InputError, match="does not know the label 'java'"):
        chained.predict_proba(x, known={"java": 1})


def test_labels_stay_in_the_users_order_and_draws_are_coherent(chained, tags):
    assert (chained.predict(tags.x_test) == tags.y_test)[:, 1:3].mean() > 0.9
    assert [layer.tolist() for layer in chained.layers_] == [[2, 0], [3, 1]]
    drawn = chained.sample(tags.x_test, 32, random_state=0).y
    assert (drawn[..., 0] == drawn[..., 3]).mean() > 0.85
    assert chained.log_prob(tags.x_test, tags.y_test).mean() > -1.25  # independent coins alone cost 1.35


def test_a_rows_answer_does_not_depend_on_its_batch(chained, tags):
    alone = np.concatenate([chained.predict_proba(row[None]) for row in tags.x_test[:30]])
    np.testing.assert_allclose(alone, chained.predict_proba(tags.x_test)[:30], atol=1e-5)


def test_hidden_labels_do_not_count_as_no(tags):
    y = np.where(np.random.default_rng(1).random(tags.y.shape) < 0.6, np.nan, tags.y)
    model = VBClassifier(epochs=8, val_size=100).fit(tags.x, y)
    np.testing.assert_allclose(model.predict_proba(tags.x_test).mean(0), tags.y_test.mean(0), atol=0.1)


@pytest.mark.parametrize(
    "settings",
    [
        {"guide": "fvvc", "prior": "free", "threshold": "regressed", "label_layers": 3},
        {"chain": "soft", "threshold": "global", "partition": "random", "objective": "paper"},
        {"label_layers": 1, "threshold": "per-label", "class_weight": "balanced"},
    ],
)
def test_variants_learn_label_sets_from_images(pictures, settings):
    x, y = pictures[0], 1 - np.eye(3)[pictures[1]]
    model = VBClassifier(epochs=8, **settings).fit(x, y)
    assert (model.predict(x) == y).mean() > 0.95


def test_a_partition_must_name_each_label_once(tags):
    with pytest.raises(InputError, match="each label once, and does not for '1', '3'"):
        VBClassifier(partition=[[0, 1], [1, 2]]).fit(tags.x, tags.y)
