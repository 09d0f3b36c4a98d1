"""`decide`: which rows are automated, and the reason that the others get."""

import io
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from scipy.spatial.distance import cdist
from sklearn.metrics import jaccard_score

from pyro_vbc import DataWarning, VBClassifier
from pyro_vbc.inference.nearest_cluster import NearestCluster
from pyro_vbc.inference.ranks import ranked
from pyro_vbc.predictor.policy import Evidence, Gate
from pyro_vbc.tasks.multilabel import Multilabel

FIXTURES = Path(__file__).parents[1] / "fixtures"


def orchard(rows, seed, grades=3):
    """`twin` follows `noise`, and neither says anything of the grade. `rain` and `soil` have empty cells."""
    rng = np.random.default_rng(seed)
    grade, noise = rng.integers(grades, size=rows), rng.normal(size=rows)
    x = pd.DataFrame(4 * np.eye(4, 3)[grade] + rng.normal(size=(rows, 3)) + 10, columns=list("abc"))
    x = x.assign(noise=noise, twin=noise**2 + rng.normal(0, 0.1, rows), farm=rng.choice(["n", "s"], rows))
    x = x.assign(rain=rng.choice([1, 2, np.nan], rows), soil=rng.choice(["clay", "sand", ""], rows))
    return x, np.array(["low", "mid", "top", "odd"])[grade]


@pytest.fixture(scope="module")
def farm():
    model = VBClassifier(members=4, epochs=10, device="cpu").fit(*orchard(1500, 0))
    x, y = orchard(2000, 1)
    return SimpleNamespace(model=model, x=x, y=y, answers=model.decide(x))


def without_flag(model):
    """The flag is the first gate, and would hide the reasons of the others."""
    model.save("run", overwrite=True)
    model = VBClassifier.load("run", "cpu")
    model._predictor.steps.ood.threshold.fill_(torch.inf)
    return model


def test_decide_agrees_with_each_other_output(farm):
    model, x = farm.model, farm.x[:300].set_axis([f"r{i}" for i in range(300)])
    answers = model.decide(x, max_error=0.01, coverage=0.99)
    assert list(answers) == [
        "label",
        "confidence",
        "set",
        "ood_score",
        "ood",
        "accept",
        "reason",
        "expected_cost",
    ]
    assert answers.index.equals(x.index) and answers.label.tolist() == model.predict(x).tolist()
    np.testing.assert_allclose(answers.confidence, model.predict_proba(x).max(1), atol=1e-6)
    np.testing.assert_array_equal(answers.ood, model.ood_score(x) > model.ood_threshold_)
    assert answers.set.tolist() == [model.classes_[row].tolist() for row in model.predict_set(x, 0.99)]
    assert model.accept(x, 0.01).tolist() == model.decide(x, 0.01).accept.tolist()


@pytest.mark.parametrize("coverage", [0.8, 0.99, 0.997])
def test_an_accepted_row_passes_every_gate_and_the_others_have_a_reason(farm, coverage):
    answers = farm.model.decide(farm.x, 0.02, coverage)
    accepted = answers[answers.accept]
    assert len(accepted) > 1000 and (accepted.label != farm.y[answers.accept]).mean() <= 0.02
    assert not accepted.ood.any() and accepted.confidence.min() > 0.5
    assert accepted.set.tolist() == [[label] for label in accepted.label]
    assert answers.accept.equals(answers.reason == "")
    assert answers.reason[answers.ood].str.startswith("unfamiliar").all()
    assert answers.reason[~answers.ood & (answers.set.map(len) > 1)].str.startswith("ambiguous").all()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"noise": np.nan}, "the column 'noise' is empty, and never was in training"),
        ({"farm": ""}, "the column 'farm' is empty, and never was in training"),
        ({"farm": "w"}, "the column 'farm' holds a category that training never had"),
        ({"soil": "peat"}, "the column 'soil' holds a category that training never had"),
        ({"noise": -40}, "the column 'noise' is far outside its training range"),
    ],
)
def test_a_cell_of_a_new_kind_is_refused_by_name(farm, change, reason):
    x = farm.x[:50].assign(**change)
    assert not farm.model.accept(x).any()
    assert set(without_flag(farm.model).decide(x).reason) == {reason}
    assert set(without_flag(farm.model).decide(x[:1]).reason) == {reason}


