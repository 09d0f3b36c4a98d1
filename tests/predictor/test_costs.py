"""Costs and capacity, in every interface, and what is said when labels are too few or look selected."""

import io
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pyro_vbc import DataWarning, InputError, VBClassifier
from pyro_vbc.predictor.top_classes import TopClasses

COSTS = pd.DataFrame([[0, 1], [1000, 0]], ["well", "ill"], ["well", "ill"])


def patients(rows, seed):
    rng = np.random.default_rng(seed)
    is_ill = rng.random(rows) < 0.15
    x = pd.DataFrame(rng.normal(size=(rows, 3)), columns=list("abc"))
    return x.assign(a=x.a + 2.2 * is_ill), np.where(is_ill, "ill", "well")


@pytest.fixture(scope="module")
def model():
    return VBClassifier(members=4, epochs=6, device="cpu").fit(*patients(3000, 0))


@pytest.fixture
def saved(model):
    model.save("run")
    COSTS.rename_axis("true").to_csv("costs.csv")
    x, y = patients(600, 2)
    x.assign(state=y).to_csv("new.csv", index=False)
    return x, y


def test_the_bound_is_calibrated_with_the_costs(model):
    x, y = patients(8000, 1)
    answers = model.decide(x, 0.05, costs=COSTS)
    in_order = COSTS.loc[model.classes_, model.classes_].to_numpy()
    expected = model.predict_proba(x) @ in_order
    assert answers.label.tolist() == model.classes_[expected.argmin(1)].tolist()
    np.testing.assert_allclose(answers.expected_cost, expected.min(1), rtol=1e-5)
    assert answers.accept.any() and (answers.label != y)[answers.accept].mean() < 0.05
    pd.testing.assert_frame_equal(model.decide(x, 0.05, costs=in_order), answers)


def test_without_costs_the_expected_cost_is_the_chance_of_an_error(model):
    x, _ = patients(300, 1)
    answers = model.decide(x)
    np.testing.assert_allclose(answers.expected_cost, 1 - answers.confidence, atol=1e-6)
    assert model.decide(x, costs=1 - np.eye(2)).accept.equals(answers.accept)


@pytest.mark.parametrize("seed", range(4))
def test_a_few_saved_probabilities_bound_what_the_likeliest_class_saves(seed):
    rng = np.random.default_rng(seed)
    probs, costs = rng.dirichlet(np.full(15, 0.1), 200), rng.integers(9, size=(15, 15)) * (1 - np.eye(15))
    expected = probs @ costs
    own = expected[range(200), probs.argmax(1)]
    savings = np.where(np.eye(15, dtype=bool)[probs.argmax(1)], np.inf, expected).min(1) - own
    least, most = TopClasses.of(probs).savings(costs)
    assert (
        (least <= savings + 1e-9).all() and (savings <= most + 1e-9).all() and np.median(most - least) < 0.01
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"costs": np.ones((3, 3))}, r"shape \(2, 2\)"),
        ({"costs": [[0, np.nan], [1, 0]]}, "finite"),
        ({"costs": "costs.csv"}, "finite numbers"),
        ({"costs": COSTS.rename(index={"ill": "sick"})}, "index of costs must name each of the classes"),
        ({"capacity": 30}, "share of the batch"),
    ],
)
def test_bad_terms_are_refused(model, arguments, message):
    with pytest.raises(InputError, match=message):
        model.decide(patients(5, 1)[0], **arguments)


@pytest.mark.parametrize("costs", [None, COSTS])
def test_people_get_the_rows_with_the_highest_expected_cost(model, costs):
    answers = model.decide(patients(1000, 1)[0], costs=costs, capacity=0.03)
    costly = answers[answers.reason.str.contains("expected cost")]
    assert (~answers.accept).sum() == 30 and len(costly) > 25 and answers.accept.equals(answers.reason == "")
    assert costly.expected_cost.min() >= answers.expected_cost[answers.accept].max()


def test_no_capacity_automates_a_row_that_cannot_be_judged(model):
    x = patients(100, 1)[0].astype(object)
    x.loc[0, "a"], x.loc[1, "b"] = "high", 1e6
    answers = model.decide(x, capacity=0.05)
    assert (~answers.accept).sum() == 5 and not answers.accept[:2].any()
    assert (~model.decide(x, capacity=0.01).accept).tolist() == [True] * 2 + [False] * 98


