"""Each file format and layout, against the values that were written into it."""

import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tifffile
from PIL import Image
from pyarrow import parquet
from sklearn.datasets import dump_svmlight_file

from pyro_vbc import DataWarning, InputError, VBClassifier
from pyro_vbc.data.examples import ReadOptions
from pyro_vbc.data.images.schema import ImageSchema
from pyro_vbc.data.readers.sources import read_for_training
from pyro_vbc.data.schema import Missing
from pyro_vbc.data.tables.schema import TableSchema

QUICK = ("--epochs", 1, "--members", 1)


def read(name, *target, **reading):
    examples = read_for_training(name, ReadOptions(target, **reading))[0]
    rows = TableSchema.fit(examples.inputs).encode(examples.inputs, Missing())
    return examples, rows.take(slice(None)).numpy()


def pixels(name, *target, **reading):
    examples = read_for_training(name, ReadOptions(target, **reading))[0]
    schema = ImageSchema.fit(examples.inputs, None, 64)
    return examples, schema, schema.encode(examples.inputs).fetch(slice(None))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.data", "a,b,y\n1.5,10,no\n2.5,20,yes\n3.5,15,no\n"),
        ("t.txt", "a    b  y\n 1.5  10 no\n 2.5  20 yes\n 3.5  15 no\n"),
        ("t.txt", '"a" "b" "y"\n"1" 1.5 10 "no"\n"2" 2.5 20 "yes"\n"3" 3.5 15 "no"\n'),
        ("t.txt", '"a","b","y"\n"1",1.5,10,"no"\n"2",2.5,20,"yes"\n"3",3.5,15,"no"\n'),
        ("t.txt", "a\tb\ty\n1.5\t\t10\tno\n2.5\t20\tyes\n3.5\t15\tno\n"),
        ("t.txt", "# a b y\n1.5 10 no\n2.5 20 yes\n3.5 15 no\n"),
        ("t.txt", "# made on Monday\n#\n# a b y\n1.5 10 no\n2.5 20 yes\n3.5 15 no\n"),
        ("t.txt", "# y is what we want to tell from the others\na b y\n1.5 10 no\n2.5 20 yes\n3.5 15 no\n"),
        ("t.txt", "a b\ty\n1.5  10\tno\n2.5 20\tyes\n3.5 15\tno\n"),
        (
            "t.json",
            '{"a":{"0":1.5,"1":2.5,"2":3.5},"b":{"0":10,"1":20,"2":15},"y":{"0":"no","1":"yes","2":"no"}}',
        ),
        ("t.jsonl", '{"a":1.5,"b":10,"y":"no"}\n{"y":"yes","b":20,"a":2.5}\n\n{"a":3.5,"b":15,"y":"no"}\n'),
        ("t.json", '[{"a":1.5,"b":10,"y":"no"},{"y":"yes","b":20,"a":2.5},{"a":3.5,"b":15,"y":"no"}]'),
    ],
)
def test_other_text_formats(name, text):
    Path(name).write_text(text)
    examples, x = read(name, "y")
    assert x.tolist() == [[1.5, 10], [2.5, 20], [3.5, 15]] and examples.labels.tolist() == ["no", "yes", "no"]


@pytest.mark.parametrize(("top", "separator"), [("|1x3 Cross validator", ", "), ("# three short words", " ")])
def test_a_title_is_no_row_of_a_file_without_a_header(top, separator):
    Path("t.data").write_text(top + "\n1.5 10 no\n2.5 20 yes\n3.5 15 no\n".replace(" ", separator))
    with pytest.warns(DataWarning) as said:
        examples, x = read("t.data", no_header=True)
    assert x.tolist() == [[1.5, 10], [2.5, 20], [3.5, 15]] and examples.labels.tolist() == ["no", "yes", "no"]
    assert any(top in str(one.message) for one in said) == (separator != " ")


