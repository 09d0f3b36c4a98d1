"""One fused optimizer for the whole network."""

from typing import NamedTuple

import torch
from torch import nn

from pyro_vbc.settings.plan import Plan, Role
from pyro_vbc.training.muon import Muon

_SHARED_BY_MEMBERS = (Role.PRIOR, Role.HEAD, Role.LABEL_LINKS, Role.LATENT)
_LATENT_RATE = 0.1
"""The peak rate for the guide of global latents. It has far to go, in units that no encoder affects."""


class GroupSettings(NamedTuple):
    """What the parameters of one group share."""

    weight_decay: float
    share: float
    """A factor on the schedule's learning rate."""
    muon: bool


def make_optimizer(plan: Plan, network: nn.Module) -> torch.optim.Optimizer:
    roles = parameter_roles(network)
    biases = {
        module.bias for module in network.modules() if isinstance(getattr(module, "bias", None), nn.Parameter)
    }
    groups: dict[GroupSettings, list[nn.Parameter]] = {}
    for parameter in network.parameters():
        if not parameter.requires_grad:
            continue
        role = roles.get(parameter, Role.OTHER)
        if plan.optimizer == "sgd":
            settings = _under_sgd(plan, role)
        else:
            settings = _under_adamw(plan, role, is_matrix=parameter.ndim > 1 and parameter not in biases)
        groups.setdefault(settings, []).append(parameter)
    param_groups = [{"params": parameters, **settings._asdict()} for settings, parameters in groups.items()]
    if plan.optimizer == "sgd":
        return torch.optim.SGD(
            param_groups, plan.learning_rate, momentum=0.9, nesterov=not plan.lr_drops, fused=True
        )
    optimizer_class = Muon if plan.optimizer == "muon" else torch.optim.AdamW
    return optimizer_class(param_groups, plan.learning_rate, (0.9, plan.beta2), fused=True)


def parameter_roles(network: nn.Module) -> dict[nn.Parameter, Role]:
    """The role of each parameter that has one. An inner module overrules the module around it."""
    roles = {}
    for module in network.modules():
        if hasattr(module, "parameter_roles"):
            for role, parameters in module.parameter_roles().items():  # type: ignore[operator]
                roles.update(dict.fromkeys(parameters, role))
    return roles


def _decay_and_share(plan: Plan, role: Role) -> tuple[float, float]:
    """The weight decay and the share of the learning rate that a role has under every optimizer."""
    decay = 0.0 if role in (Role.PRIOR, Role.LATENT) else plan.weight_decay
    shares = {Role.BACKBONE: plan.backbone_rate, Role.MOMENTS: plan.moments_rate}
    return decay, shares.get(role, 1.0)


def _under_sgd(plan: Plan, role: Role) -> GroupSettings:
    """Biases and BatchNorm decay too, as in the ResNet recipes."""
    decay, share = _decay_and_share(plan, role)
    # The loss is a mean over the members, so a member's own gradients are M times too small.
    members = 1 if role in _SHARED_BY_MEMBERS else plan.members
    return GroupSettings(decay / members, share * members, muon=False)


def _under_adamw(plan: Plan, role: Role, is_matrix: bool) -> GroupSettings:
    decay, share = _decay_and_share(plan, role)
    rate_factor, decay_factor = plan.rates.get(Role.GUIDE if role == Role.MOMENTS else role, (1.0, 1.0))
    if role == Role.LATENT:
        rate_factor = _LATENT_RATE / plan.learning_rate
    takes_muon = plan.optimizer == "muon" and role in (Role.HIDDEN_MATRIX, Role.FILTERS)
    return GroupSettings(decay * decay_factor if is_matrix else 0.0, share * rate_factor, takes_muon)
