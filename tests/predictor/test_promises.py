import io
import json
import shutil
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import jaccard_score

from pyro_vbc import DataWarning, InputError, VBClassifier
from pyro_vbc.data.readers.costs import read_costs

FIXTURES = Path(__file__).parents[1] / "fixtures"


def lopsided(rows, seed, rate=0.04):
    """The rare class lies 2.5 standard deviations away, and is more spread out in the last column."""
    rng = np.random.default_rng(seed)
    y = (rng.random(rows) < rate).astype(int)
    x = pd.DataFrame(rng.normal(size=(rows, 3)), columns=["signal", "noise", "spread"])
    x = x.assign(signal=x.signal + 2.5 * y, spread=x.spread * (1 + 2 * y), shop=rng.choice(["a", "b"], rows))
    return x, np.array(["no", "yes"])[y]


@pytest.fixture(scope="module")
def rare():
    x, y = lopsided(4000, 0)
    model = VBClassifier(members=4, epochs=8, device="cpu").fit(x, y)
    return SimpleNamespace(model=model, **dict(zip("xy", lopsided(12000, 1), strict=True)))


def test_the_rare_class_is_covered_and_seldom_flagged(rare):
    sets, flags = rare.model.predict_set(rare.x), rare.model.ood_score(rare.x) > rare.model.ood_threshold_
    for column, name in enumerate(rare.model.classes_):
        assert 0.85 < sets[rare.y == name, column].mean() < 0.97 and flags[rare.y == name].mean() < 0.12
    overall = rare.model.predict_set(rare.x, per_class=False)
    assert overall[rare.y == "yes", 1].mean() < 0.7 and overall.any(1).all() and sets.any(1).all()
    wrong_unit = rare.x.assign(noise=1000 * rare.x.noise)
    assert (rare.model.ood_score(wrong_unit) > rare.model.ood_threshold_).mean() > 0.9


def test_many_rare_classes_are_covered_because_no_fold_leaks_through_the_head():
    rng, shares = np.random.default_rng(0), 1 / np.arange(1, 101)
    y = rng.choice(100, 2500, p=shares / shares.sum())
    x = rng.normal(size=(100, 16))[y] + rng.normal(size=(2500, 16))
    model = VBClassifier(members=6, epochs=25, device="cpu").fit(x[:500], y[:500])
    known = 500 + np.flatnonzero(np.isin(y[500:], model.classes_))
    with pytest.warns(DataWarning, match="fewer than 9 conformal rows each, so they are pooled"):
        sets = model.predict_set(x[known])
    assert sets[np.arange(len(known)), model.classes_.searchsorted(y[known])].mean() > 0.88


def test_accepted_rows_keep_their_bound(rare):
    wrong, shares = rare.model.predict(rare.x) != rare.y, []
    for bound in (0.005, 0.01, 0.05):
        accepted = rare.model.accept(rare.x, bound)
        assert wrong[accepted].mean() <= bound
        shares.append(accepted.mean())
    assert 0.3 < shares[0] < shares[1] <= shares[2] and shares[2] > 0.85
    with pytest.warns(DataWarning, match="no row can be accepted"):
        assert not rare.model.accept(rare.x, 1e-4).any()
    with pytest.raises(InputError, match="between 0 and 1"):
        rare.model.accept(rare.x, 5)


def test_label_sets_bound_the_jaccard_loss_and_cover_each_label(tags):
    y = (tags.x + np.random.default_rng(0).normal(0, 0.4, tags.x.shape) > [0, 0.5, 1, 1.5]).astype(int)
    model = VBClassifier(members=3, epochs=10, device="cpu").fit(tags.x[:500], y[:500])
    x, y = tags.x[500:], y[500:]
    accepted, sets = model.accept(x, 0.15), model.predict_set(x)
    jaccard = jaccard_score(y[accepted], model.predict(x)[accepted], average="samples", zero_division=1)
    assert accepted.mean() > 0.3 and 1 - jaccard <= 0.15
    assert (sets >= y).all(1).mean() > 0.85 and ((sets & (y == 1)).sum(0) / y.sum(0)).min() > 0.8
    assert model.drift(x)["expected_accuracy"] == pytest.approx((model.predict(x) == y).mean(), abs=0.03)
    assert model.recalibrate(x, y).predict(x).shape == y.shape


