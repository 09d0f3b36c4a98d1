import csv
import gzip
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from pyro_vbc import DataWarning, InputError, VBClassifier
from pyro_vbc.data.examples import ReadOptions
from pyro_vbc.data.labels import drop_unlabelled
from pyro_vbc.data.readers.memory import as_inputs
from pyro_vbc.data.readers.sources import read_for_training
from pyro_vbc.data.readers.text_files import encoding_of, open_text
from pyro_vbc.data.tables.schema import TableSchema
from pyro_vbc.tasks import task_of


def read(path, target="grade", **reading):
    examples = drop_unlabelled(
        read_for_training(str(path), ReadOptions((target,) if target else (), **reading))[0]
    )
    schema = SimpleNamespace(inputs=TableSchema.fit(examples.inputs), labels=task_of(examples))
    return (
        schema,
        schema.inputs.encode(examples.inputs).take(slice(None)).numpy(),
        schema.labels.encode(examples).numpy(),
    )


def written(text, name="t.csv", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


def excel(frame):
    frame.to_excel("t.xlsx", index=False, startrow=2)
    return "t.xlsx"


def parquet(frame):
    frame.set_axis(frame.index[::-1].tolist()).to_parquet("t.parquet")
    return "t.parquet"


def zipped(frame):
    Path("t.csv.gz").write_bytes(gzip.compress(frame.to_csv(index=False).encode()))
    return "t.csv.gz"


TWINS = {
    "german": lambda f: written(
        "Harvest;;;\r\n;;;\r\n"
        + f.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n")
        + ";;;\r\n",
        encoding="cp1252",
    ),
    "unicode text": lambda f: written(f.to_csv(index=False, sep="\t"), "t.txt", "utf-16"),
    "mac line ends": lambda f: written(f.to_csv(index=False, lineterminator="\r")),
    "all quoted with commas": lambda f: written(
        f.to_csv(index=False, decimal=",", quoting=1), encoding="utf-8-sig"
    ),
    "declared": lambda f: written("sep=|\n" + f.to_csv(index=False, sep="|")),
    "title": lambda f: written("Report, second half\n\n" + f.to_csv(index=False).replace(",", ", ")),
    "padded with NUL": lambda f: written(f.to_csv(index=False).replace("NA,", "NA\0,", 2)),
    "excel": excel,
    "parquet": parquet,
    "gzip": zipped,
}


@pytest.mark.parametrize("twin", TWINS)
def test_a_saved_table_reads_like_its_clean_twin(harvest, twin, monkeypatch):
    monkeypatch.setattr("pyro_vbc.data.readers.tables.CELLS_A_PIECE", 100)
    clean, other = read(written(harvest.to_csv(index=False), "clean.csv")), read(TWINS[twin](harvest))
    assert clean[0].labels.classes == ["007", "None", "Äpfel"]
    assert clean[0].inputs.used[2].levels == ["NA", "côte"]
    np.testing.assert_allclose(clean[1][:, :2], harvest[["width", "weight"]], rtol=1e-6)
    assert (other[0].inputs.columns, other[0].labels) == (clean[0].inputs.columns, clean[0].labels)
    np.testing.assert_array_equal(other[1], clean[1])
    np.testing.assert_array_equal(other[2], clean[2])


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1.234,5", "7", "-0,25"], [1234.5, 7, -0.25]),
        (["1,234.5", "$7", "(0.25)"], [1234.5, 7, -0.25]),
        (["1\u00a0234,5", "7 €", "−0,25"], [1234.5, 7, -0.25]),
        (["12.5%", "1e-3", "#N/A"], [0.125, 0.001, np.nan]),
        (["1'234.5", "NA", "+.5"], [1234.5, np.nan, 0.5]),
    ],
)
def test_numbers_as_people_write_them(cells, numbers):
    text = "a;grade\n" + "".join(f"{cell};{'xy'[i % 2]}\n" for i, cell in enumerate(cells))
    np.testing.assert_allclose(read(written(text))[1][:, 0], numbers, rtol=1e-6)


def test_an_ambiguous_number_is_refused_until_the_mark_is_named():
    path = written("a;grade\n1.234;x\n5;y\n")
    with pytest.raises(InputError, match=r"t.csv, line 2, column 'a': '1.234' may be 1.234 or 1234"):
        read(path)
    assert read(path, decimal=",")[1][0, 0] == 1234


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("2.5,oops,NA,007", r"line 92, column 'weight': 'oops' is not a number"),
        ('2.5,"3,5",NA,007', r"line 92, column 'weight': '3,5' is not a number with the decimal mark '\.'"),
        ("2.5,inf,NA,007", r"line 92, column 'weight' holds infinity"),
        ("2,5,3,NA,007", r"line 92: 5 cells under a header of 4"),
        ('2.5,3,"NA,007', r"line 92: .*quotation marks"),
    ],
)
def test_a_bad_row_is_named(harvest, row, message):
    with pytest.raises(InputError, match=message):
        read(written(harvest.to_csv(index=False) + row + "\n"))


