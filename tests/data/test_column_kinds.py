"""What is guessed about columns and labels, what beats a guess, and what is refused as ambiguous."""

import json
import warnings
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

from pyro_vbc import DataWarning, InputError, VBClassifier
from pyro_vbc.data.examples import ReadOptions
from pyro_vbc.data.readers.memory import as_examples, as_inputs
from pyro_vbc.data.readers.sources import read_for_training, stream_for_prediction
from pyro_vbc.data.schema import Missing
from pyro_vbc.data.tables.overrides import with_column_types
from pyro_vbc.data.tables.schema import TableSchema

QUICK = {"epochs": 1, "members": 1}
RNG = np.random.default_rng(0)


def schema_of(**columns):
    return TableSchema.fit(as_inputs(pd.DataFrame(columns)))


def values(schema, x):
    return schema.encode(as_inputs(x), Missing()).take(slice(None)).numpy()


def from_file(schema, name):
    reading = ReadOptions(expected=tuple(column.name for column in schema.used))
    (piece,) = stream_for_prediction(name, reading)
    return schema.encode(piece.inputs).take(slice(None)).numpy()


def labels_of(cells, **reading):
    pd.DataFrame({"a": np.arange(len(cells)) / 7, "y": cells}).to_csv("t.csv", index=False)
    return read_for_training("t.csv", ReadOptions(("y",), **reading))[0]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("t.csv", lambda: Path("t.csv").write_text('a,rooms\n2.875,"1,2"\n3.125,3\n2.500,"4,5"\n')),
        ("t.xlsx", lambda: pd.DataFrame({"a": [2.875, 3.125, "2.5"]}).to_excel("t.xlsx", index=False)),
        (
            "t.parquet",
            lambda: pd.DataFrame({"a": list(map(Decimal, ["2.875", "3.125", "2.500"]))}).to_parquet(
                "t.parquet"
            ),
        ),
        ("t.jsonl", lambda: Path("t.jsonl").write_text('{"a": 2.875}\n{"a": 3.125}\n{"a": "2.5"}\n')),
    ],
)
def test_a_typed_number_is_not_parsed_again_and_an_unused_column_has_no_say(name, write):
    write()
    assert from_file(schema_of(a=["3.038", "4.96", "2.1"]), name).ravel().tolist() == [2.875, 3.125, 2.5]


def test_one_stray_comma_does_not_multiply_a_column_by_1000():
    Path("t.csv").write_text('a,b\n2.875,x\n3.125,y\n"2,5",z\n')
    with pytest.raises(InputError, match=r"line \d, column 'a'"):
        from_file(schema_of(a=["3.038", "4.96", "2.1"]), "t.csv")


def test_the_training_files_mark_is_remembered():
    Path("t.csv").write_text("a;b\n1,250;x\n2,750;y\n")
    assert from_file(schema_of(a=["1,5", "2,25", "3"]), "t.csv").ravel().tolist() == [1.25, 2.75]


@pytest.mark.parametrize(("encoder", "code"), [("auto", 999999), ("mlp", 999999), ("mlp", -9999)])
def test_a_sentinel_does_not_flatten_its_column(blobs, encoder, code):
    x = np.where(np.arange(600)[:, None] % 50 == 0, code, blobs.x[:600])
    model = VBClassifier(encoder=encoder, epochs=8, members=1).fit(x, blobs.y[:600])
    assert model.score(blobs.x_test, blobs.y_test) > 0.72


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, lambda x: pd.DataFrame(x, columns=["t"])])
def test_a_large_offset_is_not_lost_in_float32(form):
    x = np.random.default_rng(0).normal(0, 14, (200, 1))
    schema = TableSchema.fit(as_inputs(form(x + 1.7e9)))
    found = values(schema, form(x + 1.7e9))
    np.testing.assert_allclose(found - found.mean(), x - x.mean(), atol=1e-4)


