"""One step of stochastic variational inference."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer import ELBO, SVI
from pyro.optim import PyroOptim
from torch import Tensor, nn
from torch.distributions import Distribution

from pyro_vbc.data.raters import unpacked
from pyro_vbc.inference.base import Prior
from pyro_vbc.inference.beliefs import labels_and_beliefs
from pyro_vbc.inference.distributions import stack
from pyro_vbc.inference.ensemble import is_batchable
from pyro_vbc.model import VariationalClassifier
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


class OnFeatures(VariationalClassifier):
    """The same model and guide, for x that has been through the encoder already.

    Training runs the encoder itself, because it may be compiled or in bfloat16, and because each member has
    a batch of its own. So x is [B, k], or [M, B, k] with labels [M, B, ...] under a plate of members.
    """

    def __init__(self, network: VariationalClassifier) -> None:
        super().__init__(network.encoder, network.q, network.prior, network.likelihood, network.kl_weight)
        self.num_rows = network.num_rows
        self.row_weights: Tensor | None = None

    def posterior(self, x: Tensor) -> Distribution:
        return self.q(self.on_data_axis(x))

    def count_rows(self, x: Tensor) -> int:
        return x.shape[-2]

    def batch_share(self, x: Tensor) -> float:
        blends = 1 if self.row_weights is None else 2  # a blended row is in the batch twice
        return super().batch_share(x) * self.members / blends

    def class_prior(self, prior: Prior, y: Tensor) -> Distribution:
        takes_any_axes = type(prior).forward is Prior.forward or is_batchable(prior)
        if self.members == 1 or takes_any_axes:
            return prior(y)
        # A prior with a `forward` of the user's own never sees the member axis.
        return stack([prior(of_member) for of_member in y])

    @contextmanager
    def data_plate(self, x: Tensor) -> Iterator[None]:
        """The plate of rows, inside that of the members, and under any weights of blended rows."""
        with ExitStack() as handlers:
            if self.members > 1:
                handlers.enter_context(
                    pyro.plate("members", self.members, dim=-self.max_plate_nesting, device=x.device)
                )
            handlers.enter_context(super().data_plate(x))
            if self.row_weights is not None:
                handlers.enter_context(poutine.scale(scale=self.row_weights))
            yield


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
        unknowns: bool | None = None,
    ) -> None:
        """`body` is a compiled view of the encoder's body. `unknowns` says whether any label is NaN."""
        super().__init__()
        self.network = network
        self.elbo = elbo
        self.optimizer = optimizer
        self.in_bfloat16 = bfloat16
        on_features = OnFeatures(network)
        self.model = on_features.model
        self.guide = on_features.guide
        self.weigh_rows = partial(setattr, on_features, "row_weights")
        # `partial` hides these two modules, whose parameters would otherwise be registered a second time.
        self.encode = partial(network.encoder.body if body is None else body)
        self.loss = partial(distributed.synchronised(self, has_unused=not network.kl_weight))
        # Given the ELBO object itself as the loss, SVI would ignore loss_and_grads.
        self.svi = SVI(self.model, self.guide, OneOptimizer(optimizer), elbo.loss, self._loss_and_grads)
        self.validate = True
        self.unknowns = unknowns

    def forward(self, prepared: Tensor, y: Tensor, mixup_share: Tensor | None = None) -> Tensor:
        """The stem's output and the labels -> the loss, summed over the rows."""
        return self.elbo.differentiable_loss(
            self.model, self.guide, *self._arguments(prepared, y, mixup_share)
        )

    def _arguments(self, prepared: Tensor, y: Tensor, mixup_share: Tensor | None) -> tuple[Any, ...]:
        """The arguments of the model and the guide: the features, the labels, and any answers or beliefs."""
        with autocast(prepared.device, self.in_bfloat16):
            features = self.encode(prepared)
        # Half precision would stay half precision inside the distributions.
        features = features.float()
        if mixup_share is not None:
            # A blended row counts once under each of its two labels, in proportion. Under a Gaussian prior
            # that is, up to a constant, the KL term toward the blend of the two means.
            axis = mixup_share.ndim - 1
            features = torch.cat([features, features], axis)
            y = torch.cat([y, y.roll(1, axis)], axis)
            shares = torch.cat([1 - mixup_share, mixup_share], axis)
            shares = shares.clamp(min=1e-9)  # Pyro refuses a scale of 0
            shares = shares.view(*shares.shape, *[1] * self.network.likelihood.plate_nesting)
            self.weigh_rows(shares)
        if y.is_floating_point() and not self.network.has_label_plates:
            y, beliefs = labels_and_beliefs(y, self.network.likelihood.num_classes)
            return features, y, None, beliefs
        return (features, *unpacked(y)) if self.network.likelihood.num_raters > 1 else (features, y)

    def step(self, prepared: Tensor, y: Tensor, rows: int, mixup_share: Tensor | None = None) -> float:
        """Trains on one batch and returns its mean loss. `rows` counts the rows of all ranks."""
        # Pyro's validation reads from the device some 20 times a step.
        # Shapes do not change, so only the first step is validated.
        with PYRO_LOCK, pyro.validation_enabled(self.validate), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Encountered")  # the loop reports a NaN loss itself
            self.validate = False
            with self.network.likelihood.assume_unknown_labels(self.unknowns):
                return float(self.svi.step(rows, prepared, y, mixup_share))

    def _loss_and_grads(self, model: Program, guide: Program, rows: int, *batch: Tensor | None) -> Tensor:
        if not hasattr(self.elbo, "differentiable_loss"):
            return self._own_loss_and_grads(rows, *batch)
        # Ranks average their gradients, so this gives the mean over all rows even when shards differ.
        loss = self.loss(*batch) * (distributed.world_size() / rows)
        loss.backward()
        return loss.detach()

    def _own_loss_and_grads(self, rows: int, *batch: Any) -> Tensor:
        """For an ELBO that runs the backward pass itself, as `RenyiELBO` does."""
        features, *labels = self._arguments(*batch)
        leaf = features.detach().requires_grad_()

        def guide(*arguments: Tensor) -> None:
            _declare_parameter(leaf, name="features")  # such an ELBO skips a program with no parameter site
            self.guide(*arguments)

        with poutine.block(hide_types=["param"]):
            loss = self.elbo.loss_and_grads(self.model, guide, leaf, *labels)
        features.backward(leaf.grad)
        for parameter in self.network.parameters():
            if parameter.grad is not None:
                parameter.grad /= rows
        return torch.tensor(loss / rows)


@poutine.runtime.effectful(type="param")
def _declare_parameter(value: Tensor) -> Tensor:
    """A parameter site that leaves Pyro's global store alone."""
    return value
