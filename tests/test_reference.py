"""Calls everything on docs/reference.md as a program written against the first release would."""

import json
import re
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from torch import nn

import pyro_vbc
from pyro_vbc import VBClassifier

REFERENCE = (Path(__file__).parents[1] / "docs" / "reference.md").read_text("utf-8")
SETTINGS = {
    **{"guide": "fvvc", "prior": "free", "encoder": "cnn", "freeze": False, "latent_dim": 6},
    **{"kl_weight": 0.1, "prior_scale": 4.0, "learn_scale": True, "objective": "paper"},
    **{"num_particles": 3, "num_draws": 10, "epochs": 2, "batch_size": 20, "learning_rate": 0.01},
    **{"weight_decay": 0.001, "dropout": 0.2, "input_dropout": 0.1, "optimizer": "sgd", "lr_drops": (0.5,)},
    **{"augment": "flip", "image_size": 8, "standardize": False, "class_weight": "balanced"},
    **{"calibrate": False, "val_size": 10, "conformal_size": 0.3, "false_alarm_rate": 0.2},
    **{"label_layers": 3, "chain": "soft", "partition": "random", "threshold": "global"},
    **{"members": 2, "random_state": 5, "device": "cpu", "compile": "off", "precision": "float32"},
    **{"date_order": "day-first", "text_encoder": None, "mixup": 0.3, "augmix": 0.4},
}


def flags(settings):
    for name, value in settings.items():
        flag = "seed" if name == "random_state" else name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        elif value is not None:
            yield from (f"--{flag}", *(value if isinstance(value, tuple) else [value]))


def test_the_page_lists_exactly_the_estimators_own_methods():
    section = REFERENCE[REFERENCE.index("## `VBClassifier`") : REFERENCE.index("A fitted classifier has")]
    listed = re.findall(r"^\| `(?:VBClassifier\.)?(\w+)\(", section, re.MULTILINE)
    methods = [
        name for name in vars(VBClassifier) if name[0] != "_" and callable(getattr(VBClassifier, name))
    ]
    assert set(listed) == {name for name in methods if not name.startswith("set_")} - {"score"}


def test_every_setting_is_an_argument_and_a_flag(cli, pictures, capsys):
    x, y = pictures
    model = VBClassifier(**SETTINGS, verbose=True, callbacks=[print]).fit(x, y)
    assert "fvvc guide, free prior" in capsys.readouterr().err
    np.savez("data.npz", x=x, y=y)
    cli("train", "--data", "data.npz", "--test-size", 0, "--out", "run", *flags(SETTINGS))
    loaded = VBClassifier.load("run", "cpu")
    assert {name: loaded.get_params()[name] for name in SETTINGS} == SETTINGS
    np.testing.assert_array_equal(loaded.predict_proba(x), model.predict_proba(x))
    assert model.temperature_ == 1 and len(model.history_) == 2 and model.transform(x).shape == (90, 6)


def test_every_command(cli, harvest, own_guide):
    pytest.importorskip("onnxruntime")
    harvest.to_csv("t.csv", index=False)
    harvest[:30].assign(width=harvest.width + 0.001).to_csv("test.csv", index=False)
    Path("prior.py").write_text(
        "import torch, pyro_vbc\n"
        "class Axes(pyro_vbc.Prior):\n"
        "    def directions(self):\n"
        "        return torch.eye(self.num_classes, self.dim, device=self.log_scale.device)\n"
    )
    own = ("--guide", own_guide, "--prior", "prior.py")
    train = ("train", "--data", "t.csv", "--test-data", "test.csv", "--target", "grade", "--out", "run", *own)
    assert "30 test rows" in cli(*train, "--epochs", 2).out
    assert "finished already" in cli(*train, "--epochs", 2, "--resume").err
    cli("predict", "run", "t.csv", "--out", "answers.csv", "--coverage", 0.8, *own)
    columns = ["id", "label", "confidence", "set", "ood_score", "ood", "p_007", "p_None", "p_Äpfel"]
    assert list(pd.read_csv("answers.csv")) == columns
    out = cli("evaluate", "run", "--data", "test.csv", "--ood", "t.csv", "--netcdf", "d.nc", "--json", *own)
    assert json.loads(out.out)["test"]["rows"] == 30 and Path("d.nc").exists()
    assert "images" in cli("evaluate", "run", "--corruptions", *own, status=2).err
    cli("export", "run", "--onnx", "model.onnx", *own)
    assert Path("model.onnx").exists() and "keeps the contract" in cli("check", "lvvc").out
    harvest.assign(shop=np.arange(90) % 10, day=np.arange(90), weight_of_row=1).to_csv(
        "more.csv", index=False
    )
    extras = (
        "--group",
        "shop",
        "--time",
        "day",
        "--weight",
        "weight_of_row",
        "--calibration-data",
        "test.csv",
    )
    cli("train", "--data", "more.csv", "--target", "grade", "--epochs", 1, "--out", "timed", *extras)
    cli("calibrate", "timed", "--data", "test.csv", "--false-alarm-rate", 0.1, "--out", "renewed")
    pd.DataFrame(1 - np.eye(3), *[harvest.grade[:3].tolist()] * 2).to_csv("costs.csv")
    more = ("--keep", "day", "--max-error", 0.5, "--costs", "costs.csv", "--unusual-columns")
    assert cli("predict", "renewed", "more.csv", *more).out.startswith(",".join([*columns, "accept"]))
    assert "--onnx" in cli("export", "--help").out


