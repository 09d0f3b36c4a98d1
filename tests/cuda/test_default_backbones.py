"""On a GPU, transformers looks for kernels to download. No fit or load may let it."""

import json
import os

import numpy as np
import pytest
import transformers
from PIL import Image

from pyro_vbc import VBClassifier

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.fixture(autouse=True)
def _no_kernel_is_fetched(monkeypatch):
    fetched = []
    for name in ("hub_kernels.get_kernel_hub", "hub_kernels.register_kernel_mapping_transformers"):
        monkeypatch.setattr(f"transformers.integrations.{name}", lambda *named, **_: fetched.append(named))
    yield
    assert fetched == [] and "USE_HUB_KERNELS" not in os.environ


def ask_for_kernel(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"attn_implementation": "kernels-community/flash-attn"})
    )


def assert_saves_and_opens(model, x):
    assert all(weight.is_cuda for weight in model.module_.parameters())
    model.save("run")
    np.testing.assert_allclose(VBClassifier.load("run").predict_proba(x), model.predict_proba(x), atol=1e-4)


def test_the_default_text_fit(notes, language_model, monkeypatch):
    ask_for_kernel(language_model)
    name = f"hf:{language_model}"
    monkeypatch.setattr("pyro_vbc.features.backbones.SENTENCE_MODELS", (name, name))
    model = VBClassifier(epochs=1, members=2).fit(notes.note[:60], notes.topic[:60])
    assert model._predictor.config.text_encoder == name
    assert_saves_and_opens(model, notes.note[:5])


def test_the_default_photo_fit(tmp_path, monkeypatch):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 14}
    transformers.Dinov2Model(transformers.Dinov2Config(image_size=28, **sizes)).save_pretrained("dino")
    transformers.ViTImageProcessor(size={"height": 28, "width": 28}).save_pretrained("dino")
    ask_for_kernel(tmp_path / "dino")
    monkeypatch.setattr("pyro_vbc.features.backbones.BACKBONE", "hf:dino")
    paths = [tmp_path / f"{number}.jpg" for number in range(24)]
    for number, path in enumerate(paths):
        Image.fromarray(np.random.default_rng(number).integers(256, size=(150, 200, 3), dtype=np.uint8)).save(
            path
        )
    model = VBClassifier(epochs=1, members=2).fit(paths, np.arange(24) % 2)
    assert model._predictor.plan.encoder == "hf:dino"
    assert_saves_and_opens(model, paths[:3])
