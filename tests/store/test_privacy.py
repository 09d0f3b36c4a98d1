"""What a run, an ONNX file and an MLflow model must not hold of the training rows."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file

from pyro_vbc import VBClassifier
from pyro_vbc.data import privacy
from pyro_vbc.inference.mahalanobis import Mahalanobis

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # MLflow reads this when it is imported
ROOT = Path(__file__).parents[2]
MARKER = "qzxv"
MODEL_FILES = ("config.json", "schema.json", "weights.safetensors")


def marked(rng):
    return MARKER + "".join(rng.choice(list("bcdfghjklm"), 6))


def patients(rng):
    """Several visits of each patient, with markers in every cell that must stay private."""
    count, visits = rng.choice([8, 30, 60]), rng.choice([4, 7])
    rows = count * visits

    def for_each_patient(text):
        return np.repeat([text.format(marked(rng)) for _ in range(count)], visits)

    shared_notes = [f"was seen by {marked(rng)} on the ward and sent home" for _ in range(3)]
    rare_remarks = [f"call {marked(rng)}" for _ in range(4)]
    columns = {
        "patient": for_each_patient("{}"),
        "surname": for_each_patient("{}"),
        "history": for_each_patient("has a long history of {} and of asthma"),
        "note": rng.choice([*shared_notes, "none"], rows),
        "remark": rng.permutation([*rare_remarks, *[""] * (rows - 4)]),
        "letter": [
            f"dear {marked(rng)} your {rng.choice(['scan', 'test'])} {marked(rng)} is due"
            for _ in range(rows)
        ],
        "visit_id": [marked(rng) for _ in range(rows)],
        "insurer": rng.choice([marked(rng), marked(rng)], rows),
        "ward": rng.choice(["east", "west"], rows),
        "dose": rng.normal(size=rows),
        "outcome": rng.choice(["well", "ill"], rows),
    }
    return pd.DataFrame(columns)


def files_with_marker(*paths):
    files = [
        file for path in paths for file in ([path] if path.is_file() else path.rglob("*")) if file.is_file()
    ]
    assert len(files) >= len(paths)
    return [
        str(file) for file in files if MARKER.encode() in file.read_bytes().lower() or MARKER in file.name
    ]


@pytest.mark.parametrize("seed", range(4))
def test_no_marker_reaches_a_saved_or_exported_file(cli, own_guide, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    folder = Path(marked(rng)).resolve()
    folder.mkdir()
    monkeypatch.chdir(folder)
    flags = [
        "--target",
        "outcome",
        "--group",
        "patient",
        "--ignore",
        "insurer",
        "--epochs",
        1,
        "--members",
        2,
    ]
    for flag in ("--data", "--unlabelled", "--calibration-data", "--test-data")[: seed + 1]:
        flags += [flag, f"{marked(rng)}.csv"]
        patients(rng).to_csv(flags[-1], index=False)
    guide = ["--guide", shutil.copy(own_guide, f"{marked(rng)}.py")] if seed == 1 else []
    cli("train", *flags, *guide, "--out", "run")
    outputs = [Path("run", name) for name in (*MODEL_FILES, "metrics.json")]
    if seed < 2:
        pytest.importorskip("mlflow")
        pytest.importorskip("onnxruntime")
        cli("export", "run", *guide, "--onnx", "model.onnx", "--mlflow", "model", "--max-error", 0.2)
        outputs += [Path("model.onnx"), Path("model")]
        assert str(ROOT).encode() not in Path("model.onnx").read_bytes()
    assert files_with_marker(*outputs) == []
    assert '"east"' in Path("run/schema.json").read_text()


def test_the_folder_of_a_text_model_is_hidden(notes, language_model):
    language_model.rename(MARKER)
    VBClassifier(text_encoder=f"hf:{MARKER}", epochs=1, members=1).fit(notes[["note"]], notes.topic).save(
        "run"
    )
    assert files_with_marker(Path("run")) == []
    assert VBClassifier.load("run").text_encoder == f"hf:{MARKER}"


def test_a_hashed_category_is_still_learnt_in_any_spelling_and_in_onnx(cli):
    pytest.importorskip("onnxruntime")
    answers = ["I would not recommend this to a friend", "I would recommend this to a friend", "no idea"]
    x = pd.DataFrame({"answer": answers * 30})
    model = VBClassifier(epochs=20, members=2).fit(x, [0, 1, 2] * 30)
    model.save("run")
    assert "recommend" not in Path("run/schema.json").read_text()
    respelt = pd.DataFrame({"answer": [answer.upper() for answer in answers]})
    assert VBClassifier.load("run").predict(respelt).tolist() == [0, 1, 2]
    assert (
        "lists them as hashes"
        in cli("export", "run", "--onnx", "model.onnx", "--coverage", 0.9, "--max-error", 0.1).err
    )
    names = {}
    exec(
        re.search(
            r"```python\n(.*?onnxruntime.*?)```", (ROOT / "docs/runs.md").read_text("utf-8"), re.DOTALL
        )[1],
        names,
    )
    assert [names["answer"]({"answer": answer})[0] for answer in answers] == ["0", "1", "2"]


def test_a_run_of_format_7_loses_its_free_text_when_it_is_saved_again():
    folder = ROOT / "tests/fixtures/format-7/recalibrated-table"
    VBClassifier.load(folder).save("run")
    assert ["in the rain" in Path(run, "schema.json").read_text() for run in (folder, "run")] == [True, False]


@pytest.mark.parametrize(
    ("rows", "visits", "encoder"), [(7, 1, "auto"), (61, 1, "auto"), (45, 4, "auto"), (61, 1, "mlp")]
)
def test_no_rows_own_number_is_saved(rows, visits, encoder):
    rng = np.random.default_rng(rows)
    own = pd.DataFrame({"salary": rng.uniform(2e4, 9e4, rows), "joined": rng.integers(0, 10**5, rows) + 3e12})
    x = own.loc[own.index.repeat(visits)].assign(visit=rng.normal(size=rows * visits))
    y = np.where(x.index == 0, "alone", rng.choice(["a", "b"], len(x)))
    model = VBClassifier(encoder=encoder, epochs=1, members=2).fit(x, y, groups=x.index)
    model.save("run")
    tensors = load_file("run/weights.safetensors")
    columns = json.loads(Path("run/schema.json").read_text())["table"]["columns"]
    saved = [values.ravel() for values in tensors.values() if values.dtype.kind == "f"]
    saved = np.concatenate([*saved, *([column["offset"], column["notation"][-1]] for column in columns)])
    assert not np.isin(own.salary.to_numpy(np.float32), saved).any() and not own.isin(saved).to_numpy().any()
    low, high = tensors["summary.cell_limits.low"][0], tensors["summary.cell_limits.high"][0]
    assert (2 * low + high) / 3 != pytest.approx(own.salary.min(), abs=1)


def test_a_class_of_one_row_has_no_mean_of_its_own():
    x = torch.randn(41, 3)
    distance = Mahalanobis()
    distance.fit(x, torch.tensor([0, 1] * 20 + [2]))
    assert distance(x).min() > 0.01


def test_averaging_keeps_shared_values_and_the_order():
    column = np.array([0, 0, 0, 0, 1, 2, 9, 10, 11, np.nan], np.float32)[:, None]
    np.testing.assert_array_equal(privacy.averaged(column)[:, 0], [0, 0, 0, 0, 1, 1, 10, 10, 10, np.nan])
    one_patient = np.array([0, 0, 0, 0, 1, 2, 3, 4, 5, 6])
    np.testing.assert_array_equal(privacy.averaged(column, one_patient)[:6, 0], 1)
