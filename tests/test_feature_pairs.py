"""Every two features work together, and each still does its own job."""

import warnings
from itertools import combinations
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from pyro_vbc import VBClassifier
from pyro_vbc.store import onnx

pytestmark = pytest.mark.usefixtures("short_rounds")

FLAGS = {
    "pool": [],
    "raters": ["--rater", "rater", "--likelihood", "noisy"],
    "ordinal": ["--likelihood", "ordinal"],
    "groups": ["--group", "patient"],
    "time": ["--time", "day"],
    "subgroups": ["--subgroups", "sex"],
    "weights": ["--weight", "weight"],
    "chosen": ["--train-only", "picked"],
    "classes": ["--classes", "classes.txt"],
}
COLUMNS = {"raters": "rater", "groups": "patient", "time": "day", "weights": "weight", "chosen": "picked"}
FEATURES = [*FLAGS, "swap", "recalibration", "save", "export"]
INPUTS = ["a", "b", "sex"]


def patients(rows, seed):
    rng = np.random.default_rng(seed)
    y = rng.integers(3, size=rows)
    number = np.arange(rows)
    return pd.DataFrame(
        {
            "a": (4 * y + rng.normal(size=rows)).round(3),
            "b": rng.normal(size=rows).round(3),
            "sex": rng.choice(["f", "m"], rows),
            "y": y.astype(str).astype(object),
            "patient": number // 2,
            "day": number // 4,
            "weight": number % 7,
            "picked": (number % 5 == 1).astype(int),
        }
    )


def training_rows(features):
    rows = patients(480, 0)
    if "pool" in features:
        rows.loc[rows.patient % 4 == 3, "y"] = None
    if "raters" in features:
        is_careless = np.random.default_rng(1).random(len(rows)) < 0.6
        careless = rows.y.where(~is_careless | rows.y.isna(), "0")
        answers = [rows.assign(rater="p"), rows.assign(rater="q"), rows.assign(rater="r", y=careless)]
        rows = pd.concat(answers, ignore_index=True)
    return rows


def fitted_with(features, cli):
    rows = training_rows(features)
    rows[[*INPUTS, "y", *(COLUMNS[name] for name in features if name in COLUMNS)]].to_csv(
        "t.csv", index=False
    )
    Path("classes.txt").write_text("2\n3\n1\n0\n")
    flags = [flag for name in features for flag in FLAGS.get(name, [])]
    # An empty class shifts the ordinal likelihood's start, and a few more epochs make up for that.
    epochs = 15 if {"ordinal", "classes"} <= set(features) else 6
    quick = ["--members", 2, "--epochs", epochs, "--test-size", 0, "--device", "cpu"]
    cli("train", "--data", "t.csv", "--target", "y", "--out", "run", *quick, *flags)
    model = VBClassifier.load("run", "cpu")
    if "swap" in features:
        raters = rows.rater if "raters" in features else None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model = model.swap(rows[INPUTS], rows.y, raters=raters, guide="fvvc", epochs=4)
        assert "not the rows" not in str([warning.message for warning in caught])
    if "recalibration" in features:
        recent = patients(300, 2)
        model = model.recalibrate(recent[INPUTS], recent.y, groups=recent.patient)
    return SimpleNamespace(model=model, rows=rows)


def check_each_feature(features, model, rows):
    predictor = model._predictor
    split = predictor.split
    used = rows if split.source is None else rows.iloc[split.source]
    is_rated = np.isfinite(model.label_quality_)
    assert len(is_rated) == len(rows) and is_rated.any()
    if "pool" in features:
        assert predictor.record.pool.rows >= 100 and not is_rated[rows.y.isna()].any()
    if "raters" in features:
        assert split.num_rows <= 480
    if "raters" in features and "ordinal" not in features:
        skill = {rater: np.diag(matrix).mean() for rater, matrix in model.rater_confusion_.items()}
        assert skill["r"] < 0.8 < skill["p"]
    if "ordinal" in features:
        sets = model.predict_set(patients(200, 4)[INPUTS], 0.95)
        assert not (sets[:, 0] & ~sets[:, 1] & sets[:, 2]).any()
        assert predictor.plan.ranks == list(range(len(model.classes_)))
    if "classes" in features:
        assert model.classes_.tolist() == list("0123") and "3" not in model.predict(rows[INPUTS])
    if "groups" in features:
        trained_on = used.patient.iloc[split.of_member(0).train]
        assert not set(trained_on) & set(used.patient.iloc[split.of_member(0).validation])
    if "time" in features:
        assert used.day.iloc[split.at_random(split.train)].max() < used.day.iloc[split.conformal].min()
    if "subgroups" in features:
        assert not model.accept(patients(20, 4)[INPUTS].assign(sex="x"), 0.3).any()
        assert len(predictor.floors(0.9)) == 3
    if "weights" in features:
        assert not is_rated[rows.weight == 0].any() and len(predictor.labels.weights) == len(used)
    if "chosen" in features:
        assert not is_rated[rows.picked == 1].any()


def graph_inputs(model, x):
    rows = model._rows(x)
    inputs = {"input": rows.take(slice(None)).numpy()}
    if rows.subgroups is not None:
        inputs["subgroup"] = rows.subgroups.astype(np.int64)
    return inputs


@pytest.mark.parametrize("features", list(combinations(FEATURES, 2)), ids=" and ".join)
def test_a_pair_of_features(features, cli):
    fit = fitted_with(features, cli)
    model = fit.model
    new = patients(600, 3)
    answers = model.decide(new[INPUTS], 0.3)
    assert (answers.label == new.y).mean() > 0.85
    assert np.mean([y in classes for y, classes in zip(new.y, answers.set, strict=True)]) > 0.85
    assert answers.ood.mean() < 0.15 and answers.accept.mean() > 0.3
    check_each_feature(features, model, fit.rows)
    if "save" in features:
        model.save("again")
        model = VBClassifier.load("again", "cpu")
        pd.testing.assert_frame_equal(model.decide(new[INPUTS], 0.3), answers)
        check_each_feature(features, model, fit.rows)
    if "export" in features:
        # Tracing takes seconds, so this runs the module that is traced. The next test traces it.
        graph = onnx._Graph(model._predictor, 0.9, 0.3, None)
        accept = graph(*map(torch.from_numpy, graph_inputs(model, new[INPUTS]).values()))[-1]
        assert accept.tolist() == model.decide(new[INPUTS], 0.3, check_batch=False).accept.tolist()


def test_all_features_at_once_in_an_onnx_file(cli):
    runtime = pytest.importorskip("onnxruntime")
    features = [name for name in FEATURES if name != "ordinal"]
    fit = fitted_with(features, cli)
    check_each_feature(features, fit.model, fit.rows)
    fit.model.save("again")
    cli("export", "again", "--onnx", "model.onnx", "--max-error", 0.3)
    x = patients(300, 3)[INPUTS]
    accept = runtime.InferenceSession("model.onnx").run(None, graph_inputs(fit.model, x))[-1]
    alone = fit.model.decide(x, 0.3, check_batch=False)
    assert accept.mean() > 0.3 and accept.tolist() == alone.accept.tolist()
