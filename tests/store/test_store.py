import json
import re
import runpy
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch

from pyro_vbc import InputError, VBClassifier
from pyro_vbc.data.examples import Examples
from pyro_vbc.store import format1
from pyro_vbc.store.migrations import RELEASED_FORMATS

FIXTURES = Path(__file__).parents[1] / "fixtures"
OWN = runpy.run_path(str(FIXTURES / "own_parts.py"))
PARTS = {
    "own": {"guide": OWN["Wide"], "prior": OWN["Axes"], "encoder": OWN["encoder"]()},
    "own-frozen": {"encoder": OWN["trained_network"]()},
}
SAVED = sorted(path.relative_to(FIXTURES).as_posix() for path in FIXTURES.glob("format-*/*"))


def test_every_format_has_fixtures():
    assert {name.split("/")[0] for name in SAVED} == {f"format-{version}" for version in RELEASED_FORMATS}


def passes_the_gates(answers, accepted_before):
    """Format 6 had no gates. Its bound for label sets was on another loss, and no longer holds."""
    if isinstance(answers.label[0], list):
        return [False] * len(answers)
    alone = [classes == [label] for classes, label in zip(answers.set, answers.label, strict=True)]
    return (np.array(accepted_before) & ~answers.ood.to_numpy() & alone).tolist()


