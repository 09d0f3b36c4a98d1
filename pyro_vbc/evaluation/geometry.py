"""The shape of the embedding space."""

import numpy as np
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE


def class_angles(embedding: np.ndarray, indicators: np.ndarray) -> np.ndarray:
    """[C, C], the mean angle in degrees between the embeddings [N, k] of two classes' rows.

    `indicators` [N, C] mark each row's classes. A row is never paired with itself.
    The cost is N², so pass a sample.
    """
    unit = embedding / np.linalg.norm(embedding, axis=1, keepdims=True).clip(1e-12)
    angles = np.degrees(np.arccos((unit @ unit.T).clip(-1, 1)))
    np.fill_diagonal(angles, 0)
    indicators = indicators.astype(float)
    pairs = np.outer(indicators.sum(0), indicators.sum(0)) - indicators.T @ indicators
    totals = indicators.T @ angles @ indicators
    return np.divide(totals, pairs, out=np.full(pairs.shape, np.nan), where=pairs > 0)


def flat_map(embedding: np.ndarray) -> np.ndarray:
    """[N, k] -> [N, 2]. t-SNE, since no plane keeps more than a few orthogonal classes apart."""
    padded = np.pad(embedding, ((0, 0), (0, max(0, 2 - embedding.shape[1]))))
    if len(padded) < 3 or not np.ptp(padded, axis=0).any():
        return padded[:, :2]
    if len(padded) < 40:
        return PCA(2).fit_transform(padded)
    return TSNE(perplexity=min(30, len(padded) // 5), max_iter=400, random_state=0).fit_transform(padded)
