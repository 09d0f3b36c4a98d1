from dataclasses import replace

import numpy as np
import pytest
import torch

from pyro_vbc import VBClassifier
from pyro_vbc.fit import folds
from pyro_vbc.fit.folds import Labelled, folds_of, validation_scores


@pytest.mark.parametrize("settings", [{}, {"encoder": "mlp", "guide": "fvvc"}])
def test_members_validate_together_as_they_do_in_turn(blobs, monkeypatch, settings):
    x, y = blobs.x[:203], blobs.y[:203]
    model = VBClassifier(epochs=2, members=4, class_weight="balanced", device="cpu", **settings).fit(x, y)
    predictor = model._predictor
    rows = model._rows(x)
    stem_output = predictor.network.encoder.stem(rows.take(slice(None))).numpy()
    in_turn = Labelled(rows, torch.from_numpy(y), torch.rand(len(y)), predictor.answers)
    together = replace(in_turn, rows=rows.of(stem_output, prepared=True))
    monkeypatch.setattr("pyro_vbc.inference.encoder.chunk_values", lambda device: 1)
    expected = validation_scores(predictor, folds_of(predictor), in_turn)
    assert validation_scores(predictor, folds_of(predictor), together) == pytest.approx(expected, rel=1e-5)


def test_only_folds_that_set_no_guarantee_take_fewer_draws(monkeypatch):
    monkeypatch.setattr(folds, "_HELD_OUT_LOGITS", 1)
    x = np.random.default_rng(0).normal(size=(400, 20))
    many, few = (
        VBClassifier(epochs=1, members=4, device="cpu").fit(x, x[:, :labels] > 0)._predictor
        for labels in (20, 3)
    )
    assert len(many.split.conformal) and len(many.noise) == 128
    torch.testing.assert_close(torch.cat([fold.engine.noise for fold in folds_of(many)]), many.noise[:32])
    assert all(fold.engine.noise is few.noise for fold in folds_of(few))
