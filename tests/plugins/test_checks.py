import re
from pathlib import Path

import pyro.distributions as dist
import pytest
import torch
from torch.distributions import Normal

from pyro_vbc import Guide, InputError, Prior, TrainingDiverged, VBClassifier, check_part
from pyro_vbc.inference.distributions import from_noise
from pyro_vbc.plugins import registry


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


def flow_guide(name):
    class Flow(Guide):
        def __init__(self, dim):
            super().__init__(dim)
            self.flow = getattr(dist.transforms, name)(*[dim] * (1 + name.startswith("conditional")))

        def forward(self, features):
            flow = self.flow.condition(features) if name.startswith("conditional") else self.flow
            return dist.TransformedDistribution(dist.Normal(features, 1.0).to_event(1), [flow])

    return Flow


@pytest.mark.parametrize(
    "name", ["affine_autoregressive", "conditional_planar", "radial", "spline", "neural_autoregressive"]
)
@pytest.mark.parametrize("members", [1, 2])
def test_pyros_flows_are_guides(blobs, name, members):
    guide, x = flow_guide(name), blobs.x_test[:200]
    assert check_part(guide) == ["Flow"]
    model = VBClassifier(guide, members=members, epochs=4, num_draws=16, latent_dim=4, device="cpu")
    assert model.fit(blobs.x[:300], blobs.y[:300]).score(x, blobs.y_test[:200]) > 0.55
    model.save("run")
    assert (VBClassifier.load("run", "cpu", guide=guide).predict_proba(x) == model.predict_proba(x)).all()


def test_a_flow_that_has_been_used_can_be_passed_in_and_an_edited_one_is_refused(blobs):
    class Shifted(flow_guide("planar")):
        def forward(self, features):
            return super().forward(features + 1)

    (used := flow_guide("planar")(4))(torch.randn(3, 4)).rsample()
    VBClassifier(used, members=1, epochs=1).fit(blobs.x[:99], blobs.y[:99]).save("run")
    with pytest.raises(InputError, match="different outputs"):
        VBClassifier.load("run", guide=Shifted)


class ThreeClasses(Prior):
    def directions(self):
        return torch.eye(3, self.dim, device=self.log_scale.device)


class OnlyClasses(ThreeClasses):
    def forward(self, y):
        return dist.Normal(self.means()[y], 1.0).to_event(1)


class OnlySets(ThreeClasses):
    def forward(self, y):
        return dist.Normal(y @ self.means(), 1.0).to_event(1)


@pytest.mark.parametrize(
    ("prior", "limits"),
    [(ThreeClasses, ""), (OnlyClasses, " and one class a row"), (OnlySets, " and label sets")],
)
@pytest.mark.parametrize("sets", [False, True])
def test_the_check_and_fit_agree_on_what_a_prior_serves(blobs, prior, limits, sets):
    assert check_part(prior) == [f"{prior.__name__} (only for 3 classes{limits})"]
    x, y = blobs.x[:99], blobs.x[:99, :3] > 0.5 if sets else blobs.y[:99]
    model = VBClassifier(prior=prior, members=2, epochs=1)
    if limits and sets != ("sets" in limits):
        with pytest.raises(InputError, match="breaks the contract"):
            model.fit(x, y)
    else:
        model.fit(x, y).save("run")
        assert (VBClassifier.load("run", prior=prior).predict(x) == model.predict(x)).all()


def test_a_prior_for_other_classes_is_refused_before_training(blobs):
    with pytest.raises(InputError, match="ThreeClasses breaks the contract"):
        VBClassifier(prior=ThreeClasses).fit(blobs.x[:200], torch.arange(200) % 10)


@pytest.mark.parametrize("batch_size", [16, 200])
@pytest.mark.parametrize("validated", [None, True])
def test_a_nan_gradient_is_divergence(blobs, batch_size, validated):
    class Kinked(Guide):
        def forward(self, features):
            loc = features + (features - features).sqrt()  # 0, with a gradient of NaN
            return dist.Normal(loc, 1.0, validate_args=validated).to_event(1)

    with pytest.raises(InputError, match="gradient"):
        check_part(Kinked)
    with pytest.raises(TrainingDiverged, match="its gradient stopped being finite in epoch 1"):
        VBClassifier(Kinked, members=1, batch_size=batch_size).fit(blobs.x[:200], blobs.y[:200])


def test_the_parts_in_the_docs_keep_the_contract_and_train(blobs):
    page = (Path(__file__).parents[2] / "docs" / "extending.md").read_text("utf-8")
    for name, source in re.findall(r"```python\n# (\S+)\n(.*?)```", page, re.DOTALL):
        Path(name).write_text(source)
    assert [*map(check_part, ("mine.py", "flow.py", "arc.py"))] == [["HeavyTailed"], ["Planar"], ["Arc"]]
    model = VBClassifier("flow.py", "arc.py", members=2, epochs=5).fit(blobs.x[:300], blobs.y[:300])
    assert model.score(blobs.x_test, blobs.y_test) > 0.7
