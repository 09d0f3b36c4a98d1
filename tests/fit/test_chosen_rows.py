"""Rows that were chosen train, and never calibrate, test or describe the source."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from made_up import clusters

from pyro_vbc import DataWarning, VBClassifier
from pyro_vbc.data.metadata import Metadata
from pyro_vbc.data.selection import CHOSEN, random_sample
from pyro_vbc.data.splits import split_rows

pytestmark = pytest.mark.usefixtures("short_rounds")
QUICK = {"members": 3, "epochs": 2, "device": "cpu"}


def table(rows, seed):
    x, y = clusters([rows // 2] * 2, seed)
    return pd.DataFrame(x[:, :4]).add_prefix("c").assign(y=y)


@pytest.mark.parametrize("members", [1, 3])
def test_chosen_rows_train_every_member_and_never_calibrate(members):
    x, y = clusters([60, 60, 60])
    is_chosen = np.arange(180) % 3 == 0
    frame = pd.DataFrame(x).add_prefix("c").assign(train_only=is_chosen)
    model = VBClassifier(members=members, epochs=1, conformal_size=20).fit(frame, y)
    split = model._predictor.split
    assert "train_only" not in model.feature_names_in_ and not is_chosen[split.conformal].any()
    for index in range(members):
        assert set(np.flatnonzero(is_chosen)) <= set(split.of_member(index).train)
        assert len(split.of_member(index).validation)


def test_rows_with_known_probabilities_are_thinned_to_a_simple_random_sample():
    rng = np.random.default_rng(1)
    is_hard = rng.random(200_000) < 0.1
    selection = np.where(is_hard, 0.8, 0.1)
    is_drawn = rng.random(len(selection)) < selection
    selection = np.append(selection[is_drawn], [CHOSEN] * 100)
    is_kept = random_sample(selection)
    assert not is_kept[-100:].any() and is_kept[selection == 0.1].all()
    assert is_hard[is_drawn].mean() > 0.4
    assert is_hard[is_drawn][is_kept[:-100]].mean() == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize("is_ensemble", [False, True])
def test_a_random_row_is_held_out_even_if_its_group_has_a_chosen_row(is_ensemble):
    metadata = Metadata(unit=np.arange(600) // 3, is_random=np.arange(600) % 3 == 0)
    split = split_rows(np.arange(600) % 2, None, None, is_ensemble, 0, metadata).dealt_to(4)
    member = split.of_member(0)
    held_out = np.append(member.validation, split.conformal)
    assert len(split.at_random(held_out)) == len(held_out) / 3 >= 40
    assert not set(metadata.unit[held_out]) & set(metadata.unit[member.train])


def test_no_command_calibrates_or_tests_on_chosen_rows(cli, refused):
    table(200, 0).to_csv("t.csv", index=False)
    table(200, 1).assign(train_only=np.arange(200) % 4 > 0).to_csv("round.csv", index=False)
    table(200, 1).assign(train_only=1).to_csv("chosen.csv", index=False)
    train = ["train", "--data", "t.csv", "--target", "y", "--epochs", 1, "--members", 2]
    assert "50 conformal" in cli(*train, "--calibration-data", "round.csv").err
    cli(*train, "--test-data", "round.csv", "--out", "run")
    assert json.loads(Path("run/metrics.json").read_text())["test"]["rows"] == 50
    calibrated = cli("calibrate", "run", "--data", "round.csv", "--out", "new")
    assert "on 50 rows" in calibrated.out and "150 of the 200 rows" in calibrated.err
    assert "drawn at random" in refused("evaluate", "run", "--data", "chosen.csv")


@pytest.mark.parametrize("header", ["TRAIN_ONLY", "Train_Only", " train_only "])
def test_the_mark_is_found_whatever_case_a_round_was_saved_in(cli, header):
    table(200, 0).assign(**{header: [1, 0] * 100}).to_csv("round.csv", index=False)
    flags = ["--epochs", 1, "--members", 2, "--test-size", 0]
    cli("train", "--data", "round.csv", "--target", "y", "--out", "run", *flags)
    model = VBClassifier.load("run")
    assert list(model.feature_names_in_) == ["c0", "c1", "c2", "c3"]
    assert np.isfinite(model.label_quality_).sum() == 100


def test_recalibrate_leaves_chosen_rows_out():
    rows, new = table(200, 0), table(200, 1).assign(train_only=np.arange(200) % 4 > 0)
    model = VBClassifier(**QUICK).fit(rows.drop(columns="y"), rows.y)
    with pytest.warns(DataWarning, match="are marked train_only"):
        renewed = model.recalibrate(new.drop(columns="y"), new.y)
    expected = model.recalibrate(new[::4].drop(columns=["y", "train_only"]), new.y[::4])
    assert renewed.ood_threshold_ == expected.ood_threshold_


@pytest.mark.parametrize(("column", "random_rows"), [("train_only", 0), ("mine", 100)])
def test_an_empty_mark_is_a_chosen_row_in_a_round_and_a_no_in_a_column_of_ticks(cli, column, random_rows):
    table(200, 0).assign(**{column: [1, None] * 100}).to_csv("t.csv", index=False)
    flags = ["--epochs", 1, "--members", 2, "--test-size", 0, "--train-only", column]
    cli("train", "--data", "t.csv", "--target", "y", "--out", "run", *flags)
    assert np.isfinite(VBClassifier.load("run").label_quality_).sum() == random_rows


@pytest.mark.parametrize(("random_rows", "pool_rows"), [(100, 0), (0, 400), (0, 0)])
def test_ordinary_rows_do_not_drift_from_chosen_ones(random_rows, pool_rows):
    source = table(4000, 0)
    chosen = source[source.c2 > 1][:300].assign(train_only=True)
    pool = table(400, 2)[:pool_rows].assign(y=np.nan, train_only=False)
    rows = pd.concat([chosen, table(100, 1)[:random_rows].assign(train_only=False), pool])
    model = VBClassifier(**QUICK).fit(rows.drop(columns="y"), rows.y)
    new = table(1000, 3).drop(columns="y")
    assert "'c2'" not in str(model.drift(new)["reasons"])
    assert ("'c3'" in str(model.drift(new.assign(c3=new.c3 + 2))["reasons"])) == bool(
        random_rows or pool_rows
    )


def test_a_handful_of_random_labels_is_not_spent_on_a_test(cli):
    table(26, 0).assign(train_only=np.arange(26) >= 5).to_csv("t.csv", index=False)
    shown = cli("train", "--data", "t.csv", "--target", "y", "--epochs", 1, "--out", "run").out
    assert "accuracy" not in shown and "Too few rows" in shown
    assert VBClassifier.load("run")._predictor.record.rows.total == 26
