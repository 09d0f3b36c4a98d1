"""One fused optimizer for the whole network."""

import re

import torch
from torch import nn

from pyro_vbc.plan import Plan
from pyro_vbc.training.muon import Muon


def make_optimizer(plan: Plan, network: nn.Module) -> torch.optim.Optimizer:
    """Each group's "share" multiplies the schedule's learning rate."""
    groups: dict[tuple[float, float, bool], list[nn.Parameter]] = {}
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            muon = plan.optimizer == "muon" and bool(re.search(r"\.(block\d+\.linear|conv\d?)\.weight", name))
            groups.setdefault((*_decay_and_share(plan, name, parameter), muon), []).append(parameter)
    settings = [
        {"params": p, "weight_decay": decay, "share": share, "muon": muon}
        for (decay, share, muon), p in groups.items()
    ]
    if plan.optimizer == "sgd":
        return torch.optim.SGD(
            settings, plan.learning_rate, momentum=0.9, nesterov=not plan.lr_drops, fused=True
        )
    kind = Muon if plan.optimizer == "muon" else torch.optim.AdamW
    return kind(settings, plan.learning_rate, (0.9, plan.beta2), fused=True)


def _decay_and_share(plan: Plan, name: str, parameter: nn.Parameter) -> tuple[float, float]:
    decay = 0.0 if name.startswith("prior.") else plan.weight_decay
    share = plan.backbone_rate if re.match(r"encoder\.body\.(\d+\.)?backbone\.", name) else 1.0
    if plan.optimizer == "sgd":
        # It decays biases and BatchNorm too, as the ResNet recipes do. The loss is a mean over the members,
        # so a member's own gradients are M times too small.
        members = plan.members if name.startswith(("encoder.", "q.")) else 1
        return decay / members, share * members
    rate, factor = next((factors for key, factors in plan.rates.items() if key in f".{name}"), (1.0, 1.0))
    return decay * factor * (parameter.ndim > 1 and not name.endswith("bias")), share * rate
