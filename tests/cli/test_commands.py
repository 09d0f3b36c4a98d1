import csv
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pyro_vbc import VBClassifier
from pyro_vbc.evaluation.corruptions import KINDS, corrupted


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.mark.parametrize("guide", ["lvvc", "fvvc"])
def test_the_main_job(cli, guide):
    out = cli("train", "--guide", guide).out
    figures = json.loads(Path(f"runs/digits-{guide}/metrics.json").read_text())
    assert figures["test"]["accuracy"] >= 0.97 and figures["test"]["ece"] <= 0.03
    assert figures["ood"]["photo-patches"]["auroc"] > 0.95
    assert f"{figures['test']['accuracy']:.4f}" in out and f"digits-{guide}" in out
    again = json.loads(cli("evaluate", f"runs/digits-{guide}", "--ood", "photo-patches", "--json").out)
    assert again == figures


def test_help_does_not_import_torch():
    code = (
        "import sys; from pyro_vbc.cli import main; main(['--help']); main(['train', '--help']);"
        "sys.exit('torch' in sys.modules)"
    )
    assert (
        "--kl-weight"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["fly"], "no command 'fly'"),
        (["train", "--epochs", "many"], "--epochs"),
        (["train", "--epoch", "3"], "--epoch"),
        (["train", "--data", "nowhere"], "nowhere does not exist"),
        (["train", "--prior", "flat"], "choose from 'described', 'free', 'jl', 'mixture', 'orthogonal'"),
        (["predict", "nowhere", "x.csv"], "nowhere is not a run folder"),
        (["evaluate", "."], "config.json is missing"),
    ],
)
def test_a_mistake_is_one_line(refused, words, message):
    assert message in refused(*words)


def test_a_table_from_training_to_the_report(cli, refused, harvest, monkeypatch, draws_reports):
    names = {"007": "=1+1", "None": "<b>x</b>", "Äpfel": "$a|b$"}
    harvest.assign(grade=harvest.grade.map(names)).to_csv("t.csv", index=False)
    train = ["train", "--data", "t.csv", "--target", "Grade", "--epochs", "12", "--out", "run"]
    assert "2 categories: 'region'" in cli(*train).err
    assert "already holds a run" in refused(*train)
    assert "finished already" in cli(*train, "--resume").err
    assert "finished with guide 'lvvc'" in refused(*train, "--resume", "--guide", "fvvc")

    monkeypatch.setattr("pyro_vbc.data.readers.tables.CELLS_A_PIECE", 100)
    rows = rows_of(cli("predict", "run", "t.csv", "--coverage", "0.8").out)
    assert list(rows[0]) == [
        "id",
        "label",
        "confidence",
        "set",
        "ood_score",
        "ood",
        "p_$a|b$",
        "p_<b>x</b>",
        "p_=1+1",
    ]
    assert [row["id"] for row in rows] == [str(i) for i in range(90)]
    assert [row["label"] for row in rows[:3]] == ["'=1+1", "<b>x</b>", "$a|b$"]
    assert {row["set"] for row in rows} <= {"'=1+1", "<b>x</b>", "$a\\|b$", ""}
    model = VBClassifier.load("run")
    np.testing.assert_allclose(
        [[float(v) for v in list(row.values())[6:]] for row in rows], model.predict_proba(harvest), atol=1e-6
    )

    Path("kept.csv").write_text("earlier results")
    Path("bad.csv").write_text(Path("t.csv").read_text() + "oops,1,NA,x\n")
    assert "line 92" in refused("predict", "run", "bad.csv", "--out", "kept.csv")
    assert Path("kept.csv").read_text() == "earlier results"
    assert "would replace the input" in refused("predict", "run", "t.csv", "--out", "t.csv")
    assert "apply to grey or colour images" in refused("evaluate", "run", "--corruptions")

    harvest.assign(width=harvest.width * 10).to_csv("mm.csv", index=False)
    cli("evaluate", "run", "--ood", "mm.csv", "--netcdf", "draws.nc")
    html = Path("run/report.html").read_text()
    assert "&lt;b&gt;x&lt;/b&gt;" in html and "<b>x" not in html
    assert all(
        words in html
        for words in (
            "right on 100.0% of 18 test rows",
            "disagreement between the 16 members",
            "Unfamiliar data: mm",
        )
    )
    assert all(source.startswith("data:") for source in re.findall(r'(?:src|href)="([^"]*)', html))
    assert json.loads(Path("run/metrics.json").read_text())["ood"]["mm"]["auroc"] > 0.95
    assert Path("draws.nc").read_bytes()[1:4] == b"HDF"
    harvest.assign(grade=harvest.grade.map(names), width=harvest.width + 1).to_csv("t.csv", index=False)
    assert "has changed since training" in refused("evaluate", "run")


