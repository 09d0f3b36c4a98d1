"""How one fit trains: the optimizer, the schedule and the augmentation."""

from dataclasses import dataclass

import torch
from torch import nn

WARM_UP = 0.15


@dataclass(frozen=True)
class Recipe:
    epochs: int
    batch_size: int
    optimizer: str
    learning_rate: float
    weight_decay: float
    num_particles: int = 10
    lr_drops: tuple[float, ...] = ()
    augment: str = "none"
    shift: int = 0
    """Pixels by which a random crop may move an image."""
    keep_best: bool = False
    """End with the epoch that did best on the validation rows, and not with the last."""
    backbone_rate: float = 1.0
    """A pretrained encoder's learning rate, as a share of the rest's."""
    compile: bool = False
    bfloat16: bool = False

    def rate(self, progress: float) -> float:
        """The learning rate when the share `progress` of the steps is done."""
        if self.lr_drops:
            return self.learning_rate * 0.1 ** sum(progress >= drop for drop in self.lr_drops)
        return self.learning_rate * min(progress / WARM_UP, (1 - progress) / (1 - WARM_UP))

    def make_optimizer(self, network: nn.Module, backbone: nn.Module | None = None) -> torch.optim.Optimizer:
        slow = set(backbone.parameters()) if backbone else set()
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for name, parameter in network.named_parameters():
            if parameter.requires_grad:
                # SGD decays biases and BatchNorm too, as the ResNet recipes do. Nothing decays the prior.
                decays = not name.startswith("prior.") and (parameter.ndim > 1 or self.optimizer == "sgd")
                share = self.backbone_rate if parameter in slow else 1.0
                groups.setdefault((self.weight_decay * decays, share), []).append(parameter)
        settings = [
            {"params": p, "weight_decay": decay, "share": share} for (decay, share), p in groups.items()
        ]
        if self.optimizer == "sgd":
            return torch.optim.SGD(
                settings, self.learning_rate, momentum=0.9, nesterov=not self.lr_drops, fused=True
            )
        return torch.optim.AdamW(settings, self.learning_rate, fused=True)
