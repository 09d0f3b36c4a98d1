"""One step of stochastic variational inference."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer import ELBO, SVI
from pyro.optim import PyroOptim
from torch import Tensor, nn

from pyro_vbc.data.targets import Targets
from pyro_vbc.model import Features, VariationalClassifier
from pyro_vbc.training import distributed
from pyro_vbc.utils.devices import PYRO_LOCK, autocast

Program = Callable[..., Any]
"""A Pyro model or guide."""


class OneOptimizer(PyroOptim):
    """One torch optimizer for all parameters. `pyro.optim` makes one per tensor, which is far slower."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer

    def __call__(self, params: Any, *args: Any, **kwargs: Any) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()


class SVIStep(nn.Module):
    """Trains a network on one batch at a time.

    This module owns every parameter and its `forward` returns the loss, so DistributedDataParallel can wrap
    it. Wrapping the encoder alone would let the head and the prior drift apart across ranks.
    """

    def __init__(
        self,
        network: VariationalClassifier,
        elbo: ELBO,
        optimizer: torch.optim.Optimizer,
        body: Callable[[Tensor], Tensor] | None = None,
        bfloat16: bool = False,
    ) -> None:
        """`body` is a compiled view of the encoder's body."""
        super().__init__()
        self.network = network
        self.elbo = elbo
        self.optimizer = optimizer
        self.in_bfloat16 = bfloat16
        self.model = network.model
        self.guide = network.guide
        # `partial` hides these two modules, whose parameters would otherwise be registered a second time.
        self.encode = partial(network.encoder.body if body is None else body)
        self.loss = partial(distributed.synchronised(self, has_unused=not network.kl_weight))
        # Given the ELBO object itself as the loss, SVI would ignore loss_and_grads.
        self.svi = SVI(self.model, self.guide, OneOptimizer(optimizer), elbo.loss, self._loss_and_grads)
        self.validate = True

    def forward(self, prepared: Tensor, targets: Targets) -> Tensor:
        """The stem's output and the targets -> the loss, summed over the rows."""
        features = Features(self._features(prepared, targets))
        return self.elbo.differentiable_loss(self.model, self.guide, features, targets)

    def _features(self, prepared: Tensor, targets: Targets) -> Tensor:
        with autocast(prepared.device, self.in_bfloat16):
            features = self.encode(prepared)
        # Half precision would stay half precision inside the distributions.
        features = features.float()
        # A blended row is encoded once, and stands in the targets under each of its two labels.
        return features if targets.weights is None else torch.cat([features, features], -2)

    def step(self, prepared: Tensor, targets: Targets, rows: int) -> float:
        """Trains on one batch and returns its mean loss. `rows` counts the rows of all ranks."""
        # Pyro's validation reads from the device some 20 times a step.
        # Shapes do not change, so only the first step is validated.
        with PYRO_LOCK, pyro.validation_enabled(self.validate), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Encountered")  # the loop reports a NaN loss itself
            self.validate = False
            return float(self.svi.step(rows, prepared, targets))

    def _loss_and_grads(self, model: Program, guide: Program, rows: int, *batch: Any) -> Tensor:
        if not hasattr(self.elbo, "differentiable_loss"):
            return self._own_loss_and_grads(rows, *batch)
        # Ranks average their gradients, so this gives the mean over all rows even when shards differ.
        loss = self.loss(*batch) * (distributed.world_size() / rows)
        loss.backward()
        return loss.detach()

    def _own_loss_and_grads(self, rows: int, prepared: Tensor, targets: Targets) -> Tensor:
        """For an ELBO that runs the backward pass itself, as `RenyiELBO` does."""
        features = self._features(prepared, targets)
        leaf = features.detach().requires_grad_()

        def guide(*arguments: Any) -> None:
            _declare_parameter(leaf, name="features")  # such an ELBO skips a program with no parameter site
            self.guide(*arguments)

        with poutine.block(hide_types=["param"]):
            loss = self.elbo.loss_and_grads(self.model, guide, Features(leaf), targets)
        features.backward(leaf.grad)
        for parameter in self.network.parameters():
            if parameter.grad is not None:
                parameter.grad /= rows
        return torch.tensor(loss / rows)


@poutine.runtime.effectful(type="param")
def _declare_parameter(value: Tensor) -> Tensor:
    """A parameter site that leaves Pyro's global store alone."""
    return value