def test_the_commands_take_costs_and_a_capacity(model, saved, cli, refused):
    x, y = saved
    said = cli("predict", "run", "new.csv", "--costs", "costs.csv", "--capacity", 0.1)
    table, answers = pd.read_csv(io.StringIO(said.out)), model.decide(x, costs=COSTS, capacity=0.1)
    assert table.accept.tolist() == answers.accept.tolist() and list(table)[-1] == "expected_cost"
    assert "no error rate is promised" in said.err
    assert "not both" in refused("predict", "run", "new.csv", "--capacity", 0.1, "--max-error", 0.1)
    measured = cli(
        "evaluate", "run", "--data", "new.csv", "--target", "state", "--costs", "costs.csv", "--json"
    )
    figures = json.loads(measured.out)["test"]
    assert figures["cost"] == pytest.approx(
        np.mean([COSTS.loc[pair] for pair in zip(y, answers.label, strict=True)])
    )
    assert figures["cost"] < figures["cost_of_likeliest"]
    assert figures["accepted_at_5pct"] == pytest.approx(model.decide(x, 0.05, costs=COSTS).accept.mean())


def test_both_exports_take_costs(model, saved, cli):
    runtime, pyfunc = pytest.importorskip("onnxruntime"), pytest.importorskip("mlflow.pyfunc")
    x, _ = saved
    cli("export", "run", "--onnx", "m.onnx", "--mlflow", "m", "--costs", "costs.csv", "--max-error", 0.05)
    expected = model.decide(x, 0.05, costs=COSTS)
    *_, label, accept = runtime.InferenceSession("m.onnx").run(None, {"input": x.to_numpy(np.float32)})
    assert model.classes_[label].tolist() == expected.label.tolist()
    assert accept.tolist() == expected.accept.tolist() and 0 < accept.mean() < 0.9
    served = pyfunc.load_model(str(Path("m").resolve()))
    pd.testing.assert_frame_equal(served.predict(x)[list(expected)], expected, check_dtype=False)
    moved = x[x.a > 0.8]
    for check in (True, False):
        answers = served.predict(moved, params={"check_batch": check})
        assert answers.accept.equals(model.decide(moved, 0.05, costs=COSTS, check_batch=check).accept)


def test_train_suggest_and_decide_say_how_many_random_labels_are_lacking(cli):
    x, y = patients(600, 0)
    x = x.assign(a=x.a + 6 * (y == "ill"))
    with pytest.warns(DataWarning, match="about 5 more at 5% errors, and about 74 more at 2% errors"):
        VBClassifier().suggest(x, 200)
    x[:200].assign(state=y[:200], train_only=np.arange(200) >= 40).to_csv("few.csv", index=False)
    said = cli(
        "train", "--data", "few.csv", "--target", "state", "--epochs", 20, "--members", 4, "--out", "run"
    )
    lacking = int(re.search(r"about (\d+) more at 5% errors", said.err)[1])
    assert 5 <= lacking <= 40
    model = VBClassifier.load("run")
    with pytest.warns(DataWarning, match=f"label about {lacking} more rows, drawn at random"):
        assert not model.accept(x[200:], 0.05).any()
    with pytest.warns(DataWarning, match=f"about {lacking - 2} more at 5% errors"):
        model.suggest(x, 10)


def test_recalibration_notices_a_review_queue_and_automated_rows(model, recwarn):
    x, y = patients(3000, 3)
    accepted = model.accept(x, 0.03)
    model.recalibrate(x, y)
    more_ill = (y == "ill") | (np.arange(3000) % 4 == 0)
    model.recalibrate(x[more_ill], y[more_ill])
    assert not any("look selected" in str(warning.message) for warning in recwarn)
    for rows, sign in ((~accepted, "as in a review queue"), (accepted, "as among automated rows")):
        with pytest.warns(DataWarning, match=sign):
            model.recalibrate(x[rows], y[rows])


def test_a_fit_notices_a_review_queue_after_its_rows(model, recwarn):
    (x, y), (new_x, new_y) = patients(800, 0), patients(1200, 4)
    queue = ~model.accept(new_x, 0.03)
    both = pd.concat([x, new_x[queue]]), np.append(y, new_y[queue])
    settings = {"members": 3, "epochs": 8, "device": "cpu"}
    VBClassifier(**settings).fit(x.iloc[y.argsort()], np.sort(y))
    VBClassifier(**settings).fit(*both, train_only=np.arange(len(both[1])) >= 800)
    assert not any("look selected" in str(warning.message) for warning in recwarn)
    with pytest.warns(DataWarning, match=r"about the last \d+ labelled rows look selected.*train_only"):
        VBClassifier(**settings).fit(*both)
