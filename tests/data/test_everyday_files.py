"""Files as people really save them give the result of their clean twin, or a message that names the cause."""

import bz2
import gzip
import io
import json
import lzma
import struct
import sys
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pyro_vbc import DataWarning, InputError, VBClassifier
from pyro_vbc.cli import main
from pyro_vbc.data.examples import ReadOptions
from pyro_vbc.data.images.decode import open_picture
from pyro_vbc.data.readers import compression
from pyro_vbc.data.readers.sources import read_for_training, stream_for_prediction
from pyro_vbc.utils.files import write_whole

QUICK = ("--epochs", 1, "--members", 1, "--out", "run")


def read(source, target="grade", **options):
    return read_for_training(str(source), ReadOptions((target,) if target else (), **options))[0]


def lines_of(frame, sep=","):
    return frame.to_csv(index=False, sep=sep, lineterminator="\n").splitlines()


def write(name, lines):
    Path(name).write_text("\n".join(lines) + "\n", "utf-8")
    return name


def predictions(cli, *words):
    return pd.read_csv(io.StringIO(cli("predict", "run", *words).out), dtype=str, keep_default_na=False)


@pytest.mark.parametrize("texts", [['"an open quote', 'a 12"'], ['"well" said', 'say "no"'], ['"', 'a "b']])
def test_quotes_in_a_tsv_are_text(texts):
    cells = ["plain", texts[0], "more", "and more", texts[1], "last"]
    write("t.tsv", ["grade\ttext", *(f"{i % 2}\t{cell}" for i, cell in enumerate(cells))])
    assert read("t.tsv").inputs.frame.text.tolist() == cells


@pytest.mark.parametrize("odd", ['say "no"', "two\nlines", "a\ttab"])
def test_a_tsv_from_a_spreadsheet_is_still_unquoted(odd):
    frame = pd.DataFrame({"text": ["plain", odd, "more"], "grade": ["a", "b", "a"]})
    frame.to_csv("t.tsv", sep="\t", index=False)
    assert read("t.tsv").inputs.frame.text.tolist() == frame.text.tolist()


def test_a_quote_that_swallows_rows_of_a_csv_is_refused():
    write("t.csv", ["grade,text", "a,fine", 'b,"open', "a,lost", 'b,a 12"', "a,fine"])
    with pytest.raises(InputError, match=r"line 3: a quotation mark .* down to line 5"):
        read("t.csv")
    write("t.csv", ["grade,text", "a,fine", 'b,"Dear Sir\nyes, please"', "a,fine"])
    assert len(read("t.csv")) == 3


@pytest.mark.parametrize(
    "extra",
    [
        [
            "How wide is it?,How heavy is it?,Where from?,Which grade?",
            '{"Id": 1},{"Id": 2},{"Id": 3},{"Id": 4}',
        ],
        ["cm,kg,,"],
        ["-,$,-,"],
        [",-,,"],
    ],
)
def test_further_header_rows_are_left_out(harvest, extra):
    header, *rows = lines_of(harvest)
    write("t.csv", [header, *extra, *rows])
    with pytest.warns(DataWarning, match=f"{len(extra)} of its rows as units"):
        assert read("t.csv").labels.tolist() == harvest.grade.tolist()
    (piece,) = stream_for_prediction("t.csv", ReadOptions(expected=("width",)))
    assert len(piece) == len(harvest)


@pytest.mark.parametrize(
    ("footer", "place"),
    [
        (["450.5,2790,,Total"], 90),
        (["450.5,2790,Total,", "5.0,31,Average,"], 90),
        (["5.0,31,,Mean"], 90),
        (["Total,99,,all"], 90),
        (["200,1000,Subtotal,"], 40),
        (["200,1000,côte Total,"], 40),
    ],
)
def test_summary_rows_are_left_out_and_counted(harvest, footer, place):
    header, *rows = lines_of(harvest)
    write("t.csv", [header, *rows[:place], *footer, *rows[place:]])
    with pytest.warns(DataWarning, match=f"{len(footer)} of its rows as totals .*line {place + 2}"):
        assert read("t.csv").labels.tolist() == harvest.grade.tolist()