@pytest.mark.parametrize(
    ("target", "message"),
    [("width", "continuous"), ("one", "only one class"), ("grad", "no column 'grad'"), (None, "--target")],
)
def test_a_bad_target_is_explained_with_the_columns(harvest, target, message):
    with pytest.raises(InputError, match=f"{message}.*'weight', 'region'"):
        read(written(harvest.assign(one="x").to_csv(index=False)), target)


def test_ids_and_constants_are_not_learnt_and_dates_are_no_categories(harvest):
    extra = {"customer_id": np.arange(90)[::-1] * 7, "note": [f"text {i}" for i in range(90)], "site": 1}
    extra |= {"day": [f"{i % 5 + 1}.03.2024" for i in range(90)], "zip": ["01067", "80331"] * 45}
    schema = read(written(harvest.assign(**extra).to_csv()))[0].inputs
    assert [column.name for column in schema.used] == ["width", "weight", "region", "day", "zip"]
    assert "ignored: an ID: 'unnamed 1', 'customer_id'" in schema.summary()
    assert "dates (day-first), as day, weekday: 'day'" in schema.summary()


def test_a_first_row_of_data_is_not_taken_for_the_header():
    with pytest.raises(InputError, match="add a header row"):
        read_for_training(written("1.5,2\n3,4\n"), ReadOptions(labelled=False))


def test_a_few_rows_are_read_with_the_mark_seen_in_training():
    frame = pd.DataFrame({"a": ["1,25", "2,5", "1,250", "3"] * 5})
    model = VBClassifier(epochs=1).fit(frame, [0, 1] * 10)
    np.testing.assert_allclose(model.predict_proba(frame[2:3]), model.predict_proba(frame[:1]))
    other = read_for_training(written("a,b\n1.250,x\n"), ReadOptions(labelled=False))[0]
    with pytest.raises(InputError, match=r"may be 1\.25 or 1250"):
        model._predictor.schema.encode(other.inputs)


def test_a_workbooks_true_numbers_need_no_mark():
    frame = pd.DataFrame({"a": ["0,5", "1,5"], "b": [0.25, 1.125], "grade": ["x", "y"]})
    assert read(excel(frame))[1].tolist() == [[0.5, 0.25], [1.5, 1.125]]


def test_na_among_numeric_classes_is_no_class():
    assert read(written("a,grade\n1,0\n2,1\n3,NA\n4,?\n"))[0].labels.classes == ["0", "1"]


def test_measurements_are_never_dropped_as_free_text():
    counts = "a,grade\n05,x\n" + "".join(f"{i * 3 % 97},{'xy'[i % 2]}\n" for i in range(120))
    assert read(written(counts))[1][0, 0] == 5
    levels = "a,grade\n" + "".join(
        f"{['<0.1', 'n.d.', '>99', *[i / 8] * 6][i % 9]},{i % 2}\n" for i in range(99)
    )
    with pytest.raises(InputError, match=r"'<0\.1' is not a number"):
        read(written(levels))


def test_bars_in_every_row_are_not_the_separator():
    assert read(written("a,grade\n" + "1,p|q\n2,q|r\n" * 40))[0].labels.classes == ["p", "q", "r"]


def test_an_empty_cell_of_a_single_column_keeps_its_row():
    assert len(read_for_training(written('a\n1\n""\n2\n'), ReadOptions(labelled=False))[0]) == 3


def test_a_damaged_gzip_file_is_named(harvest):
    path = Path(zipped(harvest))
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="cut short"):
        read(path)


def test_total_may_be_a_category():
    assert len(read(written("loss,grade\ntotal,x\npartial,y\ntotal,x\n"))[2]) == 3


def test_rows_without_a_label_are_counted(harvest):
    with pytest.warns(DataWarning, match="2 of the 92 rows"):
        assert len(read(written(harvest.to_csv(index=False) + "1,2,NA,\n1,2,NA, \n"))[2]) == 90


