"""One step of stochastic variational inference."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import pyro
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.optim import PyroOptim
from torch import Tensor, nn

from pyro_vbc.model import PYRO_LOCK, Encoded, VariationalClassifier
from pyro_vbc.training import distributed
from pyro_vbc.training.devices import autocast


class Loss(nn.Module):
    """Owns every parameter and returns the loss, which is what DistributedDataParallel must wrap.

    Wrapped around the encoder alone, it would let the head and the prior drift apart across ranks.
    """

    def __init__(
        self,
        network: VariationalClassifier,
        elbo: Trace_ELBO,
        body: Callable[[Tensor], Tensor],
        bfloat16: bool = False,
    ) -> None:
        super().__init__()
        self.network, self.elbo, self.in_bfloat16 = network, elbo, bfloat16
        self.encode = partial(body)  # wrapped, or the body would be registered a second time

    def forward(self, prepared: Tensor, y: Tensor) -> Tensor:
        """The stem's output and the labels -> the loss, summed over the rows."""
        with autocast(prepared.device, self.in_bfloat16):
            features = self.encode(prepared)
        # Half precision would stay half precision inside the distributions.
        x = Encoded(features.float())
        return self.elbo.differentiable_loss(self.network.model, self.network.guide, x, y)


class OneOptimizer(PyroOptim):
    """One torch optimizer for all parameters. `pyro.optim` makes one a tensor, which is far slower."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer

    def __call__(self, params: Any, *args: Any, **kwargs: Any) -> None:
        self.optimizer.step()
        self.optimizer.zero_grad()


class SVIStep:
    """Call it with a batch and the number of rows that all ranks have together. It returns the mean loss."""

    def __init__(self, loss: Loss, optimizer: torch.optim.Optimizer) -> None:
        self.loss, self.validate = distributed.synchronised(loss), True
        network = loss.network
        # Given the ELBO object itself as the loss, SVI would ignore loss_and_grads.
        self.svi = SVI(
            network.model, network.guide, OneOptimizer(optimizer), loss.elbo.loss, self._loss_and_grads
        )

    def __call__(self, prepared: Tensor, y: Tensor, rows: int) -> float:
        # Validation reads from the device some 20 times a step. Shapes do not change, so once is enough.
        with PYRO_LOCK, pyro.validation_enabled(self.validate), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Encountered")  # the loop reports a NaN loss itself
            self.validate = False
            return float(self.svi.step(prepared, y, rows))

    def _loss_and_grads(self, model: Any, guide: Any, prepared: Tensor, y: Tensor, rows: int) -> Tensor:
        # Ranks average their gradients, so this gives the mean over all rows even when shards differ.
        loss = self.loss(prepared, y) * (distributed.world_size() / rows)
        loss.backward()
        return loss.detach()
