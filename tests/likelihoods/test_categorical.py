import numpy as np
import pytest
import torch
from pyro import distributions as dist

from pyro_vbc.inference.base import Likelihood
from pyro_vbc.likelihoods.categorical import CategoricalLikelihood


class Coins(Likelihood):
    """The class is the number of heads among C - 1 tosses."""

    def forward(self, z):
        return dist.Binomial(self.num_classes - 1, logits=z[..., 0])


def test_a_likelihood_needs_only_its_forward():
    likelihood, z, y = Coins(4, 3), torch.randn(5, 7, 4), torch.arange(7) % 3
    heads = z[..., 0].sigmoid()
    expected = torch.stack([(1 - heads) ** 2, 2 * heads * (1 - heads), heads**2], -1)
    torch.testing.assert_close(likelihood.probs(z), expected.mean(0))
    log_probs = expected[:, torch.arange(7), y].log()
    torch.testing.assert_close(likelihood.marginal_log_prob(z, y), log_probs)
    torch.testing.assert_close(likelihood.to_observe(z, likelihood.logits(z)).log_prob(y), log_probs)


@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_the_categoricals_shortcuts_equal_what_its_forward_gives(temperature):
    fast, z = CategoricalLikelihood(4, 3), torch.randn(5, 7, 4)
    plain = type("Plain", (Likelihood,), {"forward": lambda _, z: fast(z)})(4, 3)
    for likelihood in (fast, plain):
        likelihood.temperature.fill_(temperature)
        likelihood.offset.copy_(torch.tensor([0.5, 0.0, -1.0]))
    np.testing.assert_allclose(fast.probs(z).detach(), plain.probs(z).detach(), atol=1e-6)
