import copy
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from pyro import distributions as dist
from pyro import poutine
from scipy import stats
from torch import nn

from pyro_vbc import Guide, Prior, VBClassifier
from pyro_vbc.inference.distributions import MemberMixture, stack
from pyro_vbc.inference.elbo import make_elbo
from pyro_vbc.inference.encoder import Encoder, Layers
from pyro_vbc.inference.ensemble import MemberLinear, Members, stack_members
from pyro_vbc.likelihoods.categorical import CategoricalLikelihood
from pyro_vbc.likelihoods.chain import LabelChain
from pyro_vbc.model import Features, VariationalClassifier
from pyro_vbc.plugins import registry
from pyro_vbc.store.onnx import to_onnx
from pyro_vbc.training.svi import SVIStep

QUICK = {"members": 3, "epochs": 6, "device": "cpu"}


class OneMemberGuide(Guide):
    """It would fail on a member axis, and it is not Gaussian."""

    def __init__(self, dim):
        super().__init__(dim)
        self.width = nn.Linear(dim, 1)

    def forward(self, features):
        assert features.ndim == 2 or features.shape[1] == 1
        return dist.Laplace(features, (features @ self.width.weight.T).sigmoid() / 2 + 0.1).to_event(1)


class OneMemberPrior(Prior):
    def directions(self):
        return torch.eye(self.num_classes, self.dim)

    def forward(self, y):
        assert y.ndim <= (3 if y.is_floating_point() else 1)
        return dist.Normal(self.centres(y, self.means()), 1.5).to_event(1)


def build(members, guide, prior, k, classes, multilabel):
    def body():
        layers = Layers.of(output=nn.Linear(5, k))
        layers.batchable = True
        return layers

    guide = registry.find("guide", guide) if isinstance(guide, str) else guide
    prior = registry.find("prior", prior) if isinstance(prior, str) else prior
    layers = [[label] for label in range(classes)]
    net = VariationalClassifier(
        Encoder(nn.Identity(), stack_members(body, members), members),
        stack_members(lambda: guide(k), members),
        prior(classes, k, 2.0, True),
        LabelChain(k, layers, False, 8) if multilabel else CategoricalLikelihood(k, classes),
        0.5,
    )
    for parameter in net.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return net


@pytest.mark.parametrize(
    ("draws", "members", "rows", "k", "classes"), [(2, 3, 7, 6, 5), (4, 4, 4, 4, 4), (1, 2, 3, 2, 2)]
)
@pytest.mark.parametrize("multilabel", [False, True])
@pytest.mark.parametrize(
    ("guide", "prior", "objective"),
    [
        ("lvvc", "free", "elbo"),
        ("lvvc", "orthogonal", "paper"),
        ("lowrank", "mixture", "elbo"),
        (OneMemberGuide, OneMemberPrior, "elbo"),
        (OneMemberGuide, OneMemberPrior, "paper"),
    ],
)
def test_the_loss_is_the_sum_of_the_members_own(
    draws, members, rows, k, classes, multilabel, guide, prior, objective
):
    net, x = build(members, guide, prior, k, classes, multilabel), torch.randn(members, rows, 5)
    y = (
        torch.randint(2, (members, rows, classes)).float()
        if multilabel
        else torch.randint(classes, (members, rows))
    )
    elbo = make_elbo(objective, draws, net.max_plate_nesting)
    step, drawn = SVIStep(net, elbo, torch.optim.SGD(net.parameters())), []

    def watched(*arguments):
        drawn.append(poutine.trace(step.guide).get_trace(*arguments).nodes["z"]["value"])

    loss = elbo.differentiable_loss(step.model, watched, Features(net.encoder.body(x)), y)
    z = drawn[0].reshape(draws, members, rows, k)

    expected = 0
    for index in range(members):
        one, own, labels = net.member(index), z[:, index], y[index]
        q, p = one.q(one.encoder(x[index])), net.prior(labels)
        fit = net.likelihood.log_prob(net.likelihood.logits(own, labels), labels)
        if objective == "elbo":
            expected += (0.5 * (q.log_prob(own) - p.log_prob(own)) - fit).mean(0).sum()
        else:
            expected += (0.5 * torch.distributions.kl_divergence(q, p) - fit.exp().mean(0).log()).sum()
    torch.testing.assert_close(loss, expected, rtol=1e-4, atol=1e-3)


