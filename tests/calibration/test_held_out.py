import numpy as np
import pytest
import torch

from pyro_vbc import VBClassifier
from pyro_vbc.calibration import held_out
from pyro_vbc.data.readers.memory import as_examples
from pyro_vbc.fit.fit import calibrated, trained
from pyro_vbc.fit.prepare import prepare
from pyro_vbc.fit.screen import screen
from pyro_vbc.predictor.engine import Engine
from pyro_vbc.settings.config import Config


def prepared(x, y):
    config = Config(epochs=1, members=4, device="cpu")
    return prepare(screen(as_examples(x, y), config), config)


def test_only_folds_that_set_no_guarantee_take_fewer_draws(monkeypatch):
    monkeypatch.setattr(held_out, "_HELD_OUT_LOGITS", 1)
    x = np.random.default_rng(0).normal(size=(400, 20))
    many, few = (prepared(x, x[:, :labels] > 0) for labels in (20, 3))
    assert len(many.data.split.conformal) and len(many.engine.noise) == 128
    of_folds = [fold.engine.noise for fold in held_out.validation_rows(many.engine, many.data)]
    torch.testing.assert_close(torch.cat(of_folds), many.engine.noise[:32])
    assert all(
        fold.engine.noise is few.engine.noise for fold in held_out.validation_rows(few.engine, few.data)
    )


def test_a_member_encodes_each_row_once_in_calibration(blobs, monkeypatch):
    fit = trained(prepared(blobs.x[:200], blobs.y[:200]))
    forward, rows_of_members = Engine.forward, []

    def counted(self, batch, *arguments, **options):
        rows_of_members.append(len(batch) if self.plan.members == 1 else 0)
        return forward(self, batch, *arguments, **options)

    monkeypatch.setattr(Engine, "forward", counted)
    calibrated(fit)
    assert sum(rows_of_members) == 4 * 200


def test_folds_that_are_too_large_to_keep_give_the_same_scores(blobs, monkeypatch):
    x, y = blobs.x[:200], blobs.y[:200]
    settings = {"epochs": 1, "members": 2, "calibrate": False, "device": "cpu"}
    kept = VBClassifier(**settings).fit(x, y)
    monkeypatch.setattr(held_out, "MOST_ROWS", 50)
    streamed = VBClassifier(**settings).fit(x, y)
    assert streamed.label_quality_ == pytest.approx(kept.label_quality_, abs=1e-6)
    np.testing.assert_array_equal(streamed.predict_set(blobs.x_test), kept.predict_set(blobs.x_test))
