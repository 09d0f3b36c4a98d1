"""Draws as ArviZ reads them: `InferenceData` on 0.23, `DataTree` on 1.x."""

import warnings
from typing import Any

import numpy as np


def _import_arviz() -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # 0.23 announces 1.0 on import
            import arviz
    except OSError as error:
        raise OSError(
            f"ArviZ could not write to its cache folder while it was imported ({error}): try again, "
            "or set XDG_CACHE_HOME to a folder that you can write to"
        ) from error
    return arviz


def _without_z(log_likelihood: np.ndarray) -> np.ndarray:
    """[S, N] estimates of log p(y|x), from log p(y|z) [S, N]. Each averages all draws but its own.

    Each row has a z of its own, and the guide never sees the row's label. `az.loo` would treat z as fitted
    to that label, and punish a model for the spread of z.
    """
    num_draws = len(log_likelihood)
    if num_draws == 1:
        return log_likelihood
    nothing = np.full((1, log_likelihood.shape[1]), -np.inf)
    before, after = (
        np.logaddexp.accumulate(np.concatenate([nothing, draws[:-1]]))
        for draws in (log_likelihood, log_likelihood[::-1])
    )
    return np.logaddexp(before, after[::-1]) - np.log(num_draws - 1)


def to_arviz(
    posterior: dict[str, np.ndarray],
    prior: dict[str, np.ndarray],
    class_names: list[str],
    y: np.ndarray | None = None,
    log_likelihood: np.ndarray | None = None,
    ids: np.ndarray | None = None,
    chains: int = 1,
) -> Any:
    """`posterior` and `prior` each hold z [S, N, k], probs [S, N, C], y [S, N] or [S, N, C], and any latents.

    `log_likelihood` is log p(y|z) [S, N]. The posterior's draws are those of one chain after the other.
    """
    arviz = _import_arviz()

    def chained(draws: np.ndarray) -> np.ndarray:
        return draws.reshape(chains, -1, *draws.shape[1:])

    z = posterior["z"]
    is_multilabel = posterior["y"].ndim == 3
    label_dtype = np.int8 if is_multilabel else np.int32
    groups: dict[str, Any] = {
        "posterior": {name: chained(draws) for name, draws in posterior.items() if name != "y"},
        "posterior_predictive": {"y": chained(posterior["y"]).astype(label_dtype)},
        "prior": {name: draws[None] for name, draws in prior.items() if name != "y"},
        "prior_predictive": {"y": prior["y"][None].astype(label_dtype)},
    }
    coords = {
        "row": np.arange(z.shape[1]) if ids is None else ids,
        "latent": np.arange(z.shape[2]),
        "class": class_names,
    }
    dims = {
        "z": ["row", "latent"],
        "probs": ["row", "class"],
        "y": ["row", "class"] if is_multilabel else ["row"],
    }
    if y is not None and log_likelihood is not None:
        # Unknown labels are NaN, which no integer type can hold.
        groups["observed_data"] = {"y": y if np.isnan(y).any() else y.astype(label_dtype)}
        # A label set has one joint likelihood, so it cannot share the name and the axes of y.
        name = "y" if y.ndim == 1 else "label_set"
        groups["log_likelihood"] = {name: chained(_without_z(log_likelihood))}
        dims[name] = ["row"]
    if arviz.__version__.startswith("0."):
        return arviz.from_dict(**groups, coords=coords, dims=dims)
    return arviz.from_dict(groups, coords=coords, dims=dims)