def test_a_hash_may_be_data_or_a_name():
    Path("t.txt").write_text("#ff0000 1 no\n#00ff00 2 yes\nred 3 no\nblue 4 yes\n")
    assert len(read("t.txt", "3", no_header=True)[1]) == 4
    Path("t.txt").write_text("# a y\n7 1.5 no\n8 2.5 yes\n9 3.5 no\n")
    assert list(read("t.txt", "y")[0].inputs.frame) == ["#", "a"]


@pytest.mark.parametrize("zero_based", [True, False])
def test_libsvm_keeps_its_columns_at_prediction(cli, zero_based):
    x = np.random.default_rng(0).random((40, 4)).round(2) + 0.5
    x[:5, [0, 3]] = 0
    dump_svmlight_file(x, np.arange(40) % 2 * 2 - 1, "t.txt", zero_based=zero_based)
    dump_svmlight_file(x[:5], np.ones(5), "new.txt", zero_based=zero_based)
    examples, found = read("t.txt")
    np.testing.assert_allclose(found, x, 1e-6)
    assert examples.labels[:2].tolist() == [-1, 1]
    cli("train", "--data", "t.txt", "--out", "run", *QUICK)
    answers = pd.read_csv(io.StringIO(cli("predict", "run", "new.txt").out))
    np.testing.assert_allclose(answers["p_1"], VBClassifier.load("run").predict_proba(x[:5])[:, 1], atol=1e-5)


def test_libsvm_with_several_labels():
    Path("t.svm").write_text("0,2 1:1\n1 2:3\n")
    assert read("t.svm")[0].labels.tolist() == [[1, 0, 1], [0, 1, 0]]


def test_a_named_encoding_is_remembered(cli, harvest):
    harvest.assign(grade=np.resize(["да", "нет"], 90)).to_csv(
        "t.csv", index=False, encoding="cp1251", errors="replace"
    )
    cli("train", "--data", "t.csv", "--target", "grade", "--encoding", "cp1251", "--out", "run", *QUICK)
    assert list(json.loads(cli("evaluate", "run", "--json").out)["classes"]) == ["да", "нет"]


def test_a_sheet_of_notes_is_not_the_data(cli, refused, harvest):
    with pd.ExcelWriter("t.xlsx") as book:
        notes = pd.DataFrame({"column": list(harvest), "meaning": ["mm", "g", "origin", "the class"]})
        notes.to_excel(book, sheet_name="About", index=False)
        harvest.to_excel(book, sheet_name="Data", index=False)
    train = ("train", "--data", "t.xlsx", "--target", "grade", "--out", "run", *QUICK)
    assert "--sheet" in refused(*train) and "'About', 'Data'" in refused(*train, "--sheet", "Dtaa")
    cli(*train, "--sheet", "data")
    assert "18 test rows" in cli("evaluate", "run").out
    assert "of 90 rows" in cli("predict", "run", "t.xlsx").err


@pytest.mark.parametrize("classes", [["ripe", "green"], [0, 1]])
def test_a_file_without_a_header_loses_no_row(cli, refused, harvest, classes):
    table = harvest.assign(grade=np.resize(classes, 90)).drop(columns="region")
    table.to_csv("t.csv", index=False, header=False)
    table.iloc[:, :2].to_csv("new.csv", index=False, header=False)
    train = ("train", "--data", "t.csv", "--out", "run", *QUICK)
    assert "--no-header" in refused(*train) and "--no-header" in refused(*train, "--target", classes[0])
    cli(*train, "--no-header", "--target", 3, "--test-size", 0)
    assert len(VBClassifier.load("run").label_quality_) == 90
    assert "of 90 rows" in (bare := cli("predict", "run", "new.csv")).err
    assert cli("predict", "run", "t.csv", "--no-header").out == bare.out
    table.assign(width=table.width + 0.001).to_csv("other.csv", index=False, header=False)
    assert "90 test rows" in cli("evaluate", "run", "--data", "other.csv").out


