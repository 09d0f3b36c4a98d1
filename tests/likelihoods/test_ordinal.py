import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit
from sklearn.metrics import cohen_kappa_score, mean_absolute_error

from pyro_vbc import InputError, VBClassifier
from pyro_vbc.likelihoods.ordinal import OrdinalLikelihood
from pyro_vbc.stats.metrics import ordinal_metrics

ORDER = ["none", "low", "average", "good", "best"]
RNG = np.random.default_rng(0)
X = RNG.normal(size=(600, 3))
RANKS = np.digitize(X[:, 0] + 0.4 * RNG.normal(size=600), [-1, -0.3, 0.3, 1])
Y = np.array(ORDER)[RANKS]


@pytest.mark.parametrize("classes", [2, 5])
def test_the_probabilities_are_differences_of_sigmoids(classes):
    likelihood, z = OrdinalLikelihood(4, classes), torch.randn(6, 4)
    likelihood.cuts.data.normal_()
    likelihood.ranks = torch.randperm(classes)
    first, *log_gaps = likelihood.cuts.tolist()
    above = expit(likelihood.location(z).detach().numpy() - np.cumsum([first, *np.exp(log_gaps)]))
    expected = -np.diff(above, prepend=1, append=0)[:, likelihood.ranks]
    np.testing.assert_allclose(likelihood(z).probs.detach(), expected, atol=1e-6)


def test_the_metrics_equal_scikit_learns_and_a_closed_form():
    ranks, probs, y = [2, 0, 3, 1], RNG.dirichlet(np.ones(4), 50), RNG.integers(4, size=50)
    true, predicted = np.take(ranks, y), np.take(ranks, probs.argmax(1))
    found = ordinal_metrics(probs, y, ranks)
    assert found["quadratic_kappa"] == pytest.approx(cohen_kappa_score(true, predicted, weights="quadratic"))
    assert found["mean_absolute_error"] == pytest.approx(mean_absolute_error(true, predicted))
    one = ordinal_metrics(np.array([[0.5, 0.2, 0.3]]), np.array([0]), [1, 0, 2])
    assert one["ranked_probability_score"] == pytest.approx((0.2**2 + 0.3**2) / 2)


def test_sets_are_intervals_in_the_stated_order_and_cover():
    y = pd.Series(pd.Categorical(Y, ORDER, ordered=True))
    VBClassifier(likelihood="ordinal", epochs=10, members=3).fit(X[:400], y[:400]).save("run")
    model = VBClassifier.load("run")
    assert model.classes_.tolist() == sorted(ORDER) and model.score(X[400:], Y[400:]) > 0.5
    columns = model.classes_.searchsorted(ORDER)
    sets = model.predict_set(np.vstack([X[400:], 5 * X]))[:, columns]
    assert (np.abs(np.diff(sets.astype(int), prepend=0, append=0)).sum(1) == 2).all()
    assert sets[np.arange(200), RANKS[400:]].mean() > 0.85
    gap = torch.tensor([[0.0, 0.5, 0.0, 0.0, 0.5]])  # best and none
    assert model._predictor.steps.sets.of(gap, torch.full((1, 5), 0.4)).all()


def test_the_command_takes_an_order_and_reports_the_metrics(cli, refused, draws_reports):
    pd.DataFrame({"a": X[:, 0], "y": Y}).to_csv("t.csv", index=False)
    words = ("train", "--data", "t.csv", "--target", "y", "--likelihood", "ordinal", "--out", "run")
    assert "list them from lowest to highest" in refused(*words)
    assert "does not for 'best'" in refused(*words, "--order", *ORDER[:-1])
    assert "quadratic kappa" in cli(*words, "--order", *ORDER, "--epochs", 5, "--members", 2).out
    assert json.loads(Path("run/metrics.json").read_text())["test"]["mean_absolute_error"] < 0.7
    assert "ranked probability score" in Path("run/report.html").read_text("utf-8")


def test_numbers_as_text_are_ordered_as_numbers():
    model = VBClassifier(likelihood="ordinal", epochs=1, members=1).fit(X, (8 + RANKS).astype(str))
    assert model.classes_[np.argsort(model._predictor.plan.ranks)].tolist() == ["8", "9", "10", "11", "12"]


def test_label_sets_take_no_other_likelihood(tags):
    with pytest.raises(InputError, match="label sets take the chain"):
        VBClassifier(likelihood="ordinal").fit(tags.x, tags.y)


def ranks_after_fit(y):
    model = VBClassifier(likelihood="ordinal", epochs=1, members=1).fit(np.arange(len(y))[:, None] % 5.0, y)
    return model.module_.likelihood.ranks.tolist()


def test_numbers_give_an_order_unless_it_depends_on_their_decimal_mark():
    assert ranks_after_fit(["10", "2,5", "9"] * 10) == [2, 0, 1]
    assert ranks_after_fit(["1,000", "10,000", "2,500"] * 10) == [0, 2, 1]
    for classes in (["1,000", "2,500", "500"], ["1.000", "2.500", "500"]):
        with pytest.raises(InputError, match=r"decimal mark.*--order"):
            ranks_after_fit(classes * 10)


def test_half_stars_are_classes_and_measurements_are_not():
    x = np.arange(60.0)[:, None] % 3
    stars = 1.125 + x[:, 0] / 2
    model = VBClassifier(likelihood="ordinal", epochs=20, members=1).fit(x, stars)
    assert model.classes_.tolist() == [1.125, 1.625, 2.125]
    assert model.score(x, stars) == np.mean(model.predict(x) == stars) > 0.6
    with pytest.raises(InputError, match="continuous"):
        model.fit(x, np.linspace(0, 1, 60))


@pytest.mark.parametrize("source", ["t.parquet", "t.dta", "polars"])
def test_an_ordered_category_needs_no_order(cli, source):
    order = ["low", "mid", "high"]
    if source == "polars":
        polars = pytest.importorskip("polars")
        assert ranks_after_fit(polars.Series(order * 10, dtype=polars.Enum(order))) == [2, 0, 1]
        return
    frame = pd.DataFrame({"x": np.arange(30) % 5, "y": pd.Categorical(order * 10, order, ordered=True)})
    frame.to_parquet("t.parquet")
    frame.to_stata("t.dta", write_index=False)
    cli("train", "--data", source, "--target", "y", "--likelihood", "ordinal", "--epochs", 1, "--out", "run")
    assert VBClassifier.load("run").module_.likelihood.ranks.tolist() == [2, 0, 1]