def test_prediction_matches_columns_by_name_and_drops_no_row(harvest):
    x = harvest.drop(columns="grade")
    model = VBClassifier(epochs=2).fit(x, harvest.grade)
    shuffled = x[["region", "weight", "width"]].rename(columns={"region": "Region "}).assign(note="n")
    np.testing.assert_array_equal(model.predict_proba(shuffled), model.predict_proba(x))
    with pytest.raises(InputError, match="lacks the columns 'weight'"):
        model.predict(x.drop(columns="weight"))
    odd = pd.DataFrame({"width": [np.nan, 2, 2], "weight": [1, 1, 1], "region": ["NA", "mars", None]})
    with pytest.warns(DataWarning, match="2 empty cells and 1 cell with a category not learnt") as caught:
        probs = model.predict_proba(odd)
    assert len(caught) == 1 and np.isfinite(probs).all()
    np.testing.assert_allclose(probs[1], probs[2], atol=1e-6)


def test_an_empty_cell_can_itself_be_learnt_from():
    y = np.arange(200) % 2
    x = np.random.default_rng(0).normal(size=(200, 2))
    x[y == 1, 0] = np.nan
    assert VBClassifier(epochs=15, val_size=30).fit(x, y).score(x, y) > 0.95


@pytest.mark.parametrize("container", [np.array, sparse.csr_array, lambda x: x.astype(np.float16)])
def test_infinity_in_a_matrix_names_the_row(fitted, blobs, container):
    x = blobs.x[:9].copy()
    x[7, 2] = -np.inf
    with pytest.raises(InputError, match="row 7 holds infinity"):
        fitted.predict_proba(container(x))


def test_limits_are_refused_quickly():
    with pytest.raises(InputError, match="limit is 500,000"):
        TableSchema.fit(as_inputs(sparse.csr_array((5, 10**9))))
    with pytest.raises(InputError, match="limit is 25,000"):
        VBClassifier().fit(np.zeros((60_000, 1)), np.arange(60_000) // 2)


def test_label_columns_and_tags_give_the_same_matrix():
    columns = read_for_training(written("x,a,b\n1,yes,0\n2,1,1\n3,0,0\n4,,1\n"), ReadOptions(("a", "b")))[0]
    assert columns.labels.tolist() == [[1, 0], [1, 1], [0, 0], [-1, 1]]
    for text, separator in (("x,t\n1,a\n2,a|b\n3,\n", None), ('x,t\n1,a\n2,"b, a"\n3,\n', ",")):
        tagged = read_for_training(written(text), ReadOptions(("t",), separator))[0]
        assert (tagged.label_names, tagged.labels.tolist()) == (["a", "b"], columns.labels[:3].tolist())
    with pytest.raises(InputError, match="line 3, label 'b': '2' is not 0, 1 or empty"):
        read_for_training(written("x,a,b\n1,1,0\n2,1,2\n"), ReadOptions(("a", "b")))


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
@pytest.mark.parametrize("seed", range(8))
def test_text_comes_back_from_every_documented_encoding(encoding, seed):
    rng = np.random.default_rng(seed)
    words = ["Äpfel", "5 €", "°C", "µg/m³", "“a”", "½", "ß"] + ["日本語", "Россия", "😀", "≥"] * (
        encoding != "cp1252"
    )
    cells = np.where(
        rng.random((60, 3)) < [0.0, 0.02, 0.3, 1.0][seed % 4], rng.choice(words, (60, 3)), "-1.5"
    )
    text = "".join(";".join(row) + "\r\n" for row in cells)
    path = Path(written(text, encoding=encoding))
    with open_text(path, encoding_of(path)) as file:
        assert file.read() == text


@pytest.mark.parametrize("trained", [{}, {"encoding": "cp1251"}])
@pytest.mark.parametrize("cell", ["5 €", "№5", "µg/m³"])
def test_valid_utf8_is_never_read_as_another_encoding(cell, trained):
    text = "x,y,z\n" + "".join(f"0.{i},{i},{cell}\n" for i in range(20))
    path = Path(written(text))
    with open_text(path, encoding_of(path, ReadOptions(training_layout=trained))) as file:
        assert file.read() == text


def test_long_cells_are_read_without_changing_the_csv_limit():
    limit = csv.field_size_limit()
    cell = "a" * 200_000
    examples, _ = read_for_training(written(f"x,grade\n{cell},a\nshort,b\n"), ReadOptions(("grade",)))
    assert examples.inputs.frame["x"].iloc[0] == cell
    assert csv.field_size_limit() == limit < len(cell)


def test_a_workbook_under_another_name_is_not_read_as_text(harvest):
    with pytest.raises(InputError, match="is not text"):
        read(Path(excel(harvest)).rename("t.csv"))
