"""One step of stochastic variational inference."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer import SVI, Trace_ELBO
from pyro.optim import PyroOptim
from torch import Tensor, nn

from pyro_vbc.devices import PYRO_LOCK, autocast
from pyro_vbc.model import VariationalClassifier
from pyro_vbc.training import distributed


class OneOptimizer(PyroOptim):
    """One torch optimizer for all parameters. `pyro.optim` makes one a tensor, which is far slower."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer

    def __call__(self, params: Any, *args: Any, **kwargs: Any) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()


class SVIStep(nn.Module):
    """Owns every parameter, and `forward` returns the loss: that is what DistributedDataParallel must wrap.

    Wrapped around the encoder alone, it would let the head and the prior drift apart across ranks.
    """

    def __init__(
        self,
        network: VariationalClassifier,
        elbo: Trace_ELBO,
        optimizer: torch.optim.Optimizer,
        body: Callable[[Tensor], Tensor] | None = None,
        bfloat16: bool = False,
        unknowns: bool | None = None,
    ) -> None:
        """`body` is a compiled view of the encoder's. `unknowns` says whether any label is NaN."""
        super().__init__()
        self.network, self.elbo, self.optimizer, self.in_bfloat16 = network, elbo, optimizer, bfloat16
        # Both are wrapped, or their parameters would be registered a second time.
        self.encode = partial(network.encoder.body if body is None else body)
        self.loss = partial(distributed.synchronised(self, has_unused=not network.kl_weight))
        # Given the ELBO object itself as the loss, SVI would ignore loss_and_grads.
        self.svi = SVI(network.model, network.guide, OneOptimizer(optimizer), elbo.loss, self._loss_and_grads)
        self.validate, self.unknowns = True, unknowns

    def forward(self, prepared: Tensor, y: Tensor, borrowed: Tensor | None = None) -> Tensor:
        """The stem's output and the labels -> the loss, summed over the rows."""
        with autocast(prepared.device, self.in_bfloat16):
            features = self.encode(prepared)
        # Half precision would stay half precision inside the distributions.
        features, model, guide = features.float(), self.network.model, self.network.guide
        if borrowed is not None:
            # A blended row counts once under each of its two labels, in proportion. Under a Gaussian prior
            # that is, up to a constant, the KL term toward the blend of the two means.
            axis = borrowed.ndim - 1
            features, y = torch.cat([features, features], axis), torch.cat([y, y.roll(1, axis)], axis)
            shares = torch.cat([1 - borrowed, borrowed], axis).clamp(min=1e-9)  # Pyro refuses a scale of 0
            shares = shares.view(*shares.shape, *[1] * self.network.likelihood.plate_nesting)
            model, guide = poutine.scale(model, shares), poutine.scale(guide, shares)
        return self.elbo.differentiable_loss(model, guide, features, y, True)

    def step(self, prepared: Tensor, y: Tensor, rows: int, borrowed: Tensor | None = None) -> float:
        """Trains on one batch and returns its mean loss. `rows` counts the rows of all ranks."""
        # Validation reads from the device some 20 times a step. Shapes do not change, so once is enough.
        with PYRO_LOCK, pyro.validation_enabled(self.validate), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Encountered")  # the loop reports a NaN loss itself
            self.validate, self.network.likelihood.unknowns = False, self.unknowns
            try:
                return float(self.svi.step(rows, prepared, y, borrowed))
            finally:
                self.network.likelihood.unknowns = None

    def _loss_and_grads(self, model: Any, guide: Any, rows: int, *batch: Tensor | None) -> Tensor:
        # Ranks average their gradients, so this gives the mean over all rows even when shards differ.
        loss = self.loss(*batch) * (distributed.world_size() / rows)
        loss.backward()
        return loss.detach()
