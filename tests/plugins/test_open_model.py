"""A user's own likelihood, learnt prior, global latents and objective."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive, RenyiELBO, Trace_ELBO, TraceEnum_ELBO, TraceMeanField_ELBO
from pyro.nn import PyroModule, PyroParam
from torch import nn

from pyro_vbc import Guide, InputError, Likelihood, Prior, VBClassifier, check_part
from pyro_vbc.data.readers.memory import as_examples
from pyro_vbc.evaluation import measure
from pyro_vbc.fit.prepare import prepare
from pyro_vbc.fit.screen import screen
from pyro_vbc.model import Features
from pyro_vbc.settings.config import Config
from pyro_vbc.training.train import training_step

PAGE = (Path(__file__).parents[2] / "docs" / "extending.md").read_text("utf-8")
EXAMPLES = dict(re.findall(r"```python\n# (\w+\.py)\n(.*?)```", PAGE, re.DOTALL))
QUICK = {"epochs": 6, "members": 2, "device": "cpu"}


def example(name):
    Path(name).write_text(EXAMPLES[name])
    return name


class Spread(Prior):
    """The classes' distance from the origin is a global latent, with a guide of its own."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.loc = nn.Parameter(torch.zeros(()))

    def latents(self):
        pyro.sample("length", dist.LogNormal(0.0, 1.0))

    def latents_guide(self):
        pyro.sample("length", dist.LogNormal(self.loc, 0.1))

    def directions(self):
        return self.length * torch.eye(self.num_classes, self.dim, device=self.loc.device)


@pytest.mark.parametrize(
    ("kind", "name"), [("likelihood", "prototypes.py"), ("prior", "learnt.py"), ("likelihood", "guesses.py")]
)
def test_the_documented_parts_train_save_and_load(blobs, cli, kind, name):
    assert len(EXAMPLES[name].splitlines()) < 15
    assert "keeps the contract" in cli("check", example(name)).out
    model = VBClassifier(**{kind: name}, **QUICK).fit(blobs.x, blobs.y)
    assert model.score(blobs.x_test, blobs.y_test) > 0.74
    model.save("run")
    with pytest.raises(InputError, match=f"--{kind} FILE.py"):
        VBClassifier.load("run")
    loaded = VBClassifier.load("run", "cpu", **{kind: name})
    probs = model.predict_proba(blobs.x_test[:20])
    np.testing.assert_array_equal(loaded.predict_proba(blobs.x_test[:20]), probs)
    through_pyro = measure.predict(model._predictor, model._rows(blobs.x_test[:20])).probs
    np.testing.assert_allclose(through_pyro, probs, atol=1e-5)
    np.save("new.npy", blobs.x_test[:3])
    assert cli("predict", "run", "new.npy", f"--{kind}", name).out.count("\n") == 4


def test_a_likelihood_may_be_any_distribution_over_the_classes(blobs):
    class Counts(Likelihood):
        def forward(self, z):
            return dist.Binomial(self.num_classes - 1, logits=z[..., 0])

    y = np.digitize(blobs.x[:, 0], [-0.5, 1.0])
    model = VBClassifier(likelihood=Counts(16, 3), **QUICK).fit(blobs.x, y)
    assert model.score(blobs.x, y) > 0.75


@pytest.mark.parametrize("members", [1, 4])
def test_a_global_latent_recovers_its_true_value(members):
    rng = np.random.default_rng(0)
    truth = rng.integers(3, size=2000)
    x = 8 * np.eye(3)[truth] + rng.normal(size=(2000, 3))
    y = np.where(rng.random(2000) < 0.3, rng.integers(3, size=2000), truth)
    model = VBClassifier(likelihood=example("guesses.py"), members=members, epochs=15).fit(x, y)
    share = model.sample(x[:1], 400, random_state=0).latents["share"]
    # A guess is wrong two times in three, so the posterior's standard deviation is 1.5 √(0.2 · 0.8 / 2000).
    assert share.mean() == pytest.approx(1.5 * np.mean(y != truth), abs=0.04)
    assert share.std() == pytest.approx(0.0135, rel=0.7)
    draws = model.to_arviz(x[:2], y[:2], 200)
    assert draws.posterior["share"].mean() == pytest.approx(share.mean(), abs=0.01)
    assert draws.prior["share"].std() == pytest.approx(12**-0.5, abs=0.03)
    assert draws.prior_predictive["y"].shape == (1, 200, 2)


