"""Which rows would teach a model most. `suggest` and `Triage` both choose here."""

import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

View = Callable[[np.ndarray], Tensor]
"""The positions of some rows -> their `neighbour_view`."""
_CANDIDATES_PER_ROW = 20
"""After a fit, each chosen row stands for at most this many of the most uncertain rows."""
_MOST_CLUSTERED = 20_000
_GROUP_ROWS = 4
_LEAST_DISTANCE_RATIO = 1.5
_ROWS_PER_UNFAMILIAR = 8


def covering(view: View, shuffled: np.ndarray, size: int, seed: int) -> np.ndarray:
    """`size` of the `shuffled` rows, which together cover them all."""
    if not size:
        return shuffled[:0]
    sample = shuffled[: max(_MOST_CLUSTERED, 2 * size)]
    return sample[_cluster_representatives(view(sample), size, seed)]


def covering_least_sure(view: View, least_sure_first: np.ndarray, size: int, seed: int) -> np.ndarray:
    """`size` rows that cover the most uncertain part of the rows."""
    most = max(min(_CANDIDATES_PER_ROW * size, len(least_sure_first) // 4), 2 * size)
    return covering(view, least_sure_first[:most], size, seed)


def covering_unfamiliar(view: View, rows: np.ndarray, known: np.ndarray, most: int, seed: int) -> np.ndarray:
    """A few rows from each group of `rows` that lie far closer to each other than to any `known` row."""
    if len(rows) <= _GROUP_ROWS or not len(known):
        return rows[:0]
    of_rows, of_known = view(np.append(rows, known)).split([len(rows), len(known)])

    def squared_distance(others: Tensor, rank: int) -> Tensor:
        return torch.cat(
            [2 - 2 * (chunk @ others.T).topk(rank).values[:, -1] for chunk in of_rows.split(1024)]
        )

    in_group = squared_distance(of_rows, _GROUP_ROWS).clamp(min=1e-6)  # a row is its own nearest
    unfamiliar = np.flatnonzero(squared_distance(of_known, 1) > _LEAST_DISTANCE_RATIO * in_group)
    size = min(most, len(unfamiliar) // _ROWS_PER_UNFAMILIAR)
    return rows[unfamiliar[_cluster_representatives(of_rows[unfamiliar], size, seed)]]


def _cluster_representatives(view: Tensor, size: int, seed: int) -> np.ndarray:
    """The row nearest to each of `size` k-means centres."""
    if not size:
        return np.zeros(0, int)
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        clusters = KMeans(size, n_init=1, max_iter=20, random_state=seed).fit(view.numpy())
    distances = np.linalg.norm(view.numpy() - clusters.cluster_centers_[clusters.labels_], axis=1)
    nearest_first = distances.argsort(kind="stable")
    chosen = nearest_first[np.unique(clusters.labels_[nearest_first], return_index=True)[1]]
    # Repeated rows can leave clusters empty. The rows that the centres fit worst then make up the number.
    spare = nearest_first[::-1][~np.isin(nearest_first[::-1], chosen)]
    return np.concatenate([chosen, spare[: size - len(chosen)]])
