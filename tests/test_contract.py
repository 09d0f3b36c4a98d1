from pathlib import Path

import pyro.distributions as dist
import pytest
import torch
from torch.distributions import Normal

from pyro_vbc import Guide, InputError, Prior, VBClassifier, check_part, registry
from pyro_vbc.distributions import from_noise


@pytest.mark.parametrize(("kind", "name"), [(k, n) for k in ("guide", "prior") for n in registry.names(k)])
def test_every_variant_keeps_the_contract(kind, name):
    assert check_part(name) == [registry.find(kind, name).__name__]


class NoEvent(Guide):
    def forward(self, features):
        return dist.Normal(features, 1.0)


class NotPyro(Guide):
    def forward(self, features):
        return torch.distributions.Independent(Normal(features, 1.0), 1)


class Detached(Guide):
    def forward(self, features):
        return dist.Normal(features.detach(), 1.0).to_event(1)


class ReadsItsBatch(Guide):
    def forward(self, features):
        return dist.Normal(features - features.mean(0), 1.0).to_event(1)


class LooseState(Guide):
    def __init__(self, dim):
        super().__init__(dim)
        self.shift = torch.randn(dim)

    def forward(self, features):
        return dist.Normal(features + self.shift, 1.0).to_event(1)


class UnusedParameter(Guide):
    def __init__(self, dim):
        super().__init__(dim)
        self.spare = torch.nn.Parameter(torch.ones(1))

    def forward(self, features):
        return dist.Normal(features, 1.0).to_event(1)


class NoMean(Guide):
    def forward(self, features):
        return dist.Cauchy(features, 1.0).to_event(1)


class Transposed(Prior):
    def directions(self):
        return torch.eye(self.dim, self.num_classes)


class StaleMarginal(Prior):
    def directions(self):
        return torch.eye(self.num_classes, self.dim)

    def forward(self, y):
        return dist.Normal(super().forward(y).mean, 2.0).to_event(1)


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (NoEvent, "to_event"),
        (NotPyro, "a Pyro distribution"),
        (NoMean, "must be finite"),
        (Detached, "carry a gradient"),
        (ReadsItsBatch, "that row alone"),
        (LooseState, "parameters and buffers"),
        (UnusedParameter(3), "no finite gradient for q.spare"),
        (Transposed, r"\[C, k\], and has \[12, 4\]"),
        (StaleMarginal, "marginal"),
        (torch.nn.Linear(2, 2), "must be a subclass"),
        ("svm", "none of"),
    ],
)
def test_a_broken_part_is_told_which_rule_it_breaks(part, message):
    with pytest.raises(InputError, match=message):
        check_part(part)


@pytest.mark.parametrize(
    ("guide", "message"),
    [(NoEvent, "to_event"), (lambda: 0, "must be built as"), (Transposed, "is no guide")],
)
def test_fit_names_a_plain_mistake_before_it_trains(blobs, guide, message):
    with pytest.raises(InputError, match=message):
        VBClassifier(guide).fit(blobs.x[:99], blobs.y[:99])


def test_a_file_dropped_into_guides_is_found_by_name(monkeypatch, tmp_path, own_guide):
    import pyro_vbc.guides

    monkeypatch.setattr(pyro_vbc.guides, "__path__", [*pyro_vbc.guides.__path__, str(tmp_path)])
    assert "mine" in registry.names("guide") and check_part("mine") == ["Mine"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = (", "does not load: SyntaxError"),
        ("import nowhere", "nowhere"),
        ("x = 1", "defines no subclass"),
    ],
)
def test_a_file_that_holds_no_part_is_refused(refused, source, message):
    Path("bad.py").write_text(source)
    assert message in refused("check", "bad.py")


@pytest.mark.parametrize(("classes", "dim"), [(2, 1), (5, 4), (5, 5), (10, 64)])
def test_the_simplex_has_the_widest_equal_angles(classes, dim):
    u = registry.find("prior", "simplex")(classes, dim).directions()
    torch.testing.assert_close(u @ u.T, (classes * torch.eye(classes) - 1) / (classes - 1), atol=1e-5, rtol=0)
    with pytest.raises(InputError, match="needs a latent_dim"):
        registry.find("prior", "simplex")(dim + 2, dim)


def test_the_mixture_prior_is_the_mean_of_its_modes():
    prior, y, z = registry.find("prior", "mixture")(4, 16), torch.tensor([3, 0]), torch.randn(2, 16)
    each = Normal(prior.modes()[y], 1.0).log_prob(z[:, None]).sum(-1).double()
    torch.testing.assert_close(prior(y).log_prob(z), each.exp().mean(1).log().float())
    assert torch.pdist(prior.modes()[0]).min() > 2


def test_shared_noise_gives_a_low_rank_gaussian_its_covariance():
    q = dist.LowRankMultivariateNormal(torch.randn(3, 5), torch.randn(3, 5, 2), torch.rand(3, 5) + 0.1)
    root = (from_noise(q, torch.eye(5)) - q.loc).permute(1, 2, 0)
    torch.testing.assert_close(root @ root.mT, q.covariance_matrix, atol=1e-4, rtol=1e-4)


def test_the_distance_guide_widens_only_beyond_the_familiar_rows():
    guide, features = registry.find("guide", "distance")(3).eval(), torch.randn(20_000, 3)
    y = torch.arange(20_000) % 2
    guide.observe(features + 50 * y[:, None], y)
    radius = 7.8147**0.5  # chi-squared with 3 degrees of freedom, at 0.95
    probes = torch.tensor([[0.0, 0, 0], [50, 50, 51], [4 * radius, 0, 0]])
    torch.testing.assert_close(guide(probes).stddev[:, 0], torch.tensor([1.0, 1, 8]), rtol=0.05, atol=0)