@pytest.mark.parametrize("word", ["Total", "Average"])
def test_a_class_may_have_the_name_of_a_summary(word):
    grades = ["Poor"] * 20 + [word] * 5
    write("t.csv", ["a,grade", *(f"{i / 7:.2f},{grade}" for i, grade in enumerate(grades))])
    assert read("t.csv").labels.tolist() == grades


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1251", ["высокий", "средний", "низкий"]),
        ("koi8_r", ["высокий", "средний", "низкий"]),
        ("shift_jis", ["高い", "普通", "低い"]),
        ("gbk", ["高等", "中等", "低等"]),
        ("euc_kr", ["서울", "부산", "좋음"]),
        ("iso8859_2", ["świetny", "średni", "słaby"]),
        ("cp1252", ["élevé", "très bas", "5 €"]),
        ("cp1252", ["España", "año", "no"]),
    ],
)
def test_an_encoding_is_detected(harvest, encoding, words):
    frame = harvest[["width"]].assign(grade=np.resize(words, len(harvest)))
    frame.to_csv("t.csv", index=False, encoding=encoding)
    assert read("t.csv").labels.tolist() == frame.grade.tolist()


def test_the_encoding_is_named_and_serves_for_later_files(cli, harvest):
    frame = harvest.assign(region=np.resize(["Север", "Я"], 90), grade=np.resize(["высший", "низкий"], 90))
    frame.to_csv("t.csv", index=False, encoding="cp1251")
    assert "encoding: cp1251" in cli("train", "--data", "t.csv", "--target", "grade", *QUICK).err
    frame[1:2].drop(columns="grade").to_csv("new.csv", index=False, encoding="cp1251")
    assert predictions(cli, "new.csv", "--keep", "region").region.tolist() == ["Я"]


def test_no_command_fails_on_a_narrow_standard_output(harvest, monkeypatch):
    harvest.assign(grade=np.resize(["высший", "низкий"], 90)).to_csv("t.csv", index=False)
    harvest.drop(columns="grade").to_csv("new.csv", index=False)
    commands = (
        ["train", "--data", "t.csv", "--target", "grade", *map(str, QUICK)],
        ["evaluate", "run"],
        ["evaluate", "run", "--data", "new.csv"],
        ["predict", "run", "new.csv"],
        ["train", "--help"],
    )
    for words in commands:
        monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
        assert main(words) == 0


@pytest.mark.parametrize("name", ["new.parquet", "new.feather", "new.jsonl"])
def test_long_ids_beside_a_null_keep_every_digit(cli, harvest, name):
    harvest.to_csv("t.csv", index=False)
    cli("train", "--data", "t.csv", "--target", "grade", *QUICK)
    new = harvest[:2].assign(key=pd.array([1234567890123456789, None], "Int64"))
    new.to_parquet("new.parquet")
    new.to_feather("new.feather")
    write("new.jsonl", map(json.dumps, new.astype(object).where(new.notna(), None).to_dict("records")))
    assert predictions(cli, name, "--keep", "key").key.tolist() == ["1234567890123456789", ""]


def test_hugging_face_label_numbers_get_their_names():
    label = {"names": ["neg", "pos"], "_type": "ClassLabel"}
    features = {"label": label, "tags": {"feature": label, "_type": "List"}}
    table = pa.table({"text": ["a b"] * 3, "label": [1, 0, -1], "tags": [[0, 1], [1], []]})
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(metadata), "t.parquet")
    assert read("t.parquet", "label").labels.tolist() == ["pos", "neg", ""]
    assert read("t.parquet", "tags").label_names == ["neg", "pos"]
    assert read("t.parquet", "label", classes=("-1", "0", "1")).labels.tolist() == ["1", "0", "-1"]