def test_rows_without_a_header_for_a_run_on_a_matrix(cli, refused, fitted, blobs):
    fitted.save("run")
    x = blobs.x_test[:5].copy()
    x[0, 1] = np.nan
    np.savetxt("t.csv", x, delimiter=",")
    assert "--no-header" in refused("predict", "run", "t.csv")
    answers = pd.read_csv(io.StringIO(cli("predict", "run", "t.csv", "--no-header").out))
    np.testing.assert_allclose(answers.filter(like="p_"), fitted.predict_proba(x), atol=1e-5)
    np.savetxt("t.csv", np.column_stack([blobs.x_test, blobs.y_test]), "%.8g", ",")
    figures = json.loads(cli("evaluate", "run", "--data", "t.csv", "--no-header", "--json").out)["test"]
    assert figures["accuracy"] == pytest.approx(fitted.score(blobs.x_test, blobs.y_test), abs=0.002)


@pytest.mark.parametrize("header", ["0,1,y", "2019,2020,y", "400.5,410.5,y", "1,0.5,y"])
def test_numbers_may_be_names(header):
    Path("t.csv").write_text(f"{header}\n1.5,0.25,a\n2.5,0.75,b\n0.5,0.5,a\n1,1,b\n")
    assert read("t.csv", "y")[1].shape == (4, 2)


def test_a_wide_table_reads_as_a_narrow_one(harvest):
    more = pd.DataFrame(np.random.default_rng(0).normal(size=(90, 1100)).round(2)).add_prefix("c")
    harvest.to_csv("narrow.csv", index=False, sep=";", decimal=",")
    harvest.join(more).to_csv("wide.csv", index=False, sep=";", decimal=",")
    narrow, wide = read("narrow.csv", "grade")[1], read("wide.csv", "grade")[1]
    np.testing.assert_array_equal(wide, np.hstack([narrow[:, :2], more.astype("f4"), narrow[:, 2:]]))


def test_a_header_that_looks_like_data_can_be_stated():
    Path("t.csv").write_text("smoker,spam\nsmoker,ham\nnever,spam\nsmoker,ham\n")
    with pytest.raises(InputError, match="pass --header"):
        read("t.csv", "spam")
    assert read("t.csv", "spam", header=True)[1].tolist() == [[1], [0], [1]]


@pytest.mark.parametrize("rows", ["4.5,20,1\n5.5,30,0\n6.5,10,1", "4,1,200\n9,1,300\n7,2,100", "red,20,1"])
def test_a_stray_cell_in_every_row_is_not_a_row_name(rows):
    Path("t.csv").write_text(f"a,y\n{rows}\n")
    with pytest.raises(InputError, match="3 cells under a header of 2"):
        read("t.csv", "y")


def test_the_first_of_two_sheets_of_data_is_read(harvest):
    with pd.ExcelWriter("t.xlsx") as book:
        harvest[:60].to_excel(book, sheet_name="clean", index=False)
        harvest.to_excel(book, sheet_name="raw", index=False)
    with pytest.warns(DataWarning, match="only 'clean' is read"):
        assert len(read("t.xlsx", "grade")[0]) == 60


def test_arff_from_writers_that_quote_nothing():
    header = "@relation t\n@attribute it's real\n@attribute b% real\n@attribute y {not yet, ripe}\n@data\n"
    Path("t.arff").write_text(header + "1,,not yet\n2,5,ripe\n3,6,ripe\n")
    examples, x = read("t.arff", "y")
    np.testing.assert_array_equal(x, [[1, np.nan], [2, 5], [3, 6]])
    assert examples.labels.tolist() == ["not yet", "ripe", "ripe"]


def test_parquet_columns_that_cannot_be_read_are_named(refused):
    parquet.write_table(pa.table({"e": [[[1.0]], [[2.0]]] * 9, "y": [0, 1] * 9}), "lists.parquet")
    parquet.write_table(pa.table([[1, 2], [3, 4], [0, 1]], names=["a", "a", "y"]), "twice.parquet")
    assert "column 'e' holds nested lists" in refused("train", "--data", "lists.parquet", "--target", "y")
    assert "more than one column named 'a'" in refused("train", "--data", "twice.parquet", "--target", "y")


