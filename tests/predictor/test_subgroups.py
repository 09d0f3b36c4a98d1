import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest

from pyro_vbc import DataWarning, InputError, VBClassifier
from pyro_vbc.evaluation.subgroups import share

QUICK = {"epochs": 3, "members": 1, "val_size": 200, "device": "cpu"}


def people(rows, seed):
    """The score says much less of the smaller site's rows."""
    rng = np.random.default_rng(seed)
    site = rng.choice(["large", "small"], rows, p=[0.75, 0.25])
    y = rng.integers(2, size=rows)
    score = (2 * y - 1) * np.where(site == "large", 2.0, 0.8) + rng.normal(size=rows)
    return pd.DataFrame({"score": score, "site": site}), y


@pytest.fixture(scope="module")
def blind():
    """A classifier that never saw the site."""
    x, y = people(1000, 0)
    return VBClassifier(**QUICK).fit(x[["score"]], y)


@pytest.fixture(scope="module")
def aware(blind):
    renewed = blind.recalibrate(*people(50, 3)).set_params(subgroups=["site"])
    return renewed.recalibrate(*people(8000, 1))


def test_both_promises_fail_in_a_subgroup_until_it_is_named(blind, aware):
    x, y = people(20_000, 2)
    is_small = (x.site == "small").to_numpy()

    def figures(model):
        covered = pd.Series(model.predict_set(x)[np.arange(len(y)), y]).groupby([x.site, y]).mean()
        answers = model.decide(x, max_error=0.05)
        assert answers.accept[is_small].sum() > 100
        return covered, (answers.label != y)[answers.accept & is_small].mean()

    covered, error = figures(blind.recalibrate(*people(8000, 1)))
    assert covered.min() < 0.85 and error > 0.1
    covered, error = figures(aware)
    assert covered.min() > 0.88 and covered["small"].max() < 0.92 and error < 0.05


def test_each_floor_is_the_conformal_quantile_of_its_cell(aware):
    x, y = people(8000, 1)
    scores = pd.Series(aware.predict_proba(x)[np.arange(len(y)), y])
    new = people(500, 4)[0]
    probs, sets = aware.predict_proba(new), aware.predict_set(new, 0.95)
    for label in (0, 1):
        rows = (new.site == "small").to_numpy()
        cell = np.sort(scores[(x.site == "small") & (y == label)])
        floor = cell[int((len(cell) + 1) * 0.05) - 1]
        np.testing.assert_array_equal(sets[rows, label], probs[rows, label] >= floor)
    in_decisions = [[label in labels for label in (0, 1)] for labels in aware.decide(new, coverage=0.95).set]
    np.testing.assert_array_equal(in_decisions, sets)
    overall = aware.predict_set(x, per_class=False)[np.arange(len(y)), y]
    assert overall[x.site == "small"].mean() == pytest.approx(0.9, abs=0.005)


def test_an_unseen_value_is_never_accepted_and_an_absent_column_is_refused(aware):
    x = pd.DataFrame({"score": 2.5, "SITE": ["large", " Large", "new", None]})
    answers = aware.decide(x, max_error=0.05)
    assert answers.accept.tolist() == [True, True, False, False]
    assert answers.reason[2:].str.contains("subgroup was never seen").all()
    assert aware.predict_proba(x[["score"]]).shape == (4, 2)
    for method in (aware.decide, aware.predict_set):
        with pytest.raises(InputError, match="depend on a row's 'site'"):
            method(x[["score"]])


