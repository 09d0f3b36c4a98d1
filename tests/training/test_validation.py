"""The scores that decide when a fit stops."""

from types import SimpleNamespace

import numpy as np
import pytest

from pyro_vbc.calibration.held_out import validation_rows
from pyro_vbc.data.readers.memory import as_examples
from pyro_vbc.fit.fit import trained
from pyro_vbc.fit.prepare import prepare
from pyro_vbc.fit.screen import screen
from pyro_vbc.settings.config import Config
from pyro_vbc.training import loop, validation


@pytest.mark.parametrize("has_label_sets", [False, True])
def test_all_folds_at_once_score_as_one_fold_after_the_other(has_label_sets, monkeypatch):
    x = np.random.default_rng(0).normal(size=(203, 4))
    y = (x[:, :3] > 0).astype(int) if has_label_sets else x[:, :3].argmax(1)
    config = Config(members=4, epochs=3, device="cpu")
    prepared = trained(prepare(screen(as_examples(x, y), config), config))
    engine = prepared.engine
    folds = validation_rows(engine, prepared.data)
    assert len({len(fold.sample) for fold in folds}) > 1

    monkeypatch.setattr(engine.network.encoder, "chunk_rows", lambda *_: 16)
    at_once = validation.validation_scores(engine, folds)
    monkeypatch.setattr(validation, "is_batchable", lambda _: False)
    assert at_once == pytest.approx(validation.validation_scores(engine, folds), abs=1e-5)


@pytest.mark.parametrize(
    ("nlls", "epochs_run"),
    [
        ([0.5, 0.3, 0.31, 0.32, 0.33, 0.34, 0.35, 0.36, 0.37, 0.38, 0.39], 7),  # a steady rise
        ([0.5, 0.3, 0.31, 0.32, 0.33, 0.32, 0.33, 0.34, 0.33, 0.34, 0.35], 10),  # noise
        ([0.5, 0.3, 0.3001, 0.3002, 0.3003, 0.3004, 0.3005, 0.3006, 0.3007], None),  # within the tolerance
    ],
)
def test_a_steady_rise_stops_a_fit_sooner_than_noise_does(nlls, epochs_run):
    plan = SimpleNamespace(epochs=32, patience=0.25, keep_best=True, tolerance=0.01)
    history = [{"val_nll": nll} for nll in nlls]
    stops = (run for run in range(len(nlls)) if loop._stopped_improving(history[:run], plan))
    assert next(stops, None) == epochs_run
