"""Training rows must not measure a model, a label must not be an input, and a run must hold no secret."""

import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pyro_vbc import DataWarning, InputError, VBClassifier, compare

QUICK = {"members": 2, "epochs": 1, "device": "cpu"}
TRAIN = ("train", "--target", "grade", "--members", 2, "--epochs", 1)


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    grade = rng.integers(3, size=300)
    return pd.DataFrame(
        {
            "width": (grade + rng.normal(size=300)).round(3),
            "weight": rng.normal(size=300).round(3),
            "grade": np.array(["low", "mid", "top"])[grade],
        }
    )


def test_recalibration_leaves_out_training_rows_in_any_order(table):
    x, y = table.drop(columns="grade"), table.grade
    model = VBClassifier(**QUICK).fit(x[:200], y[:200])
    model.save("run")
    order = np.random.default_rng(0).permutation(300)
    for one in (model, VBClassifier.load("run"), model.swap(x[:200], y[:200], epochs=1)):
        with pytest.warns(DataWarning, match=r"200 of the 300 rows .* are left out"):
            mixed = one.recalibrate(x.iloc[order], y.iloc[order])
        fresh = order[order >= 200]
        assert mixed.ood_threshold_ == one.recalibrate(x.iloc[fresh], y.iloc[fresh]).ood_threshold_
        with pytest.raises(InputError, match=r"200 of the 210 rows .* too few others remain"):
            one.recalibrate(x[209::-1], y[209::-1])
    assert compare({"a": model}, x, y).equals(compare({"a": model}, x[200:], y[200:]))


def test_images_that_were_trained_on_are_known_again(pictures):
    x, y = pictures
    model = VBClassifier(epochs=1, device="cpu").fit(x[:50], y[:50])
    with pytest.warns(DataWarning, match="50 of the 90 rows"):
        model.recalibrate(x[::-1], y[::-1])


def test_rows_that_chance_repeats_are_not_taken_for_training_rows():
    x = np.random.default_rng(0).integers(2, size=(900, 5))
    model = VBClassifier(**QUICK).fit(x[:600], x[:600, :3].sum(1) % 2)
    assert model.recalibrate(x[600:], x[600:, :3].sum(1) % 2)._predictor.record.recalibrated.rows == 300


def test_no_command_measures_or_calibrates_on_training_rows(cli, table):
    table[:200].to_csv("t.csv", index=False)
    table[199::-1].to_csv("copy.csv", index=False, sep=";")
    table.to_csv("more.csv", index=False)
    for flag in ("--test-data", "--calibration-data"):
        said = cli(*TRAIN, "--data", "t.csv", "--test-size", 0, flag, "copy.csv", status=2).err
        assert "200 of the 200 rows of copy.csv are rows that the model was trained on" in said
    said = cli(*TRAIN, "--data", "t.csv", "--test-data", "more.csv", "--out", "run")
    assert "100 test rows" in said.out and "200 of the 300 rows" in said.err
    assert "100 test rows" in cli("evaluate", "run").out
    assert "on 100 rows" in cli("calibrate", "run", "--data", "more.csv", "--out", "new").out
    assert "too few others" in cli("evaluate", "run", "--data", "copy.csv", status=2).err
    assert "too few others" in cli("calibrate", "run", "--data", "t.csv", "--out", "other", status=2).err
    cli(*TRAIN, "--data", "t.csv", "--calibration-data", "more.csv", "--out", "held")
    assert VBClassifier.load("held")._predictor.record.rows.conformal == 100


def leak_warnings(x, y):
    with warnings.catch_warnings(record=True, action="always") as caught:
        VBClassifier(**QUICK).fit(x, y)
    return [str(warning.message) for warning in caught if "alone gives" in str(warning.message)]


@pytest.mark.parametrize(
    "recode",
    [
        lambda grade, rng: grade.str[0],
        lambda grade, rng: grade.map({"low": 7, "mid": 2, "top": 5}),
        lambda grade, rng: grade + rng.integers(8, size=300).astype(str),
        lambda grade, rng: grade.map({"low": 0, "mid": 1, "top": 2}) + rng.random(300),
        lambda grade, rng: grade.map({"low": 0, "mid": 1, "top": np.nan}),
    ],
)
def test_a_column_that_alone_gives_the_label_is_named(table, recode):
    x = table.drop(columns="grade").assign(copy=recode(table.grade, np.random.default_rng(0)))
    (message,) = leak_warnings(x, table.grade)
    assert "the column 'copy' alone" in message


