"""The training objectives: Pyro's `Trace_ELBO` and the paper's. Both return a sum over the batch."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from pyro.distributions.util import scale_and_mask
from pyro.infer import ELBO, Trace_ELBO
from torch import Tensor
from torch.distributions import kl_divergence

from pyro_vbc.data.targets import Targets
from pyro_vbc.errors import InputError
from pyro_vbc.settings.config import CUSTOM


class PaperELBO(Trace_ELBO):
    """Equations 2 and 3 of "Variational Bayes Classifier": -log mean_l p(y|z_l) + KL(q ‖ p), in closed form.

    `Trace_ELBO` takes the mean of the logs, and estimates the KL term from the same draws.
    """

    def differentiable_loss(
        self, model: Callable[..., None], guide: Callable[..., None], x: Any, y: Tensor | Targets
    ) -> Tensor:
        if isinstance(y, Targets) and y.beliefs is not None:
            # The mean over the draws of z is for one class, so all of them share an unlabelled row's class.
            y = y.with_classes_drawn()
        ((model_trace, guide_trace),) = self._get_traces(model, guide, (x, y), {})
        draws = self.num_particles
        z_site = guide_trace.nodes["z"]
        rows = z_site["fn"].batch_shape.numel() // draws  # of all members together
        site_log_probs = [
            model_trace.nodes[name]["log_prob"].reshape(draws, rows, -1).sum(-1)
            for name in model_trace.observation_nodes
        ]
        log_likelihood = torch.stack(site_log_probs).sum(0)
        try:
            kl = kl_divergence(z_site["fn"], model_trace.nodes["z"]["fn"])
        except NotImplementedError as error:
            raise InputError(
                "this guide and prior have no closed-form KL: use the objective 'elbo'"
            ) from error
        # The particle plate has repeated the KL term for every draw.
        kl_term = scale_and_mask(kl, z_site["scale"], z_site["mask"]).sum() / draws
        return kl_term - (log_likelihood.logsumexp(0) - math.log(draws)).sum()


def make_elbo(objective: Any, num_particles: int, max_plate_nesting: int, vectorize: bool = True) -> ELBO:
    """`objective` is "elbo", "paper", or the user's own ELBO, which keeps its own particles."""
    # Without `max_plate_nesting`, Pyro would run the model a second time to guess it.
    if isinstance(objective, ELBO):
        elbo = copy.copy(objective)
        has_particle_plate = elbo.vectorize_particles and elbo.num_particles > 1
        elbo.max_plate_nesting = max_plate_nesting + has_particle_plate
        return elbo
    if objective not in ("elbo", "paper"):
        raise InputError(
            f"the objective was your own {objective.removeprefix(CUSTOM)}, and a run holds no code: "
            "pass objective= again"
        )
    if not vectorize:
        return Trace_ELBO(num_particles, max_plate_nesting=max_plate_nesting)
    # Vectorised particles share one pass through the guide.
    elbo_class = PaperELBO if objective == "paper" else Trace_ELBO
    return elbo_class(num_particles, max_plate_nesting=max_plate_nesting, vectorize_particles=True)
