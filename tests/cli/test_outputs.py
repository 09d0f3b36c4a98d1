"""No command replaces a user's data, or leaves a run that says something else than it holds."""

import json
import os
from pathlib import Path

import pytest

from pyro_vbc import InputError, VBClassifier
from pyro_vbc.cli import evaluate

QUICK = ["--epochs", 1, "--members", 1]


@pytest.fixture
def project(cli, harvest):
    Path("labels").mkdir()
    harvest[:30].to_csv("labels/round1.csv", index=False)
    harvest[30:60].to_csv("labels/round2.csv", index=False)
    harvest[60:].to_csv("calibration.csv", index=False)
    harvest.drop(columns="grade").assign(width=harvest.width + 0.005).to_csv("new.csv", index=False)
    train = ["train", "--data", "labels", "--target", "grade", "--calibration-data", "calibration.csv"]
    cli(*train, *QUICK, "--out", "run")
    return [*train, *QUICK, "--out", "run"]


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_no_output_of_any_command_replaces_data(project, refused, cli, write_folder):
    Path("labels/notes.txt").write_text("ask about row 7")
    Path("other-project.csv").write_text("size;label;Train_Only\n1,5;a;0\n2,5;b;1\n")
    os.link("calibration.csv", "link.csv")
    photo = next(write_folder("photos", rows=slice(1)).rglob("*.png"))
    before = contents()
    writers = [
        ["predict", "run", "new.csv", "--out"],
        ["evaluate", "run", "--netcdf"],
        ["export", "run", "--onnx"],
        ["export", "run", "--mlflow"],
        ["suggest", "new.csv", "--run", "run", "--count", 5, "--out"],
        ["calibrate", "run", "--data", "calibration.csv", "--out"],
        [*project[:-2], "--overwrite", "--out"],
    ]
    valuable = [
        "labels/round1.csv",
        "labels/notes.txt",
        "calibration.csv",
        "link.csv",
        "other-project.csv",
        "new.csv",
    ]
    for words in writers:
        for path in (*valuable, photo, "run/schema.json"):
            assert str(path) in refused(*words, path)
    assert contents() == before
    for _ in range(2):
        cli("predict", "run", "new.csv", "--keep", "width", "weight", "region", "--out", "answers.csv")


def test_the_data_of_a_run_that_holds_no_path_is_spared(harvest, refused):
    harvest.to_csv("train.csv", index=False)
    harvest[:5].to_csv("new.csv", index=False)
    VBClassifier(epochs=1, members=1).fit(harvest.drop(columns="grade"), harvest.grade).save("run")
    assert "a table with the run's columns" in refused("predict", "run", "new.csv", "--out", "train.csv")


def test_a_run_replaces_no_file_of_the_same_name(fitted, refused):
    Path("config.json").write_text('{"theme": "dark"}')
    assert "is no run" in refused("train", "--out", ".", "--overwrite")
    with pytest.raises(InputError, match=r"would replace 'config\.json'"):
        fitted.save(".", overwrite=True)
    assert json.loads(Path("config.json").read_text()) == {"theme": "dark"}


def test_resume_names_what_differs_from_the_finished_run(project, cli, refused, harvest):
    assert "finished already" in cli(*project, "--resume").err
    for flags, named in (
        (["--ignore", "width"], "ignore"),
        (["--test-size", 0.3], "test_size"),
        (["--unlabelled", "new.csv"], "unlabelled"),
        (["--class-weight", "balanced"], "class_weight"),
    ):
        assert named in refused(*project, "--resume", *flags)
    harvest[60:].replace("None", "007").to_csv("calibration.csv", index=False)
    assert "other rows in --calibration-data" in refused(*project, "--resume")
    harvest[30:60].assign(weight=1.5).to_csv("labels/round2.csv", index=False)
    assert "other rows in --data" in refused(*project, "--resume")


def test_evaluate_writes_nothing_into_a_run_that_was_replaced_meanwhile(project, cli, monkeypatch):
    measure, replaced = evaluate.measure.evaluate, {}

    def slow(*arguments, **options):
        monkeypatch.setattr(evaluate.measure, "evaluate", measure)
        cli(*project, "--overwrite", "--seed", 1)
        replaced.update(contents())
        return measure(*arguments, **options)

    monkeypatch.setattr(evaluate.measure, "evaluate", slow)
    assert "was replaced meanwhile" in cli("evaluate", "run").err
    assert contents() == replaced