def test_a_small_cell_is_named_and_accepts_nothing_and_a_swap_and_a_run_keep_the_subgroups():
    x, y = people(1200, 0)
    x.loc[:11, "site"] = "tiny"
    model = VBClassifier(epochs=3, members=2, subgroups="site").fit(x, y)
    model.save("run")
    loaded = VBClassifier.load("run")
    assert loaded.subgroups == ("site",)
    pd.testing.assert_frame_equal(loaded.decide(x, 0.2), model.decide(x, 0.2))
    for one in (loaded, model.swap(x, y, epochs=1)):
        with pytest.warns(DataWarning) as caught:
            answers = one.decide(x, 0.1)
        messages = " ".join(str(warning.message) for warning in caught)
        assert "too few conformal rows of 'site = tiny'" in messages
        assert "'site = tiny' can be accepted" in messages
        assert not answers.accept[:12].any() and answers.accept.mean() > 0.3


def test_columns_by_position_and_label_sets(tags):
    x = np.column_stack([tags.x, tags.x[:, 2] > 0])
    model = VBClassifier(epochs=3, members=2, subgroups=[4]).fit(x, tags.y)
    covered = (model.predict_set(x) | (tags.y == 0)).all(1)
    assert min(covered[x[:, 4] == 0].mean(), covered[x[:, 4] == 1].mean()) > 0.87
    assert model.decide(x, 0.6).accept.dtype == bool


def test_bad_subgroups_are_refused(pictures):
    x, y = people(300, 0)
    for columns, message in ((["nope"], "no column 'nope'"), (["score"], "make 300 subgroups")):
        with pytest.raises(InputError, match=message):
            VBClassifier(subgroups=columns).fit(x, y)
    with pytest.raises(InputError, match="columns of a table"):
        VBClassifier(subgroups=[0], encoder="cnn").fit(*pictures)


@pytest.mark.parametrize("hits", [0, 7, 20])
def test_the_intervals_are_scipys(hits):
    found = share(np.arange(20) < hits)
    assert (found["low"], found["high"]) == pytest.approx(tuple(binomtest(hits, 20).proportion_ci()))


def test_the_commands_with_columns_that_are_not_learnt_from(cli, refused):
    for name, seed in (("t.csv", 0), ("new.csv", 1)):
        x, y = people(1500, seed)
        table = x.assign(shift=np.resize(["day", "night", ""], 1500), label=y)
        table.to_csv(name, index=False)
    columns = ("--target", "label", "--subgroups", "site", "--ignore", "site", "shift")
    assert (
        "site = small:"
        in cli("train", "--data", "t.csv", *columns, "--epochs", 3, "--members", 2, "--out", "run").out
    )
    model = VBClassifier.load("run")
    np.testing.assert_array_equal(model.predict_proba(x), model.predict_proba(x.assign(site="large")))
    own = json.loads(Path("run/metrics.json").read_text())["subgroups"]
    assert own == json.loads(cli("evaluate", "run", "--json").out)["subgroups"]
    assert "shift = night: " in cli("evaluate", "run", "--subgroups", "shift").out

    answers = pd.read_csv(io.StringIO(cli("predict", "run", "new.csv", "--max-error", 0.05).out))
    np.testing.assert_array_equal(answers.accept, model.accept(x, 0.05))
    out = cli("evaluate", "run", "--data", "new.csv", "--subgroups", "site", "shift", "--json").out
    figures = json.loads(out)["subgroups"]["site = large, shift = (empty)"]
    rows = (table.site == "large") & (table["shift"] == "")
    is_wrong = answers.label != y
    assert figures["rows"] == rows.sum()
    expected = {
        "accuracy": 1 - is_wrong[rows].mean(),
        "coverage_90": model.predict_set(x)[np.arange(1500), y][rows].mean(),
        "accepted_at_5pct": answers.accept[rows].mean(),
        "accepted_error_at_5pct": is_wrong[rows & (answers.accept == 1)].mean(),
    }
    assert {name: figures[name]["value"] for name in expected} == pytest.approx(expected, abs=0.003)
    assert "no column 'nope'" in refused("evaluate", "run", "--subgroups", "nope")
    cli("calibrate", "run", "--data", "new.csv", "--out", "renewed")
    assert VBClassifier.load("renewed").subgroups == ("site",)