def sites_and_plates(program, *arguments):
    nodes = poutine.util.prune_subsample_sites(poutine.trace(program).get_trace(*arguments)).nodes
    return {
        name: {frame.name: (frame.dim, frame.size) for frame in site["cond_indep_stack"]}
        for name, site in nodes.items()
        if site["type"] == "sample" and not site["infer"].get("_deterministic")
    }


@pytest.mark.parametrize("members", [1, 3])
@pytest.mark.parametrize("multilabel", [False, True])
def test_training_and_prediction_run_the_same_program(members, multilabel):
    net, x = build(members, "lvvc", "orthogonal", 4, 2, multilabel), torch.randn(7, 5)
    step = SVIStep(net, make_elbo("elbo", 1, net.max_plate_nesting), torch.optim.SGD(net.parameters()))
    y = torch.ones(7, 2) if multilabel else torch.ones(7, dtype=torch.long)
    batch = Features(net.encoder(x)), y if members == 1 else y.expand(members, *y.shape)
    for trained, predicting in ((step.model, net.model), (step.guide, net.guide)):
        in_training = sites_and_plates(trained, *batch)
        for plates in in_training.values() if members > 1 else ():
            assert plates.pop("members") == (plates["data"][0] - 1, members)
        assert in_training == sites_and_plates(predicting, x) == sites_and_plates(predicting, x, y)
    rows = {"data": (-2, 7)}
    chained = {"z": rows, "y_0": rows | {"labels_0": (-1, 1)}, "y_1": rows | {"labels_1": (-1, 1)}}
    plain = {"z": {"data": (-1, 7)}, "y": {"data": (-1, 7)}}
    assert sites_and_plates(net.model, x) == (chained if multilabel else plain)


@pytest.mark.parametrize("kind", [dist.Normal, dist.Laplace])
def test_the_mixture_equals_torchs(kind):
    loc, scale = torch.randn(3, 5, 2, requires_grad=True), torch.rand(3, 5, 2) + 0.3
    ours = MemberMixture(stack([kind(*own).to_event(1) for own in zip(loc, scale, strict=True)]))
    theirs = dist.MixtureSameFamily(
        dist.Categorical(torch.ones(5, 3)), kind(loc.transpose(0, 1), scale.transpose(0, 1)).to_event(1)
    )
    z = ours.expand((30_000, 5)).rsample()
    torch.testing.assert_close(ours.log_prob(z[:9]), theirs.log_prob(z[:9]))
    torch.testing.assert_close(ours.mean, theirs.mean)
    torch.testing.assert_close(z.var(0), theirs.variance, rtol=0.08, atol=0)
    (gradient,) = torch.autograd.grad(z.mean(0).sum(), loc)
    torch.testing.assert_close(gradient, torch.full_like(loc, 1 / 3), atol=0.015, rtol=0)


@pytest.fixture(scope="module")
def several(blobs):
    return VBClassifier(members=4, epochs=10, device="cpu").fit(blobs.x, blobs.y)


def test_probabilities_are_the_mean_of_the_members_and_the_entropy_splits(several, blobs):
    x, predictor = (
        blobs.x_test[:200] * np.linspace(1, 3, 200, dtype=np.float32)[:, None],
        several._predictor,
    )
    assert isinstance(several.module_.q.loc, MemberLinear) and not isinstance(
        several.module_.encoder.body, Members
    )
    each = np.stack([predictor.member(index)(torch.from_numpy(x)).probs for index in range(4)])
    probs, found = several.predict_proba(x), several.uncertainty(pd.DataFrame(x, index=range(5, 205)))
    np.testing.assert_allclose(probs, each.mean(0), atol=0.02)
    assert (
        list(found) == ["total", "aleatoric", "epistemic"] and found.index[0] == 5 and found.min().min() >= 0
    )
    np.testing.assert_allclose(found.total, stats.entropy(probs, axis=1), atol=1e-5)
    np.testing.assert_allclose(found.aleatoric + found.epistemic, found.total, atol=1e-6)
    disagreement = stats.entropy(each.mean(0), axis=1) - stats.entropy(each, axis=2).mean(0)
    np.testing.assert_allclose(found.epistemic, disagreement, atol=1e-4)
    assert found.epistemic.mean() > 1e-3


