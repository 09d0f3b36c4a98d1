import numpy as np
import pytest
import torch

from pyro_vbc import VBClassifier

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("multilabel", [False, True])
@pytest.mark.parametrize("encoder", ["mlp", "cnn", "resnet20"])
def test_a_run_trained_on_cuda_opens_on_a_cpu(pictures, encoder, multilabel):
    x, y = pictures[0], np.eye(3)[pictures[1]] if multilabel else pictures[1]
    model = VBClassifier(encoder=encoder, epochs=20).fit(x, y)
    assert all(p.is_cuda and p.dtype == torch.float32 for p in model.module_.parameters())
    assert model.score(x, y) > 0.9
    assert model.sample(x, 4).probs.shape == (4, 90, 3)
    model.save("run")
    np.testing.assert_allclose(
        VBClassifier.load("run", "cpu").predict_proba(x), model.predict_proba(x), atol=5e-3
    )


def test_the_command_line_on_cuda(cli):
    assert "on cuda:0" in cli("train", "--epochs", "3", "--out", "run").err
    assert "accuracy" in cli("evaluate", "run", "--device", "cpu").out
