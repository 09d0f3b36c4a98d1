"""A batch whose class shares have moved, or that holds a new kind of row."""

import io
import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
from scipy import sparse, stats
from scipy.spatial.distance import cdist

from pyro_vbc import DataWarning, VBClassifier
from pyro_vbc.cli.windows import windows
from pyro_vbc.data.examples import Examples
from pyro_vbc.predictor.top_classes import TopClasses
from pyro_vbc.stats.shares import class_growth, has_grown

FIXTURES = Path(__file__).parents[1] / "fixtures"
USUAL = (0.85, 0.15)


def patients(rows, seed, shares=USUAL):
    rng = np.random.default_rng(seed)
    y = rng.choice(2, rows, p=shares)
    x = pd.DataFrame(rng.normal(size=(rows, 5)), columns=list("abcde"))
    return x.assign(a=x.a + 2.2 * y, site=rng.choice(["n", "s"], rows)), y


def with_new_kind(rows, seed):
    """The last tenth is a tight cluster on the healthy side, and each of its rows looks ordinary."""
    x, _ = patients(rows, seed)
    new = np.arange(rows) >= 0.9 * rows
    x.loc[new, list("abcde")] = x.loc[new, list("abcde")] / 6 + np.array([-0.8, 0.9, -0.9, 0.9, 0])
    return x, new


@pytest.fixture(scope="module")
def model():
    return VBClassifier(members=4, epochs=6, device="cpu").fit(*patients(3000, 0))


def errors_of(answers, y):
    return (answers.label != y)[answers.accept].mean()


@pytest.mark.parametrize("shares", [(0.55, 0.45), (0.3, 0.7)])
def test_the_bound_is_restored_under_other_class_shares(model, shares):
    x, y = patients(4000, 1, shares)
    alone = model.decide(x, 0.05, check_batch=False)
    with pytest.warns(DataWarning, match="other shares than usual: '1'.* more rows go to people"):
        checked = model.decide(x, 0.05)
    assert errors_of(checked, y) < 0.05 < errors_of(alone, y) and checked.accept.mean() > 0.2
    assert checked.reason[alone.accept & ~checked.accept].str.startswith("the batch has changed").mean() > 0.9
    own_columns = ["label", "confidence", "set", "ood_score", "ood", "expected_cost"]
    pd.testing.assert_frame_equal(checked[own_columns], alone[own_columns])
    assert model.drift(x)["new_share"] < 0.02


def test_the_bound_is_restored_within_each_subgroup_and_with_costs(model):
    by_site = model.set_params(subgroups=["site"]).recalibrate(*patients(4000, 2))
    x, y = patients(6000, 3, (0.4, 0.6))
    answers = by_site.decide(x, 0.04, costs=[[0, 1], [3, 0]])
    for site in "ns":
        assert errors_of(answers[x.site == site], y[x.site == site]) < 0.04


def test_a_new_kind_among_the_known_rows_is_refused_as_crowded(model):
    x, new = with_new_kind(1500, 4)
    assert model.decide(x, 0.05, check_batch=False).accept[new].mean() > 0.9
    answers = model.decide(x, 0.05)
    assert answers.reason[new].str.startswith("crowded").mean() > 0.9 and answers.accept[~new].mean() > 0.6
    drift = model.drift(x)
    assert drift["drifted"] and 0.06 < drift["new_share"] < 0.16


def test_batches_from_the_source_keep_every_decision(model):
    changed = []
    for seed, rows in enumerate([10] * 20 + [100] * 15 + [1500] * 4 + [8000]):
        x, _ = patients(rows, 100 + seed)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            is_same = model.decide(x, 0.05).equals(model.decide(x, 0.05, check_batch=False))
        changed.append(bool(caught) or not is_same)
    assert sum(changed) <= 2