def test_members_that_agree_have_no_epistemic_part(several, blobs):
    twins = copy.deepcopy(several)
    for parameter in (*twins.module_.encoder.body.parameters(), *twins.module_.q.parameters()):
        parameter.data = parameter.data[:1].expand_as(parameter).clone()
    assert twins.uncertainty(blobs.x_test[:50]).epistemic.max() < 1e-6
    one = VBClassifier(members=1, epochs=1).fit(blobs.x[:200], blobs.y[:200])
    assert (one.uncertainty(blobs.x_test[:50]).epistemic == 0).all()


def test_the_epistemic_part_falls_as_rows_grow(several, blobs):
    few = VBClassifier(members=4, epochs=60, device="cpu").fit(blobs.x[:100], blobs.y[:100])
    assert (
        several.uncertainty(blobs.x_test).epistemic.mean()
        < few.uncertainty(blobs.x_test).epistemic.mean() / 2
    )


def test_each_member_is_a_chain(several, blobs):
    x, y = blobs.x_test[:30], blobs.y_test[:30]
    draws = several.to_arviz(x, y, num_samples=300, by_member=True)
    assert draws.posterior["probs"].shape == (4, 300, 30, 3)
    assert draws.log_likelihood["y"].shape == draws.posterior_predictive["y"].shape == (4, 300, 30)
    for index in range(4):
        own = several._predictor.member(index)(torch.from_numpy(x)).probs
        np.testing.assert_allclose(draws.posterior["probs"][index].mean("draw"), own, atol=0.04)
    assert az.rhat(draws, var_names=["probs"])["probs"].max() > 1.05
    mixed = several.sample(x, 2000, random_state=0)
    np.testing.assert_allclose(mixed.probs.mean(0), several.predict_proba(x), atol=0.03)
    np.testing.assert_allclose(mixed.z.mean(0), several.transform(x), atol=0.15)


def test_pyros_own_predictive_draws_from_the_mixture(several, blobs):
    net, x = several.module_, blobs.x_test[:6]
    sites = pyro.infer.Predictive(net.model, guide=net.guide, num_samples=3000, parallel=True)(
        torch.from_numpy(x)
    )
    np.testing.assert_allclose(sites["logits"].softmax(-1).mean(0), several.predict_proba(x), atol=0.03)


def test_a_member_never_trains_on_its_fold_and_every_row_is_in_one(blobs, monkeypatch):
    x, y, seen, step = blobs.x[:150], blobs.y[:150], [], SVIStep.step
    monkeypatch.setattr(SVIStep, "step", lambda self, *batch: seen.append(batch[0]) or step(self, *batch))
    predictor = VBClassifier(members=5, epochs=4, device="cpu").fit(x, y)._predictor
    prepared = predictor.network.encoder.stem(torch.from_numpy(x))
    rows = torch.cdist(torch.cat(seen, 1), prepared[None]).argmin(-1)
    folds = [(own.train, own.validation) for own in map(predictor.split.of_member, range(5))]
    assert sorted(np.concatenate([fold for _, fold in folds])) == list(range(150))
    for own, (train, fold) in zip(rows.tolist(), folds, strict=True):
        assert set(own) <= set(train) and len(set(own)) > 0.95 * len(train)
        assert np.abs(np.bincount(y[fold]) - np.bincount(y) / 5).max() < 1
    assert len(predictor.steps.sets.conformity) == 150 and not len(predictor.split.conformal)


def test_out_of_fold_rows_keep_the_promises(several, blobs):
    x, y = blobs.x_test, blobs.y_test
    assert several.predict_set(x)[np.arange(len(y)), y].mean() == pytest.approx(0.9, abs=0.03)
    assert 0.01 < (several.ood_score(x) > several.ood_threshold_).mean() < 0.075
    assert (several.ood_score(x * 10) > several.ood_threshold_).mean() > 0.99


