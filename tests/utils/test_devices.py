"""The caller's threads, dtype and autocast change no result, and absurd settings are refused."""

import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from torch import nn

from pyro_vbc import InputError, VBClassifier
from pyro_vbc.cli import guarded
from pyro_vbc.report import page


def answers(blobs, seed=0, **settings):
    model = VBClassifier(epochs=2, members=2, random_state=seed, device="cpu", **settings)
    model.fit(blobs.x[:200], blobs.y[:200])
    return model.predict_proba(blobs.x_test[:20]), model.sample(blobs.x_test[:20], 3, 0).probs[0]


def test_fits_in_threads_each_equal_their_own_seeds(blobs):
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(lambda seed: answers(blobs, seed), (0, 1)))
    np.testing.assert_array_equal(together, [answers(blobs, seed) for seed in (0, 1)])


def test_the_work_is_in_float32_whatever_the_caller_has_set(blobs):
    expected = answers(blobs)
    with torch.autocast("cpu"):
        np.testing.assert_array_equal(answers(blobs), expected)
        assert torch.is_autocast_enabled("cpu")
    torch.set_default_dtype(torch.float64)
    try:
        np.testing.assert_array_equal(answers(blobs), expected)
        assert answers(blobs, encoder=nn.Linear(6, 8))[0].dtype == np.float32
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("flag", ["--num-draws", "--latent-dim", "--num-particles"])
def test_settings_have_limits(refused, flag):
    assert "the limit is" in refused("train", flag, 10**9)


def test_so_has_the_number_of_samples(fitted, blobs):
    with pytest.raises(InputError, match="the limit is"):
        fitted.sample(blobs.x, 10**9)


@pytest.mark.parametrize("allocate", [np.empty, torch.empty])
def test_running_out_of_memory_is_one_line(capsys, allocate):
    assert guarded(lambda: allocate(10**16)) == 1
    assert capsys.readouterr().err.startswith("error: out of memory")


def test_names_that_the_plots_font_lacks_stay_text():
    (drawn := Figure()).subplots().set_title("猫 <b>")
    assert "猫 &lt;b&gt;" in base64.b64decode(page.figure(drawn, "")["svg"]).decode()