def test_a_weight_moves_the_probability_as_repeated_rows_would():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(1200, 2)), np.arange(1200) % 2
    model = VBClassifier(members=3, epochs=8, device="cpu").fit(x, y, sample_weight=1 + 3 * y)
    assert model.predict_proba(x)[:, 1].mean() == pytest.approx(0.8, abs=0.04)
    assert model.drift(x)["expected_accuracy"] == pytest.approx(0.5, abs=0.06)
    assert model.swap(x, y, guide="fvvc").predict_proba(x)[:, 1].mean() == pytest.approx(0.8, abs=0.05)
    np.testing.assert_allclose(np.exp(model.predict_log_proba(x)), model.predict_proba(x), rtol=1e-5)


def test_rows_of_weight_zero_are_as_if_absent_with_a_label_or_without(blobs):
    x, y, weights = blobs.x[:200], blobs.y[:200].astype(float), np.arange(200) % 4 > 0
    y[4] = np.nan
    used = weights
    first = VBClassifier(members=2, epochs=2, device="cpu").fit(x, y, sample_weight=weights)
    second = VBClassifier(members=2, epochs=2, device="cpu").fit(x[used], y[used])
    np.testing.assert_array_equal(first.predict_proba(x), second.predict_proba(x))
    np.testing.assert_array_equal(first.label_quality_[used], second.label_quality_)
    assert np.isnan(first.label_quality_[~used]).all()


def test_flipped_labels_rank_lowest(blobs):
    x, flipped = blobs.x[:600] + 3 * np.eye(3, 6)[blobs.y[:600]], np.arange(600) % 10 == 0
    model = VBClassifier(members=3, epochs=8, device="cpu").fit(x, (blobs.y[:600] + flipped) % 3)
    assert flipped[model.label_quality_.argsort()[:60]].mean() > 0.9
    model.save("run")
    np.testing.assert_array_equal(VBClassifier.load("run").label_quality_, model.label_quality_)
    one = VBClassifier(members=1, epochs=1, device="cpu").fit(x, blobs.y[:600])
    assert np.isfinite(one.label_quality_).sum() == 120


def test_recalibration_follows_new_base_rates_and_leaves_the_weights(rare):
    before, (x, y) = rare.model.predict_proba(rare.x[:50]), lopsided(3000, 2, rate=0.4)
    new = rare.model.recalibrate(x[:1000], y[:1000])
    np.testing.assert_array_equal(rare.model.predict_proba(rare.x[:50]), before)
    assert all(map(torch.equal, new.module_.parameters(), rare.model.module_.parameters()))
    x, y = x[1000:], y[1000:]
    assert rare.model.predict_proba(x)[:, 1].mean() < 0.33
    assert new.predict_proba(x)[:, 1].mean() == pytest.approx(0.4, abs=0.03)
    assert new.log_prob(x, y).mean() > rare.model.log_prob(x, y).mean() + 0.05
    assert rare.model.drift(x)["drifted"] and not new.drift(x)["drifted"]
    assert (new.predict(x) != y)[new.accept(x, 0.05)].mean() <= 0.05
    new.save("run")
    np.testing.assert_array_equal(VBClassifier.load("run", "cpu").predict_proba(x), new.predict_proba(x))
    same = rare.model.recalibrate(rare.x[:2000], rare.y[:2000])
    np.testing.assert_allclose(same.predict_proba(rare.x[:50]), before, atol=0.08)


def test_drift_goes_by_effect_size(rare):
    found = rare.model.drift(rare.x.assign(noise=rare.x.noise + 0.1))
    assert not found["drifted"] and found["columns"]["noise"] == pytest.approx(0.08, abs=0.04)
    assert found["expected_accuracy"] == pytest.approx(rare.model.score(rare.x, rare.y), abs=0.01)
    assert found["class_shares"]["yes"] == pytest.approx(
        (rare.model.predict(rare.x) == "yes").mean(), abs=0.003
    )
    for size in (1, 5, 30):
        assert not any(
            rare.model.drift(rare.x[start : start + size])["drifted"] for start in range(0, 300, 30)
        )
    for column, moved in (("noise", rare.x.noise + 1), ("shop", "a"), ("spread", np.nan)):
        found = rare.model.drift(rare.x.assign(**{column: moved})[:300])
        assert found["drifted"] and next(iter(found["columns"])) == column


def test_unusual_columns_are_named_most_extreme_first(rare):
    x = pd.DataFrame(
        {"signal": [0, 30, 0], "noise": [0, -900, np.nan], "spread": 0.0, "shop": ["a", "b", "z"]}
    )
    assert rare.model.unusual_columns(x) == [[], ["noise", "signal"], ["noise", "shop"]]


