"""Needs only ArviZ, so that CI can run it on both of ArviZ's major versions."""

import sys

import arviz as az
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot

from pyro_vbc.evaluation.inference_data import to_arviz

matplotlib.use("agg")


@pytest.mark.parametrize("multilabel", [False, True])
def test_arviz_summarises_plots_and_saves_the_draws(multilabel, tmp_path):
    rng = np.random.default_rng(0)
    z, probs = rng.normal(size=(200, 40, 2)), rng.dirichlet([1, 2, 3], (200, 40))
    sampled = rng.random(probs.shape) < probs if multilabel else probs.argmax(-1)
    y = sampled[0].astype(np.float32 if multilabel else int)
    drawn = {"z": z, "probs": probs, "y": sampled, "rate": rng.random(200)}
    draws = to_arviz(drawn, drawn, ["a", "b/c", "Ä"], y, -rng.random((200, 40)))
    assert dict(draws.posterior["probs"].sizes) == {"chain": 1, "draw": 200, "row": 40, "class": 3}
    np.testing.assert_array_equal(draws.posterior["probs"].sel({"class": "b/c"})[0], probs[..., 1])
    np.testing.assert_array_equal(draws.observed_data["y"], y)

    assert draws.prior["rate"].shape == draws.posterior["rate"].shape == (1, 200)
    np.testing.assert_array_equal(draws.prior_predictive["y"][0], sampled)

    summary = az.summary(draws, var_names=["probs"], kind="stats")
    np.testing.assert_allclose(summary["mean"].astype(float), probs.mean(0).ravel(), atol=0.01)
    az.plot_forest(draws, var_names=["probs"], coords={"row": [0]})
    if az.__version__.startswith("0."):
        az.plot_ppc(draws, num_pp_samples=5)
    elif multilabel:
        az.plot_ppc_pava(draws.sel({"class": "a"}))
    else:
        az.plot_ppc_rootogram(draws)
    assert len(pyplot.get_fignums()) == 2
    pyplot.close("all")

    draws.to_netcdf(str(tmp_path / "draws.nc"), engine="h5netcdf")
    saved = az.from_netcdf(tmp_path / "draws.nc")
    np.testing.assert_array_equal(saved.posterior_predictive["y"][0], sampled)


@pytest.mark.filterwarnings("ignore:.*Pareto")
def test_loo_gives_the_predictive_density_however_wide_z_is():
    rng = np.random.default_rng(0)
    y = (rng.random(100) < 0.8).astype(int)
    fits, densities = {}, {}
    for name, (mean, spread) in {"right and wide": (2.8, 3.0), "wrong and narrow": (0.3, 0.01)}.items():
        z = rng.normal(mean, spread, (500, 100, 1))
        probs = 1 / (1 + np.exp(z * [1, -1]))
        drawn, of_label = {"z": z, "probs": probs, "y": probs.argmax(-1)}, probs[:, range(100), y]
        fits[name] = to_arviz(drawn, drawn, ["a", "b"], y, np.log(of_label))
        densities[name] = np.log(of_label.mean(0)).sum()
    ranking = az.compare(fits)
    assert list(ranking.index) == list(fits)
    np.testing.assert_allclose(
        ranking.filter(regex="^elpd(_loo)?$").squeeze(), list(densities.values()), rtol=0.03
    )


def test_a_cache_that_arviz_cannot_write_is_named(monkeypatch):
    class Unwritable:
        def find_spec(self, name, *_):
            raise NotADirectoryError(20, "Not a directory", "/home/cache/arviz")

    monkeypatch.delitem(sys.modules, "arviz")
    monkeypatch.setattr(sys, "meta_path", [Unwritable(), *sys.meta_path])
    with pytest.raises(OSError, match=r"ArviZ could not write to its cache folder.*XDG_CACHE_HOME"):
        to_arviz({}, {}, [])
