"""What the classes' names say of each unlabelled row, and how much that counts beside the labels.

A name only points toward its class. So a few rounds of EM move each class to the mean of its rows, and
smooth the result over each row's neighbours. The settings were chosen on CLINC150's validation rows.
"""

import numpy as np
from scipy import sparse, special
from torch import Tensor, nn

from pyro_vbc.data.training_set import TrainingSet

_ROUNDS = 4
_NAME_SPREAD = 2.3
"""The standard deviation of the names' logits. Their own scale differs between text and photos."""
_NAME_WEIGHT = 0.3
"""How much those logits still count, once the classes have means of their own."""
_SHARPNESS = 18
"""The factor on the cosine between a row and a class's mean."""
_HOPS = 3
_NEIGHBOUR_WEIGHT = 0.7
_EVENNESS = 0.95
"""From 0 to 1, how strongly the classes are pulled toward equal shares."""
_SCALING_ROUNDS = 8
_POWERS = (0.0, 0.1, 0.25, 0.5)


def name_beliefs(view: Tensor, graph: sparse.csr_array, name_view: Tensor) -> np.ndarray:
    """[N, n] log-probabilities of the named classes, for rows with this `view` [N, D] and `graph` [N, N].

    `name_view` [n, D] has the names in the same space. No label has a part in the result.
    """
    points = view.numpy()
    name_logits = points @ nn.functional.normalize(name_view - name_view.mean(0), dim=1).numpy().T
    name_logits *= _NAME_SPREAD / max(name_logits.std(), 1e-9)
    logits = name_logits
    for _ in range(_ROUNDS):
        own = beliefs = _evened(logits)
        for _ in range(_HOPS):
            beliefs = _NEIGHBOUR_WEIGHT * (graph @ beliefs) + (1 - _NEIGHBOUR_WEIGHT) * own
        beliefs = _evened(2 * np.log(beliefs + 1e-12))
        means = beliefs.T @ points
        means /= np.linalg.norm(means, axis=1, keepdims=True).clip(1e-12)
        logits = _NAME_WEIGHT * name_logits + _SHARPNESS * points @ means.T
    return np.log(beliefs + 1e-12)


def _evened(logits: np.ndarray) -> np.ndarray:
    """Probabilities [N, n] in which no class is far commoner than the others, by Sinkhorn's iteration."""
    probs = special.softmax(logits.astype(np.float32), 1) + 1e-30
    factors = np.ones(probs.shape[1], np.float32)
    for _ in range(_SCALING_ROUNDS):
        shares = factors * ((1 / (probs @ factors)) @ probs) / len(probs)
        factors = (factors / (shares * len(factors)).clip(1e-6)) ** _EVENNESS
    probs = probs * factors
    return probs / probs.sum(1, keepdims=True)


def joined_with_names(
    by_member: list[np.ndarray], from_names: np.ndarray, data: TrainingSet
) -> list[np.ndarray]:
    """Each member's probabilities [N, C], times a power of the names' beliefs, which are logarithms [N, C].

    The power is the one that predicts the held-out labels best, so labels take over as they come.
    """
    y = data.y.numpy()
    splits = [data.split.of_member(index) for index in range(len(by_member))]
    log_probs = [np.log(probs + 1e-12) for probs in by_member]

    def mean_hit(power: float) -> float:
        hits = []
        for split, own in zip(splits, log_probs, strict=True):
            rows = data.split.at_random(split.validation)
            hits += list(
                special.softmax(own[rows] + power * from_names[rows], 1)[np.arange(len(rows)), y[rows]]
            )
        return float(np.mean(hits)) if hits else power

    power = max(_POWERS, key=mean_hit)
    joined = []
    for split, own in zip(splits, log_probs, strict=True):
        # A network underrates a class of which it has seen only the name. The names alone speak for it.
        has_no_label = np.bincount(y[split.train], minlength=own.shape[1]) == 0
        unlabelled = np.exp(from_names) * has_no_label
        labelled = special.softmax(np.where(has_no_label, -np.inf, own + power * from_names), 1)
        joined.append(unlabelled + labelled * (1 - unlabelled.sum(1, keepdims=True)).clip(0))
    return joined
