"""Tiny models with random weights stand in for the hub's."""

import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image

from pyro_vbc import DataWarning, InputError, VBClassifier
from pyro_vbc.data.examples import ImageFiles
from pyro_vbc.data.images.schema import ImageSchema
from pyro_vbc.encoders import find
from pyro_vbc.training.checkpoint import Checkpoint

TINY = {
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": 16,
    "image_size": 32,
}
CROPPED = {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}
MODELS = {
    "dinov2": (TINY, "BitImageProcessor", CROPPED),
    "vit": (TINY | {"intermediate_size": 8}, "ViTImageProcessor", {"size": {"height": 32, "width": 32}}),
    "resnet": (
        {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1]},
        "ConvNextImageProcessor",
        {"size": {"shortest_edge": 32}, "crop_pct": 0.8},
    ),
    "clip": (
        {"vision_config": TINY | {"intermediate_size": 8}, "text_config": TINY | {"intermediate_size": 8}},
        "CLIPImageProcessor",
        CROPPED,
    ),
}


def write_model(family):
    settings, processor, sizes = MODELS[family]
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **settings)).save_pretrained(
        family
    )
    getattr(transformers, processor)(**sizes).save_pretrained(family)
    return f"hf:{family}"


@pytest.fixture
def photos(pictures):
    """Smooth, and wider than high."""
    for i, (pixels, label) in enumerate(zip(*pictures, strict=True)):
        Path(f"photos/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[:3, :4]).resize((180, 120), Image.Resampling.BICUBIC).save(
            f"photos/{label}/{i}.png"
        )
    files = sorted(Path("photos").glob("*/*"))
    return files, [file.parent.name for file in files]


def preprocessed(kind, inputs):
    schema = ImageSchema.fit(inputs, None, *kind.image_size(), kind.framing())
    return kind.preprocessing(schema, kind.backbone_settings(), False)(
        schema.encode(inputs).take(slice(None))
    )


@pytest.mark.parametrize("family", MODELS)
def test_pictures_are_prepared_as_the_models_own_processor_does(photos, family):
    kind, files = find(write_model(family), False), photos[0][:4]
    processor = transformers.AutoImageProcessor.from_pretrained(family)
    expected = processor([Image.open(file) for file in files], return_tensors="pt")["pixel_values"]
    for inputs in (ImageFiles(files), np.stack([Image.open(file) for file in files])):
        assert (preprocessed(kind, inputs) - expected).abs().mean() < 0.015


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("resnet18.a1_in1k", "center"),
        ("convnext_base.fb_in22k_ft_in1k_384", "squash"),
        ("resnet18.tv_in1k", "center"),
        ("resnet18.a2_in1k", "border"),
    ],
)
def test_pictures_are_prepared_as_timm_does(photos, monkeypatch, name, mode):
    timm = pytest.importorskip("timm")
    config, files = timm.get_pretrained_cfg(name), photos[0][:2]
    if mode == "border":
        config.crop_mode = mode
        monkeypatch.setattr(timm, "get_pretrained_cfg", lambda *a, **k: config)
    assert config.crop_mode == mode
    transform = timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=config.to_dict()))
    expected = torch.stack([transform(Image.open(file)) for file in files])
    inputs = ImageFiles(files)
    schema = ImageSchema.fit(
        inputs, config.input_size[-1], *(kind := find(f"timm:{name}", False)).image_size(), kind.framing()
    )
    found = kind.preprocessing(schema, kind.backbone_settings(), False)(
        schema.encode(inputs).take(slice(None))
    )
    assert (found - expected).abs().mean() < 0.015


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("freeze", [True, False])
def test_a_run_holds_the_backbone_under_its_published_names(photos, family, freeze):
    model = VBClassifier(encoder=write_model(family), freeze=freeze, epochs=2, members=1 + freeze).fit(
        *photos
    )
    model.save("run")
    saved, published = (
        safetensors.torch.load_file(f) for f in ("run/weights.safetensors", f"{family}/model.safetensors")
    )
    own = {
        name.split(".vision.model.")[1]: tensor for name, tensor in saved.items() if ".vision.model." in name
    }
    published = {name.removeprefix("vision_model."): tensor for name, tensor in published.items()}
    assert all(torch.equal(tensor, published[name]) for name, tensor in own.items()) == freeze
    assert own.keys() <= published.keys()
    trained = [name for name, p in model.module_.named_parameters() if p.requires_grad and ".vision." in name]
    assert bool(trained) != freeze
    shutil.rmtree(family)
    again = VBClassifier.load("run", "cpu")
    np.testing.assert_allclose(
        again.predict_proba(photos[0][:9]), model.predict_proba(photos[0][:9]), atol=1e-5
    )