WEKA = """% written by Weka
@relation fruit % a comment
@attribute 'it\\'s wide'\treal [0, 10]
@attribute seeds integer [0,9] % a count
@attribute grade {ripe, "not yet"}
@data
1.5,1.7,ripe % a comment
2.5\t2\t'not yet'
% a comment among the rows
3.5, 3, ripe, {5}
{0 4.5, 2 "not yet"}, {0.5}
"""


def test_arff_as_weka_reads_it():
    Path("t.arff").write_text(WEKA)
    examples, x = read("t.arff", "grade")
    np.testing.assert_allclose(x, [[1.5, 1.7], [2.5, 2], [3.5, 3], [4.5, 0]], 1e-6)
    assert list(examples.inputs.frame) == ["it's wide", "seeds"]
    assert examples.labels.tolist() == ["ripe", "not yet"] * 2
    assert examples.metadata.weight.tolist() == [1, 1, 5, 0.5]


def test_the_xml_beats_a_stale_count_of_labels():
    names = ["a", "b", "'Children\\'s'", "urgent"]
    header = "".join(f"@attribute {name} {{0,1}}\n" for name in names)
    Path("t.arff").write_text(f"@relation 't: -C 2'\n{header}@data\n0,1,1,1\n1,0,0,1\n1,1,0,0\n")
    Path("t.xml").write_text("""<labels><label name="urgent"/><label name="Children's"/></labels>""")
    with pytest.warns(DataWarning, match="the XML's are the labels"):
        examples, x = read("t.arff")
    assert examples.label_names == ["Children's", "urgent"] and x.tolist() == [[0, 1], [1, 0], [1, 1]]


