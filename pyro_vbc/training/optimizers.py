"""One fused optimizer for the whole network."""

from typing import NamedTuple

import torch
from torch import nn

from pyro_vbc.settings.plan import Plan, Role
from pyro_vbc.training.muon import Muon

_SHARED_BY_MEMBERS = (Role.PRIOR, Role.HEAD, Role.LABEL_LINKS)


class Treatment(NamedTuple):
    """What the parameters of one group share."""

    weight_decay: float
    share: float
    """It multiplies the schedule's learning rate."""
    muon: bool


def make_optimizer(plan: Plan, network: nn.Module) -> torch.optim.Optimizer:
    roles = parameter_roles(network)
    biases = {
        module.bias for module in network.modules() if isinstance(getattr(module, "bias", None), nn.Parameter)
    }
    groups: dict[Treatment, list[nn.Parameter]] = {}
    for parameter in network.parameters():
        if not parameter.requires_grad:
            continue
        role = roles.get(parameter, Role.OTHER)
        if plan.optimizer == "sgd":
            treatment = _under_sgd(plan, role)
        else:
            treatment = _under_adamw(plan, role, is_matrix=parameter.ndim > 1 and parameter not in biases)
        groups.setdefault(treatment, []).append(parameter)
    settings = [{"params": parameters, **treatment._asdict()} for treatment, parameters in groups.items()]
    if plan.optimizer == "sgd":
        return torch.optim.SGD(
            settings, plan.learning_rate, momentum=0.9, nesterov=not plan.lr_drops, fused=True
        )
    kind = Muon if plan.optimizer == "muon" else torch.optim.AdamW
    return kind(settings, plan.learning_rate, (0.9, plan.beta2), fused=True)


def parameter_roles(network: nn.Module) -> dict[nn.Parameter, Role]:
    """The role of each parameter that has one. An inner module overrules the module around it."""
    roles = {}
    for module in network.modules():
        if hasattr(module, "parameter_roles"):
            for role, parameters in module.parameter_roles().items():  # type: ignore[operator]
                roles.update(dict.fromkeys(parameters, role))
    return roles


def _base(plan: Plan, role: Role) -> tuple[float, float]:
    """The weight decay and the share of the learning rate that a role has under every optimizer."""
    decay = 0.0 if role == Role.PRIOR else plan.weight_decay
    share = plan.backbone_rate if role == Role.BACKBONE else 1.0
    return decay, share


def _under_sgd(plan: Plan, role: Role) -> Treatment:
    """Biases and BatchNorm decay too, as in the ResNet recipes."""
    decay, share = _base(plan, role)
    # The loss is a mean over the members, so a member's own gradients are M times too small.
    members = 1 if role in _SHARED_BY_MEMBERS else plan.members
    return Treatment(decay / members, share * members, muon=False)


def _under_adamw(plan: Plan, role: Role, is_matrix: bool) -> Treatment:
    decay, share = _base(plan, role)
    rate_factor, decay_factor = plan.rates.get(role, (1.0, 1.0))
    takes_muon = plan.optimizer == "muon" and role in (Role.HIDDEN_MATRIX, Role.FILTERS)
    return Treatment(decay * decay_factor if is_matrix else 0.0, share * rate_factor, takes_muon)
