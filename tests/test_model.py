import math

import pyro
import pytest
import torch
from pyro import poutine
from pyro.distributions.testing.fakes import NonreparameterizedNormal
from pyro.infer import SVI, Predictive, Trace_ELBO
from torch.distributions import Categorical, Independent, MixtureSameFamily, Normal

from pyro_vbc import VBClassifier
from pyro_vbc.data.targets import Targets
from pyro_vbc.inference.distributions import DiagonalNormal
from pyro_vbc.inference.elbo import make_elbo
from pyro_vbc.training.svi import OneOptimizer, SVIStep


def paper_kl(net, x, y, guide):
    """Equations 10 and 13, summed over the rows."""
    q = net.posterior(x).base_dist
    gap = (q.loc - net.prior.means()[y]) ** 2
    return gap.sum() / 2 if guide == "fvvc" else (-(q.scale**2).log() - 1 + gap + q.scale**2).sum() / 2


def loss_and_gradient(loss, net):
    gradients = torch.autograd.grad(loss, list(net.parameters()), allow_unused=True, materialize_grads=True)
    return torch.cat([loss.detach()[None], *(g.flatten() for g in gradients)])


@pytest.mark.parametrize("guide", ["lvvc", "fvvc"])
@pytest.mark.parametrize("prior", ["orthogonal", "free"])
@pytest.mark.parametrize(("objective", "particles", "error"), [("paper", 3, 1e-4), ("elbo", 20_000, 0.02)])
def test_kl_term_and_its_gradients_match_the_paper(network, guide, prior, objective, particles, error):
    net, x, y = network(guide, prior), torch.randn(6, 5), torch.tensor([0, 1, 2, 2, 1, 0])

    def measured(weight):
        net.kl_weight = weight
        torch.manual_seed(1)
        loss = make_elbo(objective, particles, 1).differentiable_loss(net.model, net.guide, x, y)
        return loss_and_gradient(loss, net)

    expected = 0.3 * loss_and_gradient(paper_kl(net, x, y, guide), net)
    assert (measured(0.3) - measured(0) - expected).norm() < error * expected.norm()


@pytest.mark.parametrize(("draws", "rows", "k", "classes"), [(2, 3, 4, 5), (4, 4, 4, 4), (1, 3, 2, 2)])
@pytest.mark.parametrize("multilabel", [False, True])
@pytest.mark.parametrize("objective", ["elbo", "paper"])
def test_objectives_equal_their_formulas(network, draws, rows, k, classes, multilabel, objective):
    layers = [[classes - 1], list(range(classes - 1))] if multilabel else None
    net, x = network(k=k, classes=classes, layers=layers, kl_weight=0.5), torch.randn(rows, 5)
    y = torch.randint(2, (rows, classes)).float() if multilabel else torch.randint(classes, (rows,))
    torch.manual_seed(2)
    with pyro.validation_enabled(False):
        elbo = make_elbo(objective, draws, net.max_plate_nesting)
        loss = elbo.differentiable_loss(net.model, net.guide, x, y)

    torch.manual_seed(2)
    q, p = net.q(net.encoder(x)), net.prior(y)
    z = q.rsample((draws,))
    likelihood = net.likelihood.log_prob(net.likelihood.logits(z, y), y)
    if objective == "elbo":
        expected = (0.5 * (q.log_prob(z) - p.log_prob(z)) - likelihood).mean(0).sum()
    else:
        expected = (0.5 * torch.distributions.kl_divergence(q, p) - likelihood.exp().mean(0).log()).sum()
    torch.testing.assert_close(loss, expected)


def test_two_models_in_one_process_both_train_and_encode_once_a_step(network):
    x = torch.randn(64, 5)
    y, nets, calls = x[:, :3].argmax(1), [network(kl_weight=0.1), network("fvvc", kl_weight=0.1)], []
    nets[0].encoder.body.register_forward_hook(lambda *_: calls.append(1))
    steps = [SVIStep(n, make_elbo("elbo", 10, 1), torch.optim.Adam(n.parameters(), 0.05)) for n in nets]
    losses = torch.tensor([[step.step(x, Targets(y), 64) for step in steps] for _ in range(60)])
    assert (losses[-1] < losses[0] / 2).all()
    assert len(calls) == 60
    assert not pyro.get_param_store().keys()


