"""Labels as labelling tools, crowd platforms and issue trackers write them."""

import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from pyro_vbc import DataWarning, InputError, VBClassifier
from pyro_vbc.data.examples import ReadOptions
from pyro_vbc.data.readers.sources import read_for_training

QUICK = ("--epochs", 1, "--members", 1, "--out", "run")


def read(source, target="topic", **options):
    return read_for_training(source, ReadOptions((target,), **options))[0]


def write(name, *lines):
    Path(name).write_text("\n".join(lines) + "\n", "utf-8")
    return name


def write_topics(name, topics):
    """A CSV file holds each list or object as JSON."""
    frame = pd.DataFrame({"size": range(len(topics)), "topic": topics})
    if name.endswith(".csv"):
        cells = [topic if isinstance(topic, str) else json.dumps(topic) for topic in topics]
        frame.assign(topic=cells).to_csv(name, index=False)
    else:
        frame.to_json(name, orient="records", lines=name.endswith("l"))
    return name


@pytest.mark.parametrize("name", ["t.jsonl", "t.csv"])
def test_lists_are_classes_unless_some_row_has_two_tags(name):
    assert read(write_topics(name, [["a"], [], ["b"]])).labels.tolist() == ["a", "", "b"]
    assert read(name, categorical=("topic",)).labels.tolist() == ["a", "", "b"]
    assert read(name, tags="|").labels.tolist() == [[1, 0], [0, 0], [0, 1]]
    assert read(write_topics(name, [["a"], [], ["a", "b"]])).labels.tolist() == [[1, 0], [0, 0], [1, 1]]
    assert read(write_topics(name, [["a"], [], ["a"]])).labels.tolist() == [[1], [0], [1]]


@pytest.mark.parametrize("name", ["t.jsonl", "t.csv"])
def test_every_command_reads_lists_of_one_class_alike(cli, harvest, name):
    topics = [[grade] if row < 60 else [] for row, grade in enumerate(harvest.grade)]
    write_topics(name, topics)
    cli("train", "--data", name, "--target", "topic", "--numeric", "size", *QUICK)
    assert VBClassifier.load("run").classes_.tolist() == ["007", "None", "Äpfel"]
    cli("suggest", name, "--run", "run", "--count", 30, "--audit", 0, "--out", "next.csv")
    assert sorted(pd.read_csv("next.csv")["size"]) == list(range(60, 90))
    new = pd.DataFrame({"size": np.arange(6) + 0.5, "topic": ['["None"]', '["007"]', "[]"] * 2})
    new.to_csv("new.csv", index=False)
    assert "4 test rows" in cli("evaluate", "run", "--data", "new.csv").out
    words = ("--target", "topic", "--numeric", "size", "--test-data", "new.csv", "--overwrite")
    assert "4 test rows" in cli("train", "--data", name, *words, *QUICK).out


def test_a_test_part_has_label_sets_if_the_training_part_has():
    Path("parts").mkdir()
    write_topics("parts/train.jsonl", [["a"], ["a", "b"]])
    write_topics("parts/test.jsonl", [["a"], ["b"]])
    assert read_for_training("parts", ReadOptions(("topic",)))[1].labels.tolist() == [[1, 0], [0, 1]]


def test_in_python_lists_stay_label_sets_with_a_warning(harvest):
    with pytest.warns(DataWarning, match="no row has two"):
        model = VBClassifier(epochs=1, members=1).fit(harvest[["width"]], [["a"], ["b"], []] * 30)
    assert model.predict(harvest[["width"]]).shape == (90, 2)


@pytest.mark.parametrize("name", ["t.json", "t.csv"])
def test_several_choices_beside_bare_ones_are_label_sets(name):
    examples = read(write_topics(name, ["b", {"choices": ["a", "b"]}, "c", ""]))
    assert examples.label_names == ["a", "b", "c"] and list(examples.inputs.frame) == ["size"]
    assert examples.labels.tolist() == [[0, 1, 0], [1, 1, 0], [0, 0, 1], [-1, -1, -1]]


def test_tags_that_a_hash_joins_are_never_taken_for_classes():
    write_topics("t.csv", ["a", "b", "c", "a#b", "a#c", "b#c"])
    with pytest.raises(InputError, match="pass --tags '#'"):
        read("t.csv")
    assert read("t.csv", tags="#").label_names == ["a", "b", "c"]
    assert read(write_topics("t.csv", ["C", "C#", "F#", "R&D"])).labels.tolist() == ["C", "C#", "F#", "R&D"]


def annotation(rater=1, **value):
    return {"completed_by": rater, "result": [{"from_name": "topic", "value": value}]}


def write_export(annotations_of_tasks):
    tasks = [
        {"data": {"size": row % 7 + row / 100}, "annotations": given}
        for row, given in enumerate(annotations_of_tasks)
    ]
    return write("t.json", json.dumps(tasks))


@pytest.mark.parametrize(
    ("kind", "answers", "classes"),
    [
        ("rating", [1, 5], ["1", "5"]),
        ("number", [0, 2.5], ["0", "2.5"]),
        ("taxonomy", [[["card", "lost"]], [["loan", "lost"]]], ["card > lost", "loan > lost"]),
    ],
)
def test_ratings_numbers_and_taxonomies_are_classes(kind, answers, classes):
    examples = read(write_export([*([annotation(**{kind: answer})] for answer in answers * 3), []]))
    assert examples.labels.tolist() == [*classes * 3, ""]


