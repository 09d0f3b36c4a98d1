"""The E step for unlabelled rows: q(y) from a network, the rows' neighbours and the classes' shares."""

import numpy as np
from scipy import sparse

_SMOOTHING_ROUNDS = 4
_MOST_NEIGHBOUR_WEIGHT = 0.8
_SCALING_ROUNDS = 10
_LUCK_FACTOR = 2
"""The members share most labels, so they differ less than two label sets would. Chosen on validation rows."""
_FEW_CLASSES = 5
"""Up to this many classes, the pool's own estimate of the shares is kept whole. Chosen on validation rows."""
_LEAST_REAL_PART = 0.5


def neighbour_weight(labels_a_class: float) -> float:
    """How much a row's neighbours count beside the network. Chosen on validation rows.

    The graph lifts a network that has one label a class. It blurs the borders that a better one has learnt.
    """
    return _MOST_NEIGHBOUR_WEIGHT * (max(labels_a_class, 2) / 2) ** -0.25


def smoothed(
    graph: sparse.csr_array,
    probs: np.ndarray,
    weight: float,
    known: tuple[np.ndarray, np.ndarray] | None = None,
    power: float = 2,
) -> np.ndarray:
    """Spreads probabilities [N, C] over the graph, and sharpens them by this `power`.

    `known` holds the positions of some rows, and the labels that those rows keep.
    """
    beliefs = probs.copy()
    for _ in range(_SMOOTHING_ROUNDS):
        if known:
            beliefs[known[0]] = 0
            beliefs[known] = 1
        beliefs = weight * (graph @ beliefs) + (1 - weight) * probs
    beliefs = beliefs**power + 1e-12
    return beliefs / beliefs.sum(1, keepdims=True)


def prior_shares(counts: np.ndarray) -> np.ndarray:
    """[C] class shares, from how many randomly drawn labels each class has.

    Small counts differ mostly by chance, whose variance equals their mean. Empirical Bayes keeps the rest of
    their differences, so few labels give nearly equal shares and many give their own.
    """
    mean = counts.mean()
    real_part = max(0, 1 - mean / max(counts.var(ddof=1), 1e-9))
    expected = (mean + real_part * (counts - mean)).clip(min=0.5)
    return expected / expected.sum()


def inferred_shares(by_member: np.ndarray, prior: np.ndarray) -> np.ndarray:
    """[M, C] class shares of the pool, from each member's own estimate [M, C] and the `prior` shares [C].

    With few labels, an estimate differs from the prior partly because the classes really differ in size,
    and partly by the luck of the labels. The members leave out different labels, so their disagreement
    measures that luck. Empirical Bayes then keeps the real part of the difference.

    Few classes are too small a sample to show that the prior is right, so they keep more of the difference.
    """
    members, classes = by_member.shape
    gaps = np.log(by_member / prior)
    luck = _LUCK_FACTOR * gaps.var(0).mean()
    spread = gaps.mean(0).var()
    real_part = 1 - luck / max(spread, 1e-9) if members > 1 else 0.5
    real_part = np.clip(max(real_part, _FEW_CLASSES / classes), 0.2, 1)
    shares = prior * np.exp(real_part * gaps)
    return shares / shares.sum(1, keepdims=True)


def evened(probs: np.ndarray) -> np.ndarray:
    """Probabilities [N, C] whose classes have more equal shares, where no folds can measure the luck.

    A vague name or a class with many labels draws too many rows. So only a part of each difference is kept.
    """
    real_part = min(1, max(_LEAST_REAL_PART, _FEW_CLASSES / probs.shape[1]))
    shares = probs.mean(0) ** real_part
    return with_shares(probs, shares / shares.sum())


def with_shares(beliefs: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Rescales the classes of beliefs [N, C] until they have these shares [C], by Sinkhorn's iteration."""
    factors = np.ones(len(shares), np.float32)
    for _ in range(_SCALING_ROUNDS):
        totals = factors * ((1 / (beliefs @ factors)) @ beliefs)
        factors *= (shares * len(beliefs) / totals).astype(np.float32)
    beliefs = beliefs * factors
    return beliefs / beliefs.sum(1, keepdims=True)
