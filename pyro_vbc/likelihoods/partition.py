"""Splits the labels into the chain's layers."""

from itertools import pairwise

import numpy as np
import scipy

NEIGHBOURS = 3
"""How many of G1's labels stand in for all of G1 in a conditional entropy."""
MAX_ROWS = 50_000
MAX_LABELS = 2_000
"""Beyond this the search is too slow, and the labels run from rare to frequent instead."""


def layers_from(order: np.ndarray, num_layers: int) -> list[list[int]]:
    """Equal layers, and no empty one."""
    ends = np.linspace(0, len(order), min(num_layers, len(order)) + 1).round().astype(int)
    return [sorted(order[start:stop].tolist()) for start, stop in pairwise(ends)]


class _Entropies:
    """Entropies of one label given a few others, over the combinations that occur."""

    def __init__(self, y: np.ndarray) -> None:
        # A row's labels are bits, so a joint count is a few hundred word operations.
        self.on, self.off = (_packed(y == value) for value in (1, 0))

    def information(self, labels: np.ndarray, given: np.ndarray) -> np.ndarray:
        """I(label; its given labels), for labels [n] and given [n, m], on rows that state them all."""
        cells = np.stack([self.off[labels], self.on[labels]], 1)[:, None]
        for column in given.T:
            cells = np.concatenate([cells & bits[column][:, None, None] for bits in (self.off, self.on)], 1)
        counts = np.bitwise_count(cells).sum(-1, dtype=np.int64)

        def spread(part: np.ndarray) -> np.ndarray:
            return scipy.special.xlogy(part, part).reshape(len(part), -1).sum(1)

        total = counts.sum((1, 2))
        nats = spread(counts) + spread(total) - spread(counts.sum(1)) - spread(counts.sum(2))
        return nats / np.maximum(total, 1)


def _packed(mask: np.ndarray) -> np.ndarray:
    padded = np.pad(mask.T, ((0, 0), (0, -len(mask) % 64)))
    return np.ascontiguousarray(np.packbits(padded, axis=1)).view(np.uint64)


def markov_blanket_order(y: np.ndarray) -> np.ndarray:
    """Order the labels y [N, C] so that, for any K, the first K are ADIOS's G1 and the rest its G2.

    All labels start in G1. The one that leaves I(G2; G1) largest moves to G2, one at a time.
    I(G2; G1) is taken as Σ_{i∈G2} I(l_i; C_i), with C_i the few labels of G1 most correlated with l_i.
    """
    y = y[:: len(y) // MAX_ROWS + 1]
    count = y.shape[1]
    if count > MAX_LABELS:
        return np.nansum(y, 0).argsort(kind="stable")
    centred = np.nan_to_num(y - np.nansum(y, 0) / np.maximum((~np.isnan(y)).sum(0), 1)).astype(np.float32)
    centred /= np.linalg.norm(centred, axis=0).clip(1e-9)
    closeness = np.abs(centred.T @ centred)
    np.fill_diagonal(closeness, -1)
    entropies, in_g1, moved = _Entropies(y), np.ones(count, bool), []

    # For each label: its neighbours in G1 and one spare, its information, and what it would lose if
    # each neighbour left G1 and the spare took that place.
    near = np.full((count, NEIGHBOURS + 1), -1)
    information, loss = np.zeros(count), np.zeros((count, NEIGHBOURS))
    stale = np.arange(count)
    while in_g1.sum() > 1:
        available = int(in_g1.sum())
        for group, room in ((stale[in_g1[stale]], available - 1), (stale[~in_g1[stale]], available)):
            if not len(group):
                continue
            ranked = np.argsort(-closeness[group], 1, kind="stable")[:, : min(room, NEIGHBOURS + 1)]
            near[group], loss[group] = -1, 0
            near[group, : ranked.shape[1]] = ranked
            information[group] = entropies.information(group, ranked[:, :NEIGHBOURS])
            for i in range(min(room, NEIGHBOURS)):
                loss[group, i] = information[group] - entropies.information(group, np.delete(ranked, i, 1))
        harm = np.bincount(near[~in_g1, :NEIGHBOURS].ravel() + 1, loss[~in_g1].ravel(), count + 1)[1:]
        best = int(np.where(in_g1, information - harm, -np.inf).argmax())
        moved.append(best)
        in_g1[best], closeness[:, best] = False, -1
        stale = np.flatnonzero((near == best).any(1))
    return np.array([*np.flatnonzero(in_g1), *moved[::-1]])