def test_label_studios_raters_each_get_a_matrix(cli):
    raters = (1, {"id": 2, "email": "two@example.org"}, 3)
    tasks = [[annotation(rater, choices=["ab"[row % 2]]) for rater in raters] for row in range(40)]
    for stars, answer in enumerate(answer for task in tasks for answer in task):
        answer["result"].append({"from_name": "stars", "value": {"rating": stars % 3}})
    with warnings.catch_warnings(action="error"):
        assert len(read(write_export(tasks))) == 40
    tasks[0].append(annotation(4, choices=["b"]) | {"was_cancelled": True})
    words = ("--target", "topic", "--rater", "completed_by", "--likelihood", "noisy", "--test-size", 0)
    cli("train", "--data", write_export(tasks), *words, *QUICK)
    model = VBClassifier.load("run")
    assert list(model.rater_confusion_) == ["1", "2", "3"] and len(model.inferred_labels_) == 120
    assert model._predictor.labels.items.max() == 39
    cli("predict", "run", "t.json", "--out", "p.csv")
    assert len(pd.read_csv("p.csv")) == 40


@pytest.mark.parametrize(
    "path", ["/data/upload/3/{}", "/data/local-files/?d=my%20photos/{}", "C:\\studio\\{}"]
)
def test_a_labelling_servers_paths_are_matched_by_their_ending(path):
    names = ["a leaf.png", "b.png"]
    Path("here").mkdir()
    for name in names:
        Image.new("RGB", (8, 8)).save(f"here/{name}")
    cells = [path.format(name.replace(" ", "%20") if "?" in path else name) for name in names]
    examples = read(
        write("t.csv", "image,topic", f"{cells[0]},x", f"{cells[1]},y"), image_folder=Path("here")
    )
    assert examples.inputs.paths == [Path("here", name) for name in names]
    with pytest.raises(InputError, match=r"line 3.*both '/2/b\.png' and '/1/b\.png'"):
        read(write("t.csv", "image,topic", "/1/b.png,x", "/2/b.png,y"), image_folder=Path("here"))


def test_last_columns_that_no_row_has_are_empty():
    header, rows = (
        '"note","size","topic","Approve","Reject"',
        ['"Batch:7;","1","a"', '"Batch:7;","2","b"'] * 3,
    )
    with pytest.warns(DataWarning, match="end before its columns 'Approve', 'Reject'"):
        examples = read(write("t.csv", header, *rows))
    with pytest.raises(InputError, match="3 cells under a header of 5"):
        read("t.csv", expected=("size", "Reject"))
    assert examples.labels.tolist() == ["a", "b"] * 3 and set(examples.inputs.frame["Reject"]) == {""}
    with pytest.raises(InputError, match="3 cells under a header of 5"):
        read(write("t.csv", header, *rows, '"Batch:7;","3","a","x",""'))


def test_repeated_columns_are_refused_only_where_one_is_needed(cli, refused, harvest):
    tracker = harvest.assign(more=harvest.region[::-1].to_numpy()).rename(columns={"more": "region"})
    tracker.to_csv("t.csv", index=False)
    assert list(read("t.csv", "grade").inputs.frame) == list(pd.read_csv("t.csv").drop(columns="grade"))
    assert list(read("t.csv", "grade", ignore=("Region",)).inputs.frame) == ["width", "weight"]
    train = ("train", "--data", "t.csv", "--overwrite", *QUICK, "--target")
    assert "more than one column named 'region'" in refused(*train, "region")
    assert "more than one column named 'region'" in refused(*train, "grade", "--group", "region")
    for flags in ((), ("--ignore", "region")):
        cli(*train, "grade", *flags)
        cli("predict", "run", "t.csv", "--out", f"p{len(flags)}.csv")
    harvest.to_csv("one.csv", index=False)
    cli(*train, "grade")
    cli("predict", "run", "one.csv", "--out", "fewer.csv")
    cli("suggest", "t.csv", "--count", 5, "--out", "round.csv")
    assert Path("round.csv").read_text("utf-8-sig").startswith("width,weight,region,grade,region,label")
    cli("train", "--data", "one.csv", "--target", "grade", "--overwrite", *QUICK)
    assert "more than one column named 'region'" in refused("predict", "run", "t.csv", "--out", "p.csv")


def test_reading_a_workbook_gives_no_warning(harvest):
    harvest.to_excel("t.xlsx", index=False)
    with warnings.catch_warnings(action="error"):
        assert len(read("t.xlsx", "grade")) == len(read("t.xlsx", "grade", sheet="Sheet1")) == 90


@pytest.mark.parametrize("mark", [";", "|", "\t"])
def test_a_pool_of_texts_alone_is_one_column_though_some_hold_a_separator(mark):
    texts = ["my card, again", f"so late{mark} why", "thanks", "where is it", f"see you{mark} bye"] * 2
    pd.DataFrame({"text": texts}).to_csv("pool.csv", index=False)
    assert read("pool.csv", may_lack_labels=True).inputs.frame["text"].tolist() == texts