@pytest.mark.parametrize("members", [1, 3])
def test_global_latents_count_once_an_epoch(blobs, members):
    config = Config(
        prior=Spread, likelihood="noisy", members=members, batch_size=50, kl_weight=0.5, device="cpu"
    )
    fit = prepare(screen(as_examples(blobs.x, blobs.y), config), config)
    step, batches, _ = training_step(fit.engine, fit.data, fit.engine.plan)
    x, labels, batch_rows = next(batches(0, 0))
    share = batch_rows / len(fit.data.split.train)
    for program in (step.model, step.guide):
        nodes = poutine.trace(program).get_trace(Features(step.encode(x)), labels).nodes
        assert (nodes["skill"]["scale"], nodes["length"]["scale"]) == pytest.approx((share, share / 2))
        assert nodes["skill"]["cond_indep_stack"] == ()


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_works_as_in_pyros_tutorials(harvest, parallel):
    x, y = harvest.drop(columns="grade"), harvest.grade
    model = VBClassifier(prior=Spread, likelihood=example("guesses.py"), num_draws=1024, **QUICK).fit(x, y)
    net = model.module_
    assert net.prior.loc != 0
    sites = ("y", "share", "length", "_RETURN")
    draws = Predictive(net.model, guide=net.guide, num_samples=600, return_sites=sites, parallel=parallel)(
        x[:4]
    )
    assert draws["y"].shape == (600, 4) and draws["share"].std() > 0 and draws["length"].std() > 0
    np.testing.assert_allclose(draws["_RETURN"].softmax(-1).mean(0), model.predict_proba(x[:4]), atol=0.06)
    assert Predictive(net.model, num_samples=5, parallel=parallel)(x[:4])["z"].shape == (5, 4, 16)
    elbo = Trace_ELBO(3, vectorize_particles=parallel)
    assert elbo.differentiable_loss(net.model, net.guide, net.as_tensor(x[:3]), torch.arange(3)).isfinite()


class StoredParameter(Guide):
    def forward(self, features):
        return dist.Normal(features + pyro.param("shift", torch.zeros(())), 1.0).to_event(1)


class AsPyroModule(Guide, PyroModule):
    def __init__(self, dim):
        super().__init__(dim)
        self.shift = PyroParam(torch.zeros(()))

    def forward(self, features):
        return dist.Normal(features + self.shift, 1.0).to_event(1)


class StoredDirections(Prior):
    def directions(self):
        return pyro.param("shift", torch.eye(self.num_classes, self.dim))


class BareTensor(Prior):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.vectors = torch.eye(self.num_classes, self.dim).requires_grad_()

    def directions(self):
        return self.vectors


class SamplesInForward(Likelihood):
    def forward(self, z):
        return dist.Categorical(logits=z[..., : self.num_classes] * pyro.sample("t", dist.Gamma(1.0, 1.0)))


class Batched(SamplesInForward):
    def latents(self):
        pyro.sample("bias", dist.Normal(torch.zeros(3), 1.0))


class TooManyClasses(Likelihood):
    def forward(self, z):
        return dist.Categorical(logits=z)


@pytest.mark.parametrize(
    ("kind", "part", "cause"),
    [
        ("guide", StoredParameter, "the pyro.param 'shift' would never be trained"),
        ("guide", AsPyroModule, "the pyro.param 'shift' would never be trained"),
        ("prior", StoredDirections, "the pyro.param 'shift' would never be trained"),
        ("prior", BareTensor, "self.vectors would never be trained"),
        ("likelihood", SamplesInForward, "the site 't' would have no guide"),
        ("likelihood", Batched, r"use \.to_event\(\)"),
        ("likelihood", TooManyClasses, "must sum to 1"),
    ],
)
def test_what_would_fail_silently_is_refused_with_its_cause(blobs, kind, part, cause):
    with pytest.raises(InputError, match=cause):
        VBClassifier(**{kind: part}).fit(blobs.x[:60], blobs.y[:60])
    with pytest.raises(InputError, match=cause):
        check_part(part)
    assert not pyro.get_param_store().keys()


@pytest.mark.parametrize("start", [torch.ones, lambda *shape: 0.01 * torch.randn(shape), torch.randn])
def test_a_learnt_prior_trains_from_any_start(blobs, start):
    class Learnt(Prior):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.vectors = nn.Parameter(start(self.num_classes, self.dim))

        def directions(self):
            return self.vectors

    assert VBClassifier(prior=Learnt, **QUICK).fit(blobs.x, blobs.y).score(blobs.x_test, blobs.y_test) > 0.74


@pytest.mark.parametrize(
    "elbo",
    [
        TraceEnum_ELBO(),
        TraceMeanField_ELBO(2),
        RenyiELBO(0.5, 3),
        RenyiELBO(0.0, 3, vectorize_particles=True),
    ],
    ids=lambda elbo: type(elbo).__name__,
)
def test_any_pyro_elbo_trains(blobs, elbo):
    model = VBClassifier(objective=elbo, **QUICK).fit(blobs.x, blobs.y)
    assert model.score(blobs.x_test, blobs.y_test) > 0.74
    assert not pyro.get_param_store().keys()
    model.save("run")
    loaded = VBClassifier.load("run", "cpu")
    np.testing.assert_array_equal(loaded.predict(blobs.x[:9]), model.predict(blobs.x[:9]))
    with pytest.raises(InputError, match="pass objective= again"):
        loaded.swap(blobs.x, blobs.y, guide="fvvc")


def test_a_swap_changes_the_likelihood(fitted, blobs):
    swapped = fitted.swap(blobs.x, pd.Series(blobs.y), likelihood="noisy", epochs=3)
    assert swapped.score(blobs.x_test, blobs.y_test) > 0.74
    assert swapped.rater_confusion_["all"].shape == (3, 3)
