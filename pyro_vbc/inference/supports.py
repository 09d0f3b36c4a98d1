"""Where a prior allows z to lie. A guide must keep to that, or the ELBO means nothing."""

import torch
from torch.distributions import Transform, constraints, transform_to

from pyro_vbc.inference.base import Prior


@torch.no_grad()
def support_of(prior: Prior, is_multiclass: bool) -> constraints.Constraint:
    """The support of p(z|y). A distribution that states none is taken to allow every vector."""
    if type(prior).forward is Prior.forward:
        return constraints.real_vector
    device = prior.log_scale.device
    first_class = torch.zeros(1, dtype=torch.long, device=device)
    y = first_class if is_multiclass else torch.eye(1, prior.num_classes, device=device)[:, None]
    try:
        p_z = prior(y)
        return getattr(p_z, "component_distribution", p_z).support or constraints.real_vector
    except NotImplementedError:
        return constraints.real_vector


def onto(support: constraints.Constraint) -> Transform:
    """Maps any vector into the support, if torch knows how."""
    try:
        return transform_to(support)
    except NotImplementedError:
        return transform_to(constraints.real_vector)