def test_a_copy_of_one_label_among_several_is_named(table):
    y = np.stack([table.width > 1, table.grade == "mid"], 1).astype(int)
    (message,) = leak_warnings(pd.DataFrame({"a": table.weight, "other": 1 - y[:, 1]}), y)
    assert "the column 'other' alone" in message


def test_sorted_rows_repeated_rows_and_a_rare_class_are_no_leak(table):
    x, order = table.drop(columns="grade"), table.grade.argsort().repeat(4)
    assert not leak_warnings(x.iloc[order].assign(flag=order.to_numpy() % 2), table.grade.iloc[order])
    assert not leak_warnings(x, np.arange(300) < 4)


def test_the_report_opens_with_a_leak_and_shows_only_what_is_learnt(cli, table, tmp_path, draws_reports):
    secrets = {"ssn": [f"900-66-{1000 + 7 * i}x" for i in range(300)], "doctor": "DrSecret"}
    pd.DataFrame(secrets).join(table).assign(**{"<b>code": table.grade.str[0]}).to_csv("t.csv", index=False)
    table.assign(width=table.width + 1e-4, **{"<b>code": "l"}).to_csv("other.csv", index=False)
    cli(*TRAIN, "--data", tmp_path / "t.csv", "--out", tmp_path / "run")
    cli("evaluate", "run", "--data", tmp_path / "other.csv")
    html = Path("run/report.html").read_text("utf-8")
    assert html.index("&lt;b&gt;code&#39; alone gives the label") < html.index("In short")
    for path in Path("run").iterdir():
        assert not any(
            text.encode() in path.read_bytes() for text in ("900-66", "DrSecret", str(tmp_path.parent))
        )


def test_a_run_without_paths_still_finds_its_test_rows(cli, refused, table, tmp_path, monkeypatch):
    table.to_csv("t.csv", index=False)
    cli(*TRAIN, "--data", "t.csv", "--out", "run")
    expected = json.loads(Path("run/metrics.json").read_text())["test"]
    Path("elsewhere").mkdir()
    shutil.move("run", "elsewhere/run")
    monkeypatch.chdir("elsewhere")
    assert json.loads(cli("evaluate", "run", "--json").out)["test"] == expected
    monkeypatch.setenv("PYRO_VBC_DATA", str(tmp_path / "another user's cache"))
    assert "name labelled data with --data" in refused("evaluate", "run")
    found = json.loads(cli("evaluate", "run", "--data", "../t.csv", "--json").out)["test"]
    assert found == pytest.approx(expected, abs=1e-4)


def test_the_folder_of_a_model_is_not_saved(notes, language_model):
    model = VBClassifier(text_encoder=f"hf:{language_model}", **QUICK).fit(notes[["note"]], notes.topic)
    model.save("run")
    assert not any(str(language_model.parent).encode() in path.read_bytes() for path in Path("run").iterdir())
    assert VBClassifier.load("run").text_encoder == f"hf:{language_model}"


@pytest.mark.parametrize(
    "spell",
    [
        lambda times: times,
        lambda times: times.strftime("%d.%m.%Y %H:%M:%S"),
        lambda times: times.astype("int64") // 10**6,
    ],
)
def test_copies_that_differ_only_in_a_time_stay_together(spell):
    rng = np.random.default_rng(0)
    originals = np.arange(100).repeat(3)
    times = pd.to_datetime(rng.integers(1.70e9, 1.71e9, 300), unit="s").as_unit("ns")
    x = pd.DataFrame(rng.normal(size=(100, 3))[originals]).add_prefix("c").assign(exported=spell(times))
    with pytest.warns(DataWarning, match=r"200 of the 300 rows .* only in their dates or times"):
        fold = VBClassifier(epochs=1, members=4).fit(x, originals % 2)._predictor.split.fold
    assert (fold.reshape(100, 3) == fold[::3, None]).all()


def test_a_later_export_of_the_training_rows_does_not_calibrate(harvest):
    x = harvest.drop(columns="grade").assign(exported=pd.date_range("2024-01-01", periods=90, freq="5h"))
    model = VBClassifier(epochs=1, members=2).fit(x, harvest.grade)
    with pytest.raises(InputError, match=r"90 of the 90 rows .* the model was trained on"):
        model.recalibrate(x.assign(exported=x.exported + pd.Timedelta("50h")), harvest.grade)


def test_ordinary_rows_that_agree_by_chance_are_not_linked_by_their_dates():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"shop": rng.choice(list("abc"), 300), "on": pd.date_range("2024-01-01", periods=300)})
    assert (
        VBClassifier(epochs=1, members=2).fit(x, rng.integers(2, size=300))._predictor.split.representatives
        is None
    )
