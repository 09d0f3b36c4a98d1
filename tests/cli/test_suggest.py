"""The loop of docs/labels.md."""

import re
import shlex
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pyro_vbc import InputError
from pyro_vbc.data.examples import ReadOptions
from pyro_vbc.data.readers.memory import as_inputs
from pyro_vbc.data.readers.sources import read_for_training
from pyro_vbc.data.tables.schema import TableSchema
from pyro_vbc.fit.screen import screen
from pyro_vbc.settings.config import Config

pytestmark = pytest.mark.usefixtures("short_rounds")

PAGE = (Path(__file__).parents[2] / "docs" / "labels.md").read_text("utf-8")
PAGE = PAGE[PAGE.index("## Few labels") : PAGE.index("## Ordered classes")]


def fill_in(path, label_of):
    batch = pd.read_csv(path, dtype=str, keep_default_na=False)
    batch.assign(label=label_of(batch)).to_csv(path, index=False)
    return batch


def test_the_commands_of_the_page_run(cli, draws_reports):
    rng = np.random.default_rng(0)
    kinds = rng.integers(4, size=900)
    rows = pd.DataFrame((8 * np.eye(6)[kinds] + rng.normal(size=(900, 6))).round(3)).add_prefix("c")
    rows[:600][kinds[:600] < 3].to_csv("pool.csv", index=False)
    rows[600:].to_csv("new.csv", index=False)
    batches = []
    for line in "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)).splitlines():
        program, *words = shlex.split(line, comments=True)
        if program == "mkdir":
            Path(words[0]).mkdir()
            continue
        said = cli(*words, *(["--members", 3] if words[0] == "train" else []))
        if words[0] == "suggest":
            batches.append(fill_in(words[-1], lambda batch: batch[list(rows)].astype(float).idxmax(axis=1)))
        elif words[0] == "train":
            assert re.search(r"rows: .*, \d+ unlabelled", said.err)
    labelled = pd.concat(batches)
    assert not labelled.duplicated(list(rows)).any() and (labelled.train_only == "1").sum() == 160
    assert "Candidate 0: " in Path("runs/2/report.html").read_text("utf-8")