def test_an_accurate_mixture_covers_at_least_what_is_asked(blobs):
    x, x_test = (rows + 3 * np.eye(3, 6)[y] for rows, y in ((blobs.x, blobs.y), (blobs.x_test, blobs.y_test)))
    sets = VBClassifier(members=4, epochs=6, device="cpu").fit(x, blobs.y).predict_set(x_test)
    assert sets[np.arange(1500), blobs.y_test].mean() > 0.97 and sets.sum(1).max() == 1


@pytest.mark.parametrize("multilabel", [False, True])
@pytest.mark.parametrize(
    ("guide", "prior"),
    [("fvvc", "free"), ("distance", "simplex"), ("lowrank", "mixture"), (OneMemberGuide, OneMemberPrior)],
)
def test_every_part_trains_saves_and_swaps(blobs, guide, prior, multilabel):
    x, x_test = blobs.x[:400], blobs.x_test[:300]
    y, y_test = (
        np.eye(3)[labels] if multilabel else labels for labels in (blobs.y[:400], blobs.y_test[:300])
    )
    own = {} if isinstance(guide, str) else {"guide": guide, "prior": prior}
    model = VBClassifier(guide, prior, **QUICK).fit(x, y)
    swapped = model.swap(x, y, epochs=3, prior_scale=4).swap(x, y, epochs=5, prior_scale=5)
    assert swapped._predictor.split.fold.tolist() == model._predictor.split.fold.tolist()
    for one in (model, swapped):
        probs = one.predict_proba(x_test)
        assert (probs.argmax(1) == blobs.y_test[:300]).mean() > 0.68 and one.log_prob(
            x_test, y_test
        ).mean() > -1.3
        assert (
            one.sample(x_test[:5], 7).z.shape[:2] == (7, 5) and one.uncertainty(x_test).epistemic.mean() > 0
        )
        one.save("run", overwrite=True)
        loaded = VBClassifier.load("run", "cpu", **own)
        np.testing.assert_allclose(loaded.predict_proba(x_test), probs, atol=1e-6)
        np.testing.assert_allclose(loaded.ood_score(x_test), one.ood_score(x_test), atol=1e-4)


@pytest.mark.parametrize("encoder", ["cnn", "resnet20", "mlp", "own"])
def test_image_encoders_take_members(pictures, encoder):
    x, y = pictures
    own = (
        {"encoder": nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 16))}
        if encoder == "own"
        else {}
    )
    settings = {"encoder": encoder, "members": 2, "epochs": 8, "device": "cpu"} | own
    model = VBClassifier(**settings, learning_rate=0.05 if own else None).fit(x, y)
    swapped = model.swap(x, y, guide="distance", epochs=8)
    assert model.score(x, y) > 0.9 and swapped.score(x, y) > 0.9
    swapped.save("run")
    np.testing.assert_allclose(
        VBClassifier.load("run", "cpu", **own).predict_proba(x), swapped.predict_proba(x), atol=1e-5
    )


@pytest.mark.parametrize("kind", ["table", "tags", "images"])
def test_members_export(kind, blobs, pictures):
    runtime = pytest.importorskip("onnxruntime")
    x, y = pictures if kind == "images" else (blobs.x[:200].copy(), blobs.y[:200])
    if kind == "table":
        x[::7, 0] = np.nan
    model = VBClassifier("distance" if kind == "table" else "lvvc", members=2, epochs=2, device="cpu")
    model.fit(x, np.eye(3)[y] if kind == "tags" else y)
    to_onnx(model._predictor, Path("model.onnx"))
    for rows in (1, 40):
        fed = x[:rows].transpose(0, 3, 1, 2).astype(np.float32) if kind == "images" else x[:rows]
        probs, score, _, _ = runtime.InferenceSession("model.onnx").run(None, {"input": fed})
        np.testing.assert_allclose(probs, model.predict_proba(x[:rows]), atol=1e-4)
        np.testing.assert_allclose(score, model.ood_score(x[:rows]), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("rows", [2, 3, 5, 11])
def test_fewer_rows_than_members(blobs, rows):
    model = VBClassifier(members=8, epochs=2).fit(blobs.x[:rows], np.arange(rows) % 2)
    assert (
        np.isfinite(model.predict_proba(blobs.x[:9])).all()
        and np.isfinite(model.ood_score(blobs.x[:9])).all()
    )