def test_an_empty_cell_is_usual_where_training_had_some(farm):
    assert (
        farm.model.decide(farm.x[:200].assign(rain=np.nan, soil=None), check_batch=False).accept.mean() > 0.8
    )


def test_a_rare_word_that_comes_thrice_is_not_far_outside():
    rng = np.random.default_rng(0)
    x = (rng.random((300, 150)) < 0.02) * 1.0
    x[:, 0] = 5 * (np.arange(300) % 2)
    model = VBClassifier(members=2, epochs=1).fit(x, np.arange(300) % 2)
    new = x[:2].copy()
    new[:, 1] = 3, 300
    reasons = without_flag(model).decide(new).reason
    assert ["far outside" in reason for reason in reasons] == [False, True]


def test_the_flag_finds_an_unseen_class(farm):
    assert 0.015 < farm.answers.ood.mean() < 0.06
    x, y = orchard(800, 2, grades=4)
    assert farm.model.decide(x[y == "odd"]).ood.mean() > 0.6


def test_the_flag_finds_ordinary_cells_in_a_combination_that_never_occurs():
    """The last three columns are uncorrelated, and yet each follows from the first."""
    rng = np.random.default_rng(0)
    angle, y = rng.uniform(0, 2 * np.pi, 1500), rng.integers(2, size=1500)
    x = np.column_stack([y, np.sin(angle), np.cos(angle), np.sin(2 * angle), np.cos(2 * angle)])
    model = VBClassifier(members=3, epochs=4, device="cpu").fit(x[:1000], y[:1000])
    assert model.decide(x[1000:]).ood.mean() < 0.07
    assert model.decide(rng.permuted(x[1000:], axis=0)).ood.mean() > 0.8


@pytest.mark.parametrize("rate", [0.01, 0.2])
def test_recalibration_honours_the_false_alarm_rate(farm, cli, rate):
    x, y = orchard(1500, 3)
    farm.model.save("run")
    x.assign(grade=y).to_csv("new.csv", index=False)
    cli(
        "calibrate",
        "run",
        "--data",
        "new.csv",
        "--target",
        "grade",
        "--false-alarm-rate",
        rate,
        "--out",
        "new",
    )
    in_python = VBClassifier.load("run").set_params(false_alarm_rate=rate).recalibrate(x, y)
    for model in (in_python, VBClassifier.load("new")):
        assert model.false_alarm_rate == rate and rate / 3 < model.decide(farm.x).ood.mean() < 1.15 * rate


def test_the_bound_holds_where_each_class_has_few_conformal_rows():
    """A set's floor is then its class's lowest probability, so no conformal mistake is alone in its set."""
    rng = np.random.default_rng(0)
    y = rng.integers(10, size=5000)
    x = np.eye(10)[y] * 8 + rng.normal(size=(5000, 10))
    y = np.where(rng.random(5000) < 0.06, rng.integers(10, size=5000), y)
    model = VBClassifier(members=1, epochs=5, val_size=100, device="cpu").fit(x[:1000], y[:1000])
    for start in range(1000, 2500, 150):
        renewed = model.recalibrate(x[start : start + 150], y[start : start + 150])
        accepted = renewed.accept(x[2500:], 0.03)
        assert accepted.mean() < 0.05 or (renewed.predict(x[2500:]) != y[2500:])[accepted].mean() < 0.03
    all_rows = model.recalibrate(x[1000:2500], y[1000:2500])
    assert all_rows.accept(x[2500:], 0.2).mean() > 0.7  # so the model is not simply too weak to automate
    # With many classes that are equally common, the sets refuse nothing that the bound allows.
    assert renewed.accept(x[2500:], 0.2).mean() > 0.7