@pytest.mark.parametrize("seed", range(3))
def test_a_row_that_is_a_third_of_the_source_does_not_crowd(seed):
    x, y = patients(6000, seed)
    is_blank = np.random.default_rng(seed).random(6000) < 0.3
    x.loc[is_blank], y[is_blank] = [-2.5] * 5 + ["n"], 0
    fitted = VBClassifier(members=4, epochs=4, random_state=seed, device="cpu").fit(x[:1500], y[:1500])
    assert not fitted.drift(x[1500:])["drifted"]


def test_the_edge_of_a_source_with_few_columns_does_not_crowd():
    x, y = patients(6400, 0)
    fitted = VBClassifier(members=2, epochs=6, device="cpu").fit(x[["a", "b"]][:400], y[:400])
    assert (
        sum(fitted.drift(x[["a", "b"]][start : start + 300])["drifted"] for start in range(400, 6400, 300))
        <= 1
    )


def test_a_batch_of_doubtful_rows_loses_rows_until_its_expected_errors_are_within_the_bound(model):
    """All rows lie near the border between the classes."""
    x, y = patients(30_000, 5)
    near = x.a.between(0.3, 1.1).to_numpy()
    alone, checked = (model.decide(x[near], 0.04, check_batch=check) for check in (False, True))
    assert checked.expected_cost[checked.accept].mean() <= 0.04 < alone.expected_cost[alone.accept].mean()
    assert errors_of(checked, y[near]) < errors_of(alone, y[near]) - 0.005


def test_no_command_states_a_bound_that_its_check_has_put_in_doubt(model, cli, draws_reports):
    model.save("run")
    x, y = patients(1500, 6, (0.4, 0.6))
    x.assign(ill=y).to_csv("moved.csv", index=False)
    said = cli("predict", "run", "moved.csv", "--max-error", 0.03)
    assert "no error rate is promised" in said.err and "at most 0.03" not in said.err
    assert pd.read_csv(io.StringIO(said.out)).accept.tolist() == model.accept(x, 0.03).tolist()
    unchecked = cli("predict", "run", "moved.csv", "--max-error", 0.03, "--no-check-batch")
    assert "drifted" not in unchecked.err and "at most 0.03" in unchecked.err
    assert "2% is not promised" in cli("evaluate", "run", "--data", "moved.csv", "--target", "ill").out
    figures = json.loads(cli("evaluate", "run", "--data", "moved.csv", "--target", "ill", "--json").out)
    assert figures["test"]["accepted_at_5pct"] == pytest.approx(model.accept(x, 0.05).mean())
    assert "no rate is promised" in str(model.report(x, y)._repr_html_())


def test_predict_checks_each_window_of_a_long_file(model, cli, monkeypatch):
    monkeypatch.setattr("pyro_vbc.cli.predict.window_rows", lambda _: 1000)
    monkeypatch.setattr("pyro_vbc.data.readers.tables.CELLS_A_PIECE", 2000)
    model.save("run")
    usual, moved = patients(1000, 7)[0], patients(1400, 8, (0.3, 0.7))[0]
    pd.concat([usual, moved]).to_csv("long.csv", index=False)
    said = cli("predict", "run", "long.csv", "--max-error", 0.03)
    table = pd.read_csv(io.StringIO(said.out))
    assert table.id.tolist() == list(range(2400)) and "these 1,400 rows have drifted" in said.err
    assert table.accept.tolist() == [*model.accept(usual, 0.03), *model.accept(moved, 0.03)]


@pytest.mark.parametrize("seed", range(5))
def test_windows_keep_every_row_in_order_and_none_is_small(seed):
    rng = np.random.default_rng(seed)
    values = np.arange(300)[:, None]
    pieces = np.split(values, np.unique(rng.integers(1, 300, rng.integers(12))))
    found = [
        np.concatenate([piece.inputs for piece in window]) for window in windows(map(Examples, pieces), 40)
    ]
    np.testing.assert_array_equal(np.concatenate(found), values)
    assert all(40 <= len(window) < 80 for window in found)


