"""The scores that decide when a fit stops."""

import numpy as np
import pytest

from pyro_vbc.calibration.held_out import validation_rows
from pyro_vbc.data.readers.memory import as_examples
from pyro_vbc.fit.fit import trained
from pyro_vbc.fit.prepare import prepare
from pyro_vbc.fit.screen import screen
from pyro_vbc.settings.config import Config
from pyro_vbc.training import validation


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
