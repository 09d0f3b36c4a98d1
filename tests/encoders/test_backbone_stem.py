"""A frozen backbone's precision, and its use of the cache of features."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

from pyro_vbc import VBClassifier
from pyro_vbc.data.readers.named import cache_folder
from pyro_vbc.encoders.tables.sentences import Embedder, _rounded_up
from pyro_vbc.store import onnx

QUICK = {"members": 2, "epochs": 4, "device": "cpu"}


@pytest.fixture
def embedded(monkeypatch):
    """The number of texts in each pass through the language model."""
    counts, embed = [], Embedder._embed
    monkeypatch.setattr(Embedder, "_embed", lambda self, x: counts.append(len(x)) or embed(self, x))
    return counts


@pytest.fixture
def hardware(monkeypatch):
    def set_bfloat16(is_there):
        for module in ("features.choose", "encoders.backbone_stem"):
            monkeypatch.setattr(f"pyro_vbc.{module}.has_bfloat16", lambda device: is_there)

    return set_bfloat16


@pytest.fixture
def texts(notes):
    distinct = notes[~notes.note.duplicated()]
    return distinct.note.tolist(), distinct.topic.to_numpy()


def cached_rows():
    total = 0
    for path in (cache_folder() / "features").glob("*.sqlite"):
        with closing(sqlite3.connect(path)) as database:
            total += database.execute("SELECT count(*) FROM features").fetchone()[0]
    return total


def test_prediction_reads_the_cache_and_adds_nothing_to_it(texts, reader, embedded):
    x, y = texts
    VBClassifier(text_encoder=reader, **QUICK).fit(x[:200], y[:200]).save("run")
    assert sum(embedded) == cached_rows() == 200
    model = VBClassifier.load("run", "cpu")
    embedded.clear()
    from_cache = model.predict_proba(x[:200])
    model.decide(x[190:230] * 2, 0.2)
    assert sum(embedded) == 30 and cached_rows() == 200

    for path in (cache_folder() / "features").iterdir():
        path.write_text("not a database")
    np.testing.assert_allclose(model.predict_proba(x[:200]), from_cache, atol=1e-5)


def test_recalibrating_and_swapping_embed_no_text_twice(texts, reader, embedded):
    x, y = texts
    model = VBClassifier(text_encoder=reader, **QUICK).fit(x[:200], y[:200])
    model.swap(x[:200], y[:200], guide="fvvc").recalibrate(x[200:], y[200:])
    assert sum(embedded) == len(x)


def test_a_run_keeps_its_arithmetic_where_the_device_has_it(texts, reader, hardware, monkeypatch):
    x, y = texts
    hardware(True)
    monkeypatch.setattr("pyro_vbc.features.choose._BFLOAT16_WEIGHTS", 0)
    runs = {}
    for precision in ("auto", "float32"):
        model = VBClassifier(text_encoder=reader, precision=precision, **QUICK).fit(x[:200], y[:200])
        model.save(precision)
        runs[precision] = model.predict_proba(x)
        np.testing.assert_array_equal(VBClassifier.load(precision, "cpu").predict_proba(x), runs[precision])
    assert cached_rows() == 400  # one arithmetic's features never stand in for the other's

    hardware(False)
    gaps = {name: np.abs(VBClassifier.load(name, "cpu").predict_proba(x) - runs[name]).max() for name in runs}
    assert gaps["float32"] == 0 < gaps["auto"] < 0.02


@pytest.mark.parametrize(("has_it", "least_weights"), [(False, 0), (True, 1 << 22)])
def test_float32_stays_without_the_hardware_and_for_a_tiny_model(
    texts, reader, hardware, monkeypatch, has_it, least_weights
):
    hardware(has_it)
    monkeypatch.setattr("pyro_vbc.features.choose._BFLOAT16_WEIGHTS", least_weights)
    VBClassifier(text_encoder=reader, **QUICK).fit(*texts).save("run")
    assert json.loads(Path("run/config.json").read_text())["plan"]["frozen_in_bfloat16"] is False


def test_in_bfloat16_a_text_has_the_same_answer_in_any_batch_and_exports(texts, reader, hardware):
    x, y = texts
    hardware(True)
    model = VBClassifier(text_encoder=reader, precision="bfloat16", **QUICK).fit(x[:200], y[:200])
    alone = np.concatenate([model.predict_proba([text]) for text in x[200:220]])
    np.testing.assert_allclose(model.predict_proba(x[200:])[:20], alone, atol=1e-3)
    onnx.to_onnx(model._predictor, Path("model.onnx"))  # it checks the file against the run
    assert model.module_.encoder.stem.in_bfloat16


def test_a_text_is_padded_by_at_most_an_eighth():
    counts = torch.arange(1, 5000)
    padded = _rounded_up(counts)
    assert ((counts <= padded) & (padded <= counts * 9 / 8)).all() and len(padded[:512].unique()) <= 56