@pytest.mark.parametrize("name", SAVED)
@pytest.mark.parametrize("saved_again", [False, True])
def test_a_run_of_every_released_format_gives_its_old_answers(name, saved_again):
    folder = FIXTURES / name
    if folder.name == "backbone":
        pytest.importorskip("timm")
    parts, expected = PARTS.get(folder.name, {}), json.loads((folder / "expected.json").read_text())
    model = VBClassifier.load(folder, "cpu", **parts)
    if saved_again:
        model.save("again")
        model = VBClassifier.load("again", "cpu", **parts)
    x = (pd.DataFrame if "table" in name else np.array)(expected["input"])
    np.testing.assert_allclose(model.predict_proba(x), expected["probs"], atol=1e-5)
    np.testing.assert_allclose(model.ood_score(x), expected["ood_score"], rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(model.decide(x[:2]).ood_score, expected["ood_score"][:2], rtol=1e-3, atol=1e-3)
    assert model.predict(x).tolist() == expected["labels"]
    assert model.predict_set(x, 0.8).tolist() == expected["sets"]
    if "accepted" in expected:
        answers = model.decide(x, 0.4)
        has_gates = name.startswith("format-7")
        accepted = expected["accepted"] if has_gates else passes_the_gates(answers, expected["accepted"])
        assert answers.accept.tolist() == accepted
        assert np.nan_to_num(model.label_quality_[:20], nan=-1).tolist() == expected["label_quality"]
    if "ood_threshold" in expected:
        assert model.ood_threshold_ == expected["ood_threshold"]
    if "inferred_labels" in expected:
        assert model.inferred_labels_.tolist() == expected["inferred_labels"]


@pytest.mark.parametrize("name", [name for name in SAVED if "command" in name])
@pytest.mark.parametrize("saved_again", [False, True])
def test_a_run_of_the_command_line_finds_its_own_test_rows(cli, name, saved_again):
    config = Path(shutil.copytree(FIXTURES / name, "run"), "config.json")
    config.write_text(config.read_text().replace('"/data/', f'"{config.parent.resolve().as_posix()}/'))
    expected = json.loads(Path("run/metrics.json").read_text())["test"]
    # These state the promises, which docs/changelog.md says have changed.
    expected = {
        name: value for name, value in expected.items() if not name.startswith(("accepted", "stated"))
    }
    if saved_again:
        VBClassifier.load("run", "cpu").save("run", overwrite=True)
    found = json.loads(cli("evaluate", "run", "--json", "--device", "cpu").out)["test"]
    assert {figure: found[figure] for figure in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("model", "data"), [("fitted", "blobs"), ("chained", "tags")])
def test_a_saved_run_opens_whole(request, model, data):
    model, x = request.getfixturevalue(model), request.getfixturevalue(data).x_test
    model.save("run")
    loaded = VBClassifier.load("run", "cpu")
    for method in ("predict", "predict_proba", "transform", "ood_score", "predict_set"):
        np.testing.assert_array_equal(getattr(loaded, method)(x), getattr(model, method)(x))
    assert loaded.get_params() == model.get_params()
    assert (loaded.ood_threshold_, loaded.history_) == (model.ood_threshold_, model.history_)
    with pytest.raises(InputError, match="already holds a run"):
        model.save("run")
    loaded.save("run", overwrite=True)


@pytest.mark.parametrize("name", ["config.json", "schema.json", "weights.safetensors"])
def test_a_run_that_is_cut_short_says_so(fitted, name):
    fitted.save("run")
    path = Path("run", name)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=f"{name} is cut short"):
        VBClassifier.load("run")
    path.unlink()
    with pytest.raises(InputError, match=f"{name} is missing"):
        VBClassifier.load("run")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 99', "newer format 99"),
        ('"format_version": 1', '"format_version": 4', "format 4, which no release wrote"),
        ('"guide": "lvvc"', '"guide": "os.system"', "there is no guide"),
        ('"hidden": ', '"hidden": 1', "do not fit each other"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(old, new, message):
    config = Path(shutil.copytree(FIXTURES / "format-1" / "table", "run"), "config.json")
    config.write_text(config.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        VBClassifier.load("run")


def test_an_edited_schema_is_refused(fitted):
    fitted.save("run")
    schema = json.loads(Path("run/schema.json").read_text())
    schema["labels"]["classes"].reverse()
    Path("run/schema.json").write_text(json.dumps(schema))
    with pytest.raises(InputError, match=r"schema\.json is cut short, damaged or edited"):
        VBClassifier.load("run")


def test_a_run_keeps_its_rows_whatever_the_split_rule_becomes(cli, harvest, monkeypatch):
    harvest.to_csv("t.csv", index=False)
    cli(
        "train", "--data", "t.csv", "--target", "grade", "--epochs", 2, "--conformal-size", 20, "--out", "run"
    )
    model = VBClassifier.load("run")
    split, train = model._predictor.split, harvest.drop(index=model._predictor.split.test)
    assert sorted(
        np.concatenate([getattr(split, name) for name in ("train", "validation", "conformal")])
    ) == list(range(72))
    labels = model.classes_[model._predictor.steps.sets.labels.cpu()]
    assert labels.tolist() == train.grade.iloc[split.conformal].tolist()

    for module in ("data.splits", "store.provenance"):
        monkeypatch.setattr(f"pyro_vbc.{module}.hold_out", lambda *_: pytest.fail("drew the rows again"))
    harvest.to_csv("t.csv", index=False, sep=";", decimal=",")  # the same rows, spelt in another way
    found = json.loads(cli("evaluate", "run", "--json").out)
    assert found["test"] == json.loads(Path("run/metrics.json").read_text())["test"]
    swapped = model.swap(train.drop(columns="grade"), train.grade, epochs=1)
    assert swapped._predictor.split.train.tolist() == split.train.tolist()


def test_a_swap_on_a_format_1_run_keeps_its_training_rows_out_of_validation():
    folder = FIXTURES / "format-1" / "command-table"
    model, table = (
        VBClassifier.load(folder, "cpu"),
        pd.read_csv(folder / "harvest.csv", dtype=str, na_filter=False),
    )
    y = np.searchsorted(model.classes_, table.grade)
    table = table.drop(index=format1.test_rows(Examples(np.zeros(120)), y, 0.2, 0)[0])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "these are not the rows")
        swapped = model.swap(table.drop(columns="grade"), table.grade, epochs=1)._predictor
    assert vars(swapped.record.rows) == {"train": 87, "val": 4, "conformal": 5}
    first = format1.split_rows(y[table.index], None, None, True, 0)
    assert swapped.split.train.tolist() == first["train"].tolist()


def test_weights_have_names(pictures):
    VBClassifier(encoder="resnet20", epochs=1).fit(*pictures).save("run")
    names = safetensors.torch.load_file("run/weights.safetensors")
    assert "network.encoder.body.stage2.block3.first.conv.weight" in names
    assert [name for name in names if re.search(r"\.\d+\.", name)] == []


def test_large_weights_are_written_as_small_ones_are(fitted, monkeypatch):
    fitted.save("small")
    monkeypatch.setattr("pyro_vbc.utils.tensor_files._MOST_BYTES", 0)
    fitted.save("large")
    small, large = (Path(name, "weights.safetensors") for name in ("small", "large"))
    assert (large.read_bytes(), large.stat().st_mode) == (small.read_bytes(), small.stat().st_mode)
