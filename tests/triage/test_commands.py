"""pyro-vbc triage, with the files that people really send back."""

import base64
import io
import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from pyro_vbc import Triage

NOTES = ["=1+1", "café <b>", "two\nlines", "007"]


def read(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


@pytest.fixture
def todo(cli):
    pd.DataFrame({"ID": range(4), "note": NOTES, "size": [1.5, 2, 3, 4]}).to_csv("new.csv", index=False)
    Path("classes.txt").write_text("-1\n<refund> & co\n")
    cli("triage", "add", "work", "new.csv", "--classes", "classes.txt", "--ignore", "size")
    cli("triage", "ask", "work", "--out", "todo.csv")
    return read("todo.csv")


def labels():
    return Triage("work").answers().label.tolist()


def test_a_table_goes_from_rows_to_answers(cli):
    rng = np.random.default_rng(0)
    truth = rng.choice(["low", "high"], 900)
    frame = pd.DataFrame({"x": rng.normal(size=900) + 6 * (truth == "high"), "y": rng.normal(size=900)})
    frame[:100].assign(kind=truth[:100]).to_csv("old.csv", index=False)
    frame[100:][["y", "x"]].to_csv("new.csv", index=False)
    cli("triage", "add", "work", "old.csv", "--target", "kind", "--members", 2, "--max-error", 0.1)
    assert "ids 100 to 899" in cli("triage", "add", "work", "new.csv").err
    while "Wrote" in cli("triage", "ask", "work", "--out", "todo.csv").err:
        todo = read("todo.csv")
        todo.assign(label=np.where(todo.x.astype(float) > 3, "high", "low")).to_csv("todo.csv", index=False)
        cli("triage", "tell", "work", "todo.csv")
        Path("todo.csv").unlink()
    assert "The audits found" in cli("triage", "status", "work").out and Path("work/report.html").exists()
    cli("triage", "answers", "work", "--out", "answers.csv")
    answers = read("answers.csv")
    assert list(answers) == ["id", "x", "y", "label", "source"] and (answers.label == truth).mean() > 0.98
    assert (answers.source == "model").sum() > 650
    answers.loc[899, "label"] = "other"
    answers.to_csv("answers.csv", index=False)
    said = cli("triage", "tell", "work", "answers.csv").err
    assert "Kept 1 new" in said and "new classes: 'other'" in said and labels()[899] == "other"


@pytest.mark.parametrize("saved", ["semicolons", "workbook"])
def test_a_spreadsheet_may_rewrite_every_other_cell(cli, todo, saved):
    assert list(todo) == ["id", "ID (data)", "note", "size", "label"] and todo.note[0] == "'=1+1"
    todo = todo.assign(note="#NAME?", size="1-Jan", label=["-1", " <REFUND> & co", "?", ""])[::-1]
    if saved == "workbook":
        todo.to_excel(name := "back.xlsx", index=False)
    else:
        todo.rename(columns=str.upper).to_csv(name := "back.csv", index=False, sep=";", encoding="utf-16")
    assert "Kept 3 new" in cli("triage", "tell", "work", name).err
    assert labels() == ["-1", "<refund> & co", None, None]
    assert "Kept 0 new" in cli("triage", "tell", "work", name).err


def test_a_wrong_or_stale_file_changes_nothing(cli, refused, todo):
    assert "may hold labels" in refused("triage", "ask", "work", "--out", "todo.csv")
    assert "has no label" in refused("triage", "tell", "work", "todo.csv")
    todo.assign(label=["a", "a", "", ""]).to_csv("first.csv", index=False)
    todo.assign(label=["b", "a", "", ""]).to_csv("mended.csv", index=False)
    todo.assign(label=["a", "a", "c", ""]).to_csv("stale.csv", index=False)
    cli("triage", "tell", "work", "first.csv")
    cli("triage", "tell", "work", "mended.csv")
    assert "stale" in refused("triage", "tell", "work", "stale.csv")
    cli("triage", "add", "other", "new.csv")
    assert "this work did not write" in refused("triage", "tell", "other", "first.csv")
    assert "needs the columns id and label" in refused("triage", "tell", "work", "new.csv")
    assert "holds no work" in refused("triage", "tell", "wrok", "first.csv")
    assert "another 'epochs'" in refused("triage", "add", "work", "new.csv", "--epochs", 3)
    assert labels() == ["b", "a", None, None]
    cli("triage", "answers", "work", "--out", "answers.csv")
    read("answers.csv").replace("b", "a").to_csv("answers.csv", index=False)
    cli("triage", "tell", "work", "answers.csv")
    assert labels() == ["a", "a", None, None]


def test_tasks_for_label_studio_show_the_rows_and_the_classes(cli, todo):
    cli("triage", "ask", "work", "--out", "todo.json")
    tasks = json.loads(Path("todo.json").read_text())
    assert [task["data"]["cells"]["note"] for task in tasks] == NOTES
    choices = ElementTree.parse("work/label-studio.xml").iter("Choice")
    assert [choice.get("value") for choice in choices] == ["-1", "<refund> & co", "?"]


def test_photos_give_their_class_away_neither_by_folder_nor_by_name(cli, write_folder, pictures):
    cli("triage", "add", "work", write_folder("photos", rows=slice(6)))
    cli("triage", "ask", "work", "--out", "todo.csv")
    assert read("todo.csv").image.tolist() == [f"work/pictures/{row}.png" for row in range(6)]
    cli("triage", "ask", "work", "--out", "todo.json")
    url = json.loads(Path("todo.json").read_text())[0]["data"]["image"]
    shown = np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))))
    np.testing.assert_allclose(shown.mean((0, 1)), pictures[0][0].mean((0, 1)), atol=3)
    cli("triage", "add", "work", "photos", "--target", "folder")
    cli("triage", "answers", "work", "--out", "answers.csv")
    answers = read("answers.csv")
    assert answers.label.tolist() == [""] * 6 + list("aabbcc") and Path(answers.image[0]).name == "000.png"


@pytest.mark.parametrize("export", ["text-export.json", "text-export.csv", "pictures-export.json"])
def test_a_folder_of_format_1_takes_an_export_of_label_studio(cli, export):
    """Label Studio 1.23 wrote the exports. Its people ticked, typed a class, skipped, and ticked "?"."""
    fixtures = Path(__file__).parent / "fixtures"
    shutil.copytree(fixtures / export.partition("-")[0], "work")
    cli("triage", "tell", "work", fixtures / export)
    expected = ["card arrival", "refund & return", "login"] if "text" in export else ["red", "green", "blue"]
    assert labels() == [*expected, None, None, None]
    assert Triage("work").ask().index.tolist() == ([3, 5] if "csv" in export else [5])


def test_a_work_starts_from_a_run(cli, harvest):
    harvest.to_csv("old.csv", index=False)
    cli("train", "--data", "old.csv", "--target", "grade", "--epochs", 20, "--members", 2, "--out", "run")
    new = pd.concat([harvest.assign(width=harvest.width + shift / 100) for shift in range(1, 7)])
    new.drop(columns="grade").to_csv("new.csv", index=False)
    cli("triage", "add", "started", "new.csv", "--run", "run")
    work = Triage("started")
    while len(todo := work.ask()):
        work.tell(pd.Series(new.grade.to_numpy()[todo.index], todo.index))
    assert work.answers()["label"].tolist() == new.grade.tolist() and work.status()["by_people"] < 150