def test_photos_keep_their_classes_and_names(cli, refused, write_folder, pictures):
    write_folder("set/train", rows=slice(60))
    write_folder("set/test", "ac", slice(60, None))
    cli("train", "--data", "set", "--epochs", "8", "--out", "run")
    own = Path("run/metrics.json").read_text()
    assert json.loads(own)["test"] | {"accuracy": 1.0, "rows": 20} == json.loads(own)["test"]
    rows = rows_of(cli("predict", "run", "set/test").out)
    assert [(row["id"], row["label"]) for row in (rows[0], rows[-1])] == [
        ("a/000.png", "a"),
        ("c/029.png", "c"),
    ]
    assert rows_of(cli("predict", "run", "set/test/c/002.png").out)[0]["id"] == "002.png"
    Path("set/list.csv").write_text("file\ntrain/b/001.png\n")
    assert rows_of(cli("predict", "run", "set/list.csv").out)[0]["label"] == "b"
    assert "was trained on" in refused("evaluate", "run", "--data", "set/train")
    cli("evaluate", "run", "--data", "set/test")
    assert Path("run/metrics.json").read_text() == own

    Path("set/test/c").rename("set/test/zebra")
    assert "'zebra'" in refused("evaluate", "run")
    assert "'zebra'" in refused("train", "--data", "set")


def test_corruptions_official_and_generated(cli, pictures, monkeypatch, draws_reports):
    x, y = pictures
    np.savez("set.npz", x=x, y=y)
    cli("train", "--data", "set.npz", "--epochs", "8", "--out", "run")
    Path("C").mkdir()
    np.save("C/labels.npy", np.tile(y, 5))
    for kind in KINDS:
        np.save(f"C/{kind}.npy", np.concatenate([x, x, x, x, np.roll(x, 1, 3)]))
    shift = json.loads(
        cli("evaluate", "run", "--corruptions-dir", "C", "--corruption-rows", "9", "--json").out
    )["shift"]
    assert shift["accuracy"] == pytest.approx(0.8) and shift["corruptions"]["fog"]["accuracy"] == [
        1,
        1,
        1,
        1,
        0,
    ]
    assert "Corrupted images" in Path("run/report.html").read_text()

    pytest.importorskip("imagecorruptions", exc_type=ImportError)
    monkeypatch.setattr("pyro_vbc.evaluation.corruptions.KINDS", ("contrast", "impulse_noise"))
    shift = json.loads(cli("evaluate", "run", "--corruptions", "--json").out)["shift"]
    assert list(shift["corruptions"]) == ["contrast", "impulse_noise"] and 0 < shift["ece"] < 1


def test_every_corruption_changes_small_grey_images_repeatably(pictures):
    pytest.importorskip("imagecorruptions", exc_type=ImportError)
    x = pictures[0][:2, :14, :13, :1]
    # Taking the colour out of a grey image changes nothing, so neither may the detour through 32 pixels.
    np.testing.assert_allclose(corrupted(x, "saturate", 1), x.astype(int), atol=1)
    for kind in KINDS:
        changed = corrupted(x, kind, 5)
        assert changed.shape == x.shape and (changed != x).any()
        np.testing.assert_array_equal(changed, corrupted(x, kind, 5))


def test_an_image_list_with_tags(cli, write_folder, draws_reports):
    paths = sorted(write_folder("photos").glob("*/*"))
    tags = {"a": "red|warm", "b": "green", "c": "blue|warm"}
    listed = pd.DataFrame(
        {"file": [f"{p.parent.name}/{p.name}" for p in paths], "tags": [tags[p.parent.name] for p in paths]}
    )
    listed.to_csv("photos/list.csv", index=False)
    Path("layers.txt").write_text("warm\n\nred\ngreen\nblue\n")
    cli(
        "train",
        "--data",
        "photos/list.csv",
        "--target",
        "tags",
        "--partition",
        "layers.txt",
        "--epochs",
        "10",
        "--out",
        "run",
    )
    test = json.loads(Path("run/metrics.json").read_text())["test"]
    assert test["micro_f1"] > 0.9 and {"p_at_1", "p_at_5", "macro_f1", "joint_nll"} <= set(test)
    assert rows_of(cli("predict", "run", "photos/list.csv").out)[0]["label"] == "red|warm"
    assert "sampled chain of 1 + 3" in Path("run/report.html").read_text()