def test_the_summary_of_the_source_holds_no_row(model):
    model.save("run")
    assert len(safetensors.torch.load_file("run/weights.safetensors")["steps.density.centres"]) > 300
    predictor = model._predictor
    (places,) = predictor.outputs(
        model._rows(patients(3000, 0)[0]), lambda batch: [batch.steps.density(batch)]
    )
    assert cdist(places, predictor.steps.density.centres).min() > 1e-3
    x, _ = with_new_kind(600, 9)
    pd.testing.assert_frame_equal(VBClassifier.load("run", "cpu").decide(x, 0.05), model.decide(x, 0.05))


def test_a_single_network_compares_rows_by_their_features():
    single = VBClassifier(encoder="mlp", members=1, epochs=2, val_size=700, conformal_size=700, device="cpu")
    single.fit(*patients(2500, 0))
    assert 150 < len(single._predictor.steps.density.centres) <= 1400 // 5
    assert not single.drift(patients(1500, 1)[0])["drifted"]
    x, new = with_new_kind(1500, 4)
    assert single.decide(x, 0.05).accept[new].mean() < 0.3


def test_new_texts_are_neither_flagged_nor_crowded_for_having_fewer_known_ngrams():
    rng = np.random.default_rng(0)
    words = np.array(["".join(rng.choice(list("abcdefghijklmnop"), 6)) for _ in range(3000)])
    y = rng.integers(2, size=1200)
    x = pd.DataFrame({"note": [" ".join([["cat", "dog"][label], *rng.choice(words, 8)]) for label in y]})
    for rows in (x, x.assign(size=rng.normal(size=1200))):
        fitted = VBClassifier(encoder="text", members=2, epochs=2).fit(rows[:600], y[:600])
        drift = fitted.drift(rows[600:])
        assert not drift["drifted"] and drift["flagged"] < 0.07


def test_a_run_of_format_7_gets_its_rows_classes_back():
    for folder in (FIXTURES / "format-7").iterdir():
        if (folder / "config.json").exists() and "own" not in folder.name:
            predictor = VBClassifier.load(folder, "cpu")._predictor
            accept = predictor.steps.accept
            assert accept.knows_classes == (predictor.task.is_multiclass and bool(len(accept.losses)))
            if accept.knows_classes:
                assert (accept.answers != accept.labels).tolist() == (accept.losses > 0).tolist()


def test_a_run_without_its_rows_classes_accepts_nothing_when_the_shares_move(model):
    model.save("run")
    old = VBClassifier.load("run", "cpu")
    old._predictor.steps.accept.labels = old._predictor.steps.accept.labels[:0]
    assert old.accept(patients(1000, 1)[0], 0.05).mean() > 0.6
    assert not old.accept(patients(1000, 1, (0.4, 0.6))[0], 0.05).any()
    x, y = patients(4000, 1)
    assert errors_of(old.decide(x, 0.05, costs=[[0, 1], [4, 0]]), y) < 0.05


def test_the_test_of_growth_is_the_conditional_binomial_test():
    for count in range(10, 40):
        chance = stats.binom.sf(count - 1, count + 20, 1.15 * 500 / (1.15 * 500 + 1000))
        assert has_grown(np.array([count / 500]), 500, np.array([0.02]), 1000)[0] == (chance < 0.01)


def test_the_class_shares_solve_the_confusion_equations():
    given_class = np.array([[0.7, 0.2, 0.1], [0.3, 0.6, 0.1], [0.1, 0.1, 0.8]])
    usual, moved = np.array([0.6, 0.3, 0.1]), np.array([0.2, 0.3, 0.5])
    growth = class_growth(sparse.csr_array(1e5 * usual[:, None] * given_class), moved @ given_class, 1e6)
    np.testing.assert_allclose(growth, moved / usual, rtol=0.01)


def test_expected_errors_follow_bayes_rule_under_new_shares():
    probs = np.random.default_rng(0).dirichlet(np.ones(4), 50)
    growth = np.array([0.5, 3, 1, 0.2])
    moved = probs * growth / (probs @ growth)[:, None]
    np.testing.assert_allclose(
        TopClasses.of(probs).expected_error(growth), 1 - moved[range(50), probs.argmax(1)]
    )