def test_the_csv_gains_only_the_columns_that_are_asked_for(rare, cli, refused):
    rare.model.save("run")
    x = rare.x[:300].assign(id=[f"{i:04}" for i in range(300)], note="=1+1")
    x.loc[7, "noise"] = 1e4
    x.to_csv("new.csv", index=False)
    Path("costs.csv").write_text("true \\ answer;Yes;no;remark;\nno;1;0;a call;\nyes;;9,5;;\n")
    Path("list.csv").write_text("true,predicted,cost\nno,yes,1\nyes,no,9.5\n")
    flags = ("--keep", "id", "note", "--max-error", 0.01, "--unusual-columns")
    plain, done = cli("predict", "run", "new.csv"), cli("predict", "run", "new.csv", *flags)
    first, table = (pd.read_csv(io.StringIO(one.out), dtype={"input_id": str}) for one in (plain, done))
    assert list(table) == [*first, "accept", "unusual_columns", "input_id", "note", "reason", "expected_cost"]
    assert table.input_id.tolist() == x.id.tolist() and set(table.note) == {"'=1+1"}
    assert (
        table.accept.tolist() == rare.model.accept(x, 0.01).tolist() and table.unusual_columns[7] == "noise"
    )
    assert plain.err.splitlines()[-1].startswith(f"Flagged {table.ood.sum()} of 300 rows")
    for name in ("costs.csv", "list.csv"):
        cheap = pd.read_csv(io.StringIO(cli("predict", "run", "new.csv", "--costs", name).out))
        assert ((cheap.label == "yes") == (cheap.p_yes > 1 / 10.5)).all() and (
            cheap.label != first.label
        ).any()
        np.testing.assert_allclose(cheap.confidence, np.where(cheap.label == "yes", cheap.p_yes, cheap.p_no))
    assert "no column 'nope'" in refused("predict", "run", "new.csv", "--keep", "nope")
    for text, message in (
        ("true,no,yes\nno,0,1\n", "no cost for answering 'no' when the truth is 'yes'"),
        ("true,no,yes\nno,0,1\nmaybe,1,0\n", "names 'maybe'"),
        ("true,no,yes\nno,0,lots\nyes,1,0\n", "line 2: the cost of 'no', 'yes'"),
        ("true,no,yes\nno,0,１\nyes,1,0\n", "line 2: the cost of 'no', 'yes'"),
        ("predicted,no,yes\nno,0,1\nyes,5,0\n", "the true class must come first"),
    ):
        Path("costs.csv").write_text(text)
        assert message in refused("predict", "run", "new.csv", "--costs", "costs.csv")


def test_the_report_does_not_flatter(cli, draws_reports):
    x, y = lopsided(1500, 3)
    x.assign(ill=y, w=1 + (np.arange(1500) % 2)).to_csv("t.csv", index=False)
    cli(
        "train",
        "--data",
        "t.csv",
        "--target",
        "ill",
        "--weight",
        "w",
        "--members",
        3,
        "--epochs",
        6,
        "--out",
        "run",
    )
    model, saved = VBClassifier.load("run"), json.loads(Path("run/metrics.json").read_text())
    test, html = (
        model._predictor.split.test,
        Path("run/report.html").read_text("utf-8").replace("&#39;", "'"),
    )
    x, y, own = x.iloc[test], y[test], saved["classes"]["yes"]
    assert saved["test"]["majority_accuracy"] == (y == "no").mean()
    assert own["missed"] == (model.predict(x[y == "yes"]) == "no").sum()
    assert own["coverage_90"] == model.predict_set(x[y == "yes"])[:, 1].mean()
    assert saved["test"]["accepted_at_2pct"] == model.accept(x, 0.02).mean()
    opening = html[: html.index("ROC and precision")]
    assert f"the commonest class, 'no', is right on {(y == 'no').mean():.1%}" in opening
    assert f"It misses {own['missed']} of the {own['rows']} rows of 'yes'" in opening
    assert f"<td>{np.nanargmin(model.label_quality_)}</td>" in html[html.index("Likely wrong labels") :]
    assert np.isnan(model.label_quality_[test]).all() and "w" not in model.feature_names_in_

    x.assign(noise=x.noise + 3).to_csv("new.csv", index=False)
    found = json.loads(cli("evaluate", "run", "--data", "new.csv", "--json").out)["drift"]
    assert found["drifted"] and next(iter(found["columns"])) == "noise"
    assert "300 rows have drifted" in cli("evaluate", "run", "--data", "new.csv").out
    assert json.loads(Path("run/metrics.json").read_text()) == saved


