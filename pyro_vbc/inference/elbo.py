"""The two training objectives. Both return a sum over the batch."""

import math
from collections.abc import Callable
from typing import Any

import torch
from pyro.distributions.util import is_identically_zero, scale_and_mask
from pyro.infer import Trace_ELBO
from torch import Tensor
from torch.distributions import kl_divergence

from pyro_vbc.errors import InputError


class OnDeviceELBO(Trace_ELBO):
    """`Trace_ELBO`'s own estimate, without reading each site's term back from the device."""

    def differentiable_loss(
        self, model: Callable[..., None], guide: Callable[..., None], *args: Any, **kwargs: Any
    ) -> Tensor:
        ((model_trace, guide_trace),) = self._get_traces(model, guide, args, kwargs)
        p, q = (
            [site for site in trace.nodes.values() if site["type"] == "sample"]
            for trace in (model_trace, guide_trace)
        )
        if not all(is_identically_zero(site["score_parts"].score_function) for site in q):
            value, surrogate = self._differentiable_loss_particle(model_trace, guide_trace)
            return (value + (surrogate - surrogate.detach())) / self.num_particles
        log_p, log_q = (sum(site["log_prob_sum"] for site in sites) for sites in (p, q))
        return (log_q - log_p) / self.num_particles


class PaperELBO(Trace_ELBO):
    """Equations 2 and 3 of "Variational Bayes Classifier": -log mean_l p(y|z_l) + KL(q ‖ p), in closed form.

    `Trace_ELBO` takes the mean of the logs, and estimates the KL term from the same draws.
    """

    def differentiable_loss(
        self, model: Callable[..., None], guide: Callable[..., None], *args: Any, **kwargs: Any
    ) -> Tensor:
        ((model_trace, guide_trace),) = self._get_traces(model, guide, args, kwargs)
        draws, z = self.num_particles, guide_trace.nodes["z"]
        rows = z["fn"].batch_shape.numel() // draws  # of all members together
        log_likelihood = torch.stack(
            [
                model_trace.nodes[name]["log_prob"].reshape(draws, rows, -1).sum(-1)
                for name in model_trace.observation_nodes
            ]
        ).sum(0)
        try:
            kl = kl_divergence(z["fn"], model_trace.nodes["z"]["fn"])
        except NotImplementedError as error:
            raise InputError(
                "this guide and prior have no closed-form KL: use the objective 'elbo'"
            ) from error
        # The particle plate has repeated the KL term for every draw.
        kl_term = scale_and_mask(kl, z["scale"], z["mask"]).sum() / draws
        return kl_term - (log_likelihood.logsumexp(0) - math.log(draws)).sum()


def make_elbo(objective: str, num_particles: int, max_plate_nesting: int) -> Trace_ELBO:
    # Vectorised, the particles share one pass through the guide. With the nesting stated, Pyro does not
    # run the model a second time to guess it, which BatchNorm would count.
    kind = PaperELBO if objective == "paper" else OnDeviceELBO
    return kind(num_particles, max_plate_nesting=max_plate_nesting, vectorize_particles=True)