def test_an_offset_goes_through_saving_and_onnx(cli):
    runtime = pytest.importorskip("onnxruntime")
    x = np.random.default_rng(0).normal(0, 14, (300, 2))
    y, x = x[:, 0] > 0, x + np.array([1.7e9, 0])
    VBClassifier(epochs=6, members=1).fit(x, y).save("run")
    model = VBClassifier.load("run", "cpu")
    assert model.score(x, y) > 0.9
    cli("export", "run", "--onnx", "m.onnx")
    session = runtime.InferenceSession("m.onnx")
    dtype = json.loads(session.get_modelmeta().custom_metadata_map["input"])["dtype"]
    np.testing.assert_allclose(
        session.run(None, {"input": x.astype(dtype)})[0], model.predict_proba(x), atol=1e-4
    )


@pytest.mark.parametrize(
    "form",
    [
        pa.table,
        pl.DataFrame,
        pl.LazyFrame,
        dict,
        lambda columns: pd.DataFrame(columns).to_records(index=False),
        lambda columns: pd.DataFrame(columns).to_dict("records"),
    ],
)
def test_every_kind_of_table_is_matched_by_name(form):
    columns = {"a": [1.5, 2.5, 3.5], "b": [10.5, 20.5, 30.5], "c": ["x", "y", "x"]}
    schema = TableSchema.fit(as_inputs(form(columns)))
    found = values(schema, form(dict(reversed(columns.items()))))
    assert found.tolist() == [[1.5, 10.5, 0], [2.5, 20.5, 1], [3.5, 30.5, 0]]


@pytest.mark.parametrize("names", [[0, 1, 2], [2019, 2020, 2021]])
def test_integer_names_are_names(names):
    frame = pd.DataFrame(RNG.normal(size=(20, 3)).astype(np.float32), columns=names)
    np.testing.assert_array_equal(values(TableSchema.fit(as_inputs(frame)), frame[names[::-1]]), frame)


def test_an_object_array_one_row_and_durations_are_tables():
    x = np.array([[1.5, "red"], [2.5, "blue"], [3.5, "red"]], dtype=object)
    assert values(TableSchema.fit(as_inputs(x)), x).tolist() == [[1.5, 1], [2.5, 0], [3.5, 1]]
    schema = schema_of(wait=pd.to_timedelta([1, 2, 4], "min"), paint=["red", "blue", "red"])
    assert values(schema, {"paint": "blue", "wait": pd.Timedelta(hours=1)}).tolist() == [[3600, 0]]


def test_intervals_are_classes(blobs):
    y = pd.cut(pd.Series(blobs.x[:200, 0]), [-9, 0, 9])
    model = VBClassifier(epochs=6, members=1).fit(blobs.x[:200], y)
    assert model.classes_.tolist() == ["(-9, 0]", "(0, 9]"] and model.score(blobs.x[:200], y) > 0.85