def test_auto_takes_a_frozen_backbone_for_photos(cli, photos, monkeypatch):
    name = write_model("dinov2")
    monkeypatch.setattr("pyro_vbc.features.backbones.BACKBONE", name)
    words = ["train", "--data", "photos", "--out", "run"]
    assert "hf:dinov2 encoder (frozen), k = 64, 8 members" in cli(*words).err
    assert json.loads(Path("run/metrics.json").read_text())["test"]["accuracy"] > 0.9
    assert "has finished already" in cli(*words, "--resume").err
    assert VBClassifier(image_size=8, epochs=1).fit(*photos)._predictor.plan.encoder == "cnn"
    runtime = pytest.importorskip("onnxruntime")
    cli("export", "run", "--onnx", "m.onnx")
    model, files = VBClassifier.load("run", "cpu"), photos[0][::7]
    pixels = model._rows(files).take(slice(None)).float().numpy()
    probs = runtime.InferenceSession("m.onnx").run(None, {"input": pixels})[0]
    np.testing.assert_allclose(probs, model.predict_proba(files), atol=1e-3)


def test_a_checkpoint_leaves_out_the_frozen_backbone_and_resumes_exactly(cli, photos, monkeypatch):
    words = ["train", "--data", "photos", "--encoder", write_model("dinov2"), "--freeze", "--epochs", 3]
    save = Checkpoint.save

    def save_and_stop(self, tensors, history):
        save(self, tensors, history)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "save", save_and_stop)
        cli(*words, "--out", "run", status=130)
    names = list(safetensors.torch.load_file("run/checkpoint.safetensors"))
    assert any("encoder.body" in name for name in names) and not any("backbone" in name for name in names)
    cli(*words, "--out", "run", "--resume")
    cli(*words, "--out", "whole")
    assert Path("run/weights.safetensors").read_bytes() == Path("whole/weights.safetensors").read_bytes()


def test_with_no_network_auto_warns_and_trains_from_scratch(photos, monkeypatch, capsys):
    monkeypatch.setattr("pyro_vbc.features.backbones.BACKBONE", "hf:no/such-model")
    with pytest.warns(DataWarning, match="could not get .*'no/such-model'.* from scratch"):
        model = VBClassifier(epochs=1).fit(photos[0][::3], photos[1][::3])
    assert model._predictor.plan.encoder == "fast-cnn"
    assert "downloading the settings of no/such-model" in capsys.readouterr().err


def test_the_default_backbone_is_loaded_once(photos, monkeypatch):
    name = write_model("dinov2")
    monkeypatch.setattr("pyro_vbc.features.backbones.BACKBONE", name)
    load = Mock(wraps=transformers.AutoModel.from_pretrained)
    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", load)
    model = VBClassifier(epochs=1, members=1).fit(*photos)
    assert model._predictor.plan.encoder == name
    assert load.call_count == 1


def test_auto_trains_from_scratch_if_only_the_weights_cannot_be_had(photos, hub_cache, monkeypatch):
    write_model("dinov2")
    Path("dinov2/model.safetensors").unlink()
    monkeypatch.setattr("pyro_vbc.features.backbones.BACKBONE", f"hf:{hub_cache.add('dinov2')}")
    with pytest.warns(DataWarning, match="could not get the weights .* from scratch"):
        model = VBClassifier(epochs=1).fit(photos[0][::3], photos[1][::3])
    assert model._predictor.plan.encoder == "fast-cnn"


def test_a_models_own_code_is_never_run(photos):
    name, config = write_model("dinov2"), Path("dinov2/config.json")
    Path("dinov2/own.py").write_text("open('ran', 'w')")
    settings = json.loads(config.read_text()) | {
        "auto_map": {"AutoConfig": "own.A", "AutoModel": "own.Dinov2Model"}
    }
    config.write_text(json.dumps(settings))
    VBClassifier(encoder=name, freeze=True, epochs=1).fit(*photos).save("run")
    assert "own.Dinov2Model" not in Path("run/config.json").read_text()
    for change in ({"model_type": "own"}, {"auto_map": {"AutoModel": "own.Other"}}):
        config.write_text(json.dumps(settings | change))
        with pytest.raises(InputError, match="needs code of its own"):
            VBClassifier(encoder=name).fit(*photos)
    assert not Path("ran").exists()


def test_a_model_of_the_wrong_kind_is_refused(photos, language_model):
    with pytest.raises(InputError, match="is a bert model, and not an encoder of images"):
        VBClassifier(encoder=f"hf:{language_model}").fit(*photos)


@pytest.mark.parametrize("gap", [None, np.nan])
def test_a_gap_in_a_list_of_photos_is_named(tmp_path, gap):
    Image.new("RGB", (8, 8)).save(path := tmp_path / "a.png")
    with pytest.raises(InputError, match=f"row 1 holds {gap}"):
        VBClassifier().fit([path, gap], [0, 1])
