"""Labels and q(y) in one small tensor [..., 2, K], from which batches are taken.

It holds each row's K likeliest classes, and their probabilities. A labelled row has no probability at all.
"""

import torch
from torch import Tensor

KEPT_CLASSES = 4


def from_labels(y: Tensor, num_classes: int) -> Tensor:
    kept = min(KEPT_CLASSES, num_classes)
    return torch.stack([y.float(), torch.zeros(len(y))], 1)[..., None].expand(-1, 2, kept)


def from_probs(probs: Tensor) -> Tensor:
    likeliest, classes = probs.topk(min(KEPT_CLASSES, probs.shape[1]))
    return torch.stack([classes.float(), likeliest], 1)


def labels_and_beliefs(packed: Tensor, num_classes: int) -> tuple[Tensor, Tensor]:
    """The labels [...], with -1 for an unlabelled row, and q(y) [..., C]."""
    classes, probs = packed[..., 0, :].long(), packed[..., 1, :]
    is_labelled = probs[..., 0] == 0
    # A labelled row's q(y) is masked, and only has to be a distribution.
    beliefs = probs.new_zeros(*probs.shape[:-1], num_classes).scatter_(
        -1, classes, probs + is_labelled[..., None]
    )
    return classes[..., 0].where(is_labelled, -1), beliefs