def test_an_archive_that_declares_too_much_is_refused(refused):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (10**13, 10)}
    )
    with zipfile.ZipFile("t.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    assert "declares more data" in refused("train", "--data", "t.npz")


@pytest.mark.parametrize(
    ("dtype", "dark", "light"), [("f4", 500, 700), ("u2", 40, 120), ("f4", -0.002, 0.003)]
)
def test_deep_pictures_share_one_scale(dtype, dark, light):
    for i in range(12):
        Path(f"set/{i % 2}").mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(i).normal(0, (light - dark) / 10, (8, 8))
        Image.fromarray((noise + (light if i % 2 else dark)).astype(dtype)).save(f"set/{i % 2}/{i}.tif")
    examples, schema, x = pixels("set")
    means = x.mean((1, 2, 3))
    assert means[6:].min() - means[:6].max() > 60 and x.std((1, 2, 3)).min() > 3
    saved = ImageSchema.from_json(json.loads(json.dumps(schema.to_json())))
    np.testing.assert_array_equal(saved.encode(examples.inputs[[7]]).fetch(slice(None))[0], x[7])


@pytest.mark.parametrize("layout", [{}, {"compression": "zlib"}, {"tile": (16, 16)}])
def test_a_tiff_of_doubles_reads_as_one_of_floats(layout):
    values = np.random.default_rng(0).normal(300, 20, (4, 20, 20))
    for dtype in ("float32", "float64"):
        for i, picture in enumerate(values):
            Path(f"{dtype}/{i % 2}").mkdir(parents=True, exist_ok=True)
            tifffile.imwrite(f"{dtype}/{i % 2}/{i}.tif", picture.astype(dtype), **layout)
    np.testing.assert_array_equal(pixels("float64")[2], pixels("float32")[2])
    tifffile.imwrite("float64/0/0.tif", np.ones((20, 20, 3), np.float32), photometric="rgb")
    with pytest.raises(InputError, match=r"0\.tif .* must have one channel"):
        pixels("float64")


def test_no_data_has_no_say_in_the_scale():
    Path("set/a").mkdir(parents=True)
    values = np.float32(np.linspace(500, 700, 64)).reshape(8, 8)
    values[:2] = -5000
    Image.fromarray(values).save("set/a/1.tif", tiffinfo={42113: "-5000"})
    x = pixels("set")[2]
    assert not x[0, :2].any() and np.ptp(x[0, 2:]) > 200


def test_later_pages_get_a_warning():
    Path("set/a").mkdir(parents=True)
    Image.new("L", (8, 8), 9).save("set/a/1.tif", save_all=True, append_images=[Image.new("L", (8, 8))])
    with pytest.warns(DataWarning, match="several pages"):
        assert (pixels("set")[2] == 9).all()


@pytest.mark.parametrize(
    ("folder", "cell", "flag"),
    [
        (".", "p{}", None),
        ("data/train/images", "p{}", None),
        ("train_images", "p{}", None),
        ("train_images", "p{}.png", None),
        ("train_images", "train_images\\p{}.png", None),
        ("../elsewhere", "p{}", Path("elsewhere")),
    ],
)
def test_a_list_finds_its_pictures(pictures, folder, cell, flag):
    Path("list").mkdir()
    Path("list", folder).mkdir(parents=True, exist_ok=True)
    for i in range(8):
        Image.fromarray(pictures[0][i]).save(f"list/{folder}/p{i}.png")
    rows = {"id": map(cell.format, range(8)), "shelf": ["top", "low"] * 4, "y": pictures[1][:8]}
    pd.DataFrame(rows).to_csv("list/t.csv", index=False)
    with pytest.warns(DataWarning, match="the columns 'shelf' are not"):
        np.testing.assert_array_equal(pixels("list/t.csv", "y", image_folder=flag)[2], pictures[0][:8])
    Path(f"list/{folder}/p6.png").unlink()
    with pytest.raises(InputError, match="line 8, column 'id': there is no file"):
        pixels("list/t.csv", "y", image_folder=flag)


def write_list(name, folder, pictures, rows):
    Path(folder).mkdir(exist_ok=True)
    for i, image in enumerate(pictures[0][rows]):
        Image.fromarray(image).save(f"{folder}/{i:04}.png")
    pd.DataFrame({"id": range(i + 1), "y": pictures[1][rows]}).to_csv(name, index=False)


def test_each_list_gets_its_own_folder(cli, pictures):
    write_list("train.csv", "train_images", pictures, slice(30))
    write_list("test.csv", "test_images", pictures, slice(31, 61))
    lists = ("--data", "train.csv", "--test-data", "test.csv", "--images", "train_images", "--target", "y")
    assert "train_images/0000.png" in cli("train", *lists, "--out", "run", "--epochs", 12).err
    assert json.loads(Path("run/metrics.json").read_text())["test"]["accuracy"] > 0.9
    assert json.loads(cli("evaluate", "run", "--json").out)["test"]["accuracy"] > 0.9


@pytest.mark.parametrize("folders", [["test_images"], ["images", "train_masks"]])
def test_a_doubtful_folder_is_refused(pictures, folders):
    for folder in folders:
        write_list("train.csv", folder, pictures, slice(6))
    with pytest.raises(InputError, match="name one folder with --images"):
        pixels("train.csv", "y")


def test_pictures_inside_parquet(pictures):
    cells = []
    for i in range(6):
        Image.fromarray(pictures[0][i]).save(buffer := io.BytesIO(), "png")
        cells.append({"bytes": buffer.getvalue(), "path": None})
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": ["r", "g", "b"]}}
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    parquet.write_table(pa.table({"image": cells, "label": pictures[1][:6]}, metadata=about), "t.parquet")
    examples, _, x = pixels("t.parquet", "label")
    np.testing.assert_array_equal(x, pictures[0][:6])
    assert "".join(examples.labels) == "rgbrgb"


def test_an_unlabelled_test_folder_leaves_the_testing_to_val(write_folder, pictures):
    write_folder("set/train", rows=slice(9))
    write_folder("set/val", rows=slice(6))
    Path("set/test").mkdir()
    Image.fromarray(pictures[0][0]).save("set/test/1.png")
    with pytest.warns(DataWarning, match="test is not used"):
        assert list(map(len, read_for_training("set", ReadOptions()))) == [9, 6]
