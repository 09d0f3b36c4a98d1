"""Baselines that draw logits in their own way: ensembles, MC dropout, Laplace and vbll.

Each is dressed as a variational classifier whose z is an embedding followed by one draw of the logits.
The temperature, the OOD score and every analysis then treat it exactly as they treat ours.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from baselines.losses import OtherLoss
from pyro_vbc.errors import import_extra
from pyro_vbc.inference.base import Guide
from pyro_vbc.inference.encoder import Encoder
from pyro_vbc.likelihoods.categorical import CategoricalLikelihood
from pyro_vbc.model import VariationalClassifier
from pyro_vbc.priors.orthogonal import OrthogonalPrior
from pyro_vbc.utils.devices import seeded

DROPOUT = 0.5
Sampler = Callable[[Tensor, Tensor], Tensor]
"""(the stem's output, the embedding [B, k]) -> logits [S, B, C]"""


class _Listed(Distribution):
    """The draws that were made already, in their order."""

    def __init__(self, z: Tensor) -> None:
        self.z = z
        super().__init__(z.shape[1:2], z.shape[2:], validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self.z.mean(0)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.z[torch.arange(sample_shape[0]) % len(self.z)]


class _Unpack(Guide):
    def __init__(self, dim: int, num_classes: int) -> None:
        super().__init__(dim)
        self.num_classes = num_classes

    def forward(self, features: Tensor) -> Distribution:
        logits = features[:, self.dim :].unflatten(1, (-1, self.num_classes)).transpose(0, 1)
        return _Listed(torch.cat([features[:, : self.dim].expand(len(logits), -1, -1), logits], -1))


class _Packing(nn.Module):
    """The stem's output -> the members' embeddings, followed by all draws of the logits."""

    def __init__(self, members: list[VariationalClassifier], sampler: Sampler) -> None:
        super().__init__()
        self.members, self.sampler = nn.ModuleList(members), sampler

    def views(self, prepared: Tensor) -> tuple[Tensor, Tensor]:
        each = [member.encoder.views(prepared) for member in self.members]  # type: ignore[operator, union-attr]
        embedding = torch.cat([features for features, _ in each], 1)
        with seeded(0, prepared.device):
            logits = self.sampler(prepared, embedding)
        return torch.cat([embedding, logits.transpose(0, 1).flatten(1)], 1), each[0][1]

    def forward(self, prepared: Tensor) -> Tensor:
        return self.views(prepared)[0]


class _PackingEncoder(Encoder):
    body: _Packing

    def views(self, prepared: Tensor) -> tuple[Tensor, Tensor]:
        return self.body.views(prepared)


def dressed(members: list[VariationalClassifier], sampler: Sampler) -> VariationalClassifier:
    first = members[0]
    dim, classes = first.q.dim * len(members), first.likelihood.num_classes
    likelihood = CategoricalLikelihood(dim + classes, classes)
    likelihood.head.weight.data = nn.functional.pad(torch.eye(classes), (dim, 0))
    likelihood.head.bias.data.zero_()
    encoder = _PackingEncoder(first.encoder.stem, _Packing(members, sampler))
    network = VariationalClassifier(
        encoder, _Unpack(dim, classes), OrthogonalPrior(classes, dim + classes), likelihood
    )
    return network.to(first.likelihood.temperature.device).eval()


def _head(network: VariationalClassifier) -> nn.Module:
    return network.likelihood.get_submodule("head")


def ensemble(members: list[VariationalClassifier], *_: Any) -> Sampler:
    def sampler(prepared: Tensor, embedding: Tensor) -> Tensor:
        return torch.stack(
            [_head(m)(own) for m, own in zip(members, embedding.chunk(len(members), 1), strict=True)]
        )

    return sampler


def add_dropout(network: VariationalClassifier, rows: int) -> None:
    """After each convolution but a ResNet's first and those that end a block, and before the head."""
    body = network.encoder.body
    for name, module in list(body.named_modules()):
        if isinstance(module, nn.Sequential) and module is not body and isinstance(module[0], nn.Conv2d):
            if name.endswith(".first") or isinstance(module[-1], nn.ReLU):
                module.add_module("dropout", nn.Dropout(DROPOUT))
        elif isinstance(module, nn.Dropout) and module.p:
            module.p = DROPOUT
    add_last_dropout(network, rows)


def add_last_dropout(network: VariationalClassifier, rows: int) -> None:
    assert isinstance(network.encoder.body, nn.Sequential)
    network.encoder.body.add_module("last_dropout", nn.Dropout(DROPOUT))


def mc_dropout(members: list[VariationalClassifier], draws: int, *_: Any) -> Sampler:
    noisy = copy.deepcopy(members[0].encoder.body).eval()
    for module in noisy.modules():
        module.train(isinstance(module, nn.Dropout))
    return lambda prepared, _: torch.stack([_head(members[0])(noisy(prepared)) for _ in range(draws)])


def last_layer_dropout(members: list[VariationalClassifier], draws: int, *_: Any) -> Sampler:
    return lambda _, embedding: _head(members[0])(
        nn.functional.dropout(embedding.expand(draws, -1, -1), DROPOUT)
    )


def laplace(
    members: list[VariationalClassifier], draws: int, train: tuple[Tensor, Tensor], val: tuple[Tensor, Tensor]
) -> Sampler:
    """laplace-torch on the head. `train` and `val` are (embeddings, classes); `val` picks the prior."""
    library, head = import_extra("laplace", "peers", "the method laplace"), copy.deepcopy(_head(members[0]))
    posterior = library.Laplace(nn.Sequential(head), "classification", "all", "kron")
    with torch.enable_grad():
        posterior.fit(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*train), 256))
    classes = members[0].likelihood.num_classes

    def logits(weights: Tensor, embedding: Tensor) -> Tensor:
        matrices = weights[:, :-classes].unflatten(1, (classes, -1))
        return embedding @ matrices.mT + weights[:, None, -classes:]

    candidates = []
    for precision in torch.logspace(-2, 5, 15).tolist():
        posterior.prior_precision = precision
        candidates.append(posterior.sample(draws))

    def nll(weights: Tensor) -> float:
        return float(
            nn.functional.nll_loss(
                logits(weights, val[0]).log_softmax(-1).logsumexp(0), val[1], reduction="sum"
            )
        )

    chosen = partial(logits, min(candidates, key=nll))
    return lambda _, embedding: chosen(embedding)


class VBLL(OtherLoss):
    """The discriminative layer of "Variational Bayesian Last Layers", trained by its own bound."""

    def __init__(self, dim: int, num_classes: int, rows: int) -> None:
        super().__init__(dim, num_classes)
        library = import_extra("vbll", "peers", "the method vbll")
        self.layer = library.DiscClassification(dim, num_classes, 1 / rows, "diagonal")
        self.head = nn.Linear(dim, num_classes, bias=False)
        self.head.weight = self.layer.W_mean

    def loss(self, z: Tensor, y: Tensor) -> Tensor:
        return self.layer(z).train_loss_fn(y).expand(len(y))


def vbll(members: list[VariationalClassifier], draws: int, *_: Any) -> Sampler:
    layer: Any = members[0].likelihood.get_submodule("layer")
    return lambda _, embedding: layer.logit_predictive(embedding).rsample(torch.Size([draws]))
