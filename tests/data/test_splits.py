from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import sparse

from pyro_vbc import DataWarning, InputError, VBClassifier
from pyro_vbc.data.examples import Table
from pyro_vbc.data.groups import group_duplicates
from pyro_vbc.data.readers.memory import as_examples
from pyro_vbc.data.readers.metadata import from_columns
from pyro_vbc.data.splits import split_rows
from pyro_vbc.fit.screen import screen
from pyro_vbc.settings.config import Config
from pyro_vbc.store.provenance import split_off_test


def parts_of(split, rows):
    """For each row of the fit, a number for its part and its fold."""
    part = np.zeros(rows, int)
    part[split.validation], part[split.conformal] = -1, -2
    part[split.train] = next((turn for turn in (split.fold, split.fold_order) if turn is not None), 0)
    return part


def straddles(groups, parts):
    return pd.Series(parts).groupby(np.asarray(groups)).nunique().max() > 1


@pytest.mark.parametrize("seed", range(16))
def test_no_split_cuts_a_group_or_trains_on_the_future(seed):
    rng = np.random.default_rng(seed)
    rows, timed = int(rng.integers(100, 900)), seed % 4 > 1
    groups = rng.geometric(0.02, rows)
    times = rng.integers(500, size=rows) if timed else None
    y = rng.geometric(0.5, rows)
    examples = as_examples(rng.normal(size=(rows, 3)), y).with_metadata(group=groups, time=times)
    units = group_duplicates(examples).metadata
    split = split_rows(y, None, 0.2, bool(seed % 2), seed, units)
    assert sorted([*split.train, *split.validation, *split.conformal]) == list(range(rows))
    assert not straddles(groups, parts_of(split, rows)) and 0.03 < len(split.conformal) / rows < 0.5
    assert sorted(groups[split.representatives]) == sorted(set(groups))
    if timed:
        assert times[split.train].max() < units.time[np.r_[split.validation, split.conformal]].min()


def test_a_rare_classs_row_is_as_likely_to_be_a_conformal_row_as_any():
    y = np.r_[np.zeros(100, int), np.arange(1, 101)]
    drawn = np.concatenate([split_rows(y, 0, 0.2, False, seed).conformal for seed in range(100)])
    assert (y[drawn] > 0).mean() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("form", ["array", "sparse", "frame", "frame with an ID", "images", "files"])
def test_copies_are_one_unit_and_are_counted(form):
    rng = np.random.default_rng(0)
    which = rng.permutation(np.arange(40).repeat(3))
    x = rng.integers(256, size=(40, 8, 8), dtype=np.uint8)[which]
    if form == "files":
        for i, image in enumerate(x):
            Image.fromarray(image).save(f"{i}.png")
        x = [Path(f"{i}.png") for i in range(120)]
    elif form != "images":
        x = {"array": np.array, "sparse": sparse.csr_array}.get(form, pd.DataFrame)(x[:, 0] / 7)
        x = x.assign(id=np.arange(120)) if "ID" in form else x.add_prefix("x") if form == "frame" else x
    with pytest.warns(DataWarning, match="80 of the 120 rows .* are identical"):
        units = group_duplicates(as_examples(x, which % 2)).metadata.unit
    assert (pd.factorize(units)[0] == pd.factorize(which)[0]).all()


def test_rows_that_recur_by_chance_are_not_copies():
    """Holding out a whole pattern of a few yes/no columns would make parity unlearnable."""
    x = np.random.default_rng(0).integers(2, size=(800, 5))
    assert len(set(group_duplicates(as_examples(x, x.sum(1) % 2)).metadata.unit)) == 800


def test_repeated_rows_do_not_fool_the_promises():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(1700, 12)), rng.integers(2, size=1700)
    model = VBClassifier(members=4, epochs=12).fit(x[:200].repeat(5, 0), y[:200].repeat(5))
    assert model.predict_set(x[200:])[np.arange(1500), y[200:]].mean() > 0.85
    assert (model.ood_score(x[200:]) > model.ood_threshold_).mean() < 0.08
    assert len(model._predictor.steps.accept.losses) == 200