def test_a_fit_takes_its_steps_by_svi_with_trace_elbo(blobs, monkeypatch):
    calls = []
    for kind, method in ((SVI, "step"), (Trace_ELBO, "differentiable_loss")):
        original = getattr(kind, method)
        monkeypatch.setattr(
            kind, method, lambda self, *a, run=original: calls.append(type(self)) or run(self, *a)
        )
    VBClassifier(epochs=2, batch_size=25, members=1, val_size=0, conformal_size=0).fit(
        blobs.x[:100], blobs.y[:100]
    )
    assert calls == [SVI, Trace_ELBO] * 8


@pytest.mark.parametrize("layers", [None, [[0, 2], [1]]])
def test_a_pyro_user_can_bring_their_own_svi_and_predictive(network, layers):
    net, x = network(layers=layers), torch.randn(7, 5)
    y = torch.randint(2, (7, 3)).float() if layers else torch.randint(3, (7,))
    before = net.q.loc.weight.clone()
    SVI(
        net.model,
        net.guide,
        OneOptimizer(torch.optim.Adam(net.parameters())),
        Trace_ELBO().differentiable_loss,
    ).step(x, y)
    assert not torch.equal(before, net.q.loc.weight)
    for parallel in (False, True):
        sites = Predictive(net.model, guide=net.guide, num_samples=6, parallel=parallel)(x)
        assert sites["z"].shape == ((6, 7, 1, 4) if layers else (6, 7, 4))
        assert net.likelihood.sampled_labels(sites).shape == (6, *y.shape)


def test_the_guide_ignores_labels(network):
    net, x = network(), torch.randn(4, 5)
    draws = []
    for y in (None, torch.zeros(4).long(), torch.ones(4).long()):
        torch.manual_seed(0)
        draws.append(poutine.trace(net.guide).get_trace(x, y).nodes["z"]["value"])
    assert torch.equal(draws[0], draws[1]) and torch.equal(draws[0], draws[2])


@pytest.mark.parametrize("unit", [False, True])
def test_the_lean_gaussian_equals_torchs_in_value_and_gradient(unit):
    loc, scale = torch.randn(5, 3, requires_grad=True), (torch.rand(5, 3) + 0.5).requires_grad_()
    found = []
    lean, plain = (
        DiagonalNormal(loc, None if unit else scale),
        Independent(Normal(loc, 1.0 if unit else scale), 1),
    )
    for q in (lean.expand((7, 5)), plain.expand((7, 5))):
        torch.manual_seed(0)
        z = q.rsample()
        value = q.log_prob(z) + 2 * q.log_prob(z + 1) + z.square().sum(-1)
        found.append((value, torch.autograd.grad(value.sum(), (loc,) if unit else (loc, scale))))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def test_the_marginal_prior_is_the_mixture_of_the_classes(network):
    prior, weights, z = network().prior, torch.tensor([0.2, 0.5, 0.3]), torch.randn(9, 4)
    reference = MixtureSameFamily(Categorical(weights), Independent(Normal(prior.means(), 1.0), 1))
    torch.testing.assert_close(prior.marginal(weights).log_prob(z), reference.log_prob(z))
    torch.testing.assert_close(
        prior.marginal(weights).sample((40_000,)).mean(0), reference.mean, atol=0.04, rtol=0
    )


def test_the_prior_mean_of_a_label_set(network):
    prior = network().prior
    means = prior(torch.tensor([[0.0, 0, 0], [0, 1, 0], [1, 0, 1]])).mean
    u = prior.means()
    torch.testing.assert_close(means, torch.stack([0 * u[0], u[1], (u[0] + u[2]) / math.sqrt(2)]))


@pytest.mark.parametrize("reparameterised", [True, False])
@pytest.mark.parametrize("kl_weight", [0.0, 0.4])
def test_our_elbo_is_pyros_in_value_and_gradient(network, reparameterised, kl_weight):
    net, x, y = network(kl_weight=kl_weight), torch.randn(6, 5), torch.arange(6) % 3
    kind = pyro.distributions.Normal if reparameterised else NonreparameterizedNormal
    net.q.forward = lambda features: kind(*net.q.moments(features)).to_event(1)
    found = []
    for elbo in (make_elbo("elbo", 4, 1), Trace_ELBO(4, max_plate_nesting=1, vectorize_particles=True)):
        torch.manual_seed(1)
        found.append(loss_and_gradient(elbo.differentiable_loss(net.model, net.guide, x, y), net))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
