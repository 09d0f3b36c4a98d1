import arviz as az
import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot

matplotlib.use("agg")
OLD = az.__version__.startswith("0.")


@pytest.mark.parametrize(("model", "data"), [("fitted", "blobs"), ("chained", "tags")])
def test_arviz_reads_summarises_plots_and_saves_the_draws(request, model, data):
    model, data = request.getfixturevalue(model), request.getfixturevalue(data)
    x, y, classes = data.x_test[:5], data.y_test[:5], len(model.classes_)
    draws = model.to_arviz(x, y, num_samples=600)
    assert dict(draws.posterior["probs"].sizes) == {"chain": 1, "draw": 600, "row": 5, "class": classes}
    assert list(draws.posterior["class"].values) == [str(c) for c in model.classes_]
    np.testing.assert_array_equal(draws.observed_data["y"], y)
    np.testing.assert_allclose(draws.posterior_predictive["y"].mean(), y.mean(), atol=0.5)
    (log_likelihood,) = draws.log_likelihood.data_vars.values()
    np.testing.assert_allclose(
        np.log(np.exp(log_likelihood).mean(("chain", "draw"))), model.log_prob(x, y), atol=0.15
    )

    summary = az.summary(draws, var_names=["probs"], kind="stats")
    np.testing.assert_allclose(summary["mean"].astype(float), model.predict_proba(x).ravel(), atol=0.07)
    assert az.plot_forest(draws, var_names=["probs"], coords={"row": [0]}) is not None
    assert (
        az.plot_ppc(draws, num_pp_samples=5) if OLD else az.plot_ppc_dist(draws, num_samples=5, kind="ecdf")
    ) is not None
    pyplot.close("all")
    draws.to_netcdf("draws.nc")
    np.testing.assert_array_equal(az.from_netcdf("draws.nc").posterior["z"], draws.posterior["z"])