def test_the_python_of_the_page_runs():
    (code,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    names = {}
    exec(code, names)
    assert names["clf"].score(names["X"], names["truth"]) > 0.85


def test_photos_are_listed_so_that_train_finds_them(cli, write_folder):
    write_folder("photos")
    Path("labels").mkdir()
    for number, run in ((1, []), (2, ["--run", "run"])):
        cli("suggest", "photos", *run, "--count", 30, "--out", f"labels/round{number}.csv")
        fill_in(f"labels/round{number}.csv", lambda batch: batch.image.str.split("/").str[-2])
        words = ["--data", "labels", "--target", "label", "--unlabelled", "photos", "--encoder", "mlp"]
        said = cli("train", *words, "--members", 1, "--epochs", 2, "--out", "run", "--overwrite")
        assert f"{90 - 30 * number} unlabelled" in said.err


def test_cells_stay_text_amounts_stay_numbers_and_no_labels_are_lost(cli, refused):
    pool = pd.DataFrame({"note": [f"=cmd({i})" for i in range(20)], "amount": [f"-{i},5" for i in range(20)]})
    pool.assign(label=["a"] * 10 + [""] * 10).to_csv("pool.csv", index=False)
    cli("suggest", "pool.csv", "--count", 10, "--out", "batch.csv")
    batch = pd.read_csv("batch.csv", dtype=str)
    assert list(batch) == ["note", "amount", "label", "train_only"]
    assert (
        batch.note.tolist() == ("'" + pool.note[10:]).tolist()
        and batch.amount.tolist() == pool.amount[10:].tolist()
    )
    assert "may hold labels" in refused("suggest", "pool.csv", "--count", 5, "--out", "batch.csv")


def read_rounds(second):
    Path("labels").mkdir(exist_ok=True)
    Path("labels/round1.csv").write_text("size,label,train_only\n1.5,a,1\n2.5,b,0\n")
    Path("labels/round2.csv").write_text(second)
    return screen(read_for_training("labels", ReadOptions(target=("label",)))[0], Config())


@pytest.mark.parametrize(
    "second",
    [
        "Size,Label,Train_Only\n3.5,a,0\n4.5,b,1\n",
        "size,label,Train Only\n3.5,a,0\n4.5,b,1\n",
        "size,label,train_only,\n3.5,a,0,\n4.5,b,1,\n",
        "label,size,train_only\na,3.5,0\nb,4.5,\n",
        "size;label;train_only\n3.5;a;0\n4.5;b;1\n",
    ],
)
def test_a_round_that_was_saved_another_way_joins_the_first(second):
    examples = read_rounds(second)
    assert examples.labels.tolist() == ["a", "b", "a", "b"]
    assert examples.metadata.selection.tolist() == [0, 1, 1, 0]
    sizes = TableSchema.fit(examples.inputs).encode(examples.inputs).take(slice(None))
    assert sizes.flatten().tolist() == [1.5, 2.5, 3.5, 4.5]


def test_a_fault_in_a_round_names_its_file():
    with pytest.raises(InputError, match=r"round2\.csv, line 3, 'train_only'"):
        read_rounds("size,label,train_only\n3.5,a,0\n4.5,b,perhaps\n")
    with pytest.raises(InputError, match=r"round2\.csv has 'note'"):
        read_rounds("size,label,train_only,note\n3.5,a,0,unsure\n4.5,b,1,\n")


def test_a_round_is_safe_in_a_spreadsheet_and_reads_back_as_the_pools_rows(cli):
    rng = np.random.default_rng(0)
    texts = ["+ve", "-ve", "'+ve", "=1+1", "@home", "-2+3", "+1+1", "'tis", "-1,5", "a\nb"]
    pool = pd.DataFrame(
        {
            "-result": texts * 4,
            "size": rng.normal(size=40).astype(np.float32) * 1e-6,
            "at": pd.date_range("2024-01-01", periods=40, freq="37h", tz="Asia/Tokyo"),
            "vector": list(rng.normal(size=(40, 1200))),
        }
    )
    pool.to_parquet("pool.parquet")
    cli("suggest", "pool.parquet", "--count", 40, "--out", "round.csv")
    written = fill_in("round.csv", lambda batch: ["+", "-"] * 20)
    assert {cell for cell in [*written, *written.iloc[:, 0]] if cell[0] in "=+-@"} == {"-1,5"}
    expected = as_inputs(pool)
    schema = TableSchema.fit(expected)
    from_file = read_for_training("round.csv", ReadOptions(target=("label",)))[0].inputs
    for inputs in (from_file, as_inputs(written)):
        assert schema.encode(inputs).hashes().tolist() == schema.encode(expected).hashes().tolist()


@pytest.mark.parametrize("no_label", ["", "NA", "#N/A"])
def test_the_pools_labels_are_read_as_train_reads_them(cli, no_label):
    labels = [0, 1] * 10 + [no_label] * 20
    pd.DataFrame({"size": np.arange(40) / 7, " LABEL": labels}).to_csv("pool.csv", index=False)
    cli("suggest", "pool.csv", "--count", 20, "--out", "round.csv")
    batch = pd.read_csv("round.csv")
    assert list(batch) == ["size", "label", "train_only"] and batch["size"].min() > 19.5 / 7


def test_photos_in_a_zip_are_named_by_archive_and_member(cli, write_folder):
    shutil.make_archive("photos", "zip", write_folder("unpacked"))
    Path("labels").mkdir()
    cli("suggest", "photos.zip", "--count", 30, "--out", "labels/round1.csv")
    batch = fill_in("labels/round1.csv", lambda batch: batch.image.str.split("/").str[-2])
    assert batch.image.str.fullmatch(r"\.\./photos\.zip/[abc]/\d+\.png").all()
    words = ["--data", "labels", "--target", "label", "--unlabelled", "photos.zip", "--encoder", "mlp"]
    assert "60 unlabelled" in cli("train", *words, "--members", 1, "--epochs", 1, "--out", "run").err
    with zipfile.ZipFile("photos.zip", "a") as archive:
        archive.writestr("c/zz.png", "no picture")
    last_answer = cli("predict", "run", "photos.zip", "--max-error", 0.2).out.splitlines()[-1]
    assert f"malformed: {Path('photos.zip/c/zz.png').resolve()} is not" in last_answer
    assert "pyro-vbc-" not in last_answer


@pytest.mark.parametrize("day_numbers", [5, 50, 95])
def test_a_round_with_day_numbers_for_its_dates_is_named(day_numbers):
    days = pd.date_range("2024-01-01", periods=100).strftime("%d/%m/%Y %H:%M").tolist()
    cells = days[day_numbers:] + [str(45292.25 + day) for day in range(day_numbers)]
    with pytest.raises(InputError, match="column 'opened'"):
        TableSchema.fit(as_inputs(pd.DataFrame({"opened": cells, "size": np.arange(100) / 3})))