def test_calibrate_gives_an_old_run_the_new_promises(cli, refused):
    shutil.copytree(FIXTURES / "format-1" / "command-table", "old")
    table = pd.read_csv("old/harvest.csv", dtype=str, na_filter=False)
    with pytest.warns(DataWarning, match="not for each class: recalibrate"):
        VBClassifier.load("old").predict_set(table, 0.8)
    said = cli("predict", "old", "old/harvest.csv", "--max-error", 0.3).err
    assert "Accepted 0 rows" in said and "pyro-vbc calibrate" in said
    assert "120 rows" in cli("calibrate", "old", "--data", "old/harvest.csv", "--out", "new").out
    assert "already holds a run" in refused("calibrate", "old", "--data", "old/harvest.csv", "--out", "old")
    new, y = VBClassifier.load("new"), table.grade.to_numpy(object)
    with warnings.catch_warnings(action="error", category=DataWarning):
        sets = new.predict_set(table)
        assert new.accept(table, 0.6).any() and not new.drift(table)["drifted"]
    assert sets.any(1).all() and all(sets[y == name, c].mean() >= 0.9 for c, name in enumerate(new.classes_))


def test_the_documented_lines_give_the_sets_without_torch(rare, cli):
    runtime = pytest.importorskip("onnxruntime")
    rare.model.save("run")
    cli("export", "run", "--onnx", "model.onnx", "--coverage", 0.9, "--max-error", 0.05)
    page = (Path(__file__).parents[2] / "docs" / "runs.md").read_text("utf-8")
    code = next(block for block in page.split("```python\n")[1:] if "onnxruntime" in block).split("```")[0]
    exec(code, names := {})
    x = rare.x[:200].assign(shop=["a", "new"] * 100)
    expected = rare.model.decide(x, 0.05)[["label", "set", "accept"]]
    assert list(map(names["answer"], x.to_dict("records"))) == list(expected.itertuples(False, None))
    assert 0 < expected.accept.mean() <= 0.5
    assert "torch" not in code and len(runtime.InferenceSession("model.onnx").get_outputs()) == 6


def test_rows_of_one_group_count_once_wherever_they_calibrate(cli):
    for name, seed, size in (("t.csv", 4, 5), ("c.csv", 5, 100)):
        x, y = lopsided(300, seed, rate=0.4)
        x.assign(ill=y, patient=np.arange(300) // size).to_csv(name, index=False)
    train = (
        "train",
        "--data",
        "t.csv",
        "--target",
        "ill",
        "--group",
        "patient",
        "--epochs",
        1,
        "--members",
        2,
    )
    cli(*train, "--calibration-data", "c.csv", "--out", "run")
    cli("calibrate", "run", "--data", "c.csv", "--out", "new")
    model = VBClassifier.load("run")
    for one in (model, VBClassifier.load("new"), model.recalibrate(x, y, groups=np.arange(300) // 100)):
        assert len(one._predictor.steps.drift.errors) == 3
    with pytest.warns(DataWarning, match="came in groups and the data names none"):
        renewed = model.recalibrate(x, y)
    with pytest.warns(DataWarning, match="a swap does not keep that"):
        renewed.swap(x, y, groups=np.arange(300) // 5, epochs=1)


def test_a_class_that_the_new_rows_lack_stays_in_the_sets(rare):
    with pytest.warns(DataWarning, match="no row has 'yes'"):
        new = rare.model.recalibrate(rare.x[rare.y == "no"][:100], ["no"] * 100)
    assert new.predict_set(rare.x[rare.y == "yes"])[:, 1].all()


def test_a_rare_category_among_many_is_unusual():
    x = pd.DataFrame({"city": [f"c{i % 20}" for i in range(598)] + ["rare"] * 2, "size": np.arange(600) % 7})
    model = VBClassifier(members=2, epochs=1).fit(x, np.arange(600) % 2)
    assert model.unusual_columns(x) == [[]] * 598 + [["city"]] * 2


@pytest.mark.parametrize(
    "text", ["true,False,True\nFalse,0,1\nTrue,7,0\n", "true,predicted,cost\nFalse,True,1\nTrue,False,7\n"]
)
def test_costs_of_the_classes_true_and_false(text):
    Path("costs.csv").write_text(text)
    assert read_costs(Path("costs.csv"), ["False", "True"], None).tolist() == [[0, 1], [7, 0]]


def test_a_class_of_weight_zero_is_not_among_the_test_rows(cli, harvest):
    harvest.assign(w=(harvest.grade != "007") * 1).to_csv("t.csv", index=False)
    cli("train", "--data", "t.csv", "--target", "grade", "--weight", "w", "--epochs", 1, "--out", "run")
    assert "12 test rows" in cli("evaluate", "run").out