def test_ten_bits_of_colour_in_sixteen_are_refused():
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    row = b"\0" + np.linspace(0, 1023, 12).astype(">u2").tobytes()
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 4, 4, 16, 2, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(4 * row))
    Path("dim.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b""))
    with pytest.raises(InputError, match=r"^dim\.png has 16-bit colour"):
        open_picture(Path("dim.png"))


def test_a_folder_for_each_class_and_a_file_for_each_text(cli, notes):
    for number, row in notes[:45].iterrows():
        Path("texts", row.topic).mkdir(parents=True, exist_ok=True)
        Path("texts", row.topic, f"{number}.txt").write_text(f"{row.note}\nsecond, line")
    examples = read("texts", None)
    assert sorted(examples.labels) == sorted(notes.topic[:45])
    cli("train", "--data", "texts", *QUICK)
    assert predictions(cli, "texts").id.tolist() == examples.ids.tolist()
    assert len(predictions(cli, f"texts/{examples.ids[0]}")) == 1
    assert "test rows" in cli("evaluate", "run").out


def spark_parts(frame, suffix, save):
    Path("t").mkdir()
    Path("t/_SUCCESS").touch()
    for part in range(3):
        save(frame[30 * part : 30 * part + 30], f"t/part-0000{part}{suffix}", index=False)
    return "t"


def zipped(**tables):
    with zipfile.ZipFile("t.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__MACOSX/._data", "litter")
        for name, frame in tables.items():
            archive.writestr(f"data/{name}.csv", frame.to_csv(index=False))
    return "t.zip"


WRITERS = {
    "parquet parts": lambda frame: spark_parts(frame, ".snappy.parquet", pd.DataFrame.to_parquet),
    "csv parts": lambda frame: spark_parts(frame, ".csv", pd.DataFrame.to_csv),
    "partitioned": lambda frame: frame.to_parquet("t", partition_cols=["region"], index=False) or "t",
    "zip": lambda frame: zipped(harvest=frame),
    "feather": lambda frame: frame.to_feather("t.feather") or "t.feather",
    "orc": lambda frame: frame.to_orc("t.orc") or "t.orc",
    "stata": lambda frame: frame.to_stata("t.dta", write_index=False, version=118) or "t.dta",
}


@pytest.mark.parametrize("form", WRITERS)
def test_other_containers_hold_the_same_table(harvest, form):
    source = WRITERS[form](harvest)
    examples = read(source)
    found = examples.inputs.frame.assign(grade=examples.labels).astype(harvest.dtypes)[list(harvest)]
    assert sorted(found.to_numpy().tolist()) == sorted(harvest.to_numpy().tolist())
    ids = np.concatenate([piece.ids for piece in stream_for_prediction(source, ReadOptions())])
    assert ids.tolist() == list(range(90))


def test_an_archive_of_several_tables_gives_train_and_test(cli, harvest):
    zipped(train=harvest[:60], test=harvest[60:], sample_submission=harvest[:3])
    assert list(map(len, read_for_training("t.zip", ReadOptions(("grade",))))) == [60, 30]
    zipped(train=harvest[:60], test=harvest[60:].drop(columns="grade"))
    assert "12 test rows" in cli("train", "--data", "t.zip", "--target", "grade", *QUICK).out
    assert len(predictions(cli, "t.zip")) == 30
    with pytest.raises(InputError, match=r"holds several tables \('a\.csv', 'b\.csv'\)"):
        read(zipped(a=harvest, b=harvest))


def test_a_message_names_the_archive_and_not_its_temporary_folder(refused, harvest):
    said = refused("train", "--data", zipped(harvest=harvest), "--target", "size of harvest")
    assert f"{Path('t.zip', 'data', 'harvest.csv').resolve()} has no column" in said


@pytest.mark.parametrize(
    ("name", "named"), [("t.sav", "SPSS"), ("t.sas7bdat", "SAS"), ("t.tar.gz", "archive")]
)
def test_a_format_that_cannot_be_read_is_named(name, named):
    Path(name).write_bytes(gzip.compress(b"\0" * 2000))
    with pytest.raises(InputError, match=named):
        read(name)


@pytest.mark.parametrize("name", ["t.csv.gz", "t.csv.bz2", "t.csv.xz", "t.zip", "t.xlsx", "t.npz"])
def test_a_file_that_unpacks_past_the_limit_is_refused(monkeypatch, name):
    monkeypatch.setattr(compression, "MAX_UNPACKED_BYTES", 100_000)
    monkeypatch.setattr(compression, "_CHUNK_BYTES", 50_000)
    data = b"a,grade\n" + b"1,a\n2,b\n" * 200_000
    packer = {".gz": gzip, ".bz2": bz2, ".xz": lzma}.get(Path(name).suffix)
    if packer:
        Path(name).write_bytes(packer.compress(data))
    else:
        with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("t.csv", data)
    with pytest.raises(InputError, match="100 times its own size"):
        read(name)


def test_fasttext_lines(cli, notes):
    write("t.txt", [f"__label__{row.topic} {row.note}" for row in notes.itertuples()])
    examples = read("t.txt", None)
    assert examples.labels.tolist() == notes.topic.tolist()
    assert examples.inputs.frame.text.tolist() == notes.note.tolist()
    cli("train", "--data", "t.txt", *QUICK)
    assert len(predictions(cli, write("new.txt", ["a refund, please", "my parcel"]))) == 2
    tags = read(write("t.txt", ["__label__a __label__b one", "two __label__b"]), None)
    assert tags.labels.tolist() == [[1, 1], [0, 1]]


def test_label_studio_export():
    def task(*answers, **more):
        results = ([{"from_name": "topic", "value": {"choices": [answer]}}] for answer in answers)
        return {"id": 1, "data": {"text": "hi"}, "annotations": [{"result": r} | more for r in results]}

    tasks = [task("a"), task("b", "a", "b"), task("a", "b"), task(), task("a", was_cancelled=True)]
    Path("t.json").write_text(json.dumps(tasks))
    with pytest.warns(DataWarning, match="1 tasks are evenly split"):
        examples = read("t.json", "topic")
    assert examples.labels.tolist() == ["a", "b", "", "", ""]
    assert list(examples.inputs.frame) == ["text"]


def test_a_list_column_that_is_always_empty_is_ignored(cli, harvest):
    harvest.assign(spans=[[]] * 90).to_json("t.jsonl", orient="records", lines=True)
    assert "ignored: empty: 'spans'" in cli("train", "--data", "t.jsonl", "--target", "grade", *QUICK).err


def test_a_write_that_fails_names_the_file(monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match=r"No space left on device: 'answers\.csv'"):
        write_whole(Path("answers.csv"), b"a")


def test_spellings_of_a_class_or_a_category_are_one_unless_stated(cli, harvest):
    frame = harvest.assign(grade=np.resize(["Mid", "top", "mid ", "Mid", "top"], 90))
    frame = frame.assign(region=np.resize(["East", "east ", "West", "East"], 90))
    frame.to_csv("t.csv", index=False)
    words = ("train", "--data", "t.csv", "--target", "grade", "--overwrite", *QUICK)
    assert "'mid' as 'Mid'" in cli(*words).err
    merged = VBClassifier.load("run")
    assert merged.classes_.tolist() == ["Mid", "top"]
    assert merged._predictor.schema.columns[2].levels == ["East", "West"]
    assert merged.score(frame, frame.grade) == merged.score(frame, frame.grade.replace("mid ", "Mid"))
    cli(*words, "--categorical", "grade", "region")
    apart = VBClassifier.load("run")
    assert apart.classes_.tolist() == ["Mid", "mid", "top"]
    assert apart._predictor.schema.columns[2].levels == ["East", "West", "east"]


def test_spellings_in_python(harvest):
    x, y = harvest[["width"]], np.resize(["mW", "MW", "mW", "kW"], 90)
    model = VBClassifier(epochs=1, members=1)
    assert model.fit(x, y).classes_.tolist() == ["kW", "mW"]
    assert model.fit(x, [["Red"], ["red", "big"], ["red"]] * 30).classes_.tolist() == ["big", "red"]
    assert model.log_prob(x[:1], [["RED", "Red"]]) == model.log_prob(x[:1], [{"red"}])
    assert model.set_params(categorical=["y"]).fit(x, y).classes_.tolist() == ["MW", "kW", "mW"]


@pytest.mark.parametrize(("usual", "odd"), [("top", "top."), ("non-spam", "non spam")])
def test_a_class_with_a_slip_gets_a_warning(harvest, usual, odd):
    with pytest.warns(DataWarning, match="spelt almost alike") as caught:
        VBClassifier(epochs=1, members=1).fit(harvest[["width"]], [odd, *np.resize([usual, "A+", "A-"], 89)])
    (message,) = [str(warning.message) for warning in caught if "alike" in str(warning.message)]
    assert repr(usual) in message and repr(odd) in message and "A+" not in message
