import shutil

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

from pyro_vbc import DataWarning, VBClassifier
from pyro_vbc.data.splits import split_rows
from pyro_vbc.settings.plan import Plan
from pyro_vbc.training.augment import augmented, mirror_is_harmless
from pyro_vbc.training.compiling import compiled


@pytest.mark.parametrize("seed", range(12))
def test_a_split_uses_each_row_once_and_trains_on_every_class(seed):
    rng = np.random.default_rng(seed)
    y = rng.geometric(0.3, rng.integers(4, 5000))
    split = split_rows(y, None, None, bool(seed % 2), seed)
    assert sorted([*split.train, *split.validation, *split.conformal]) == list(range(len(y)))
    assert set(y[split.train]) == set(np.delete(y, split.conformal))
    if seed % 2:
        sizes = np.bincount(split.fold_order % 3)
        assert len(split.train) == sizes.sum() == len(y) and np.ptp(sizes) <= 1


def test_a_crop_and_flip_is_a_window_of_the_padded_image():
    images = torch.randint(1, 256, (200, 3, 5, 6), dtype=torch.uint8)
    padded = nn.functional.pad(images, (1, 1, 1, 1))
    windows = [padded[:, :, top : top + 5, left : left + 6] for top in range(3) for left in range(3)]
    windows = torch.stack(windows + [window.flip(3) for window in windows])
    matches = (windows == augmented(images, "crop-flip", 1)).flatten(2).all(2)
    assert (matches.sum(0) == 1).all() and matches.any(1).all()
    assert not (windows == augmented(images, "crop", 1)).flatten(2).all(2)[9:].any()


@pytest.mark.parametrize("files", [False, True])
def test_resized_crops_train(pictures, write_folder, files):
    x, y = pictures
    if files:
        x = sorted(write_folder("photos").glob("*/*"), key=lambda path: path.name)
    assert VBClassifier(epochs=6, augment="resized-crop").fit(x, y).score(x, y) > 0.9


def test_digits_are_not_mirrored():
    digits = load_digits()
    images, y = (
        torch.tensor(digits.images[:, None]).float().expand(-1, 3, -1, -1),
        torch.eye(10)[digits.target],
    )
    assert not mirror_is_harmless(images, y)
    assert mirror_is_harmless(augmented(images, "flip", 0), y)


def test_the_papers_schedule():
    recipe = Plan(
        epochs=160,
        batch_size=128,
        optimizer="sgd",
        learning_rate=0.1,
        weight_decay=1e-4,
        lr_drops=(0.5, 0.75),
    )
    assert [recipe.rate(epoch / 160) for epoch in (0, 79.9, 80, 120)] == pytest.approx(
        [0.1, 0.1, 0.01, 0.001]
    )


def test_without_a_compiler_the_plain_body_trains(monkeypatch):
    def broken(body, **_):
        def call(x):
            body(x)
            raise RuntimeError("no C++ compiler")

        return call

    monkeypatch.setattr(torch, "compile", broken)
    body = nn.BatchNorm1d(3)
    with pytest.warns(DataWarning, match=r"could not be compiled.*no C\+\+ compiler"):
        assert compiled(body, torch.randn(4, 3)) is body and body.num_batches_tracked == 0


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
@pytest.mark.filterwarnings("error:the encoder could not be compiled")
def test_compiled_training_equals_plain_training(blobs):
    encoder, x, y = nn.Sequential(nn.Linear(6, 8), nn.Tanh()), blobs.x[:200], blobs.y[:200]
    fast, plain = (
        VBClassifier(encoder=encoder, epochs=2, val_size=20, compile=c).fit(x, y) for c in ("on", "off")
    )
    torch.testing.assert_close(fast.module_.state_dict(), plain.module_.state_dict(), atol=1e-4, rtol=1e-3)


def test_bfloat16_learns_and_leaves_the_weights_in_float32(pictures):
    fits = [
        VBClassifier(encoder="cnn", epochs=4, precision=precision, device="cpu").fit(*pictures)
        for precision in ("auto", "float32", "bfloat16")
    ]
    auto, full, half = (fit.predict_proba(pictures[0]) for fit in fits)
    assert (auto == full).all()  # a short run keeps its precision
    assert 0 < abs(half - full).max() < 0.15
    assert {parameter.dtype for parameter in fits[2].module_.parameters()} == {torch.float32}
