"""Splits the labels into the chain's layers.

As in ADIOS, G1 is the labels that come first, and G2 is the labels that are predicted from them.
"""

from itertools import pairwise

import numpy as np
import scipy

NEIGHBOURS = 3
"""How many of G1's labels stand in for all of G1 in a conditional entropy."""
MAX_ROWS = 50_000
MAX_LABELS = 2_000
"""With more labels the search is too slow, and they are ordered from rare to frequent instead."""


def layers_from(order: np.ndarray, num_layers: int) -> list[list[int]]:
    """Cuts the ordered labels into at most `num_layers` layers of near-equal size. None is empty."""
    ends = np.linspace(0, len(order), min(num_layers, len(order)) + 1).round().astype(int)
    return [sorted(order[start:stop].tolist()) for start, stop in pairwise(ends)]


class _Entropies:
    """Mutual information between one label and a few others, from the counts of their combinations."""

    def __init__(self, y: np.ndarray) -> None:
        # Each label is a bit set over the rows, so a joint count is a few hundred word operations.
        self.on = _bit_sets(y == 1)
        self.off = _bit_sets(y == 0)

    def information(self, labels: np.ndarray, given: np.ndarray) -> np.ndarray:
        """I(label; its given labels) in nats, [n], for labels [n] and given [n, m].

        Only the rows where all those labels are known count.
        """
        # The rows in each cell of the contingency table: [n, combinations of the given labels, 2, words].
        cells = np.stack([self.off[labels], self.on[labels]], 1)[:, None]
        for column in given.T:
            cells = np.concatenate([cells & bits[column][:, None, None] for bits in (self.off, self.on)], 1)
        counts = np.bitwise_count(cells).sum(-1, dtype=np.int64)
        total = counts.sum((1, 2))
        nats = _sum_xlogx(counts) + _sum_xlogx(total) - _sum_xlogx(counts.sum(1)) - _sum_xlogx(counts.sum(2))
        return nats / np.maximum(total, 1)


def _sum_xlogx(counts: np.ndarray) -> np.ndarray:
    """Σ c log c over every axis but the first."""
    return scipy.special.xlogy(counts, counts).reshape(len(counts), -1).sum(1)


def _bit_sets(mask: np.ndarray) -> np.ndarray:
    """Booleans [N, C] -> [C, words] of 64 rows each."""
    padded = np.pad(mask.T, ((0, 0), (0, -len(mask) % 64)))
    return np.ascontiguousarray(np.packbits(padded, axis=1)).view(np.uint64)


def _absolute_correlations(y: np.ndarray) -> np.ndarray:
    """[C, C] for labels y [N, C]. An unknown label counts as its mean."""
    means = np.nansum(y, 0) / np.maximum((~np.isnan(y)).sum(0), 1)
    centred = np.nan_to_num(y - means).astype(np.float32)
    centred /= np.linalg.norm(centred, axis=0).clip(1e-9)
    return np.abs(centred.T @ centred)


def markov_blanket_order(y: np.ndarray) -> np.ndarray:
    """Orders the labels y [N, C] so that, for any K, the first K are ADIOS's G1 and the rest its G2.

    All labels start in G1. Each step moves to G2 the label that leaves I(G2; G1) largest.
    I(G2; G1) is approximated by Σ_{i∈G2} I(l_i; N_i). The neighbours N_i are the few labels of G1 that are
    most correlated with l_i.
    """
    y = y[:: len(y) // MAX_ROWS + 1]
    num_labels = y.shape[1]
    if num_labels > MAX_LABELS:
        return np.nansum(y, 0).argsort(kind="stable")
    entropies = _Entropies(y)
    closeness = _absolute_correlations(y)
    np.fill_diagonal(closeness, -1)  # -1 marks a label that cannot be a neighbour

    # Each label's neighbours in G1 and one spare, padded with -1.
    neighbours = np.full((num_labels, NEIGHBOURS + 1), -1)
    information = np.zeros(num_labels)
    # The information that a label would lose if this neighbour left G1, and the spare took its place.
    loss = np.zeros((num_labels, NEIGHBOURS))

    def find_neighbours(labels: np.ndarray, num_candidates: int) -> None:
        if not len(labels):
            return
        closest = np.argsort(-closeness[labels], 1, kind="stable")[:, : min(num_candidates, NEIGHBOURS + 1)]
        neighbours[labels] = -1
        neighbours[labels, : closest.shape[1]] = closest
        information[labels] = entropies.information(labels, closest[:, :NEIGHBOURS])
        loss[labels] = 0
        for i in range(min(num_candidates, NEIGHBOURS)):
            loss[labels, i] = information[labels] - entropies.information(labels, np.delete(closest, i, 1))

    in_g1 = np.ones(num_labels, bool)
    moved = []
    stale = np.arange(num_labels)  # the labels whose neighbours must be found again
    for g1_size in range(num_labels, 1, -1):
        find_neighbours(stale[in_g1[stale]], g1_size - 1)  # a label is not its own neighbour
        find_neighbours(stale[~in_g1[stale]], g1_size)
        # The information that G2 would lose if each label left G1.
        # The shift by 1 sends the padding to bin 0, which is dropped.
        bins = neighbours[~in_g1, :NEIGHBOURS].ravel() + 1
        loss_to_g2 = np.bincount(bins, loss[~in_g1].ravel(), num_labels + 1)[1:]
        best = int(np.where(in_g1, information - loss_to_g2, -np.inf).argmax())
        moved.append(best)
        in_g1[best] = False
        closeness[:, best] = -1
        stale = np.flatnonzero((neighbours == best).any(1))
    return np.array([*np.flatnonzero(in_g1), *moved[::-1]])