@pytest.mark.parametrize(
    ("name", "cells", "learnt"),
    [
        ("rownames", RNG.permutation(100) + 1, False),
        ("Unnamed: 0", np.arange(100) % 50, False),
        ("index", np.arange(100) % 50, False),
        ("customer_id", RNG.permutation(100) * 7, False),
        ("Sample", np.arange(1001, 1101), False),
        ("price index", RNG.permutation(100) + 60, True),
        ("ticket", np.arange(1001, 1101), False),
        ("invoice", RNG.integers(1, 40, 100).cumsum()[::-1], False),
        ("order_number", RNG.permutation(100) * 9, False),
        ("customer_id", np.arange(100) // 2 + 5000, False),
        ("PatientID", [f"P{i}" for i in RNG.permutation(100) // 4], False),
        ("shop_id", RNG.integers(12, size=100), True),
        ("pipe_id", RNG.normal(size=100), True),
        ("age", np.sort(RNG.integers(18, 90, 100)), True),
        ("paid", RNG.permutation(100), True),
    ],
)
def test_an_index_is_ignored_and_a_measurement_is_not(name, cells, learnt):
    assert bool(schema_of(**{name: cells, "a": RNG.normal(size=100)}).columns[0].fields) == learnt


def test_a_running_number_is_an_id_in_any_order_and_a_count_is_not():
    columns = schema_of(ticket=RNG.permutation(800)[:500], page_number=RNG.integers(40, size=500)).columns
    assert [column.learnt for column in columns] == [False, True]


def test_a_stored_pandas_index_is_ignored(harvest):
    harvest.set_axis(pd.Index(np.arange(90) % 30, name="plot")).to_parquet("t.parquet")
    schema = TableSchema.fit(read_for_training("t.parquet", ReadOptions(("grade",)))[0].inputs)
    assert [column.name for column in schema.used] == ["width", "weight", "region"]


def test_flags_overrule_each_guess_and_are_saved(cli, refused, harvest):
    count = np.where(np.arange(90) % 30 == 0, "<5", (np.arange(90) % 7 + 5).astype(str))
    more = {"count": count, "zone": np.arange(90) % 4, "row": np.arange(90)}
    harvest.assign(**more).to_csv("t.csv", index=False)
    train = ("train", "--data", "t.csv", "--target", "grade", "--epochs", 1, "--members", 1, "--out", "run")
    assert "column 'count': '<5' is not a number" in refused(*train)
    assert "no column 'cuont'" in refused(*train, "--numeric", "cuont")
    assert "both numeric and text" in refused(*train, "--numeric", "count", "--text", "count")
    said = cli(*train, "--numeric", "count", "row", "--categorical", "zone", "grade", "--text", "region").err
    assert "4 categories: 'zone'" in said and "word and character n-grams: 'region'" in said
    model = VBClassifier.load("run", "cpu")
    row = pd.DataFrame([{"width": 1, "weight": 2, "count": "<5", "zone": 3, "row": 7, "region": ""}])
    np.testing.assert_array_equal(values(model._predictor.schema, row)[:, :5], [[1, 2, np.nan, 7, 3]])
    assert model.numeric == ("count", "row") and "18 test rows" in cli("evaluate", "run").out


def test_the_estimator_takes_names_or_positions(blobs):
    x = np.column_stack([blobs.x[:60, 0], blobs.y[:60] * 10])
    for given, asked in ((x, [1]), (x, np.int64(1)), (pd.DataFrame(x, columns=["a", "zone"]), "zone")):
        schema = VBClassifier(categorical=asked, **QUICK).fit(given, blobs.y[:60])._predictor.schema
        assert values(schema, given)[:, 1].tolist() == blobs.y[:60].tolist()
    with pytest.raises(InputError, match="categorical must be the names or the positions"):
        VBClassifier(categorical=[1.5]).fit(x, blobs.y[:60])


def test_another_spelling_is_the_same_category_where_only_one_fits():
    frame = pd.DataFrame({"wine": ["Red wine", "Rosé", "ROSÉ", "Red wine"], "sold": [True, False] * 2})
    schema = TableSchema.fit(with_column_types(as_inputs(frame), categorical=("wine",)))
    new = pd.DataFrame({"wine": ["red  wine", "rosé", "Rosé"], "sold": [1, 0, None]})
    with pytest.warns(DataWarning, match=r"1 empty cell and 1 cell .* \(in 'sold'; in 'wine'\)"):
        found = schema.encode(as_inputs(new)).take(slice(None))
    np.testing.assert_array_equal(found, [[1, 1], [-1, 0], [2, np.nan]])


@pytest.mark.parametrize(
    ("cells", "reading"),
    [
        (["['red']", "['red', 'soft']", "[]", "['small']"], {}),
        (['["red"]', '["red","soft"]', "[]", '["small"]'], {}),
        (["['red']", "['red' 'soft']", "[]", "['small']"], {}),
        (["[red]", "[red, soft]", "[]", "[small]"], {}),
        (["{red}", '{red,"soft"}', "{}", "{small}"], {}),
        (["red", 'c("red", "soft")', "character(0)", "small"], {}),
        (["red", "red soft", "", "small"], {"tags": " "}),
    ],
)
def test_lists_of_tags_are_labels(cells, reading):
    examples = labels_of(cells * 3, **reading)
    assert examples.label_names == ["red", "small", "soft"]
    assert examples.labels[:4].tolist() == [[1, 0, 0], [1, 0, 1], [0, 0, 0], [0, 1, 0]]


def test_lists_of_zeros_and_ones_are_rows_of_labels():
    examples = labels_of(["[1, 0, 1]", "[0. 1. 0.]", "nan"])
    assert examples.labels.tolist() == [[1, 0, 1], [0, 1, 0], [-1, -1, -1]]
    with pytest.raises(InputError, match="each must be 0 or 1"):
        as_examples(np.eye(2), pd.Series([[0.2, 0.8], [0.6, 0.4]]))


def test_a_few_levels_with_a_bound_are_categories():
    assert schema_of(rooms=["1", "2", "3", ">3"] * 9).columns[0].levels == ["1", "2", "3", ">3"]
    with pytest.raises(InputError, match="'<5' is not a number"):
        schema_of(level=["<5"] * 40 + list(map(str, range(5, 25))))


def test_a_series_of_lists_is_labels():
    examples = as_examples(np.eye(3), pd.Series([["red"], ["red", "soft"], []]))
    assert (examples.label_names, examples.labels.tolist()) == (["red", "soft"], [[1, 0], [1, 1], [0, 0]])


@pytest.mark.parametrize("separator", [" ", ",", ";"])
def test_what_may_be_tags_or_classes_is_refused(separator):
    cells = [
        own.replace(" ", separator) for own in ("red", "soft", "red soft", "small", "soft small", "red small")
    ] * 3
    with pytest.raises(InputError, match=f"--tags '{separator}'"):
        labels_of(cells)
    assert len(set(labels_of(cells, categorical=("y",)).labels)) == 6


@pytest.mark.parametrize(
    "classes",
    [["very good", "very bad", "so so", "New York"], ["1", "1,5", "2", "2,5", "5"], ["[18, 25]", "[26, 35]"]],
)
def test_classes_of_several_words_are_classes(classes):
    with warnings.catch_warnings(action="error"):
        assert labels_of(classes * 9).labels.ndim == 1


@pytest.mark.parametrize("other", ["NORTH EAST", "north  east", "\uff4eorth east"])
def test_categories_that_differ_in_case_or_spacing_are_one(other):
    schema = schema_of(region=["north east", "south", other, "north east"] * 5)
    assert values(schema, pd.DataFrame({"region": [other, "north east"]})).tolist() == [[0], [0]]
    assert schema.columns[0].levels == ["north east", "south"]


@pytest.mark.parametrize("other", ["north-east", "north east."])
def test_categories_that_look_alike_are_kept_apart_with_a_warning(other):
    with pytest.warns(DataWarning, match="of column 'region' are spelt almost alike") as caught:
        schema = schema_of(region=["north east", "south", other] * 5, size=["s", "m", "l"] * 5)
    assert len(caught) == 1 and "south" not in str(caught[0].message)
    assert schema.columns[0].levels == sorted(["north east", "south", other])


def test_a_spreadsheets_error_is_no_label():
    assert labels_of(["hi", "#N/A", "lo", "#DIV/0!"]).labels.tolist() == ["hi", "", "lo", ""]


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        (["hi", "lo", "NA"], "'NA' among"),
        ([-1, 0, 1, 2], "'-1' among"),
    ],
)
def test_doubtful_classes_get_a_warning(blobs, classes, message):
    with pytest.warns(DataWarning, match=message):
        model = VBClassifier(**QUICK).fit(blobs.x[:60], np.resize(classes, 60))
    assert len(model.classes_) == len(classes)


def test_signs_as_classes_get_none(blobs):
    with warnings.catch_warnings(record=True, action="always") as caught:
        VBClassifier(**QUICK).fit(blobs.x[:60], np.resize([-1, 1], 60))
    assert not [warning for warning in caught if "among its classes" in str(warning.message)]
