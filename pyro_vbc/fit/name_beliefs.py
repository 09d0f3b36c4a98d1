"""What the classes' names say of each unlabelled row, and how much that counts beside the labels.

A name only points toward its class. So a few rounds of EM move each class to the mean of its rows, and
smooth the result over each row's neighbours. The settings were chosen on training and validation rows of
CLINC150 and TrashNet, with even and with skewed classes.
"""

import numpy as np
from scipy import sparse, special
from torch import Tensor, nn

from pyro_vbc.data.training_set import TrainingSet
from pyro_vbc.fit.beliefs import evened, neighbour_weight, smoothed

_ROUNDS = 4
_NAME_SPREAD = 2.3
"""The standard deviation of the names' logits. Their own scale differs between text and photos."""
_NAME_WEIGHT = 0.7
"""How much those logits still count, once the classes have means of their own."""
_SHARPNESS = 15
"""The factor on the cosine between a row and a class's mean."""
_POWERS = (0.0, 0.1, 0.25, 0.5, 1.0, 2.0)
_FIRST_POWER = 2.0
"""The power with one label a class, when too few labels are held out to choose it."""
_LEAST_BELIEF = 1e-4
"""The names alone never rule a class out."""


def name_beliefs(view: Tensor, graph: sparse.csr_array, name_view: Tensor) -> np.ndarray:
    """[N, n] probabilities of the named classes, for rows with this `view` [N, D] and `graph` [N, N].

    `name_view` [n, D] has the names in the same space. No label has a part in the result.
    """
    points = view.numpy()
    name_logits = points @ nn.functional.normalize(name_view - name_view.mean(0), dim=1).numpy().T
    name_logits *= _NAME_SPREAD / max(name_logits.std(), 1e-9)
    logits = name_logits
    for _ in range(_ROUNDS):
        beliefs = evened(special.softmax(logits, 1) + 1e-12)
        beliefs = evened(smoothed(graph, beliefs, neighbour_weight(labels_a_class=0)))
        means = beliefs.T @ points
        means /= np.linalg.norm(means, axis=1, keepdims=True).clip(1e-12)
        logits = _NAME_WEIGHT * name_logits + _SHARPNESS * points @ means.T
    return beliefs


def joined_with_names(
    by_member: list[np.ndarray], from_names: np.ndarray, data: TrainingSet
) -> list[np.ndarray]:
    """Each member's probabilities [N, C], times a power of the names' beliefs [N, C]."""
    log_probs = [np.log(probs + 1e-12) for probs in by_member]
    log_names = np.log(from_names + _LEAST_BELIEF)
    power = _power_of_names(log_probs, log_names, data)
    # A network underrates a class of which it has seen only the name. The names alone speak for it.
    has_no_label = lack_labels(data, from_names.shape[1])
    by_name = from_names * has_no_label
    rest = (1 - by_name.sum(1, keepdims=True)).clip(0)
    logits = (np.where(has_no_label, -np.inf, own + power * log_names) for own in log_probs)
    return [by_name + rest * special.softmax(own, 1) for own in logits]


def lack_labels(data: TrainingSet, num_classes: int) -> np.ndarray:
    """[C] booleans that mark the classes whose only training row is their name."""
    return np.bincount(data.y.numpy()[data.split.train], minlength=num_classes) == 0


def _power_of_names(log_probs: list[np.ndarray], log_names: np.ndarray, data: TrainingSet) -> float:
    """The power under which the held-out labels are likeliest. So labels take over as they come."""
    y, num_classes = data.y.numpy(), log_names.shape[1]
    held_out = []
    for index in range(len(log_probs)):
        own = data.split.of_member(index)
        rows = data.split.at_random(own.validation)
        # A member that lacks the only label of a class would make the names seem better than they are.
        held_out.append(rows[np.isin(y[rows], y[own.train])])
    rows = np.concatenate(held_out)
    if len(rows) < num_classes:
        return _FIRST_POWER * min(1, num_classes / len(data.split.train))
    of_network = np.concatenate([own[at] for own, at in zip(log_probs, held_out, strict=True)])
    labels = (np.arange(len(rows)), y[rows])

    def log_likelihood(power: float) -> float:
        """At the best temperature, or else the names would gain merely by making the network surer."""
        logits = of_network + power * log_names[rows]
        return max(special.log_softmax(logits / t, 1)[labels].sum() for t in np.geomspace(0.4, 6, 12))

    return max(_POWERS, key=log_likelihood)
