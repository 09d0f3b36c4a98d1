"""Run by test_distributed.py, alone and as two ranks: trains on fixed noise and saves every parameter."""

import sys
from dataclasses import replace

import numpy as np
import torch
from pyro import distributions as dist
from pyro_vbc.guides.lvvc import LVVC

from pyro_vbc.data.readers.memory import as_examples
from pyro_vbc.fit.fit import trained
from pyro_vbc.fit.prepare import prepare
from pyro_vbc.fit.screen import screen
from pyro_vbc.settings.config import Config
from pyro_vbc.training import distributed


class SharedNoise(dist.Normal):
    def rsample(self, sample_shape=()):
        noise = torch.randn(10, 64, generator=torch.Generator().manual_seed(0))
        return self.loc + self.scale * noise.view(10, *[1] * (self.loc.ndim - 2), 64)

    def expand(self, shape, _instance=None):
        return SharedNoise(self.loc.expand(shape), self.scale.expand(shape))


class Fixed(LVVC):
    def forward(self, features):
        q = super().forward(features).base_dist
        return SharedNoise(q.loc, q.scale).to_event(1)


class Point(LVVC):
    def forward(self, features):
        loc, scale = self.moments(features)
        return dist.Delta(loc + scale, event_dim=1)


def weights(x, y, config):
    torch.manual_seed(0)
    return trained(prepare(screen(as_examples(x, y), Config()), config)).engine.network.state_dict()


def parameters():
    x = np.random.default_rng(0).normal(size=(99, 4))
    # Batches of 11 rows: one rank gets six and the other five.
    settings = {"epochs": 2, "batch_size": 11, "val_size": 0, "conformal_size": 0, "dropout": 0.0}
    settings |= {"members": 1, "encoder": "mlp"}
    config = Config(
        num_particles=10,
        guide=Fixed,
        device="cpu",
        prior="free",
        learn_scale=True,
        optimizer="sgd",
        **settings,
    )
    found = {}
    for name, y in (("classes", x.argmax(1)), ("label sets", x > 0)):
        found[name] = weights(x, y, config)
    # Without the KL term, the prior's parameters get no gradient.
    found["no KL term"] = weights(x, x.argmax(1), replace(config, kl_weight=0.0))
    # Members, with no noise in z, so that the ranks' own random numbers play no part.
    settings |= {
        "members": 3,
        "encoder": "tabular",
        "val_size": None,
        "input_dropout": 0.0,
        "optimizer": "sgd",
    }
    return found | {"members": weights(x, x.argmax(1), Config(guide=Point, device="cpu", **settings))}


if __name__ == "__main__":
    with distributed.process_group(torch.device("cpu")):
        torch.save(parameters(), f"{sys.argv[1]}-{distributed.rank()}.pt")