def test_the_csv_gives_the_answers_of_decide_and_warns_of_drift(farm, cli):
    farm.model.save("run")
    x = farm.x[:400].assign(reason="mine")
    x.loc[:9, "farm"] = "w"
    x.to_csv("new.csv", index=False)
    said = cli("predict", "run", "new.csv", "--max-error", 0.02)
    table, answers = pd.read_csv(io.StringIO(said.out), keep_default_na=False), farm.model.decide(x)
    assert (
        table.reason.tolist() == answers.reason.tolist() and table.accept.tolist() == answers.accept.tolist()
    )
    assert "drifted" not in said.err
    kept = cli("predict", "run", "new.csv", "--max-error", 0.02, "--keep", "reason").out
    assert kept.splitlines()[0].endswith(",accept,reason,accept_reason,expected_cost")
    x.assign(noise=x.noise / 5).to_csv("new.csv", index=False)
    assert "have drifted" in cli("predict", "run", "new.csv").err
    with pytest.warns(DataWarning, match="have drifted.*'noise'"):
        farm.model.accept(x.assign(noise=x.noise / 5))


def test_drift_notices_a_tenth_of_new_rows(farm):
    x, y = orchard(800, 2, grades=4)
    mixed = pd.concat([farm.x[:900], x[y == "odd"][:100]])
    drift = farm.model.drift(mixed)
    assert drift["reasons"][0] == "more rows are unfamiliar than usual" and 0.07 < drift["new_share"] < 0.14
    assert not farm.model.drift(farm.x[:1000])["drifted"]


def test_a_single_odd_row_is_stopped_and_is_no_drift(farm, recwarn):
    odd = farm.x[:10].assign(noise=1e3)
    assert not farm.model.accept(odd[:1]).any()
    assert not any("drifted" in str(warning.message) for warning in recwarn)
    with pytest.warns(DataWarning, match="these 10 rows have drifted"):
        farm.model.accept(odd)


def test_drift_counts_a_group_once(farm):
    rng, groups = np.random.default_rng(0), np.arange(20).repeat(50)
    batches = [farm.x.iloc[rng.choice(2000, 20)[groups]] for _ in range(8)]
    assert all(farm.model.drift(batch)["drifted"] for batch in batches)
    assert not any(farm.model.drift(batch, groups)["drifted"] for batch in batches)


@pytest.mark.parametrize("encoder", ["tabular", "mlp"])
def test_a_later_date_is_no_reason_to_flag_a_row(encoder):
    def dated(rows, seed, start, days):
        x, y = orchard(rows, seed)
        offsets = pd.to_timedelta(np.random.default_rng(seed).integers(days, size=rows), "D")
        return x[list("abc")].assign(picked=pd.Timestamp(start) + offsets), y

    train = dated(900, 0, "2023-11-01", 330)
    first = VBClassifier(encoder=encoder, members=3, epochs=8).fit(*train)
    for model in (first, first.swap(*train, guide="distance", epochs=2)):
        soon, late = (model.decide(dated(1000, 1, start, 30)[0]) for start in ("2024-10-01", "2027-06-01"))
        assert soon.ood_score.equals(late.ood_score)
        assert soon.ood.mean() < 0.07 and min(soon.accept.mean(), late.accept.mean()) > 0.85


def test_onnx_holds_a_later_date_within_the_training_range_too(cli):
    runtime = pytest.importorskip("onnxruntime")
    x = pd.DataFrame({"day": pd.date_range("2023-02-01", periods=120), "size": np.arange(120) % 7})
    model = VBClassifier(members=2, epochs=2).fit(x, np.arange(120) % 2)
    model.save("run")
    cli("export", "run", "--onnx", "model.onnx")
    parts = np.array([[12, 25, 4, 3], [np.nan, np.nan, np.nan, 3]], np.float32)
    probs, score, *_ = runtime.InferenceSession("model.onnx").run(None, {"input": parts})
    new = pd.DataFrame({"day": pd.to_datetime(["2026-12-25", None]), "size": 3})
    np.testing.assert_allclose(probs, model.predict_proba(new), atol=1e-4)
    np.testing.assert_allclose(score, model.ood_score(new), rtol=1e-3, atol=1e-3)


