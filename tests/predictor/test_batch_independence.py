"""A row's outputs are the same alone, in any batch, and in ONNX."""

import itertools

import numpy as np
import pandas as pd
import pytest

from pyro_vbc import VBClassifier
from pyro_vbc.store.onnx import to_onnx

DECIDED = ["label", "set", "ood", "accept", "reason"]


def repeated_rows(seed):
    """Eighteen kinds of row, so that every threshold is set by a row that comes again."""
    rng = np.random.default_rng(seed)
    kinds = pd.DataFrame(itertools.product("abc", "xy", (1.5, 4.0, 9.5)), columns=["p", "q", "size"])
    rates = rng.choice([0.005, 0.01, 0.15, 0.3, 0.7, 0.85, 0.99, 0.995], len(kinds))
    drawn = rng.choice(len(kinds), 2400, p=rng.dirichlet(np.full(len(kinds), 3)))
    y = np.where(rng.random(len(drawn)) < rates[drawn], "yes", "no")
    settings = {"epochs": 5, "members": 1 + seed % 2, "conformal_size": 1200, "device": "cpu"}
    return VBClassifier(random_state=seed, **settings).fit(kinds.iloc[drawn], y), kinds


@pytest.mark.parametrize("seed", range(6))
def test_a_repeated_row_is_decided_alike_alone_and_in_any_batch(seed):
    model, kinds = repeated_rows(seed)
    rng = np.random.default_rng(seed)
    for max_error, coverage in ((0.02, 0.9), (0.1, 0.8), (0.2, 0.6)):
        alone = pd.concat([model.decide(kinds[i : i + 1], max_error, coverage) for i in kinds.index])
        for size in (7, 300, 2500):
            batch = kinds.iloc[rng.integers(len(kinds), size=size)]
            answers = model.decide(batch, max_error, coverage, check_batch=False)
            # These kinds come in other shares than in training. That can only take acceptances away.
            checked = model.decide(batch, max_error, coverage)
            pd.testing.assert_frame_equal(checked[DECIDED[:3]], answers[DECIDED[:3]])
            assert not (checked.accept & ~answers.accept).any()
            pd.testing.assert_frame_equal(answers[DECIDED], alone.loc[answers.index, DECIDED])
            np.testing.assert_allclose(answers.confidence, alone.confidence[answers.index], atol=1e-5)


@pytest.mark.parametrize("seed", range(2))
def test_onnx_decides_repeated_rows_alike(seed, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model, kinds = repeated_rows(seed)
    to_onnx(model._predictor, tmp_path / "model.onnx", coverage=0.8, max_error=0.1)
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    expected = model.decide(kinds, 0.1, 0.8, check_batch=False)
    assert 0 < expected.accept.mean() < 1
    encoded = model._rows(kinds).take(slice(None)).numpy()
    for rows in (*np.arange(len(kinds))[:, None], np.tile(kinds.index, 40)):
        probs, _, ood, label, in_set, accept = session.run(None, {"input": encoded[rows]})
        np.testing.assert_allclose(probs, model.predict_proba(kinds)[rows], atol=1e-5)
        np.testing.assert_array_equal(in_set, model.predict_set(kinds, 0.8)[rows])
        found = zip(model.classes_[label], ood, accept, strict=True)
        assert list(found) == list(expected[["label", "ood", "accept"]].iloc[rows].itertuples(index=False))


NUMBERS = ["1,200", "1.200", "2,5", "2.5", "1,200.5", "1.200,5", "12", "$1,200", "0,125", "", "3 000", "x"]
DATES = ["03/04/2024", "23/04/2024", "04/23/2024", "2024-04-03", "03.04.2024", "24/03/15", "45292", ""]


@pytest.mark.parametrize(
    "trained_on",
    [
        [1.5, 2.25, 4000.5],
        [3, 1200, 5000],
        ["1,5", "2,25", "3"],
        ["1.200,5", "2,25", "3"],
        ["1,200.5", "2.5", "7"],
    ],
)
def test_no_row_changes_how_another_is_read(trained_on):
    rng = np.random.default_rng(0)
    days = pd.date_range("2024-01-01", periods=120).strftime("%Y-%m-%d")
    x = pd.DataFrame(
        {"a": trained_on * 40, "b": rng.permutation(np.array(trained_on * 40, object)), "on": days}
    )
    model = VBClassifier(epochs=1, members=1).fit(x, np.arange(120) % 2)
    cells = {
        "a": rng.choice(NUMBERS, 40),
        "b": rng.choice(["12", "12", *NUMBERS[:4]], 40),
        "on": rng.choice([*DATES, *days[:8]], 40),
    }
    rows = pd.DataFrame(cells)
    alone = pd.concat([model.decide(rows[i : i + 1]) for i in rows.index])
    assert 0 < alone.reason.str.startswith("malformed").mean() < 1
    for size in (2, 2, 5, 5, 40):
        answers = model.decide(rows.sample(size, random_state=rng))
        pd.testing.assert_frame_equal(answers, alone.loc[answers.index], atol=1e-3)


def test_a_number_is_read_as_in_training_or_is_malformed():
    x = pd.DataFrame({"price": np.linspace(0.5, 3000.5, 60)})
    model = VBClassifier(epochs=1, members=1).fit(x, x.price > 1000)
    answers = model.decide(pd.DataFrame({"price": ["1,200", "2,5", "1200"]}))
    assert answers.confidence[0] == pytest.approx(answers.confidence[2])
    assert answers.reason[1] == "malformed: the column 'price' is not a number with the decimal mark '.'"


def test_no_image_changes_the_scale_of_another(pictures):
    x, y = pictures
    model = VBClassifier(encoder="mlp", epochs=1, members=1).fit(x, y)
    mixed = np.stack([x[0] / 255, x[1].astype(float), x[2] / 255])
    np.testing.assert_allclose(model.predict_proba(mixed), model.predict_proba(x[:3]), atol=1e-5)
