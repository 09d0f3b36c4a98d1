"""Parts that researchers write: plates, Bayesian last layers, spheres and priors that start badly."""

import re
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from scipy import stats
from torch import nn

from pyro_vbc import Guide, InputError, Likelihood, Prior, VBClassifier, check_part, compare
from pyro_vbc.plugins import registry

PAGE = (Path(__file__).parents[2] / "docs" / "extending.md").read_text("utf-8")
QUICK = {"epochs": 10, "members": 2, "device": "cpu"}
RNG = np.random.default_rng(0)
Y = RNG.integers(4, size=400)
X = 5 * np.eye(4)[Y] + RNG.normal(size=(400, 4))


@pytest.fixture
def families():
    Path("families.py").write_text(re.search(r"# families\.py\n(.*?)```", PAGE, re.DOTALL)[1])
    return registry.loaded("prior", "families.py")


def test_latents_in_nested_plates_have_the_hierarchys_density(families):
    prior = families(6, 5).find_latents()
    trace = poutine.trace(lambda: prior.sampled(prior.latents)).get_trace()
    family, relative = (trace.nodes[name]["value"].numpy() for name in ("family", "relative"))
    assert (family.shape, relative.shape) == ((3, 1, 5), (3, 2, 5))
    expected = stats.norm.logpdf(family).sum() + stats.norm.logpdf(relative, family, 0.5).sum()
    assert trace.log_prob_sum().item() == pytest.approx(expected, rel=1e-5)


def test_a_hierarchy_trains_saves_and_reaches_arviz(families):
    assert check_part(families) == ["Families"]
    model = VBClassifier(prior=families, **QUICK).fit(X[:300], Y[:300])
    model.save("run")
    assert VBClassifier.load("run", prior=families).score(X[300:], Y[300:]) > 0.95
    assert model.to_arviz(X[:3], num_samples=8).posterior["relative"].shape[:4] == (1, 8, 2, 2)


class LastLayer(Likelihood):
    def latents(self):
        with pyro.plate("classes", self.num_classes):
            pyro.sample("weight", dist.Normal(self.offset.new_zeros(self.dim), 1.0).to_event(1))

    def forward(self, z):
        return dist.Categorical(logits=z @ self.weight.T)


class Point(Guide):
    def forward(self, features):
        return dist.Delta(features, event_dim=1)


def test_epistemic_uncertainty_is_the_disagreement_of_the_global_latents():
    model = VBClassifier(Point, likelihood=LastLayer, kl_weight=0, **QUICK | {"members": 1}).fit(
        X[:60], Y[:60]
    )
    between = np.full((1, 4), 2.5)
    probs = model.sample(between, num_samples=1000).probs[:, 0]
    expected = stats.entropy(probs.mean(0)) - stats.entropy(probs, axis=1).mean()
    assert expected > 0.01
    assert model.uncertainty(between)["epistemic"][0] == pytest.approx(expected, rel=0.4)


class Sphere(Prior):
    def directions(self):
        return torch.eye(self.num_classes, self.dim, device=self.log_scale.device)

    def forward(self, y):
        return dist.ProjectedNormal(self.means()[y])

    def marginal(self, frequencies):
        return dist.MixtureSameFamily(dist.Categorical(frequencies), dist.ProjectedNormal(self.means()))


class OnSphere(Guide):
    def forward(self, features):
        return dist.ProjectedNormal(4 * features)


def test_a_prior_on_the_sphere_needs_a_guide_on_it():
    assert check_part(Sphere(4, 4)) == ["Sphere (only for one class a row)"]
    with pytest.raises(InputError, match="Sphere allows z only on Sphere, and LVVC draws it elsewhere"):
        VBClassifier(prior=Sphere, latent_dim=4, **QUICK).fit(X, Y)
    model = VBClassifier(OnSphere, prior=Sphere, latent_dim=4, **QUICK).fit(X[:300], Y[:300])
    assert compare({"sphere": model}, X[300:], Y[300:], ood=10 * X[300:])["accuracy"].item() > 0.9


@pytest.mark.parametrize("jitter", [0, 0.02])
def test_a_learnt_prior_may_start_in_equal_pairs(jitter):
    class Pairs(Prior):
        def __init__(self, num_classes, dim, scale, learn_scale):
            super().__init__(num_classes, dim, scale, learn_scale)
            start = torch.eye(dim)[torch.arange(num_classes) // 2]
            self.vectors = nn.Parameter(start + jitter * torch.randn(num_classes, dim))

        def directions(self):
            return self.vectors

    assert VBClassifier(prior=Pairs, **QUICK).fit(X[:300], Y[:300]).score(X[300:], Y[300:]) > 0.95
