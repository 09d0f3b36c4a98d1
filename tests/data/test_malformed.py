import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from pyro_vbc import DataWarning, InputError, VBClassifier

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def parcels():
    rng = np.random.default_rng(0)
    y = np.arange(300) % 2
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(300, size=300), "D")
    x = pd.DataFrame(
        {
            "width": (4 * y + rng.normal(size=300)).round(2),
            "mass": [f"{value:.1f} kg" for value in rng.uniform(1, 50, 300)],
            "wait": [f"{minutes}h 5m" for minutes in rng.integers(1, 90, 300)],
            "sent": days.strftime("%d/%m/%Y"),
            "place": list(rng.normal(size=(300, 3))),
            "shop": rng.choice(["a", "b"], 300),
        }
    )
    return VBClassifier(epochs=5, members=2, subgroups=["shop"]).fit(x, y), x


FAULTS = [
    ("width", "wide", "is not a number"),
    ("width", np.inf, "holds infinity"),
    ("mass", "3 lb", "is not in kg"),
    ("wait", "long", "is not a duration"),
    ("sent", "03/25/2024", "is not a day-first date"),
    ("sent", "45123", "holds a number"),
    ("place", [1.0], "is not a list of 3 numbers"),
    ("shop", {"a": 1}, "holds nested"),
]


def test_each_malformed_row_gets_its_reason_and_the_others_their_answers(parcels):
    model, x = parcels
    batch = x[:40].astype(object).set_axis(range(100, 140))
    bad_rows = list(batch.index[1 : 2 * len(FAULTS) : 2])
    for row, (column, cell, _) in zip(bad_rows, FAULTS, strict=True):
        batch.at[row, column] = cell
    with pytest.warns(DataWarning, match="8 rows are malformed"):
        answers = model.decide(batch, 0.2)
    for row, (column, _, problem) in zip(bad_rows, FAULTS, strict=True):
        for answer in (answers.loc[row], model.decide(batch.loc[[row]], 0.2).iloc[0]):
            assert answer.reason.startswith(f"malformed: the column {column!r} {problem}")
            assert not answer.accept and answer["set"] == [0, 1]
    expected = model.decide(x[:40].set_axis(batch.index), 0.2).drop(bad_rows)
    pd.testing.assert_frame_equal(answers.drop(bad_rows), expected, atol=1e-4)
    assert expected.accept.mean() > 0.5
    with pytest.raises(InputError, match="row 101, column 'width'"):
        model.predict_proba(batch)
    with pytest.raises(InputError, match="lacks the columns 'mass'"):
        model.decide(batch.drop(columns="mass"))


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_infinity_in_a_matrix(fitted, blobs, form):
    x = blobs.x_test[:5].copy()
    x[3, 2] = np.inf
    assert fitted.decide(form(x)).reason.str.startswith("malformed").tolist() == [0, 0, 0, 1, 0]


def test_a_broken_image(write_folder):
    paths = sorted(write_folder("photos", rows=slice(4)).rglob("*.png"))
    model = VBClassifier.load(FIXTURES / "format-6" / "images", "cpu")
    expected = model.decide(paths)
    paths[2].write_bytes(b"no picture")
    answers = model.decide(paths)
    assert answers.reason[2].startswith("malformed") and paths[2].name in answers.reason[2]
    pd.testing.assert_frame_equal(answers.drop(2), expected.drop(2), atol=1e-4)


def test_broken_lines_of_a_file(cli, refused, harvest):
    VBClassifier(epochs=3, members=2).fit(harvest[["width", "weight"]], harvest.grade).save("run")
    Path("new.csv").write_text("key,width,weight\na,2.1,40\nb,2.1\nc,x,40\nd,2,1,40\ne,8.2,22\n")
    flags = ("--max-error", 0.3, "--keep", "key", "--explain", 1)
    done = cli("predict", "run", "new.csv", *flags)
    answers = pd.read_csv(io.StringIO(done.out), index_col="key", na_filter=False)
    assert answers.accept.to_dict() == {"a": 1, "b": 0, "c": 0, "d": 0, "e": 1}
    assert answers.reason["b"] == "malformed: line 3 has 2 cells under a header of 3"
    assert (answers.explanation != "").tolist() == [1, 0, 0, 0, 1] and "3 rows are malformed" in done.err
    assert "With --max-error" in refused("predict", "run", "new.csv")

    record = json.dumps({"key": "a", "width": 2.1, "weight": 40})
    Path("new.jsonl").write_text(f"{record}\n{record[:20]}\n[1]\n{record}\n")
    answers = pd.read_csv(io.StringIO(cli("predict", "run", "new.jsonl", *flags).out))
    assert answers.accept.tolist() == [1, 0, 0, 1] and "line 2 is not" in answers.reason[1]
