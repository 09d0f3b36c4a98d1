"""One fused optimizer for the whole network."""

import torch
from torch import nn

from pyro_vbc.plan import Plan


def make_optimizer(plan: Plan, network: nn.Module) -> torch.optim.Optimizer:
    """Each group's "share" multiplies the schedule's learning rate."""
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            # SGD decays biases and BatchNorm too, as the ResNet recipes do. Nothing decays the prior.
            decays = not name.startswith("prior.") and (parameter.ndim > 1 or plan.optimizer == "sgd")
            share = plan.backbone_rate if name.startswith("encoder.body.backbone.") else 1.0
            groups.setdefault((plan.weight_decay * decays, share), []).append(parameter)
    settings = [{"params": p, "weight_decay": decay, "share": share} for (decay, share), p in groups.items()]
    if plan.optimizer == "sgd":
        return torch.optim.SGD(
            settings, plan.learning_rate, momentum=0.9, nesterov=not plan.lr_drops, fused=True
        )
    return torch.optim.AdamW(settings, plan.learning_rate, fused=True)