@pytest.mark.parametrize("multilabel", [False, True])
def test_every_method_and_attribute(blobs, multilabel):
    x = pd.DataFrame(blobs.x[:200], columns=list("abcdef"))
    y, few = np.eye(3, dtype=int)[blobs.y[:200]] if multilabel else blobs.y[:200], x[:7]
    clf = VBClassifier("lvvc", "orthogonal", "auto", epochs=2, latent_dim=5, device="cpu")
    assert clf.fit(X=x, y=y, sample_weight=None, groups=None) is clf
    assert clf.swap(X=x, y=y, guide="lowrank", epochs=1).guide == "lowrank"
    known = {0: 1} if multilabel else None
    assert clf.predict(X=few, known=known).shape == y[:7].shape
    assert clf.predict_proba(X=few, known=known).shape == (7, 3)
    sets = clf.predict_set(X=few, coverage=0.8)
    assert (sets.shape, sets.dtype) == ((7, 3), bool)
    assert clf.ood_score(X=few).shape == clf.log_prob(X=few, y=y[:7]).shape == (7,)
    assert clf.transform(X=few).shape == (7, 5)
    assert clf.predict_set(X=few, per_class=False).shape == clf.predict_log_proba(X=few).shape == (7, 3)
    assert clf.accept(X=few, max_error=0.4).shape == (7,) and len(clf.unusual_columns(X=few)) == 7
    assert {"drifted", "flagged", "expected_accuracy", "class_shares", "columns"} <= set(clf.drift(X=few))
    assert clf.decide(X=few, max_error=0.4, coverage=0.8).shape == (7, 8)
    assert clf.recalibrate(X=x + 0.01, y=y).label_quality_.shape == (200,)
    draws = clf.sample(X=few, num_samples=9, random_state=1)
    assert isinstance(draws, pyro_vbc.Draws)
    assert (draws.z.shape, draws.probs.shape, draws.y.shape) == ((9, 7, 5), (9, 7, 3), (9, *y[:7].shape))
    assert clf.to_arviz(X=few, y=y[:7], num_samples=9, random_state=0).posterior["z"].shape == (1, 9, 7, 5)
    assert list(clf.uncertainty(X=few)) == ["total", "aleatoric", "epistemic"]
    assert clf.to_arviz(few, num_samples=9, by_member=True).posterior["z"].shape[1:] == (9, 7, 5)
    clf.save(path="run", overwrite=False)
    loaded = VBClassifier.load(path="run", device="cpu", guide=None, prior=None, encoder=None)
    for one in (clf, loaded):
        assert (one.classes_.tolist(), one.n_features_in_) == ([0, 1, 2], 6)
        assert list(one.feature_names_in_) == list("abcdef") and hasattr(one, "layers_") == multilabel
        assert one.temperature_ > 0 and one.ood_threshold_ > 0 and one.history_[-1]["epoch"] == 2
    table = pyro_vbc.compare(fits={"a": clf}, X=x + 0.01, y=y, ood=x * 9)
    assert list(table.index) == ["a"] and {"ece", "coverage_90", "ood_auroc"} <= set(table)


def test_using_pyro_directly(blobs):
    net = VBClassifier(epochs=2, latent_dim=5, device="cpu").fit(blobs.x[:200], blobs.y[:200]).module_
    x, y = torch.from_numpy(blobs.x[:7]), torch.from_numpy(blobs.y[:7])
    assert isinstance(net, nn.Module)
    draws = pyro.infer.Predictive(net.model, guide=net.guide, num_samples=11, parallel=True)(x)
    shapes = {name: tuple(value.shape) for name, value in draws.items()}
    assert shapes == {"z": (11, 7, 5), "y": (11, 7), "logits": (11, 7, 3)}
    assert pyro.infer.Trace_ELBO().differentiable_loss(net.model, net.guide, x, y).requires_grad

    def guide(x, y):
        pyro.module("mine", net)
        net.guide(x, y)

    with pyro.get_param_store().scope():
        svi = pyro.infer.SVI(net.model, guide, pyro.optim.Adam({"lr": 0.01}), pyro.infer.Trace_ELBO(4))
        losses = [svi.step(x, y) for _ in range(30)]
    assert np.mean(losses[-5:]) < np.mean(losses[:5])


def test_the_other_names(blobs):
    assert pyro_vbc.check_part(part="simplex") == ["SimplexPrior"]
    assert pyro_vbc.Guide(dim=3).dim == pyro_vbc.Prior(num_classes=2, dim=3, scale=1, learn_scale=False).dim
    with pytest.raises(ValueError) as caught:
        VBClassifier(epochs=-1).fit(blobs.x, blobs.y)
    assert caught.type is pyro_vbc.InputError
    with pytest.raises(pyro_vbc.TrainingDiverged):
        VBClassifier(learning_rate=1e12, epochs=3).fit(blobs.x[:99], blobs.y[:99])
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        VBClassifier(epochs=1).fit(blobs.x[:12], blobs.y[:12])
    assert {warning.category for warning in seen} == {pyro_vbc.DataWarning}


def test_the_flags_for_a_files_layout_and_columns(cli, harvest):
    table = harvest.assign(grade=np.resize(["a+b", "a", "b"], 90), note="x")
    table.to_excel("t.xlsx", index=False, sheet_name="rows")
    table.to_csv("bare.csv", index=False, header=False, sep=";", decimal=",", encoding="cp850")
    kinds = ("--numeric", "width", "--categorical", "weight", "--text", "region", "--ignore", "note")
    data = ("--data", "t.xlsx", "--sheet", "rows", "--header", "--target", "grade", "--tags", "+")
    cli("train", *data, *kinds, "--epochs", 1, "--out", "run")
    bare = cli("predict", "run", "bare.csv", "--no-header", "--decimal", ",", "--encoding", "cp850")
    assert bare.out == cli("predict", "run", "t.xlsx").out
    assert "names the pictures" in cli("train", *data, "--images", ".", status=2).err