def test_groups_reach_the_folds_of_a_fit(blobs):
    groups = pd.Series([f"p{i % 30}" for i in range(300)])
    model = VBClassifier(members=4, epochs=1).fit(blobs.x[:300], blobs.y[:300], groups=groups)
    assert not straddles(groups, parts_of(model._predictor.split, 300))
    for bad, message in (
        (groups[:5], "a value for each of 300 rows"),
        (np.arange(300) % 2, "form 2 separate groups"),
    ):
        with pytest.raises(InputError, match=message):
            model.fit(blobs.x[:300], blobs.y[:300], groups=bad)


@pytest.mark.parametrize("flag", ["--group", "--time"])
def test_the_flags_govern_the_test_split_too(cli, harvest, flag):
    days = pd.to_datetime("2024-01-01") + pd.to_timedelta(np.arange(90) * 7 % 45, "D")
    harvest.assign(day=days.strftime("%d.%m.%Y")).to_csv("t.csv", index=False)
    cli("train", "--data", "t.csv", "--target", "grade", flag, "day", "--epochs", 1, "--out", "run")
    model = VBClassifier.load("run")
    split, parts = model._predictor.split, np.full(90, -3)
    parts[split.source] = parts_of(split, len(split.source))
    assert not straddles(days, parts) and list(np.flatnonzero(parts == -3)) == list(split.test)
    assert "day" not in model.feature_names_in_ and len(split.test) == 18
    if flag == "--time":
        assert (
            days[parts >= 0].max() < days[parts < 0].min()
            and days[parts > -3].max() < days[parts == -3].min()
        )
    assert "18 test rows" in cli("evaluate", "run").out


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-01-31", "2023-12-01T08:00", "2024-02-01 00:00:00+01:00"],
        ["2024-10-27T02:10+01:00", "2024-10-27T02:50+02:00", "2024-10-26T22:00-0330"],
        ["2024-01", "2023-12", "2024-02"],
        ["31.01.2024", "01.12.2023", "01.02.2024"],
        ["1/31/2024", "12/1/2023", "2/1/2024"],
        ["10", "9", "100"],
        pd.to_datetime(["2024-01-31", "2023-12-01", "2024-02-01"]),
    ],
)
def test_times_are_ordered_as_times(cells):
    assert from_columns(Table(pd.DataFrame({"t": cells})), {"time": "t"}).time.tolist() == [2, 1, 3]


@pytest.mark.parametrize(
    ("role", "cells", "message"),
    [
        ("time", ["01/02/2024", "02/01/2024"], "the day or the month"),
        ("time", ["2024-01-31", ""], "row 1, 't': '' is not a time"),
        ("time", ["soon", "later"], "'soon' is not a time"),
        ("weight", ["1", "-2"], "row 1, 't': '-2' is not a weight"),
        ("weight", [0, 0], "every weight"),
    ],
)
def test_bad_times_and_weights_are_named(role, cells, message):
    with pytest.raises(InputError, match=message):
        from_columns(Table(pd.DataFrame({"t": cells})), {role: "t"})


def test_calibration_data_is_only_the_conformal_rows(cli, refused, harvest):
    harvest[:60].to_csv("t.csv", index=False)
    harvest[60:].to_csv("c.csv", index=False)
    train = ("train", "--data", "t.csv", "--target", "grade", "--epochs", 2, "--test-size", 0)
    cli(*train, "--calibration-data", "c.csv", "--out", "run")
    cli(*train, "--out", "plain")
    model, x = VBClassifier.load("run"), harvest.drop(columns="grade")
    np.testing.assert_array_equal(model.predict_proba(x), VBClassifier.load("plain").predict_proba(x))
    expected = model.predict_proba(x[60:])[np.arange(30), model.classes_.searchsorted(harvest.grade[60:])]
    np.testing.assert_allclose(model._predictor.steps.sets.conformity.cpu(), expected, atol=1e-5)
    assert "rows of their own" in refused(*train, "--calibration-data", "t.csv")
    assert "is no table" in refused("train", "--group", "patient")


@pytest.mark.parametrize(
    ("classes", "share", "expected"), [(10, None, 6000), (8192, None, 2048), (8192, 0.2, 6000)]
)
def test_only_the_default_test_share_shrinks_with_very_many_classes(classes, share, expected):
    examples = as_examples(np.arange(30_000.0)[:, None], np.arange(30_000) % classes)
    train, test, _ = split_off_test(screen(examples, Config()), share, seed=0)
    assert (len(train), len(test)) == (30_000 - expected, expected)