def test_the_nearest_cluster_is_a_mean_of_several_different_rows():
    rng = np.random.default_rng(0)
    x = torch.tensor(np.concatenate([rng.normal(size=(300, 4)), np.full((200, 4), 9.0)])).float()
    part = NearestCluster()
    part.fit(x)
    points = ranked(x, part.knots, part.ranks)
    distances = cdist(points, part.centres)
    assert distances[:300].min() > 0.01 and distances.min() > 1e-4 and 20 < len(part.centres) <= 60
    np.testing.assert_allclose(part(x) * part.scales[distances.argmin(1)], distances.min(1), atol=1e-5)


def test_a_run_stores_no_training_row(farm):
    farm.model.save("run")
    x = orchard(1500, 0)[0][list("abc")].to_numpy(np.float32)
    stored = torch.cat(
        [t.flatten().float() for t in safetensors.torch.load_file("run/weights.safetensors").values()]
    )
    assert np.isin(x, stored.numpy()).all(1).mean() < 0.005


def test_the_loss_of_a_label_set_is_one_minus_the_jaccard_index():
    rng, task = np.random.default_rng(0), Multilabel(list("abcde"), "<U1")
    y, chosen = rng.random((2, 200, 5)) < 0.25
    losses = task.bounded_loss(torch.tensor(chosen), torch.tensor(y).float())
    assert 1 - losses.mean() == pytest.approx(jaccard_score(y, chosen, average="samples", zero_division=1))
    unknown = torch.tensor([[1.0, torch.nan, 0, 0, 0]])
    assert task.bounded_loss(torch.tensor([[True, True, False, False, False]]), unknown) == 0


def test_rare_labels_that_cannot_be_predicted_are_not_automated():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(900, 4)), np.eye(60, dtype=int)[rng.integers(60, size=900)]
    model = VBClassifier(members=2, epochs=2, label_layers=1, latent_dim=8).fit(x[:700], y[:700])
    with pytest.warns(DataWarning, match="no row can be accepted"):
        assert not model.accept(x[700:], 0.05).any()
    assert len(model._predictor.split.conformal) == 70  # the shared chain would give folds away


def test_a_label_set_without_its_likeliest_label_is_not_accepted():
    x = np.random.default_rng(0).normal(size=(200, 3))
    predictor = VBClassifier(members=2, epochs=1).fit(x, (x > 0).astype(int))._predictor
    probs = torch.tensor([[0.9, 0.8, 0], [0.9, 0.8, 0]])
    chosen = probs > 0
    chosen[1, 0] = False  # as when that label has a higher threshold
    evidence = Evidence.of(predictor.task, probs, chosen, torch.full((2,), -9.0), torch.zeros(2))
    whole, partial = predictor.policy(0.9, 0.2)(evidence._replace(rival_probs=torch.full((2, 3), -1.0)))
    assert whole != Gate.ONE_ANSWER == partial


def test_the_temperature_is_fitted_for_the_members_average(monkeypatch):
    rng = np.random.default_rng(0)
    y = np.arange(2200) % 40
    x = rng.normal(size=(40, 300))[y] * 0.33 + rng.normal(size=(2200, 300))
    settings = {"members": 6, "epochs": 12, "device": "cpu"}
    for_average = VBClassifier(**settings).fit(x[:200], y[:200])
    monkeypatch.setattr("pyro_vbc.calibration.temperature.member_offsets", lambda *_: 0.0)
    for_one = VBClassifier(**settings).fit(x[:200], y[:200])
    x, y = x[200:], y[200:]
    assert for_average.log_prob(x, y).mean() > for_one.log_prob(x, y).mean() + 0.05
    assert for_average.predict_proba(x).max(1).mean() > for_one.predict_proba(x).max(1).mean() + 0.03


def test_a_run_of_format_6_gets_the_gates():
    folder = FIXTURES / "format-6" / "command-table"
    model, x = without_flag(VBClassifier.load(folder, "cpu")), pd.read_csv(folder / "harvest.csv")[:20]
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        assert model.accept(x, 0.3).mean() > 0.7 and model.accept(x.assign(weight=np.nan), 0.3).any()
        assert model.decide(x.assign(width=np.nan), 0.3).reason.str.contains("'width' is empty").all()
        assert model.decide(x.assign(region="sud"), 0.3).reason.str.contains("'region' holds a cat").all()
        assert model.decide(x.assign(width=900), 0.3).reason.str.contains("'width' is far outside").all()
